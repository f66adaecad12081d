"""One cell, in a process of its own and on one thread. It prints its figures as JSON."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.matrix.cells import SHAPES, Cell, stored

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


def floor_seconds(cell: Cell, folder: Path) -> float:
    """What a command's files or an export's check must cost, by the libraries' own calls."""
    if cell.feature == "export":
        from follmer.export.runtime import open_session

        return fastest(lambda: open_session(folder / "out.onnx", "cpu", 1))
    if cell.interface != "command" or cell.feature != "sample":
        return 0.0
    import pyarrow.parquet as pq

    draws = np.load(folder / "out.npy")
    return fastest(
        lambda: (
            pq.read_table(stored(folder, cell.model, cell.rows, ".parquet")),
            np.save(folder / "out.npy", draws),
        )
    )


def fastest(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS or (len(times) < 3 and sum(times) < _ONCE):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


class KernelClock:
    """Adds up the time spent inside compiled kernels."""

    def __init__(self) -> None:
        from follmer.kernels.cpu.compiled import Kernel

        self.seconds, self.kernel, self.untimed = 0.0, Kernel, Kernel.__call__

        def timed(*arguments: object) -> None:
            start = time.perf_counter()
            self.untimed(*arguments)
            self.seconds += time.perf_counter() - start

        Kernel.__call__ = timed

    def stop(self) -> float:
        self.kernel.__call__ = self.untimed
        return self.seconds


def measure(cell: Cell, folder: Path, started: float) -> dict[str, float]:
    if cell.interface == "command":
        call = command_call(cell, folder)
    else:
        reading = time.time()
        X, y = (np.load(stored(folder, cell.model, cell.rows, f".{part}.npy")) for part in "Xy")
        started += time.time() - reading  # the caller has these already
        call = onnx_call(cell, folder, X) if cell.interface == "ONNX" else python_call(cell, folder, X, y)
    clock, first = None if cell.interface == "ONNX" else KernelClock(), time.time()
    call()
    end, kernels = time.time(), clock.stop() if clock else 0.0
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    warm = end - first
    if warm < _ONCE:
        warm = fastest(call)
        if clock:
            clock = KernelClock()
            call()
            kernels = clock.stop()
    floor = floor_seconds(cell, folder)
    return {
        "cold": end - started,
        "warm": warm,
        "megabytes": peak,
        "kernels": min(kernels, warm),
        "floor": floor,
    }


if __name__ == "__main__":
    given, folder, started = Cell(**json.loads(sys.argv[1])), Path(sys.argv[2]), float(sys.argv[3])
    if given.interface == "torch":
        from bench.matrix.torch_peer import measure_peers

        found = measure_peers(given.model, folder)
    else:
        found = measure(given, folder, started)
    print(json.dumps(found))
