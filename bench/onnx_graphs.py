"""Exported graphs: their error against the engine, and their speed against two peers.

python -m bench.onnx_graphs DATA_FOLDER [--threads N] [--errors-only]

The peers are a host loop over torch's own export of the networks, and engression, if it is installed.
"""

import argparse
import importlib.util
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from bench.machine import save_result
from bench.problems import uci_split
from bench.timing import fastest
from follmer.engine.location import location_and_scale
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.engine.solvers import SOLVERS, solver_table
from follmer.export.runtime import OnnxSampler, import_onnxruntime
from follmer.export.write import export_onnx
from follmer.kernels.reference import forward
from follmer.kernels.sampling_spec import Network
from follmer.tables.training import prepare
from follmer.train.distill import distill
from follmer.train.fit import fit_model
from follmer.train.settings import Settings

STEPS = 16
SIZES = ((1, 1), (1, 100), (1, 1000), (200, 1000), (20_000, 1))  # rows and draws
_HOST_CHUNKS = (512, 2048, 8192)  # trajectories; the host loop is credited with the best


def errors(path: Path) -> dict[str, float]:
    """The largest error of each graph, in conditional standard deviations, over solvers and sizes."""
    rng = np.random.default_rng(0)
    x, shop = rng.normal(size=3000), rng.choice(["north", "south", "west"], 3000)
    X = pd.DataFrame({"offset": 1e9 + x, "shop": shop})
    data = prepare(X[:2000], (3 * x + 5 * (shop == "north") + rng.gamma(2, size=3000))[:2000])
    teacher = fit_model(data, Settings(threads=1), 0)
    cases = [(teacher, {"solver": solver, "steps": STEPS}) for solver in SOLVERS]
    worst: dict[str, float] = {}
    for model, solver in [*cases, (distill(teacher, None, 0, threads=1), {})]:
        for rows in (1, 1000):
            unrolled = {"form": "unrolled", "rows": rows, "draws": 100}
            for name, form in {"sampler": {}, "unrolled": unrolled, "step": {"graph": "step"}}.items():
                export_onnx(model, path, **solver, **form)
                graph = OnnxSampler(path, threads=1)
                noise = rng.standard_normal((1 + graph.noisy_steps, rows, 100, 1), np.float32)
                given = {"noise": noise[0], "step_noise": noise[1:] if graph.noisy_steps else None}
                options = Options(precision="float32", threads=1, **solver)
                wanted = sample(model, data.encoder.encode(X[-rows:]), 100, 0, options, **given)[0]
                gaps = np.abs(graph.sample(X[-rows:], **given) - wanted) / wanted.std(axis=1, keepdims=True)
                key = f"{name}, {model.kind}"
                worst[key] = max(worst.get(key, 0), float(gaps.max()))
    return worst


def _sequential(network: Network) -> torch.nn.Module:
    layers = []
    for weight, bias in zip(network.weights, network.biases, strict=True):
        layer = torch.nn.Linear(*weight[0].shape)
        layer.load_state_dict({"weight": torch.tensor(weight[0].T), "bias": torch.tensor(bias[0])})
        layers += [layer, torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1])


class _Summary(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        stack = model.location_scale
        self.weights, self.biases = ([*map(torch.tensor, part)] for part in vars(stack.network).values())
        self.ramps = [*map(torch.tensor, vars(stack.ramps).values())]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        columns, low, high, centre = self.ramps
        if len(columns):
            x = torch.cat([x, ((x[:, columns] - low) / (high - low)).clamp(0, 1) - centre], 1)
        x = x.expand(len(self.weights[0]), -1, -1)
        return forward(self.weights, self.biases, x, torch.nn.functional.silu).mean(0)


def _torch_export(module: torch.nn.Module, width: int, path: Path, threads: int) -> Callable:
    ort, axes = import_onnxruntime(), {"x": {0: "rows"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, torch.zeros(2, width), path, input_names=["x"], dynamic_axes=axes, dynamo=False
        )
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def host_loop(model: Model, path: Path, threads: int) -> Callable:
    """The whole job around torch's exports, for one continuous target, with buffers reused between steps."""
    stack, response, table = model.location_scale, model.response, solver_table("multistep", STEPS).tolist()
    field = _torch_export(_sequential(model.field), model.field.inputs, path, threads)
    summarise = _torch_export(_Summary(model), model.encoder.width, path, threads)
    transform, rng = response.transform, np.random.default_rng(0)

    def run(X: np.ndarray, draws: int, chunk: int, noise: np.ndarray | None = None) -> np.ndarray:
        out, size = np.empty((len(X), draws)), max(1, chunk // draws)
        for start in range(0, len(X), size):
            rows = slice(start, start + size)
            features = model.encoder.encode(X[rows])
            summary = summarise(features)
            inputs = np.empty((len(features) * draws, model.field.inputs), np.float32)
            inputs[:, 3:] = stack.finish(features, summary[None], model.response)[0][0].repeat(draws, axis=0)
            z = rng.standard_normal(len(inputs), np.float32) if noise is None else noise[rows].ravel()
            m = 0.0
            for t, sigma, _, b, c, *_ in table:
                inputs[:, 0], inputs[:, 1], inputs[:, 2] = z, t, sigma
                u = field(inputs)[:, 0]
                z, m = z + b * u + c * m, u
            core = z.clip(-transform.tail, transform.tail)
            residual = (core + np.sign(z) * np.expm1(np.abs(z - core))).reshape(-1, draws)
            location, scale = location_and_scale(summary, stack.reach)
            out[rows] = response.offset + response.unit * (location + scale * residual)
        return out.clip(transform.lower, transform.upper)

    return run


def engression_sampler(X: np.ndarray, y: np.ndarray) -> Callable | None:
    """Its default network. Speed does not depend on the weights, so the fit is short."""
    if not importlib.util.find_spec("engression"):
        return None
    from engression import engression

    fitted = engression(
        torch.tensor(X).float(), torch.tensor(y[:, None]).float(), num_epochs=2, verbose=False
    )

    def run(X: np.ndarray, draws: int) -> None:
        for rows in torch.tensor(X).float().split(max(1, 2048 // draws)):  # in cache, it is faster
            fitted.sample(rows, sample_size=draws)

    return run


def speeds(folder: str, path: Path, threads: int) -> dict[str, Any]:
    """Seconds a call, from raw rows to responses, with the noise drawn inside."""
    torch.set_num_threads(threads)
    X, y, X_test, _ = uci_split(folder, "power")
    teacher = fit_model(prepare(X, y), Settings(threads=threads), 0)
    generator = distill(teacher, None, 0, threads=threads)
    export_onnx(teacher, path, solver="multistep", steps=STEPS)
    ours = OnnxSampler(path, threads=threads)
    export_onnx(generator, path)
    one_step = OnnxSampler(path, threads=threads)
    host, peer = host_loop(teacher, path, threads), engression_sampler(X, y)

    noise = np.random.default_rng(0).standard_normal((20, 100, 1), np.float32)
    wanted = ours.sample(X_test[:20], noise=noise)[..., 0]
    assert (np.abs(host(X_test[:20], 100, 512, noise) - wanted) < 1e-3 * wanted.std(1, keepdims=True)).all()

    result: dict[str, Any] = {"field": teacher.field.hidden, "generator": generator.field.hidden}
    rng = np.random.default_rng(0)
    for rows, draws in SIZES:
        given = np.resize(X_test, (rows, X.shape[1]))
        runs = {f"host {chunk}": partial(host, given, draws, chunk * threads) for chunk in _HOST_CHUNKS}
        runs["sampler"] = partial(ours.sample, given, draws, rng)
        runs["generator"] = partial(one_step.sample, given, draws, rng)
        if peer:
            runs["engression"] = partial(peer, given, draws)
        times = fastest(runs, rounds=4, repeats=20 if rows == 1 else 1)
        times["host loop"] = min(times.pop(f"host {chunk}") for chunk in _HOST_CHUNKS)
        times["host loop / sampler"] = times["host loop"] / times["sampler"]
        if peer:
            times["engression / generator"] = times["engression"] / times["generator"]
        result[f"{rows} × {draws}"] = times
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--errors-only", action="store_true", help="print the errors, and save nothing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "graph.onnx")
        result = {"onnxruntime": import_onnxruntime().__version__, "errors": errors(path)}
        if not arguments.errors_only:
            result |= speeds(arguments.folder, path, arguments.threads)
            save_result(f"onnx_graphs_{arguments.threads}", result)
    for name, figures in result.items():
        print(
            name,
            {key: f"{value:.3g}" for key, value in figures.items()} if isinstance(figures, dict) else figures,
        )


if __name__ == "__main__":
    main()
