"""The steps of `law_spec.py`, for any kernel that reads rows' laws.

A *curve* is a tuple: the pointers to its values, their count and its reach. A *law* is a tuple of the rules,
the knots, the residuals, and the pointers to its rows' units and stretches. All broadcast against a tile.
"""

import triton
import triton.language as tl

from follmer.kernels import law_spec
from follmer.kernels.gpu.functions import clip, normal_cdfs, normal_quantile, softplus_excess

# A support's `rules` on the GPU begin with these, which spare each thread a division in float64.
DERIVED_RULES = ("hardness", "grid rate", "grid shift", "least float32", "greatest float32")
HARDNESS, GRID_RATE, GRID_SHIFT, LEAST_32, GREATEST_32 = map(tl.constexpr, range(len(DERIVED_RULES)))
FLOOR, CEILING, SOFTNESS, STEP, ORIGIN, DIVISOR, LEAST, GREATEST, _, VALUES, PLATEAUS, LISTS = (
    tl.constexpr(len(DERIVED_RULES) + place) for place in range(len(law_spec.RULES) + 4)
)
UNITS = tl.constexpr(4)  # a row's location, scale and gain, and the share of its variance from extrapolation
LINK_REACH = tl.constexpr(law_spec.LINK_REACH)
PACKED_SLOT = tl.constexpr(law_spec.PACKED_SLOT)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def look_up(curve: tl.tuple, points: tl.tensor) -> tl.tensor:
    values, count, reach = curve
    middle = (count - 1).to(tl.float32) * 0.5
    place = points * (middle / reach) + middle
    cell = tl.floor(tl.minimum(tl.where(place > 0, place, 0.0), 2.0 * middle - 1.0))  # NaN gives cell 0
    pair = values + cell.to(tl.int32)
    left = tl.load(pair)
    return tl.fma(place - cell, tl.load(pair + 1) - left, left)


@triton.jit
def invert(curve: tl.tuple, value: tl.tensor) -> tl.tensor:
    """Where the curve takes this value, by bisection, in float64. Infinities pass through."""
    values, count, reach = curve
    cell = tl.zeros(value.shape, tl.int32)
    cells = count - 1
    while cells > 1:
        half = cells >> 1
        cell += tl.where(tl.load(values + cell + half) <= value, half, 0)
        cells -= half
    left = tl.load(values + cell).to(tl.float64)
    rise = tl.maximum(tl.load(values + cell + 1) - left, 1e-30)
    return (2.0 * (cell + (value - left) / rise) / (count - 1) - 1.0) * reach


@triton.jit
def packed_words(key: tl.tensor, row: tl.tensor, quad: tl.tensor) -> tl.tensor:
    """The words of draws `4·quad` to `4·quad + 3`, along a new last axis. `row` is global and int64."""
    row, quad = tl.broadcast(row, quad)
    slot = tl.full(quad.shape, PACKED_SLOT, tl.uint32)
    w0, w1, w2, w3 = tl.philox(
        tl.load(key), row.to(tl.uint32), (row >> 32).to(tl.uint32), quad.to(tl.uint32), slot
    )
    return tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (quad.shape[0], 4))


@triton.jit
def choose(law: tl.tuple, under: tl.tensor, over: tl.tensor, MASSES: tl.constexpr) -> tl.tuple:
    """Step 1, from `u` and `1 − u`: the body score, and the number of the mass from 1, or 0 for none."""
    stretches = law[4]
    hit = tl.zeros(under.shape, tl.int32)
    left, right = under, over
    if MASSES > 0:
        for mass in range(MASSES):
            chance = tl.load(stretches + 3 * mass + 1)
            rise = under - tl.load(stretches + 3 * mass)
            fall = over - tl.load(stretches + 3 * mass + 2)
            hit = tl.where((rise > 0) & (fall > 0) & (chance > 0), mass + 1, hit)
            left -= clip(rise, 0.0, chance)
            right -= clip(fall, 0.0, chance)
        widening = tl.load(stretches + 3 * MASSES)
        left, right = left * widening, right * widening
    return tl.where(hit > 0, 0.0, normal_quantile(left, right)), hit


@triton.jit
def choose_by_score(law: tl.tuple, score: tl.tensor, MASSES: tl.constexpr) -> tl.tuple:
    """`choose`, from a standard normal."""
    hit = tl.zeros(score.shape, tl.int32)
    if MASSES > 0:
        under, over = normal_cdfs(score)
        score, hit = choose(law, under, over, MASSES)
    return score, hit


@triton.jit
def bend(rules: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """What a soft bound adds at this distance, in units of the softness."""
    return softplus_excess(clip(tl.abs(distance * tl.load(rules + HARDNESS)).to(tl.float32), 0.0, LINK_REACH))


@triton.jit
def link(rules: tl.tensor, latent: tl.tensor) -> tl.tensor:
    floor, ceiling, softness = tl.load(rules + FLOOR), tl.load(rules + CEILING), tl.load(rules + SOFTNESS)
    y = clip(latent, floor, ceiling)
    if (softness > 0) & (floor > -INFINITY):
        y += softness * bend(rules, latent - floor)
    if (softness > 0) & (ceiling < INFINITY):
        y -= softness * bend(rules, latent - ceiling)
    return y


@triton.jit
def settle(rules: tl.tensor, y: tl.tensor, MASSES: tl.constexpr) -> tl.tensor:
    """The plateaus, the grid, the bounds and the list."""
    values = tl.load(rules + VALUES).to(tl.int32)
    plateau = LISTS + MASSES + values
    end = plateau + 2 * tl.load(rules + PLATEAUS).to(tl.int32)
    while plateau < end:
        value = tl.load(rules + plateau)
        y = tl.where(y >= value, clip(y - tl.load(rules + plateau + 1), value, y), y)
        plateau += 2
    step, divisor = tl.load(rules + STEP), tl.load(rules + DIVISOR)
    if step > 0:
        place = tl.floor(y * tl.load(rules + GRID_RATE) + tl.load(rules + GRID_SHIFT))
        y = place * step + tl.load(rules + ORIGIN)
        if divisor != 1:
            y = y / divisor
    y = clip(y, tl.load(rules + LEAST), tl.load(rules + GREATEST))
    if values > 0:
        y = tl.load(rules + LISTS + MASSES + tl.where(y > 0, y, 0.0).to(tl.int32))
    return y


@triton.jit
def respond(
    law: tl.tuple, state: tl.tensor, hit: tl.tensor, MASSES: tl.constexpr, NARROW: tl.constexpr
) -> tl.tensor:
    """Steps 3 to 5, in float64. With NARROW, rounding the result to float32 keeps it within the support."""
    rules, _, residuals, units, _ = law
    latent = tl.load(units) + tl.load(units + 1) * look_up(residuals, state).to(tl.float64)
    y = settle(rules, tl.load(units + 2) * link(rules, latent), MASSES)
    if NARROW:
        y = clip(y, tl.load(rules + LEAST_32), tl.load(rules + GREATEST_32))
    for mass in range(MASSES):
        y = tl.where(hit == mass + 1, tl.load(rules + LISTS + mass), y)
    return y
