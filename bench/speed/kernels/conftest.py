import json
import os
import timeit

import pytest
import torch

from bench.speed.kernels.suite import SUITE

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 50


@pytest.fixture(autouse=True)
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def measure(benchmark):
    """Time a function that has been checked, and record it with the facts that its table needs."""

    def time(run, **facts):
        first = timeit.timeit(run, number=1)
        rounds = min(max(round(SUITE.seconds / first), _FEWEST_ROUNDS), _MOST_ROUNDS)
        benchmark.extra_info.update(facts)
        benchmark.pedantic(run, rounds=rounds)
        # Written at once, so that a run that is cut short keeps what it measured.
        if records := os.environ.get("FOLLMER_BENCH_RECORDS"):
            stats = benchmark.stats.stats
            record = facts | {"seconds": stats.min, "median": stats.median, "rounds": rounds}
            with open(records, "a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)

    return time
