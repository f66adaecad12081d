"""Draws read off a row's flow map, which is known at evenly spaced noise. See `cpu/interpolation.py`."""

from follmer.kernels.cpu.chip import LANES
from follmer.kernels.cpu.source.functions import box_muller, clip, philox
from follmer.kernels.cpu.source.lanes import (
    Doubles,
    Floats,
    Longs,
    add_words,
    at,
    fma,
    lane_numbers,
    load,
    routine,
    splat_word,
    store,
)
from follmer.kernels.cpu.source.response import stretch_tails, write_responses

_NAN = float("nan")


@routine
def _join_nodes(
    values: Doubles, nodes: int, density: Doubles, bend: float, tail: float, starts: Floats, rises: Floats
) -> None:
    """A straight line for each cell, or NaN where the map bends too much at either end, and at the edges."""
    slope = 0.0  # the map's mean slope, which is at most its standard deviation
    for cell in range(nodes - 1):
        starts[cell], rises[cell] = values[cell], values[cell + 1] - values[cell]
        slope += density[cell] * rises[cell]
    starts[0] = starts[nodes - 2] = _NAN
    for node in range(1, nodes - 1):
        # The tails' stretch magnifies an error by about the exponential of the excess, here to third order.
        excess = max(abs(values[node]) - tail, 0.0)
        stretch = 1 + excess * (1 + excess / 2 * (1 + excess / 3))
        if not abs(rises[node] - rises[node - 1]) * stretch <= bend * slope:
            starts[node - 1] = starts[node] = _NAN


def interpolate_draws(
    values: Doubles, nodes: int, reach: float, density: Doubles, bend: float,
    tail: float, rules: Doubles, slots: int, location: Doubles, scale: Doubles, rows: int, draws: int,
    key: int, first_row: int, first_draw: int,
    out: Doubles, missed: Longs, missed_noise: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """Fill `out`, but for the draws in cells that have no line. `missed` takes their count, then places."""
    noise, states = scratch, at(scratch, LANES)
    starts, rises = at(scratch, 2 * LANES), at(scratch, 2 * LANES + nodes)
    count, middle = 0, (nodes - 1) / 2
    for row in range(rows):
        _join_nodes(at(values, row * nodes), nodes, density, bend, tail, starts, rises)
        low, high = splat_word(first_row + row), splat_word((first_row + row) >> 32)
        for first in range(0, draws, LANES):
            live, place = min(LANES, draws - first), row * draws + first
            words = philox(key, low, high, add_words(lane_numbers(), first_draw + first), splat_word(0))
            drawn = box_muller(words[0], words[1])[0]
            store(noise, 0, drawn)
            store(states, 0, clip(fma(drawn, middle / reach, middle), 0.0, nodes - 1.5))
            for lane in range(live):
                cell = int(states[lane])
                state = starts[cell] + (states[lane] - cell) * rises[cell]
                states[lane] = state
                # Without a branch, since near a gap between modes it could not be predicted.
                missed[1 + count], missed_noise[count] = place + lane, noise[lane]
                count += state != state
            store(states, 0, stretch_tails(load(states, 0), tail))
            write_responses(at(out, place), 1, states, live, location[row], scale[row], rules, slots)
    missed[0] = count
