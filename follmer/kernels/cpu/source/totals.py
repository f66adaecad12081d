"""Summing draws across rows as they are made, by `totals_spec.py`, from the steps of `law.py`."""

import math

from llvmlite import ir
from numba.core import types

from follmer.kernels.cpu.chip import LANES, SPAN
from follmer.kernels.cpu.source import law
from follmer.kernels.cpu.source.functions import philox, uniform
from follmer.kernels.cpu.source.lanes import (
    I64,
    MASK,
    Doubles,
    Floats,
    Longs,
    add_words,
    as_words,
    at,
    bits,
    fma,
    from_bits,
    inlined,
    instruction,
    lane_numbers,
    load,
    minimum,
    routine,
    splat_word,
    store,
)
from follmer.kernels.law_spec import PACKED_SLOT

Layer = tuple[float, float, float, float]  # weight, deductible, floor and limit
_FLAGS = 64  # lanes that an integer has bits for
_LANE_BITS = LANES.bit_length() - 1
_SPARSE = 0.6  # the chance of a mass that adds nothing, from which it pays to gather the other draws


@instruction(types.int64, MASK)
def _unset_lanes(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    """A bit for each lane that is false."""
    return builder.zext(builder.not_(builder.bitcast(mask, ir.IntType(LANES))), I64)


@instruction(types.int64, None)
def _lowest_bit(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    return builder.cttz(flags, ir.IntType(1)(1))


@inlined
def _term(layer: Layer, y: float) -> float:
    weight, deductible, floor, limit = layer
    return weight * law.within(y - deductible, floor, limit)


@inlined
def _add(high: Doubles, low: Doubles, place: int, term: float) -> None:
    before = high[place]
    after = before + term
    taken = after - before
    high[place] = after
    low[place] += (before - (after - taken)) + (term - taken)


@routine
def _add_span(layer: Layer, count: int, values: Doubles, high: Doubles, low: Doubles) -> None:
    weight, _, floor, _ = layer
    if floor == -math.inf:  # there is no deductible or limit
        for draw in range(count):
            _add(high, low, draw, weight * values[draw])
    else:
        for draw in range(count):
            _add(high, low, draw, _term(layer, values[draw]))


@inlined
def _respond(row: law.Row, count: int, scratch: Floats, doubles: Doubles) -> None:
    """Steps 2 to 5, from the body scores and the hits that start `scratch`."""
    hits = at(scratch, SPAN)
    if row[1][1] > 2:
        law.follow_curve(row[1], count, int(row[0][law.MASSES]), hits, scratch)
    law.respond(row, count, hits, scratch, at(scratch, 2 * SPAN), doubles)


@routine
def _mix_scores(
    factors: int, keys: Longs, groups: Longs, loadings: Floats, first: int, count: int,
    known: Longs, normals: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """One row's scores for draws `first` onwards, at the start of `scratch`.

    Each shared factor keeps the normals of its last group, a span apart, and `known` says which that was.
    """
    hits, words = at(scratch, SPAN), at(scratch, 2 * SPAN)
    law.packed_scores(keys[0], groups[0], first, count, 0, scratch, words, scratch, hits)
    for start in range(0, count, LANES):
        store(scratch, start, load(scratch, start) * loadings[0])
    for factor in range(1, factors):
        if loadings[factor]:
            own = at(normals, (factor - 1) * SPAN)
            if not known[2 * factor] or known[2 * factor + 1] != groups[factor]:
                law.packed_scores(keys[factor], groups[factor], first, count, 0, scratch, words, own, hits)
                known[2 * factor], known[2 * factor + 1] = 1, groups[factor]
            for start in range(0, count, LANES):
                store(scratch, start, fma(load(own, start), loadings[factor], load(scratch, start)))


@routine
def _add_gathered(
    row: law.Row, layer: Layer, count: int, words: Floats, places: Floats,
    high: Doubles, low: Doubles, stretches: Floats, scratch: Floats, doubles: Doubles,
) -> None:  # fmt: skip
    for start in range(0, count, LANES):
        word = bits(load(words, start))
        tail, hit = law.choose(uniform(word), uniform(word ^ 0xFFFFFFFF), int(row[0][law.MASSES]), stretches)
        store(scratch, start, tail)
        store(scratch, SPAN + start, hit)
    law.to_scores(count, int(row[0][law.MASSES]), at(scratch, SPAN), scratch)
    _respond(row, count, scratch, doubles)
    for draw in range(count):
        _add(high, low, as_words(places)[draw], _term(layer, doubles[draw]))


@routine
def _add_sparse(
    row: law.Row, layer: Layer, mass: int, key: int, number: int, first: int, count: int,
    high: Doubles, low: Doubles, stretches: Floats, gathered: Floats, scratch: Floats, doubles: Doubles,
) -> None:  # fmt: skip
    """Pass over the draws that fall on `mass`, and gather the others into whole spans."""
    words, places, spilled = gathered, at(gathered, SPAN), at(gathered, 2 * SPAN)
    before, after = stretches[2 + law.STRETCH * mass], stretches[3 + law.STRETCH * mass]
    pending = 0
    for start in range(-(first & 3), count, 4 * LANES):
        counters = add_words(lane_numbers(), (first + start) >> 2)
        made = philox(key, splat_word(number), splat_word(number >> 32), counters, splat_word(PACKED_SLOT))
        others = 0
        for part in range(4):
            word = made[part]
            store(spilled, part * LANES, from_bits(word))
            on_mass = minimum(uniform(word) - before, uniform(word ^ 0xFFFFFFFF) - after) > 0.0
            others |= _unset_lanes(on_mass) << part * LANES % _FLAGS
            # The end of this loop is hard to predict, so it waits until the flags fill an integer.
            while others and not (part + 1) * LANES % _FLAGS:
                lane = part * LANES // _FLAGS * _FLAGS + _lowest_bit(others)
                others &= others - 1
                place = start + 4 * (lane & LANES - 1) + (lane >> _LANE_BITS)
                as_words(words)[pending] = as_words(spilled)[lane]
                as_words(places)[pending] = place
                pending += 0 <= place < count
        if pending >= SPAN - 4 * LANES or (pending and start + 4 * LANES >= count):
            _add_gathered(row, layer, pending, words, places, high, low, stretches, scratch, doubles)
            pending = 0


def sum_laws(
    rules: Doubles, residuals: Floats, residual_count: int, residual_reach: float,
    knots: Floats, knot_count: int, knot_reach: float, knot_stride: int,
    location: Doubles, scale: Doubles, gain: Doubles, gained: int,
    chances: Doubles, edges: Doubles, order: Longs, rows: int,
    packed: int, key: int, first_row: int, first: int, width: int,
    factors: int, keys: Longs, groups: Longs, loadings: Floats, known: Longs,
    segments: Longs, weights: Doubles, deductibles: Doubles, limits: Doubles, floor: float,
    sums: Doubles, segment_stride: int, low_offset: int, scratch: Floats, doubles: Doubles, spare: Floats,
) -> None:  # fmt: skip
    """Add draws `first` to `first + width` of the rows in `order`. With `factors`, that is a span at most."""
    masses = int(rules[law.MASSES])
    hits, words, stretches = at(scratch, SPAN), at(scratch, 2 * SPAN), at(scratch, 4 * SPAN)
    for turn in range(rows):
        number = order[turn]
        if not weights[number]:
            continue
        row = (
            rules, (at(knots, number * knot_stride), knot_count, knot_reach),
            (residuals, residual_count, residual_reach),
            location[number], scale[number], gain[number] if gained else 1.0,
        )  # fmt: skip
        layer = (weights[number], deductibles[number], floor, limits[number])
        high = at(sums, segments[number] * segment_stride)
        low = at(high, low_offset)
        idle = -1
        if masses:
            own = at(chances, number * (masses + 1))
            law.place_masses(row, own, edges, stretches)
            for mass in range(masses):
                if own[mass] > _SPARSE and not _term(layer, rules[law.LISTS + mass]):
                    idle = mass
        if idle >= 0 and packed and not factors:
            _add_sparse(
                row, layer, idle, key, first_row + number, first, width,
                high, low, stretches, spare, scratch, doubles,
            )  # fmt: skip
            continue
        for begin in range(0, width, SPAN):
            count = min(SPAN, width - begin)
            if packed and not factors:
                law.packed_scores(
                    key, first_row + number, first + begin, count, masses, stretches, words, scratch, hits
                )
            else:
                if factors:
                    _mix_scores(
                        factors, keys, at(groups, number * factors), at(loadings, number * factors),
                        first, count, known, spare, scratch,
                    )  # fmt: skip
                else:
                    law.plain_scores(key, first_row + number, first + begin, count, scratch)
                law.choose_masses(count, masses, stretches, scratch, hits)
            _respond(row, count, scratch, doubles)
            _add_span(layer, count, doubles, at(high, begin), at(low, begin))


def sum_draws(
    draws: Doubles, row_stride: int, draw_stride: int, rows: int, width: int,
    segments: Longs, weights: Doubles, deductibles: Doubles, limits: Doubles, floor: float,
    sums: Doubles, segment_stride: int, low_offset: int,
) -> None:  # fmt: skip
    for number in range(rows):
        layer = (weights[number], deductibles[number], floor, limits[number])
        high = at(sums, segments[number] * segment_stride)
        for draw in range(width):
            _add(
                high,
                at(high, low_offset),
                draw,
                _term(layer, draws[number * row_stride + draw * draw_stride]),
            )


def shocked_scores(
    order: Longs, rows: int, first: int, count: int,
    factors: int, keys: Longs, groups: Longs, loadings: Floats, known: Longs,
    out: Floats, row_stride: int, draw_stride: int, scratch: Floats, spare: Floats,
) -> None:  # fmt: skip
    """At most a span of draws."""
    for turn in range(rows):
        number = order[turn]
        _mix_scores(
            factors, keys, at(groups, number * factors), at(loadings, number * factors),
            first, count, known, spare, scratch,
        )  # fmt: skip
        for draw in range(count):
            out[number * row_stride + draw * draw_stride] = scratch[draw]
