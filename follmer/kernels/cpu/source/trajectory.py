"""The fused sampler: the noise and every step, for one block of trajectories at a time.

Trajectories are numbered `row·draws + draw` and lie across the lanes, so any number of draws a row
fills the vectors. Buffers hold one block for each unit. `cpu/sampler.py` lays out the weights.
"""

import numpy as np

from follmer.kernels.cpu.chip import LANES, TILE
from follmer.kernels.cpu.source.functions import box_muller, philox
from follmer.kernels.cpu.source.lanes import (
    Floats,
    Longs,
    as_words,
    at,
    bits,
    fma,
    inlined,
    load,
    maximum,
    routine,
    splat,
    splat_word,
    store,
)
from follmer.kernels.cpu.source.tiles import (
    Tile,
    accumulate,
    accumulate_pairs,
    load_tile,
    pick,
    relu_pair,
    splat_tile,
)
from follmer.kernels.sampling_spec import TABLE_COLUMNS

_ROW = len(TABLE_COLUMNS)
_A, _B, _C, _S, _P, _Q = (TABLE_COLUMNS.index(name) for name in "abcspq")


@inlined
def _activate(tile: Tile, unit: int, out: Floats, half_precision: int, head: Floats, targets: int) -> None:
    """Store a tile's ReLU. For the last hidden layer, where `targets` > 0, add it into `out` = u instead."""
    s0, s1, s2, s3 = tile
    if half_precision and not targets:
        store(out, unit // 2 * LANES, relu_pair(s0, s1))
        store(out, (unit // 2 + 1) * LANES, relu_pair(s2, s3))
        return
    s0, s1, s2, s3 = maximum(0.0, s0), maximum(0.0, s1), maximum(0.0, s2), maximum(0.0, s3)
    if not targets:
        store(out, unit * LANES, s0)
        store(out, (unit + 1) * LANES, s1)
        store(out, (unit + 2) * LANES, s2)
        store(out, (unit + 3) * LANES, s3)
    for target in range(targets):
        w = at(head, unit * targets + target * TILE)
        sums = fma(w[0], s0, fma(w[1], s1, fma(w[2], s2, fma(w[3], s3, load(out, target * LANES)))))
        store(out, target * LANES, sums)


@routine
def _first_layer(
    weights: Floats, bias: Floats, units: int, z: Floats, inputs: int, conditioned: Floats,
    out: Floats, half_precision: int, head: Floats, targets: int,
) -> None:  # fmt: skip
    for unit in range(0, units, TILE):
        c0, c1, c2, c3 = load_tile(conditioned, unit * LANES, LANES)
        tile = (c0 + bias[unit], c1 + bias[unit + 1], c2 + bias[unit + 2], c3 + bias[unit + 3])
        tile = accumulate(tile, at(weights, unit * inputs), TILE, 1, z, LANES, inputs)
        _activate(tile, unit, out, half_precision, head, targets)


@routine
def _hidden_layer(
    weights: Floats, bias: Floats, units: int, source: Floats, terms: int,
    out: Floats, half_precision: int, head: Floats, targets: int,
) -> None:  # fmt: skip
    for unit in range(0, units, TILE):
        tile, scalars = splat_tile(bias, unit), at(weights, unit * terms)
        if half_precision:
            tile = accumulate_pairs(tile, scalars, TILE, 1, source, LANES, terms)
        else:
            tile = accumulate(tile, scalars, TILE, 1, source, LANES, terms)
        _activate(tile, unit, out, half_precision, head, targets)


@routine
def _condition_rows(
    weights: Floats, units: int, conditions: Floats, features: int, rows: int, columns: Floats, out: Floats
) -> None:
    """The condition's share of the first layer, for up to a block of rows. No step changes it."""
    for row in range(rows):
        for feature in range(features):
            columns[feature * LANES + row] = conditions[row * features + feature]
    for unit in range(0, units, TILE):
        zero = splat(0.0)
        tile = accumulate(
            (zero, zero, zero, zero), at(weights, unit * features), TILE, 1, columns, LANES, features
        )
        for member in range(TILE):
            store(out, (unit + member) * LANES, tile[member])


@routine
def _make_normals(key: int, counters: Floats, group: int, normals: Floats) -> None:
    low, high, draw = bits(load(counters, 0)), bits(load(counters, LANES)), bits(load(counters, 2 * LANES))
    w0, w1, w2, w3 = philox(key, low, high, draw, splat_word(group))
    values = box_muller(w0, w1) + box_muller(w2, w3)
    for slot in range(4):
        store(normals, slot * LANES, values[slot])


def run_trajectories(
    weights: Floats, widths: Longs, layers: int, targets: int, features: int, half_precision: int,
    table: Floats, step_bias: Floats, steps: int, conditions: Floats, draws: int,
    key: int, first_row: int, first_draw: int,
    noise: Floats, noise_rows: int, step_noise: Floats, step_stride: int,
    start: int, stop: int, out: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """Run trajectories `start` to `stop` of one replicate.

    `noise_rows` is 0 where the kernel makes the starting noise, and `step_stride` is 0 where it makes the
    steps' noise.
    """
    widest = 0
    for layer in range(layers):
        widest = max(widest, widths[layer])
    units = widths[0]
    head, head_bias = weights, at(weights, widths[layers - 1] * targets)
    condition_weights = at(head_bias, targets)
    state_weights = at(condition_weights, units * features)

    counters, normals, z = scratch, at(scratch, 4 * LANES), at(scratch, 9 * LANES)
    memory, u, by_lane = at(z, targets * LANES), at(z, 2 * targets * LANES), at(z, 3 * targets * LANES)
    ping = at(by_lane, units * LANES)
    pong = at(ping, widest * LANES)
    by_row = at(pong, widest * LANES)
    columns = at(by_row, (units + 1) * LANES)
    words, given = as_words(counters), at(normals, 4 * LANES)

    last_row = (stop - 1) // draws
    group_start, spread_row = -LANES, -1
    for block in range(start, stop, LANES):
        live = min(LANES, stop - block)
        top, bottom = block // draws, (block + live - 1) // draws
        if bottom >= group_start + LANES:
            group_start, rows = top, min(LANES, last_row + 1 - top)
            _condition_rows(
                condition_weights, units, at(conditions, top * features), features, rows, columns, by_row
            )

        # Lanes past the end repeat the last trajectory.
        row, draw = top, block - top * draws
        for lane in range(LANES):
            words[lane], words[LANES + lane] = first_row + row, (first_row + row) >> 32
            words[2 * LANES + lane], words[3 * LANES + lane] = first_draw + draw, row - group_start
            if lane + 1 < live:
                row, draw = (row + 1, 0) if draw + 1 == draws else (row, draw + 1)
        if draws > 1 and (top != bottom or top != spread_row):
            lane_rows = bits(load(counters, 3 * LANES))
            for unit in range(units):
                store(by_lane, unit * LANES, pick(at(by_row, unit * LANES), lane_rows))
            spread_row = top if top == bottom else -1
        conditioned = by_lane if draws > 1 else by_row

        # Stage 0 only adds the starting noise. Stage k + 1 is table row k.
        group = -1
        for stage in range(steps + 1):
            coefficients = at(table, (stage - 1) * _ROW)
            if stage:
                for target in range(targets):
                    store(u, target * LANES, head_bias[target])
                last = layers == 1
                _first_layer(
                    state_weights, at(step_bias, (stage - 1) * units), units, z, targets, conditioned,
                    u if last else ping, half_precision, head, targets if last else 0,
                )  # fmt: skip
                bias, source, result = at(state_weights, units * targets), ping, pong
                for layer in range(1, layers):
                    terms, last = widths[layer - 1] >> half_precision, layer == layers - 1
                    _hidden_layer(
                        at(bias, widths[layer]), bias, widths[layer], source, terms,
                        u if last else result, half_precision, head, targets if last else 0,
                    )  # fmt: skip
                    bias, source, result = at(bias, widths[layer] * (terms + 1)), result, source

            for target in range(targets):
                state, remembered, amount = splat(0.0), splat(0.0), np.float32(1)
                if stage:
                    old, field = load(z, target * LANES), load(u, target * LANES)
                    state = fma(coefficients[_B], field, coefficients[_C] * load(memory, target * LANES))
                    state = fma(coefficients[_A], old, state)
                    remembered = fma(coefficients[_P], old, coefficients[_Q] * field)
                    amount = coefficients[_S]
                if amount:
                    fresh = given
                    if stage and step_stride:
                        for lane in range(live):
                            given[lane] = step_noise[
                                (stage - 1) * step_stride + (block + lane) * targets + target
                            ]
                    elif not stage and noise_rows:
                        for lane in range(live):
                            index = block + lane if noise_rows > 1 else words[2 * LANES + lane] - first_draw
                            given[lane] = noise[index * targets + target]
                    else:
                        slot = stage * targets + target
                        if slot >> 2 != group:
                            group = slot >> 2
                            _make_normals(key, counters, group, normals)
                        fresh = at(normals, (slot & 3) * LANES)
                    state = fma(amount, load(fresh, 0), state)
                store(z, target * LANES, state)
                store(memory, target * LANES, remembered)

        for target in range(targets):
            for lane in range(live):
                out[(block + lane) * targets + target] = z[target * LANES + lane]
