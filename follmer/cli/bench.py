"""`follmer bench`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from follmer.cli import terminal
from follmer.cli.bench_jobs import best_seconds, compare_backends
from follmer.cli.demo import fit_diabetes
from follmer.cli.info import describe_layers
from follmer.cli.options import AsJson, Quiet, RunOptions, Seed, limit_torch_threads
from follmer.engine import sampling
from follmer.engine.backends import make_sampler, torch_device, usable_device
from follmer.engine.laws import is_stochastic
from follmer.engine.limits import draw_count, require_memory, whole_number
from follmer.engine.model import Model
from follmer.engine.modelfile import load_model
from follmer.engine.options import Options, table_for
from follmer.engine.sampling import resolve_seed
from follmer.engine.totals import add_totals
from follmer.errors import FollmerError
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import Batch, Flow
from follmer.kernels.totals_spec import Terms
from follmer.phrases import counted
from follmer.progress import progress_bar
from follmer.statistics import summaries

# The mean distance from the plain loop's draws, in conditional standard deviations.
_FLOAT32_LIMIT, _REDUCED_LIMIT = 1e-3, 0.02
_CHECKED_ROWS = 32
_CHECKED_DRAWS = 64
_LEVELS = (0.05, 0.5, 0.95)


def bench(
    running: RunOptions,
    path: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A model file. Default: the demo's.")
    ] = None,
    rows: Annotated[
        int | None, Option(metavar="N", help="Rows of random features. Default: 1,024, or 16,384 on a GPU.")
    ] = None,
    draws: Annotated[int, Option("--draws", "-n", metavar="N", help="Draws for each row.")] = 256,
    seed: Seed = 0,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Time the back ends that can run here against a plain torch loop, and on whole jobs."""
    options = running.options()
    seed = resolve_seed(seed)
    draw_count(draws)
    model = fit_diabetes(seed, options.threads, quiet)[0] if path is None else load_model(path)
    flow = Flow(model.field, table_for(model, options))
    limit_torch_threads("torch", options.threads)
    if rows is None:
        rows = max(1, (1024 if torch_device() == "cpu" else 16_384) // model.replicates)
    trajectories = model.replicates * whole_number("--rows", rows, 1, 2**31) * draws
    require_memory(
        trajectories * (model.field.inputs + max(model.field.hidden))
    )  # the plain loop's activations
    features = np.random.default_rng(seed).standard_normal((rows, model.encoder.width), np.float32)
    keys = stream_keys(seed, Stream.SAMPLING, range(model.replicates))
    batch = Batch(model.conditioner(features, model.response, options.threads).conditions, draws, keys)

    out = np.empty((model.replicates, rows, draws, model.targets), np.float32)
    backends = _backends(options)
    runs: dict[str, tuple[Callable[[], object], float]]
    runs = {f"plain torch loop, {torch_device()} float32": (partial(_plain_loop, flow, batch), 0.0)}
    for chosen, half_precision in _candidates(model, options, backends):
        sampler = make_sampler(flow, chosen, half_precision)
        if sampler.path not in runs:
            runs[sampler.path] = (
                partial(sampler.draw, batch, out),
                _checked_error(flow, batch, chosen, half_precision),
            )
    rates: dict[str, float] = {}
    with progress_bar(terminal.shows_progress(quiet)) as progress:
        for name, (run, _) in runs.items():
            progress("timing", len(rates) / (len(runs) + 1))
            rates[name] = trajectories / best_seconds(run)
        jobs = list(_jobs(model, features, draws, seed, options, backends))
        progress("timing", 1.0)

    results = [
        {
            "path": name,
            "draws_per_second": rate,
            "row_steps_per_second": rate * len(flow.table),
            "speed_up": rate / next(iter(rates.values())),
            "error": runs[name][1],
        }
        for name, rate in rates.items()
    ]
    job = {"rows": rows, "draws": draws, "replicates": model.replicates, "evaluations": len(flow.table)}
    if as_json:
        terminal.print_json(job | {"hidden": model.field.hidden, "results": results, "jobs": jobs})
        return
    print(
        f"{trajectories:,} draws for {counted(rows, 'row')}, "
        f"{counted(len(flow.table), 'evaluation')} a draw, "
        f"{describe_layers(model.field)}.\n"
    )
    terminal.print_table(
        [("path", "draws/s", "row-steps/s", "speed-up", "error"), *map(_line, results)], numeric=True
    )
    print("\nWhole jobs, from the encoded features:\n")
    terminal.print_table(
        [("job", "back end", "a second", "speed-up", "error"), *map(_job_line, jobs)], numeric=True
    )
    print("\nAn error is the mean distance from the first line's answer, in standard deviations.")


def _line(result: dict[str, Any]) -> tuple[str, ...]:
    rates = (terminal.per_second(result[name]) for name in ("draws_per_second", "row_steps_per_second"))
    return result["path"], *rates, f"{result['speed_up']:.1f}x", f"{result['error']:.1e}"


def _job_line(job: dict[str, Any]) -> tuple[str, ...]:
    rate = terminal.per_second(job["per_second"])
    return job["job"], job["backend"], rate, f"{job['speed_up']:.1f}x", f"{job['error']:.1e}"


def _backends(options: Options) -> list[str]:
    if options.backend != "auto":
        return [options.backend]
    return ["cpu", "triton"] if usable_device("auto") else ["cpu"]  # auto says why, if it cannot use the GPU


def _jobs(
    model: Model, features: np.ndarray, draws: int, seed: int, options: Options, backends: list[str]
) -> Iterator[dict[str, Any]]:
    """Whole jobs from the encoded features, on the CPU and then on any other back end."""
    backends = list(dict.fromkeys(["cpu", *backends]))
    rows = model.replicates * len(features)

    def sample(backend: str, dtype: str = "float64", device: str | None = None) -> Any:
        return sampling.sample(
            model, features, draws, seed, replace(options, backend=backend), dtype=dtype, device=device
        )

    def left_there(backend: str) -> Any:
        return sample(backend, "float32", "cuda" if backend == "triton" else None)

    def quantiles(backend: str) -> np.ndarray:
        return summaries.quantiles(model, features, _LEVELS, replace(options, backend=backend))

    def totals(backend: str) -> np.ndarray:
        zeros = np.zeros(len(features))
        terms = Terms(zeros.astype(np.int64), zeros + 1, zeros, zeros + np.inf, -np.inf)
        sums = np.zeros((1, model.targets, model.replicates, 2, draws))
        add_totals(model, features, terms, None, sums, seed, replace(options, backend=backend))
        return sums.sum(axis=3)

    yield from compare_backends("draws", sample, rows * draws, backends)
    yield from compare_backends("float32 draws, not copied", left_there, rows * draws, backends)
    yield from compare_backends("draws summed into totals", totals, rows * draws, backends)
    if model.targets == 1 and not is_stochastic(model, options):
        yield from compare_backends("rows' quantiles", quantiles, rows, backends)


def _candidates(model: Model, options: Options, backends: list[str]) -> list[tuple[Options, bool]]:
    """Each back end in float32, then in the reduced precision that the model allows."""
    half_precision = options.precision == "auto" and model.solver.reduced_precision
    return [
        (replace(options, backend=name), low)
        for name in backends
        for low in (False, True)[: 1 + half_precision]
    ]


def _plain_loop(flow: Flow, batch: Batch) -> np.ndarray:
    """The loop that one would write first: all draws at once, a forward pass a step, and torch's noise."""
    import torch

    from follmer.kernels.reference import forward, integrate

    tensor = partial(torch.tensor, device=torch_device())
    weights, biases = list(map(tensor, flow.field.weights)), list(map(tensor, flow.field.biases))
    shape = (len(batch.keys), batch.rows, batch.draws)
    conditions = tensor(batch.conditions[:, :, None])

    def field(z: torch.Tensor, t: float, sigma: float) -> torch.Tensor:
        inputs = torch.cat([part.expand(*shape, -1) for part in (z, tensor([t, sigma]), conditions)], dim=-1)
        return forward(weights, biases, inputs.flatten(1, 2)).view_as(z)

    def noise(stage: int) -> torch.Tensor:
        return torch.randn(*shape, flow.targets, device=conditions.device)

    return integrate(field, flow.table, noise(0), lambda step: noise(step + 1)).cpu().numpy()


def _checked_error(flow: Flow, batch: Batch, options: Options, half_precision: bool) -> float:
    batch = Batch(np.ascontiguousarray(batch.conditions[:, :_CHECKED_ROWS]), _CHECKED_DRAWS, batch.keys)
    expected = np.empty((len(batch.keys), batch.rows, batch.draws, flow.targets), np.float32)
    make_sampler(flow, Options(backend="torch"), False).draw(batch, expected)
    sampler = make_sampler(flow, options, half_precision)
    sampler.draw(batch, drawn := np.full_like(expected, np.nan, order="C"))
    error = float(np.abs(drawn - expected).mean() / expected.std(axis=2).mean())
    if not error < (_FLOAT32_LIMIT if sampler.path.endswith("float32") else _REDUCED_LIMIT):
        raise FollmerError(
            f"{sampler.path} disagrees with the plain torch loop by {error:.2g} standard deviations, "
            "so nothing was timed"
        )
    return error
