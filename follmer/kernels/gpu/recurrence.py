"""One solver step, as every kernel here runs it.

Kernels are compiled without automatic contraction and spell out each fused multiply-add, so that a
trajectory's rounding cannot depend on its place in a tile.
"""

import triton
import triton.language as tl

from follmer.kernels import sampling_spec

ROW_LENGTH = tl.constexpr(len(sampling_spec.TABLE_COLUMNS))
NOISE_COLUMN = tl.constexpr(sampling_spec.NOISE_COLUMN)


@triton.jit
def advance(z: tl.tensor, m: tl.tensor, u: tl.tensor, table_row: tl.tensor) -> tl.tuple:
    """The next `z` and `m`, before any noise."""
    a, b, c = tl.load(table_row + 2), tl.load(table_row + 3), tl.load(table_row + 4)
    p, q = tl.load(table_row + 6), tl.load(table_row + 7)
    return tl.fma(b, u, tl.fma(c, m, a * z)), tl.fma(q, u, p * z)


@triton.jit
def diffuse(z: tl.tensor, noise: tl.tensor, table_row: tl.tensor) -> tl.tensor:
    return tl.fma(tl.load(table_row + NOISE_COLUMN), noise, z)
