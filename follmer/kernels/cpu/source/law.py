"""Reading a row's law: the steps of `law_spec.py`, a span of one row's draws at a time.

Each step is a short loop of its own over the span, which stays in the first cache. A `Row` is a tuple of
one row's numbers, so that other kernels can reduce its draws in their own way.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from follmer.kernels.cpu.chip import LANES
from follmer.kernels.cpu.law import STRETCH
from follmer.kernels.cpu.source.functions import (
    box_muller,
    exp_of_negative,
    log_1p,
    normal_tail,
    philox,
    uniform,
)
from follmer.kernels.cpu.source.lanes import (
    Block,
    Doubles,
    Floats,
    absolute,
    add_words,
    any_lane,
    at,
    bits,
    constant_table,
    copysign,
    either,
    fma,
    from_bits,
    from_signed,
    gather_pairs,
    inlined,
    interleave,
    lane_numbers,
    load,
    local_span,
    maximum,
    minimum,
    routine,
    splat,
    splat_word,
    store,
    truncate,
    where,
)
from follmer.kernels.law_spec import LEAST_CHANCE, LINK_REACH, PACKED_SLOT, RULES

FLOOR, CEILING, SOFTNESS, STEP, ORIGIN, DIVISOR, LEAST, GREATEST = range(len(RULES))
MASSES, VALUES, PLATEAUS, LISTS = range(len(RULES), len(RULES) + 4)

Table = Any  # a curve: its values, their count and its reach
Row = Any  # rules, knots, residuals, location, scale, gain


# −Φ⁻¹ at the float32 values from 2⁻¹⁰⁰ to 1 whose last _CELL_BITS bits are 0, so a value's own bits find its
# cell.
_CELL_BITS = 16
_FIRST_BITS = int(np.float32(2.0**-100).view(np.uint32))
_CHANCES = np.arange(_FIRST_BITS, 0x3F800001, 1 << _CELL_BITS, dtype=np.uint32).view(np.float32)
_quantiles = constant_table(
    "normal_quantiles", [-NormalDist().inv_cdf(min(p, 0.5)) for p in _CHANCES.tolist()]
)


@routine
def invert(curve: Table, value: float) -> tuple[float, float]:
    """Where the curve takes this value, and its slope there."""
    values, count, reach = curve
    cell, cells = 0, count - 1
    while cells > 1:
        half = cells >> 1
        cell += half * (values[cell + half] <= value)
        cells -= half
    spacing = 2 * reach / (count - 1)
    slope = max((1.0 * values[cell + 1] - values[cell]) / spacing, 1e-30)
    return cell * spacing - reach + (value - values[cell]) / slope, slope


@routine
def body_score(row: Row, latent: float) -> tuple[float, float]:
    """The body score that gives this latent value, and the map's slope there. Infinities pass through."""
    _, knots, residuals, location, scale, _ = row
    if not abs(latent) < math.inf:
        return latent, 1.0
    state, outer = invert(residuals, (latent - location) / max(scale, 1e-300))
    score, inner = invert(knots, state)
    return score, scale * outer * inner


@routine
def place_masses(row: Row, chances: Doubles, edges: Doubles, stretches: Floats) -> None:
    """One over the body's chance, and that of all masses. Then STRETCH numbers for each mass.

    They are the chances under it and over it, and those of the masses up to it and after it.
    """
    masses = int(row[0][MASSES])
    body, passed = chances[masses], 0.0
    for mass in range(masses):
        score, own = body_score(row, edges[mass])[0], at(stretches, 2 + STRETCH * mass)
        tail = math.erfc(abs(score) / math.sqrt(2)) / 2
        own[0] = passed + body * (tail if score < 0 else 1 - tail)
        own[1] = body * (1 - tail if score < 0 else tail)
        passed += chances[mass]
        own[2] = passed
    stretches[0], stretches[1] = 1 / max(body, LEAST_CHANCE), passed
    passed = 0.0
    for mass in range(masses - 1, -1, -1):
        own = at(stretches, 2 + STRETCH * mass)
        own[1], own[3] = own[1] + passed, passed
        passed += chances[mass]


@inlined
def choose(under: Block, over: Block, masses: int, stretches: Floats) -> tuple[Block, Block]:
    """From `u` and `1 − u`, the body's nearer tail with its sign, and the mass's number from 1, or else 0."""
    hit = splat(0.0)
    if masses:
        # Each lane ends with the numbers of the last mass that starts under it.
        after, lost_under, lost_over = splat(2.0), splat(0.0), splat(stretches[1])
        for mass in range(masses):
            own = at(stretches, 2 + STRETCH * mass)
            reached = under > own[0]
            hit, after = hit + where(reached, 1.0, 0.0), where(reached, own[1], after)
            lost_under, lost_over = where(reached, own[2], lost_under), where(reached, own[3], lost_over)
        hit = where(over > after, hit, 0.0)
        under, over = (under - lost_under) * stretches[0], (over - lost_over) * stretches[0]
    return copysign(minimum(maximum(minimum(under, over), LEAST_CHANCE), 0.5), under - over), hit


@inlined
def _in_body(masses: int, hits: Floats, start: int) -> bool:
    """Whether a block has any draw that is on no mass."""
    return not masses or any_lane(splat(0.5) > load(hits, start))


@routine
def to_scores(count: int, masses: int, hits: Floats, tails: Floats) -> None:
    """The normal quantiles of `choose`'s signed tails, in place. On a mass, 0."""
    cells = local_span()
    for start in range(0, count, LANES):
        store(
            cells, start, from_bits(add_words(bits(absolute(load(tails, start))), -_FIRST_BITS) >> _CELL_BITS)
        )
    for start in range(0, count, LANES):
        score = splat(0.0)
        if _in_body(masses, hits, start):
            tail = load(tails, start)
            left, right = gather_pairs(_quantiles(), at(cells, start))
            share = from_signed(bits(tail) & ((1 << _CELL_BITS) - 1)) * 2.0**-_CELL_BITS
            score = where(load(hits, start) > 0.0, 0.0, copysign(fma(share, right - left, left), tail))
        store(tails, start, score)


@routine
def packed_scores(
    key: int, number: int, first: int, count: int, masses: int, stretches: Floats,
    words: Floats, scores: Floats, hits: Floats,
) -> None:  # fmt: skip
    """Step 1 for draws `first` onwards of row `number`. `words` has room for a span and four blocks."""
    skipped = first & 3
    for start in range(0, skipped + count, 4 * LANES):
        counters = add_words(lane_numbers(), (first + start) >> 2)
        w0, w1, w2, w3 = philox(
            key, splat_word(number), splat_word(number >> 32), counters, splat_word(PACKED_SLOT)
        )
        even, odd = interleave(w0, w2), interleave(w1, w3)
        ordered = interleave(even[0], odd[0]) + interleave(even[1], odd[1])
        for part in range(4):
            store(words, start + part * LANES, from_bits(ordered[part]))
    for start in range(0, count, LANES):
        word = bits(load(words, skipped + start))
        tail, hit = choose(uniform(word), uniform(word ^ 0xFFFFFFFF), masses, stretches)
        store(scores, start, tail)
        store(hits, start, hit)
    to_scores(count, masses, hits, scores)


@routine
def plain_scores(key: int, number: int, first: int, count: int, scores: Floats) -> None:
    for start in range(0, count, LANES):
        draws = add_words(lane_numbers(), first + start)
        words = philox(key, splat_word(number), splat_word(number >> 32), draws, splat_word(0))
        store(scores, start, box_muller(words[0], words[1])[0])


@routine
def choose_masses(count: int, masses: int, stretches: Floats, scores: Floats, hits: Floats) -> None:
    """Step 1 on `scores`, in place."""
    if not masses:
        return
    for start in range(0, count, LANES):
        score = load(scores, start)
        tail, high = normal_tail(absolute(score)), score > 0.0
        tail, hit = choose(where(high, 1.0 - tail, tail), where(high, tail, 1.0 - tail), masses, stretches)
        store(scores, start, tail)
        store(hits, start, hit)
    to_scores(count, masses, hits, scores)


@routine
def follow_curve(curve: Table, count: int, masses: int, hits: Floats, values: Floats) -> None:
    """Step 2 or 3, in place."""
    (table, knots, reach), cells = curve, local_span()
    for start in range(0, count, LANES):
        place = fma(load(values, start), (knots - 1) / (2 * reach), (knots - 1) / 2)
        cell = truncate(minimum(maximum(place, 0.0), knots - 2))  # NaN gives cell 0
        store(cells, start, from_bits(cell))
        store(values, start, place - from_signed(cell))
    for start in range(0, count, LANES):
        if _in_body(masses, hits, start):
            left, right = gather_pairs(table, at(cells, start))
            store(values, start, fma(load(values, start), right - left, left))


@inlined
def _add_bends(
    count: int,
    masses: int,
    hits: Floats,
    residuals: Floats,
    slope: float,
    shift: float,
    sign: float,
    bends: Floats,
) -> None:
    """`ln(1 + exp(−|shift + slope·r|))`, in two loops, since one would wait on its own long chain."""
    powers = local_span()
    for start in range(0, count, LANES):
        if _in_body(masses, hits, start):
            distance = absolute(fma(load(residuals, start), slope, shift))
            store(powers, start, exp_of_negative(minimum(distance, LINK_REACH)))
    for start in range(0, count, LANES):
        if _in_body(masses, hits, start):
            store(bends, start, fma(log_1p(load(powers, start)), sign, load(bends, start)))


@routine
def link(
    row: Row, count: int, masses: int, hits: Floats, residuals: Floats, bends: Floats, out: Doubles
) -> None:
    """Step 4, then the link and the plateaus."""
    rules, _, _, location, scale, gain = row
    floor, ceiling, softness = rules[FLOOR], rules[CEILING], rules[SOFTNESS]
    if softness:
        for start in range(0, count, LANES):
            store(bends, start, 0.0)
        for sign, bound in ((1.0, floor), (-1.0, ceiling)):
            if abs(bound) < math.inf:
                _add_bends(
                    count,
                    masses,
                    hits,
                    residuals,
                    scale / softness,
                    (location - bound) / softness,
                    sign,
                    bends,
                )
        for draw in range(count):
            out[draw] = gain * (
                within(location + scale * residuals[draw], floor, ceiling) + softness * bends[draw]
            )
    else:
        for draw in range(count):
            out[draw] = gain * within(location + scale * residuals[draw], floor, ceiling)
    plateaus = at(rules, LISTS + int(rules[MASSES] + rules[VALUES]))
    for plateau in range(int(rules[PLATEAUS])):
        value, length = plateaus[2 * plateau], plateaus[2 * plateau + 1]
        for draw in range(count):
            out[draw] = within(value, out[draw] - length, out[draw])


@inlined
def within(y: float, low: float, high: float) -> float:
    y = low if y < low else y
    return high if y > high else y


@routine
def settle(rules: Doubles, count: int, hits: Floats, out: Doubles) -> None:
    """The grid, the bounds, the list and the point masses, in place."""
    step, origin, divisor = rules[STEP], rules[ORIGIN], rules[DIVISOR]
    least, greatest, masses = rules[LEAST], rules[GREATEST], int(rules[MASSES])
    if step:
        rate, shift = divisor / step, 0.5 - origin / step
        for draw in range(count):
            y = np.floor(out[draw] * rate + shift) * step + origin
            out[draw] = within(y if divisor == 1 else y / divisor, least, greatest)
    else:
        for draw in range(count):
            out[draw] = within(out[draw], least, greatest)
    if rules[VALUES]:
        for draw in range(count):
            out[draw] = rules[LISTS + masses + (int(out[draw]) if out[draw] > 0 else 0)]
    if masses == 1:
        value = rules[LISTS]
        for draw in range(count):
            out[draw] = either(hits[draw] > 0, value, out[draw])
    elif masses:
        for draw in range(count):
            out[draw] = either(hits[draw] > 0, rules[LISTS - 1 + np.int32(hits[draw])], out[draw])


@inlined
def respond(row: Row, count: int, hits: Floats, states: Floats, spare: Floats, out: Doubles) -> None:
    """Steps 3 to 5. It overwrites `states`."""
    rules, masses = row[0], int(row[0][MASSES])
    follow_curve(row[2], count, masses, hits, states)
    link(row, count, masses, hits, states, spare, out)
    settle(rules, count, hits, out)
