"""The fused density kernel: a solver table run on the state and on the field's exact divergence together.

Rows lie across the lanes, and the weights are the sampler's. Each target's tangent goes forward through the
units that the state left active, so an evaluation costs about `1 + targets` of the sampler's.
"""

from follmer.kernels.cpu.chip import LANES, TILE
from follmer.kernels.cpu.source.lanes import (
    Block,
    Floats,
    Longs,
    at,
    fma,
    load,
    routine,
    splat,
    store,
    where,
)
from follmer.kernels.cpu.source.tiles import accumulate
from follmer.kernels.cpu.source.trajectory import _condition_rows, _first_layer, _hidden_layer
from follmer.kernels.sampling_spec import TABLE_COLUMNS

_ROW = len(TABLE_COLUMNS)
_A, _B, _C, _P, _Q = (TABLE_COLUMNS.index(name) for name in "abcpq")


@routine
def _head(head: Floats, targets: int, target: int, units: int, source: Floats) -> Block:
    sums = splat(0.0)
    for unit in range(0, units, TILE):
        for member in range(TILE):
            weight = head[unit * targets + target * TILE + member]
            sums = fma(weight, load(source, (unit + member) * LANES), sums)
    return sums


@routine
def _tangent(
    state_weights: Floats, widths: Longs, layers: int, targets: int, target: int, activations: Floats,
    source: Floats, result: Floats,
) -> Floats:  # fmt: skip
    """The last hidden layer's derivative by one target's state, in one of the last two buffers."""
    zero = splat(0.0)
    for unit in range(0, widths[0], TILE):
        for member in range(TILE):
            cell, weight = (unit + member) * LANES, state_weights[unit * targets + target * TILE + member]
            store(source, cell, where(load(activations, cell) > 0.0, weight, 0.0))
    bias = at(state_weights, widths[0] * targets)
    for layer in range(1, layers):
        terms, units = widths[layer - 1], widths[layer]
        activations = at(activations, terms * LANES)
        for unit in range(0, units, TILE):
            weights = at(bias, units + unit * terms)
            tile = accumulate((zero, zero, zero, zero), weights, TILE, 1, source, LANES, terms)
            for member in range(TILE):
                cell = (unit + member) * LANES
                store(result, cell, where(load(activations, cell) > 0.0, tile[member], 0.0))
        bias, source, result = at(bias, units * (terms + 1)), result, source
    return source


def run_divergences(
    weights: Floats, widths: Longs, layers: int, targets: int, features: int,
    table: Floats, step_bias: Floats, steps: int, conditions: Floats, states: Floats, rows: int,
    scratch: Floats,
) -> None:  # fmt: skip
    """Carry `states`, (rows, targets + 1), through the table in place. The divergence moves the last."""
    widest, all_units = 0, 0
    for layer in range(layers):
        widest, all_units = max(widest, widths[layer]), all_units + widths[layer]
    units, top, size = widths[0], widths[layers - 1], targets + 1
    head_bias = at(weights, top * targets)
    condition_weights = at(head_bias, targets)
    state_weights = at(condition_weights, units * features)

    z, memory, u = scratch, at(scratch, size * LANES), at(scratch, 2 * size * LANES)
    conditioned = at(u, size * LANES)
    activations = at(conditioned, units * LANES)
    ping = at(activations, all_units * LANES)
    pong = at(ping, widest * LANES)
    columns = at(pong, widest * LANES)

    for first in range(0, rows, LANES):
        live = min(LANES, rows - first)
        own = at(conditions, first * features)
        _condition_rows(condition_weights, units, own, features, live, columns, conditioned)
        for part in range(size):
            store(memory, part * LANES, 0.0)
            for lane in range(live):
                z[part * LANES + lane] = states[(first + lane) * size + part]

        for step in range(steps):
            timed = at(step_bias, step * units)
            _first_layer(state_weights, timed, units, z, targets, conditioned, activations, 0, weights, 0)
            bias, source = at(state_weights, units * targets), activations
            for layer in range(1, layers):
                terms, width = widths[layer - 1], widths[layer]
                result = at(source, terms * LANES)
                _hidden_layer(at(bias, width), bias, width, source, terms, result, 0, weights, 0)
                bias, source = at(bias, width * (terms + 1)), result

            divergence = splat(0.0)
            for target in range(targets):
                store(u, target * LANES, _head(weights, targets, target, top, source) + head_bias[target])
                tangent = _tangent(state_weights, widths, layers, targets, target, activations, ping, pong)
                divergence = divergence + _head(weights, targets, target, top, tangent)
            store(u, targets * LANES, divergence)

            row = at(table, step * _ROW)
            for cell in range(0, size * LANES, LANES):
                old, field = load(z, cell), load(u, cell)
                store(z, cell, fma(row[_A], old, fma(row[_B], field, row[_C] * load(memory, cell))))
                store(memory, cell, fma(row[_P], old, row[_Q] * field))

        for part in range(size):
            for lane in range(live):
                states[(first + lane) * size + part] = z[part * LANES + lane]
