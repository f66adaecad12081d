"""Timing one job on several back ends, after checking that their answers agree."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from follmer.engine.selfcheck import TOLERANCE
from follmer.errors import FollmerError

SECONDS = 0.5  # of timed runs, for each thing timed
_COMPARED = 1 << 16


def best_seconds(run: Callable[[], object]) -> float:
    best = math.inf
    runs = 0
    deadline = time.perf_counter() + SECONDS
    while runs < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        best = min(best, time.perf_counter() - start)
        runs = runs + 1
    return best


def compare_backends(
    name: str, job: Callable[[str], Any], work: int, backends: list[str]
) -> Iterator[dict[str, Any]]:
    """A record for each back end, against the first. `job` returns a finished array or tensor."""
    for place, backend in enumerate(backends):
        start = time.perf_counter()
        answer = job(backend).reshape(-1)
        first_seconds = time.perf_counter() - start
        values = np.array(answer[:: len(answer) // _COMPARED | 1].tolist())
        del answer
        if not place:
            expected = values
        error = float(np.abs(values - expected).mean() / (expected.std() or 1))
        if not error < TOLERANCE:
            raise FollmerError(
                f"{name}: {backend} disagrees with {backends[0]} by {error:.2g} standard deviations"
            )
        seconds = best_seconds(partial(job, backend))
        if not place:
            baseline = seconds
        yield {
            "job": name,
            "backend": backend,
            "first_seconds": first_seconds,
            "seconds": seconds,
            "per_second": work / seconds,
            "speed_up": baseline / seconds,
            "error": error,
        }
