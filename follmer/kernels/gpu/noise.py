"""The noise of `follmer.kernels.noise`, made inside a kernel."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
RADIANS_PER_WORD = tl.constexpr(math.pi * 2.0**-31)


@triton.jit
def uniform(word: tl.tensor) -> tl.tensor:
    return (word >> 1).to(tl.float32) * 2.0**-31 + 2.0**-32


@triton.jit
def box_muller(radial: tl.tensor, angular: tl.tensor) -> tl.tuple:
    # The logarithm is the exact one: the fast one errs by 4e-7 near 1, which the root makes 1e-3.
    radius = tl.sqrt(-2.0 * tl.log(uniform(radial)))
    angle = angular.to(tl.int32, bitcast=True).to(tl.float32) * RADIANS_PER_WORD
    if INTERPRETED:
        cosine, sine = tl.cos(angle), tl.sin(angle)
    else:
        # One instruction each, good to 5e-7 on [−π, π]. The general ones need local memory.
        cosine, sine = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    return radius * cosine, radius * sine


@triton.jit
def four_normals(key: tl.tensor, row: tl.tensor, draw: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Slots `4·group` to `4·group + 3` of a global `row` (int64) and `draw`. Arguments broadcast.

    `key` is a pointer: a key read once would keep its twenty round keys in registers through every step.
    """
    # Counters of 64 bits would silently select another generator.
    low, high = row.to(tl.uint32), (row >> 32).to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(tl.load(key), low, high, draw.to(tl.uint32), group.to(tl.uint32))
    n0, n1 = box_muller(w0, w1)
    n2, n3 = box_muller(w2, w3)
    return n0, n1, n2, n3


@triton.jit
def noise_window(
    key: tl.tensor, row: tl.tensor, draw: tl.tensor, first_group: tl.tensor, SLOTS: tl.constexpr
) -> tl.tensor:
    """(trajectories, SLOTS) normals from slot `4·first_group` on. `row` and `draw` are columns."""
    n0, n1, n2, n3 = four_normals(key, row, draw, first_group + tl.arange(0, SLOTS // 4)[None, :])
    return tl.reshape(tl.join(tl.join(n0, n2), tl.join(n1, n3)), (row.shape[0], SLOTS))
