"""The fused trainer: gather, noise, forward, loss, backward and AdamW for many steps of one member.

`training_spec.py` defines the arithmetic.
"""

import math

from follmer.kernels.cpu.chip import CHUNK, LANES, TILE
from follmer.kernels.cpu.layout import ACTIVATIONS, BIAS, ENTRY, TERMS, UNITS
from follmer.kernels.cpu.source.backward import adam, backward, settle_ramps, transpose_layers
from follmer.kernels.cpu.source.forward import forward, locate, sum_ramps
from follmer.kernels.cpu.source.functions import box_muller, clip, exp, gaussian, philox, sin_cos, uniform
from follmer.kernels.cpu.source.lanes import (
    Block,
    Doubles,
    Floats,
    Longs,
    absolute,
    add_words,
    as_words,
    at,
    copysign,
    fma,
    lane_numbers,
    load,
    routine,
    splat,
    splat_word,
    store,
    total,
    where,
)
from follmer.kernels.sampling_spec import TIME_INPUTS
from follmer.kernels.training_spec import BEND, LOG_SCALE_LIMIT, Loss

_CRPS, _FIELD = int(Loss.CRPS), int(Loss.FIELD)


@routine
def _words(key: int, example: int, step: int, slot: int, held: int) -> tuple[Block, Block, Block, Block]:
    return philox(
        key, add_words(lane_numbers(), example), splat_word(step), splat_word(slot), splat_word(held)
    )


@routine
def _draw_examples(
    loss: int, law: Doubles, inputs: Floats, features: int, responses: Floats, widths: Floats, targets: int,
    row_weights: Floats, pool: Longs, count: int, cursor: int, key: int, example: int, step: int, held: int,
    x: Floats, stride: int, wanted: Floats, weights: Floats, spare: Floats,
) -> None:  # fmt: skip
    """Fill one block of rows of `x`, with their weights and the outputs `wanted`: (targets, CHUNK)."""
    rows, column = as_words(spare), at(spare, LANES)
    lead = targets + TIME_INPUTS if loss == _FIELD else 0
    cursor %= count
    for lane in range(LANES):
        rows[lane] = pool[cursor]
        cursor = 0 if cursor + 1 == count else cursor + 1
    for lane in range(LANES):
        weights[lane] = 0 if held and example + lane >= count else row_weights[rows[lane]]
        source, copy = at(inputs, rows[lane] * features), at(x, lane * stride + lead)
        for feature in range(features):
            copy[feature] = source[feature]

    t = sigma = splat(0.0)
    if loss == _FIELD:
        t = fma(uniform(_words(key, example, step, 0, held)[0]), law[1] - law[0], law[0])
        t, sigma = sin_cos(t)
        weight = load(weights, 0) * t if law[2] else load(weights, 0)
        store(weights, 0, weight / sigma if law[3] else weight)
        store(column, 0, t)
        store(column, LANES, sigma)
        for lane in range(LANES):
            x[lane * stride + targets], x[lane * stride + targets + 1] = column[lane], column[LANES + lane]

    for target in range(targets):
        for lane in range(LANES):
            cell = rows[lane] * targets + target
            column[lane], column[LANES + lane] = responses[cell], widths[cell]
        radial, angular, jitter, _ = _words(key, example, step, 1 + target, held)
        y = fma(load(column, LANES), uniform(jitter) - 0.5, load(column, 0))
        if loss == _FIELD:
            w = box_muller(radial, angular)[0]
            store(column, 0, fma(t, y, sigma * w))
            for lane in range(LANES):
                x[lane * stride + target] = column[lane]
            y = sigma * y - t * w
        store(wanted, target * CHUNK, y)


@routine
def _score(
    loss: int, out: Floats, wanted: Floats, weights: Floats, reach: Floats, targets: int, share: float
) -> float:
    """Return the chunk's weighted loss, and replace `out` by the derivatives of `share` times that."""
    summed = 0.0
    for target in range(targets):
        for row in range(0, CHUNK, LANES):
            cell, weight = target * CHUNK + row, load(weights, row)
            error = load(out, cell) - load(wanted, cell)
            if loss == _CRPS:
                beyond = absolute(load(out, cell)) - BEND
                excess = clip(beyond, 0.0, reach[target])
                growth = exp(excess)
                error = error + copysign(growth - 1.0 - excess, load(out, cell))
                log_scale = load(out, targets * CHUNK + cell)
                scale = exp(clip(log_scale, -LOG_SCALE_LIMIT, LOG_SCALE_LIMIT))
                sign, density = gaussian(error / scale)
                spread = scale * fma(density, 2.0, -1 / math.sqrt(math.pi))
                value, slope = fma(error, sign, spread), sign * where(beyond > reach[target], 1.0, growth)
                free = where(absolute(log_scale) > LOG_SCALE_LIMIT, 0.0, spread)
                store(out, targets * CHUNK + cell, free * weight * share)
            else:
                value, slope = error * error, error * 2.0
            store(out, cell, slope * weight * share)
            summed += total(value * weight)
    return summed


def train_member(
    state: Floats, size: int, shape: Longs, layers: int, outputs: int, spans: Longs, ramps: Floats,
    loss: int, law: Doubles, reach: Floats,
    inputs: Floats, features: int, responses: Floats, widths: Floats, targets: int,
    row_weights: Floats, train_rows: Longs, train_count: int, held_rows: Longs, held_count: int, key: int,
    batch: int, first_step: int, last_step: int, rate: float, decay: float, lasso: float, ema_rate: float,
    held_loss: Doubles, scratch: Floats,
) -> None:  # fmt: skip
    """Take steps `first_step` to `last_step`, then sum the held-out loss. `scratch` starts as zeros.

    `state` holds the parameters, Adam's two moments and the averaged parameters, `size` values each.
    """
    first, second, averaged = at(state, size), at(state, 2 * size), at(state, 3 * size)
    derived, gradient, landed = scratch, at(scratch, size), at(scratch, 2 * size)
    spare = at(scratch, 3 * size)
    weights, wanted = at(spare, 3 * CHUNK), at(spare, 4 * CHUNK)
    out = at(wanted, targets * CHUNK)
    places = at(out, (outputs + TILE) * CHUNK)
    x = at(places, spans[0] * CHUNK)
    slopes = at(x, shape[(layers + 1) * ENTRY + ACTIVATIONS])
    stride = shape[TERMS]
    sparse, dense = (targets + TIME_INPUTS if loss == _FIELD else 0) * shape[UNITS], shape[BIAS]

    for step in range(first_step, last_step + 1):
        held = int(step == last_step)
        parameters = averaged if held else state
        pool, count = (held_rows, held_count) if held else (train_rows, train_count)
        sum_ramps(parameters, derived, shape, spans, ramps)
        transpose_layers(parameters, derived, shape, layers)
        summed = 0.0
        for example in range(0, count if held else batch, CHUNK):
            for row in range(0, CHUNK, LANES):
                _draw_examples(
                    loss, law, inputs, features, responses, widths, targets, row_weights, pool, count,
                    (0 if held else step * batch) + example + row,
                    key, example + row, 0 if held else step, held,
                    at(x, row * stride), stride, at(wanted, row), at(weights, row), spare,
                )  # fmt: skip
            locate(x, stride, CHUNK, spans, ramps, places)
            forward(
                parameters, derived, shape, layers, outputs, int(loss == _CRPS),
                spans, places, CHUNK, x, slopes, 1 - held, out,
            )  # fmt: skip
            summed += _score(loss, out, wanted, weights, reach, targets, 1 / batch)
            if not held:
                backward(
                    parameters, derived, shape, layers, outputs, spans, places,
                    x, slopes, out, gradient, landed,
                )  # fmt: skip
        if held:
            held_loss[0] = summed
        else:
            settle_ramps(gradient, landed, shape, spans, ramps)
            for start, stop, pull in ((0, sparse, 0.0), (sparse, dense, lasso), (dense, size, 0.0)):
                adam(state, first, second, averaged, gradient, start, stop, step, rate, decay, pull, ema_rate)
