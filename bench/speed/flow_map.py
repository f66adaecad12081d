"""Draws a second for several targets: the flow map, beside its field's solver here and elsewhere.

python -m bench speed flow_map [MODEL ...]

Each MODEL is a saved fit to the sbibm task that its file is named after. Without any, two are fitted. Times
are CPU seconds on one thread. follmer's are for the whole of `sample`. torch is timed on the solver alone,
and ONNX Runtime on the exported graph, each at its best chunk of rows and with the noise ready made.
"""

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import follmer
from bench.common.report import Record, judged, markdown, publish
from bench.common.simulators import SIMULATORS
from follmer.export.runtime import OnnxSampler
from follmer.kernels.reference import integrate
from follmer.kernels.sampling_spec import TIME_INPUTS

ROWS, DRAWS, CHUNKS = 64, 512, (1, 4)
PEERS = ("torch", "torch.compile", "ONNX Runtime")


def rate(*calls: Callable[[], object]) -> float:
    return (
        ROWS
        * DRAWS
        / min(min(timeit.repeat(call, timer=time.process_time, number=1, repeat=4)) for call in calls)
    )


def torch_solver(
    model: follmer.Predictor, X: np.ndarray, noise: np.ndarray, compiled: bool
) -> Callable[[int], None]:
    """The condition's share of the first layer is computed once a row, and the time's joins the bias."""
    fitted = model.model_
    weights, biases = ([torch.tensor(part[0]) for part in parts] for parts in vars(fitted.field).values())
    state, clock, condition = weights[0].split([fitted.targets, TIME_INPUTS, fitted.condition_width])
    conditions = torch.tensor(fitted.conditioner(fitted.encoder.encode(X), fitted.response).conditions[0])

    def evaluate(z: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        hidden = (z @ state).add_(bias).flatten(0, 1)
        for weight, own in zip(weights[1:], biases[1:], strict=True):
            hidden = torch.addmm(own, hidden.relu_(), weight)
        return hidden.view_as(z)

    step = torch.compile(evaluate, dynamic=False, fullgraph=True) if compiled else evaluate

    def field(hoisted: torch.Tensor, z: torch.Tensor, t: float, sigma: float) -> torch.Tensor:
        return step(z, hoisted + torch.tensor([t, sigma]) @ clock)

    @torch.no_grad()
    def solve(chunk: int) -> None:
        hoisted = (conditions @ condition + biases[0])[:, None]
        for own, z in zip(hoisted.split(chunk), torch.from_numpy(noise).split(chunk), strict=True):
            integrate(partial(field, own), fitted.solver.table, z, torch.zeros)

    return solve


def measure(task: str, model: follmer.Predictor) -> Record:
    rng, fitted = np.random.default_rng(1), model.model_
    X, noise = SIMULATORS[task](ROWS, rng)[0], rng.standard_normal((ROWS, DRAWS, fitted.targets), np.float32)
    solver = {"solver": fitted.solver.name, "steps": fitted.solver.steps}
    fine = model.sample(X, noise=noise, solver="midpoint", steps=48, precision="float32", threads=1)
    found: Record = {
        "task": task,
        "evaluations": [len(own.solver.table) for own in (fitted.few_step, fitted)],
    }
    for name, chosen in (("default", {}), ("solver", solver)):
        errors = np.abs(model.sample(X, noise=noise, threads=1, **chosen) - fine).mean(axis=1) / fine.std(
            axis=1
        )
        found[f"{name} error"] = float(errors.mean(axis=0).max())
        found[name] = rate(partial(model.sample, X, DRAWS, 0, threads=1, **chosen))
    for name in PEERS[:2]:
        solve = torch_solver(model, X, noise, name != "torch")
        found[name] = rate(*(partial(solve, chunk) for chunk in CHUNKS))
    with tempfile.TemporaryDirectory() as folder:
        model.export_onnx(path := Path(folder, "solver.onnx"), **solver)
        graph = OnnxSampler(path, threads=1)

    def run(chunk: int) -> None:
        for start in range(0, ROWS, chunk):
            graph.sample(X[start : start + chunk], noise=noise[start : start + chunk])

    found[PEERS[2]] = rate(*(partial(run, chunk) for chunk in CHUNKS))
    print(found, flush=True)
    return found


def row(found: Record) -> Record:
    return {
        "task": found["task"],
        "evaluations, default / solver": " / ".join(map(str, found["evaluations"])),
        "error, default / solver": f"{found['default error']:.2%} / {found['solver error']:.2%}",
        **{name: f"{found[name]:,.0f}" for name in ("default", "solver", *PEERS)},
        "gain on the solver": judged(found["default"] / found["solver"], "{:.1f}×", 3),
        "gain on the best peer": judged(found["default"] / max(found[name] for name in PEERS), "{:.1f}×", 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    torch.set_num_threads(1)
    models = {path.stem: follmer.load(path) for path in parser.parse_args().models} or {
        task: follmer.FollmerRegressor(random_state=0).fit(
            *SIMULATORS[task](30_000, np.random.default_rng(0))
        )
        for task in ("two_moons", "gaussian_linear")
    }
    records = [measure(*pair) for pair in models.items()]
    publish("speed-flow_map", records, markdown("Draws a CPU second, on one thread:", map(row, records)))
