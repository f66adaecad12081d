"""One cell, in a process of its own and on one thread. It prints its figures as JSON."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.speed.matrix.cells import SHAPES, Cell, stored

_SECONDS = 0.5  # of repeats, at least
_ONCE = 3.0  # a call this long is not repeated, since starting up is a small part of it


def python_call(cell: Cell, folder: Path, X: np.ndarray, y: np.ndarray) -> Callable[[], object]:
    import follmer

    if cell.feature in ("fit", "bootstrap"):
        fresh = follmer.FollmerRegressor(hidden=(SHAPES[cell.model].width,) * 2, random_state=0, threads=1)
        if cell.feature == "fit":
            return lambda: fresh.fit(X, y)
        return lambda: follmer.DeepBootstrap(fresh, cell.size).fit(X, y).confidence_interval(X[:1000])
    model = follmer.load(folder / f"{cell.model}.follmer")
    return {
        "sample": lambda: model.sample(X, cell.size, 0, threads=1),
        "predict": lambda: model.predict(X, threads=1),
        "log_prob": lambda: model.log_prob(X, y, threads=1),
        "evaluate": lambda: model.evaluate(X, y, threads=1),
        "distill": lambda: model.distill(X, 0, threads=1, tolerance=0.2),
        "export": lambda: model.export_onnx(folder / "out.onnx"),
    }[cell.feature]


def command_call(cell: Cell, folder: Path) -> Callable[[], object]:
    from follmer.cli import main

    model, rows = folder / f"{cell.model}.follmer", stored(folder, cell.model, cell.rows, ".parquet")
    learning = [rows, "--target", "y0", "--seed", 0]
    arguments = {
        "sample": [model, rows, "-n", cell.size, "-o", folder / "out.npy"],
        "predict": [model, rows, "-o", folder / "out.parquet"],
        "evaluate": [model, rows, "--json"],
        "fit": [*learning, "-o", folder / "out.follmer"],
        "bootstrap": [*learning, "--at", rows, "--replicates", cell.size, "-o", folder / "out.parquet"],
        "distill": [model, rows, "--seed", 0, "--tolerance", 0.2, "-o", folder / "out.follmer"],
        "export": [model, "-o", folder / "out.onnx"],
    }[cell.feature]
    line = list(
        map(str, [cell.feature, *arguments, "--quiet", *["--threads", 1] * (cell.feature != "export")])
    )

    def call() -> None:
        assert main(line) == 0

    return call


def onnx_call(cell: Cell, folder: Path, X: np.ndarray) -> Callable[[], object]:
    """One row goes straight to the session, with noise made beforehand. More go through in chunks."""
    from follmer.export.runtime import OnnxSampler

    graph = OnnxSampler(folder / f"{cell.model}.onnx", threads=1)
    if cell.rows > 1:
        return lambda: graph.sample(X, cell.size, 0)
    noise = np.random.default_rng(0).standard_normal((1, cell.size, graph.targets), np.float32)
    feed = {"features": X.astype(np.float64), "noise": noise}
    return lambda: graph.session.run(None, feed)


def fastest(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS or (len(times) < 3 and sum(times) < _ONCE):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(cell: Cell, folder: Path, started: float) -> dict[str, float]:
    if cell.interface == "command":
        call = command_call(cell, folder)
    else:
        reading = time.time()
        X, y = (np.load(stored(folder, cell.model, cell.rows, f".{part}.npy")) for part in "Xy")
        started += time.time() - reading  # the caller has these already
        call = onnx_call(cell, folder, X) if cell.interface == "ONNX" else python_call(cell, folder, X, y)
    first = time.time()
    call()
    end = time.time()
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    warm = fastest(call) if end - first < _ONCE else end - first
    return {"cold": end - started, "warm": warm, "megabytes": peak}


if __name__ == "__main__":
    print(json.dumps(measure(Cell(**json.loads(sys.argv[1])), Path(sys.argv[2]), float(sys.argv[3]))))
