"""The kernels that answer from rows' laws, by the steps of `law.py`: draws, scores and means."""

import math

import numpy as np

from follmer.kernels.cpu.chip import SPAN
from follmer.kernels.cpu.source.lanes import (
    Doubles,
    Floats,
    at,
    either,
    inlined,
)
from follmer.kernels.cpu.source.law import (
    DIVISOR,
    GREATEST,
    LEAST,
    MASSES,
    ORIGIN,
    STEP,
    body_score,
    choose_masses,
    follow_curve,
    link,
    packed_scores,
    place_masses,
    plain_scores,
    respond,
    within,
)
from follmer.kernels.law_spec import LEAST_SLOPE


def draw_laws(
    rules: Doubles, residuals: Floats, residual_count: int, residual_reach: float,
    knots: Floats, knot_count: int, knot_reach: float, knot_stride: int,
    location: Doubles, scale: Doubles, gain: Doubles, gained: int,
    chances: Doubles, edges: Doubles, first: int, last: int,
    source: int, key: int, first_row: int, first_draw: int, given: Floats, given_rows: int, given_draws: int,
    states: Floats, state_rows: int, start: int, stop: int,
    result: int, low: float, high: float, wide: Doubles, narrow: Floats, out_rows: int, out_draws: int,
    scratch: Floats, doubles: Doubles,
) -> None:  # fmt: skip
    """Draws `start` to `stop` of rows `first` to `last`. Names ending in rows or draws are strides.

    `source` is 0 for `given` scores, 1 for packed counters and 2 for plain ones. `result` is 0 for float64
    in `wide`, 1 for float32 in `narrow`, and 2 for body scores there. `state_rows` is 0 without states.
    """
    masses = int(rules[MASSES])
    scores, hits, words = scratch, at(scratch, SPAN), at(scratch, 2 * SPAN)
    stretches = at(scratch, 4 * SPAN)
    for number in range(first, last):
        curve = (at(knots, number * knot_stride), knot_count, knot_reach)
        row = (
            rules, curve, (residuals, residual_count, residual_reach),
            location[number], scale[number], gain[number] if gained else 1.0,
        )  # fmt: skip
        if masses:
            place_masses(row, at(chances, number * (masses + 1)), edges, stretches)
        for begin in range(start, stop, SPAN):
            count = min(SPAN, stop - begin)
            if source == 1:
                packed_scores(
                    key, first_row + number, first_draw + begin, count, masses, stretches, words, scores, hits
                )
            else:
                if source:
                    plain_scores(key, first_row + number, first_draw + begin, count, scores)
                else:
                    for draw in range(count):
                        scores[draw] = given[number * given_rows + (begin + draw) * given_draws]
                choose_masses(count, masses, stretches, scores, hits)
            place = number * out_rows + begin * out_draws
            if result == 2:
                for draw in range(count):
                    narrow[place + draw * out_draws] = scores[draw]
                continue
            if state_rows:
                for draw in range(count):
                    scores[draw] = states[number * state_rows + begin + draw]
            elif knot_count > 2:
                follow_curve(curve, count, masses, hits, scores)
            direct = out_draws == 1 and not result
            respond(row, count, hits, scores, words, at(wide, place) if direct else doubles)
            if out_draws == 1 and result:
                for draw in range(count):
                    narrow[place + draw] = _narrowed(doubles[draw], rules, low, high)
            elif not direct:
                for draw in range(count):
                    if result:
                        narrow[place + draw * out_draws] = _narrowed(doubles[draw], rules, low, high)
                    else:
                        wide[place + draw * out_draws] = doubles[draw]


@inlined
def _narrowed(y: float, rules: Doubles, low: float, high: float) -> float:
    """A point mass lies outside the body's limits, and keeps its value."""
    return either((y < rules[LEAST]) | (y > rules[GREATEST]), y, within(y, low, high))


def score_latents(
    rules: Doubles, residuals: Floats, residual_count: int, residual_reach: float,
    knots: Floats, knot_count: int, knot_reach: float, knot_stride: int,
    location: Doubles, scale: Doubles, gain: Doubles, gained: int,
    chances: Doubles, edges: Doubles, first: int, last: int,
    latents: Doubles, scores: Doubles, slopes: Doubles,
) -> None:  # fmt: skip
    """The inverse of steps 2 to 4, at one latent value a row."""
    for number in range(first, last):
        curve = (at(knots, number * knot_stride), knot_count, knot_reach)
        row = (
            rules,
            curve,
            (residuals, residual_count, residual_reach),
            location[number],
            scale[number],
            1.0,
        )
        scores[number], slopes[number] = body_score(row, latents[number])


def average_bodies(
    rules: Doubles, residuals: Floats, residual_count: int, residual_reach: float,
    knots: Floats, knot_count: int, knot_reach: float, knot_stride: int,
    location: Doubles, scale: Doubles, gain: Doubles, gained: int,
    chances: Doubles, edges: Doubles, first: int, last: int,
    nodes: Floats, weights: Doubles, cell_weights: Doubles, count: int, excess: int,
    means: Doubles, scratch: Floats, doubles: Doubles,
) -> None:  # fmt: skip
    """Each body's mean, by the trapezoid rule over `count` nodes, which are at most a span.

    With `excess`, `means` starts as a value for each row, and ends as the mean excess over it.
    """
    values, spare, sums = scratch, at(scratch, SPAN), at(doubles, SPAN)
    step, greatest = rules[STEP] / rules[DIVISOR], rules[GREATEST]
    origin = rules[ORIGIN] / rules[DIVISOR]
    for number in range(first, last):
        curve = (at(knots, number * knot_stride), knot_count, knot_reach)
        table = (residuals, residual_count, residual_reach)
        row = (rules, curve, table, location[number], scale[number], gain[number] if gained else 1.0)
        for node in range(count):
            values[node] = nodes[node]
        if knot_count > 2:
            follow_curve(curve, count, 0, spare, values)
        follow_curve(table, count, 0, spare, values)
        link(row, count, 0, spare, values, spare, doubles)
        least = within(means[number], rules[LEAST], greatest) if excess else rules[LEAST]
        centre = within(doubles[count // 2], least, greatest)  # so that a constant comes back exactly
        if step:
            # Along a straight piece, rounding adds the change in the sawtooth's integral, −(round(v) − v)²/2.
            for node in range(count - 1):
                rise = (doubles[node + 1] - doubles[node]) / step
                left = (within(doubles[node], least, greatest) - origin) / step
                right = (within(doubles[node + 1], least, greatest) - origin) / step
                before, after = np.floor(left + 0.5) - left, np.floor(right + 0.5) - right
                added = either(rise > 1e-9, (before * before - after * after) / (2 * rise), after)
                # The share of the piece that lies within the bounds rises; the rest stays at an end.
                inside = either(rise > 1e-9, (right - left) / rise, 1.0)
                stuck = either(doubles[node] < least, left, right)
                middle = inside * (left + right) / 2 + (1 - inside) * stuck
                sums[node] = ((middle + added) * step + origin - centre) * cell_weights[node]
            sums[count - 1] = 0.0
        else:
            for node in range(count):
                sums[node] = (within(doubles[node], least, greatest) - centre) * weights[node]
        s0 = s1 = s2 = s3 = 0.0
        for node in range(0, count, 4):
            s0, s1, s2, s3 = s0 + sums[node], s1 + sums[node + 1], s2 + sums[node + 2], s3 + sums[node + 3]
        mean = (s0 + s1) + (s2 + s3)
        means[number] = (
            max(centre - means[number] + mean, 0.0) if excess else within(centre + mean, least, greatest)
        )


def raise_knots(shifts: Floats, rows: int, count: int, reach: float) -> None:
    spacing, middle = np.float32(2 * reach / (count - 1)), count // 2
    least = np.float32(LEAST_SLOPE) * spacing
    for row in range(rows):
        own = at(shifts, row * count)
        above = below = high = low = own[middle]
        for away in range(1, middle + 1):
            outer = own[middle + away]
            high, above = high + max(outer - above + spacing, least), outer
            outer = own[middle - away]
            low, below = low - max(below - outer + spacing, least), outer
            own[middle + away], own[middle - away] = high, low


def normal_cdfs(scores: Doubles, count: int, out: Doubles) -> None:
    for place in range(count):
        out[place] = math.erfc(scores[place] / -math.sqrt(2)) / 2
