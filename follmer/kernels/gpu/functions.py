"""Elementwise functions that Triton lacks, written out so that its interpreter runs what a GPU does."""

import triton
import triton.language as tl

from follmer.kernels import law_spec

QUANTILE_P = tl.constexpr(law_spec.QUANTILE_P)
QUANTILE_Q = tl.constexpr(law_spec.QUANTILE_Q)
LEAST_CHANCE = tl.constexpr(law_spec.LEAST_CHANCE)
TAIL_P = tl.constexpr(law_spec.TAIL_P)
TAIL_RATE = tl.constexpr(law_spec.TAIL_RATE)
# Taylor coefficients, highest power first.
ATANH = tl.constexpr(tuple(2 / power for power in range(13, 0, -2)))
DECAY = tl.constexpr((1 / 120, -1 / 24, 1 / 6, -1 / 2, 1.0))


@triton.jit
def clip(value: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    """Keeps a NaN, which the card's minimum and maximum would turn into a plausible bound."""
    return tl.where(value < lower, lower, tl.where(value > upper, upper, value))


@triton.jit
def polynomial(COEFFICIENTS: tl.constexpr, x: tl.tensor) -> tl.tensor:
    total = tl.full(x.shape, COEFFICIENTS[0], x.dtype)
    for power in tl.static_range(1, len(COEFFICIENTS.value)):
        total = tl.fma(total, x, tl.full(x.shape, COEFFICIENTS[power], x.dtype))
    return total


@triton.jit
def softplus_excess(x: tl.tensor) -> tl.tensor:
    """`ln(1 + exp(−|x|))`, to float32's relative accuracy however small it is."""
    small = tl.exp(-tl.abs(x))
    ratio = small / (small + 2.0)
    return ratio * polynomial(ATANH, ratio * ratio)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x) + softplus_excess(x)


@triton.jit
def event_chance(rate: tl.tensor) -> tl.tensor:
    """`1 − exp(−rate)`."""
    return tl.where(rate < 0.1, rate * polynomial(DECAY, tl.minimum(rate, 1.0)), 1.0 - tl.exp(-rate))


@triton.jit
def normal_cdfs(z: tl.tensor) -> tl.tuple:
    """`Φ(z)` and `Φ(−z)`, in float32."""
    size = clip(tl.abs(z), 0.0, 20.0)
    t = 1.0 / (size * TAIL_RATE + 1.0)
    tail = t * tl.exp(polynomial(TAIL_P, t) - 0.5 * size * size)
    return tl.where(z > 0, 1.0 - tail, tail), tl.where(z > 0, tail, 1.0 - tail)


@triton.jit
def normal_quantile(under: tl.tensor, over: tl.tensor) -> tl.tensor:
    """`Φ⁻¹(u)`, from `u` and `1 − u`, in float32."""
    s = tl.sqrt(-2.0 * tl.log(clip(tl.where(under > over, over, under), LEAST_CHANCE, 0.5)))
    size = s - polynomial(QUANTILE_P, s) / polynomial(QUANTILE_Q, s)
    return tl.where(under < over, -size, size)
