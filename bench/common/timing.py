"""What the benchmarks that run outside pytest share."""

import math
import time
import timeit
from collections.abc import Callable
from typing import Any


def best_seconds(call: Callable[[], object], repeats: int = 3, number: int = 1) -> float:
    return min(timeit.repeat(call, number=number, repeat=repeats)) / number


def fastest(runs: dict[str, Callable[[], Any]], rounds: int = 5, repeats: int = 1) -> dict[str, float]:
    """Each one's least time in seconds. They take turns, so that a busy spell hits all alike."""
    times = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            for _ in range(repeats):
                start = time.perf_counter()
                run()
                times[name] = min(times[name], time.perf_counter() - start)
    return times
