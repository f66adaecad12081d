"""One solver step and the output transform, as every kernel here runs them.

Kernels are compiled without automatic contraction and spell out each fused multiply-add, so that a
trajectory's rounding cannot depend on its place in a tile.
"""

import numpy as np
import triton
import triton.language as tl

from follmer.kernels import sampling_spec

ROW_LENGTH = tl.constexpr(len(sampling_spec.TABLE_COLUMNS))
NOISE_COLUMN = tl.constexpr(sampling_spec.NOISE_COLUMN)
TAIL_REACH = tl.constexpr(sampling_spec.TAIL_REACH)


def transform_rows(transform: sampling_spec.Transform) -> np.ndarray:
    """What `respond` reads, (3 + 2·slots, targets): whole, lower, upper, then each slot's atom and gap."""
    masses = (row for pair in zip(transform.atoms.T, transform.gaps.T, strict=True) for row in pair)
    return np.array([transform.whole, transform.lower, transform.upper, *masses], np.float64)


@triton.jit
def advance(z: tl.tensor, m: tl.tensor, u: tl.tensor, table_row: tl.tensor) -> tl.tuple:
    """The next `z` and `m`, before any noise."""
    a, b, c = tl.load(table_row + 2), tl.load(table_row + 3), tl.load(table_row + 4)
    p, q = tl.load(table_row + 6), tl.load(table_row + 7)
    return tl.fma(b, u, tl.fma(c, m, a * z)), tl.fma(q, u, p * z)


@triton.jit
def diffuse(z: tl.tensor, noise: tl.tensor, table_row: tl.tensor) -> tl.tensor:
    return tl.fma(tl.load(table_row + NOISE_COLUMN), noise, z)


@triton.jit
def clip(value: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    """Keeps a NaN, which the card's minimum and maximum would turn into a plausible bound."""
    return tl.where(value < lower, lower, tl.where(value > upper, upper, value))


@triton.jit
def respond(
    z: tl.tensor,
    location: tl.tensor,
    scale: tl.tensor,
    tail: tl.tensor,
    transform: tl.tensor,
    TARGETS: tl.constexpr,
    ATOMS: tl.constexpr,
) -> tl.tensor:
    """The float64 response. `transform` points at each element's own column of `transform_rows`."""
    stretch = tl.exp(clip(tl.abs(z) - tail, 0.0, TAIL_REACH)) - 1.0
    y = location + scale * (clip(z, -tail, tail) + tl.where(z < 0, -stretch, stretch)).to(tl.float64)
    for slot in tl.static_range(ATOMS):
        atom = tl.load(transform + (3 + 2 * slot) * TARGETS)
        lowered = y - tl.load(transform + (4 + 2 * slot) * TARGETS)
        y = tl.where(y >= atom, clip(lowered, atom, y), y)
    y = tl.where(tl.load(transform) > 0, tl.floor(y + 0.5), y)
    return clip(y, tl.load(transform + TARGETS), tl.load(transform + 2 * TARGETS))
