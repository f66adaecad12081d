"""One core's float32 multiply-add peak, from a loop that touches no memory."""

from collections.abc import Callable

import numba
import numpy as np

from follmer.kernels.cpu.chip import LANES, TILE
from follmer.kernels.cpu.source.lanes import fma, splat, total

_ITERATIONS = 1 << 20
PEAK_FLOPS = 2 * _ITERATIONS * TILE * LANES


@numba.njit
def _multiply_add(one: np.float32, iterations: int) -> float:
    """Each sum is a factor of its own next value, so the compiler can neither hoist nor merge them."""
    s0, s1, s2, s3 = splat(0.0), splat(1.0), splat(2.0), splat(3.0)
    for _ in range(iterations):
        s0, s1, s2, s3 = fma(s0, one, one), fma(s1, one, one), fma(s2, one, one), fma(s3, one, one)
    return total(s0 + s1 + s2 + s3 - 6.0)


def peak_loop() -> Callable[[], float]:
    """A function that does `PEAK_FLOPS`, as its exact count confirms."""
    assert _multiply_add(np.float32(1), _ITERATIONS) == PEAK_FLOPS / 2
    return lambda: _multiply_add(np.float32(1), _ITERATIONS)
