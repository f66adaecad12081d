import timeit

import pytest
import torch

from bench.speed.kernels.launch import save_record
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
        stats = benchmark.stats.stats
        save_record(facts | {"seconds": stats.min, "median": stats.median, "rounds": rounds})

    return time
