"""Whole jobs through the public API: the GPU against the CPU back end on every core."""

import sys
import time
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bench.speed.kernels.launch import save_record
from bench.speed.kernels.suite import SUITE
from follmer import DeepBootstrap, FollmerRegressor
from follmer.cli.bench_jobs import compare_backends

DRY = SUITE.device == "cpu"
FIT = {"random_state": 0, "max_steps": 50 if DRY else None}
DRAWS, SCENARIOS, REPLICATES = (8, 8, 2) if DRY else (1000, 10_000, 200)


def table(rows: int, targets: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Ten features, and skewed responses that share a part of their noise."""
    rng = np.random.default_rng(rows)
    X = rng.uniform(-2, 2, (rows, 10))
    noise = rng.gamma(1 + X[:, :1] ** 2, size=(rows, 1)) + 0.3 * rng.normal(size=(rows, targets))
    y = np.sin(2 * X[:, 1 : 1 + targets]) + (1 + 0.3 * X[:, 4:5]) * noise
    return X, y if targets > 1 else y[:, 0]


TRAINING_ROWS = 200 if DRY else 2000


@cache
def fitted(targets: int) -> FollmerRegressor:
    return FollmerRegressor(backend="cpu", **FIT).fit(*table(TRAINING_ROWS, targets))


def race(
    job: str,
    rows: int,
    each: int,
    unit: str,
    run: Callable[[np.ndarray, str], Any],
    least_rate: float | None = None,
    least_gain: float | None = None,
) -> None:
    """`each` is the units of work in one row."""
    X = table(4 if DRY else rows)[0]
    for record in compare_backends(job, lambda backend: run(X, backend), len(X) * each, ["cpu", "triton"]):
        save(record | {"unit": unit}, least_rate, least_gain)


def save(record: dict[str, Any], least_rate: float | None, least_gain: float | None) -> None:
    aims = {"least_rate": least_rate, "least_gain": least_gain}
    save_record({"table": "jobs", **record, **(dict.fromkeys(aims) if record["backend"] == "cpu" else aims)})


def one_target() -> None:
    model = fitted(1)

    def left_there(X: np.ndarray, backend: str) -> Any:
        device = "cuda" if backend == "triton" else None
        return model.sample(X, DRAWS, 0, dtype="float32", backend=backend, device=device)

    race("one target, float32, left on the GPU", 10**6, DRAWS, "draws", left_there, least_rate=1e11)
    race("one target, float64", 200_000, DRAWS, "draws", lambda X, on: model.sample(X, DRAWS, 0, backend=on))
    levels = [0.05, 0.5, 0.95]
    race("quantiles", 10**6, 1, "rows", lambda X, on: model.predict_quantiles(X, levels, backend=on))


def totals() -> None:
    model = fitted(1)

    def run(X: np.ndarray, backend: str) -> np.ndarray:
        return model.totals(X, SCENARIOS, 0, backend=backend).draws

    race("totals", 10**6, SCENARIOS, "row-scenarios", run, least_rate=1e11, least_gain=10)


def several_targets() -> None:
    model = fitted(3)

    def run(X: np.ndarray, backend: str) -> np.ndarray:
        return model.sample(X, DRAWS, 0, dtype="float32", backend=backend)

    race("three targets, float32", 20_000, DRAWS, "draws", run, least_gain=10)


def bootstrap() -> None:
    """Fits are timed once, and differ by more than rounding. The error is that of the predicted mean."""
    X, y = table(TRAINING_ROWS)
    seconds, means = {}, {}
    for backend in ("triton", "cpu"):
        start = time.perf_counter()
        boot = DeepBootstrap(
            FollmerRegressor(backend=backend, **FIT), n_replicates=REPLICATES, random_state=0
        ).fit(X, y)
        seconds[backend] = time.perf_counter() - start
        means[backend] = boot.predict(X[:20], backend="cpu")
        print(f"bootstrap, {backend}: {seconds[backend]:.1f} s", flush=True)
    for backend, taken in seconds.items():
        record = {
            "job": f"fitting {REPLICATES} replicates",
            "backend": backend,
            "unit": "replicates",
            "first_seconds": taken,
            "seconds": taken,
            "per_second": REPLICATES / taken,
            "speed_up": seconds["cpu"] / taken,
            "error": float(np.abs(means[backend] - means["cpu"]).mean() / y.std()),
        }
        save(record, None, 10)


def main() -> int:
    failures = 0
    for job in (one_target, totals, several_targets, bootstrap):
        try:
            job()
        except Exception:  # the jobs after it are still worth their figures
            traceback.print_exc()
            failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())
