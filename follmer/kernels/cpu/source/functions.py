"""Elementary functions and Philox noise on blocks, each good to a few float32 roundings."""

import math

from follmer.kernels import law_spec, noise
from follmer.kernels.cpu.source.lanes import (
    Block,
    absolute,
    add_words,
    bits,
    copysign,
    fma,
    from_bits,
    from_signed,
    inlined,
    maximum,
    minimum,
    multiply_wide,
    splat,
    sqrt,
)

# Adding this to a small float32 rounds it to a whole number, which then stands in the low bits.
_ROUNDER = 1.5 * 2**23
_LOG_2 = math.log(2)
_LOG_2_HEAD = 355 / 512  # few bits, so that its product with an exponent is exact
_ROOT_HALF_BITS = 0x3F3504F3
_ONE_BITS = 0x3F800000

# Taylor coefficients, highest power first.
_EXP = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
_ATANH = tuple(2 / power for power in range(9, 0, -2))
_LONG_ATANH = tuple(2 / power for power in range(11, 0, -2))
_SIN = tuple((-1) ** (power // 2) / math.factorial(power) for power in range(11, 0, -2))
# Abramowitz and Stegun, formula 7.1.26.
_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_ERF_SCALE = 0.3275911


@inlined
def polynomial(coefficients: tuple[float, ...], x: Block) -> Block:
    value = splat(coefficients[0])
    for index in range(1, len(coefficients)):
        value = fma(value, x, coefficients[index])
    return value


@inlined
def clip(x: Block, low: Block, high: Block) -> Block:
    return minimum(high, maximum(low, x))


@inlined
def exp(x: Block) -> Block:
    # The limit keeps results, and products of a few of them, clear of the slow subnormal range.
    return _exp(clip(x, -40.0, 40.0))


@inlined
def exp_of_negative(x: Block) -> Block:
    """`exp(−x)`, for `x` from 0 to 87."""
    return _exp(0.0 - x)


@inlined
def _exp(x: Block) -> Block:
    shifted = fma(x, 1 / _LOG_2, _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = fma(exponent, _LOG_2_HEAD - _LOG_2, fma(exponent, -_LOG_2_HEAD, x))
    return polynomial(_EXP, rest) * from_bits(add_words(bits(shifted) << 23, _ONE_BITS))


@inlined
def log(x: Block) -> Block:
    """For positive `x`, split as a power of two times a mantissa between √½ and √2."""
    moved = add_words(bits(x), _ONE_BITS - _ROOT_HALF_BITS)
    mantissa = from_bits(add_words(moved & 0x7FFFFF, _ROOT_HALF_BITS))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return fma(from_signed(moved >> 23) - 127.0, _LOG_2, ratio * polynomial(_ATANH, ratio * ratio))


@inlined
def log_1p(x: Block) -> Block:
    """For `x` from 0 to 1."""
    ratio = x / (x + 2.0)
    near = maximum(ratio, 1e-6)  # its square must not be subnormal
    return ratio * polynomial(_LONG_ATANH, near * near)


@inlined
def normal_tail(x: Block) -> Block:
    """`Φ(−x)` for `x` ≥ 0, to a relative 1e-5 or better."""
    t = 1.0 / fma(x, law_spec.TAIL_RATE, 1.0)
    return t * _exp(maximum(fma(x * x, -0.5, polynomial(law_spec.TAIL_P, t)), -80.0))


@inlined
def normal_quantile(under: Block, over: Block) -> Block:
    """`Φ⁻¹(u)`, from `u` and `1 − u`."""
    s = sqrt(log(maximum(minimum(under, over), law_spec.LEAST_CHANCE)) * -2.0)
    size = s - polynomial(law_spec.QUANTILE_P, s) / polynomial(law_spec.QUANTILE_Q, s)
    return copysign(size, under - over)


@inlined
def sin_cos(angle: Block) -> tuple[Block, Block]:
    """For angles in [−π, π]."""
    co_angle = math.pi / 2 - absolute(angle)
    folded = copysign(minimum(absolute(angle), math.pi - absolute(angle)), angle)
    return folded * polynomial(_SIN, folded * folded), co_angle * polynomial(_SIN, co_angle * co_angle)


@inlined
def gaussian(x: Block) -> tuple[Block, Block]:
    """`2Φ(x) − 1` and `φ(x)`."""
    bell = exp(x * x * -0.5)
    tail = polynomial(_ERF, 1.0 / fma(absolute(x), _ERF_SCALE / math.sqrt(2), 1.0)) * bell
    return copysign(1.0 - tail, x), bell * (1 / math.sqrt(2 * math.pi))


@inlined
def philox(key: int, c0: Block, c1: Block, c2: Block, c3: Block) -> tuple[Block, Block, Block, Block]:
    left, right = noise.MULTIPLIERS
    for turn in range(noise.ROUNDS):
        k0, k1 = key + turn * noise.KEY_STEPS[0], (key >> 32) + turn * noise.KEY_STEPS[1]
        (high_0, low_0), (high_2, low_2) = multiply_wide(c0, left), multiply_wide(c2, right)
        c0, c1, c2, c3 = high_2 ^ c1 ^ k0, low_2, high_0 ^ c3 ^ k1, low_0
    return c0, c1, c2, c3


@inlined
def uniform(word: Block) -> Block:
    return fma(from_signed(word >> 1), 2.0**-31, 2.0**-32)


@inlined
def box_muller(radial: Block, angular: Block) -> tuple[Block, Block]:
    radius = sqrt(log(uniform(radial)) * -2.0)
    sine, cosine = sin_cos(from_signed(angular) * (math.pi * 2.0**-31))
    return radius * cosine, radius * sine
