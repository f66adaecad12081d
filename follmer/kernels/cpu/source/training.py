"""The fused trainer: gather, noise, forward, loss, backward and AdamW for many steps of one member.

`training_spec.py` defines the arithmetic.
"""

import math

from follmer.kernels.cpu.chip import CHUNK, LANES, TILE
from follmer.kernels.cpu.layout import ACTIVATIONS, BIAS, ENTRY, TERMS, UNITS
from follmer.kernels.cpu.source.backward import adam, backward, settle_ramps, transpose_layers
from follmer.kernels.cpu.source.forward import forward, locate, sum_ramps
from follmer.kernels.cpu.source.functions import (
    box_muller,
    clip,
    exp,
    gaussian,
    log,
    log_1p,
    normal_quantile,
    philox,
    sin_cos,
    uniform,
)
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
    maximum,
    routine,
    splat,
    splat_word,
    store,
    total,
    where,
)
from follmer.kernels.sampling_spec import TIME_INPUTS
from follmer.kernels.training_spec import BEND, LEAST_RATE, LOG_SCALE_LIMIT, PROBIT_LIMIT, Loss

_CRPS, _FIELD, _SQUARED, _EVENT, _MATCH = map(int, Loss)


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
    """Fill a block of rows of `x`, their weights and `wanted`: (2·targets, CHUNK), outputs then widths."""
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
        store(wanted, (targets + target) * CHUNK, load(column, LANES))
        if loss >= _EVENT:
            store(wanted, target * CHUNK, load(column, 0))
            continue
        radial, angular, jitter, _ = _words(key, example, step, 1 + target, held)
        y = fma(load(column, LANES), uniform(jitter) - 0.5, load(column, 0))
        if loss == _FIELD:
            if law[4]:
                y = clip(y, PROBIT_LIMIT, 1 - PROBIT_LIMIT)
                y = normal_quantile(y, 1.0 - y)
            w = box_muller(radial, angular)[0]
            store(column, 0, fma(t, y, sigma * w))
            for lane in range(LANES):
                x[lane * stride + target] = column[lane]
            y = sigma * y - t * w
        store(wanted, target * CHUNK, y)


@routine
def _event_loss(output: Block, event: Block, exposure: Block) -> tuple[Block, Block]:
    small = exp(0.0 - absolute(output))
    rate = fma(exposure, maximum(output, 0.0) + log_1p(small), LEAST_RATE)
    growth = exposure * where(output > 0.0, 1.0, small) / (1.0 + small)
    none = exp(0.0 - rate)
    series = rate * fma(rate, fma(rate, fma(rate, -1 / 24, 1 / 6), -0.5), 1.0)
    chance = where(rate > 0.1, 1.0 - none, series)
    happened = event > 0.5
    return where(happened, 0.0 - log(chance), rate), growth * where(happened, 0.0 - none / chance, 1.0)


@routine
def _score(
    loss: int, out: Floats, wanted: Floats, weights: Floats, constants: Floats, targets: int, share: float
) -> float:
    """Return the chunk's weighted loss, and replace `out` by the derivatives of `share` times that."""
    summed = 0.0
    for target in range(targets):
        for row in range(0, CHUNK, LANES):
            cell, weight = target * CHUNK + row, load(weights, row)
            error = load(out, cell) - load(wanted, cell)
            width = load(wanted, targets * CHUNK + cell)
            if loss == _CRPS:
                weight = where(splat(0.0) > width, 0.0, weight)
                beyond = absolute(load(out, cell)) - BEND
                excess = clip(beyond, 0.0, constants[target])
                growth = exp(excess)
                error = error + copysign(growth - 1.0 - excess, load(out, cell))
                log_scale = load(out, targets * CHUNK + cell)
                scale = exp(clip(log_scale, -LOG_SCALE_LIMIT, LOG_SCALE_LIMIT))
                sign, density = gaussian(error / scale)
                spread = scale * fma(density, 2.0, -1 / math.sqrt(math.pi))
                value, slope = fma(error, sign, spread), sign * where(beyond > constants[target], 1.0, growth)
                free = where(absolute(log_scale) > LOG_SCALE_LIMIT, 0.0, spread)
                store(out, targets * CHUNK + cell, free * weight * share)
            elif loss == _EVENT:
                value, slope = _event_loss(load(out, cell) + constants[target], load(wanted, cell), width)
            elif loss == _MATCH:
                value, slope = error * error * width, error * width * 2.0
            else:
                value, slope = error * error, error * 2.0
            store(out, cell, slope * weight * share)
            summed += total(value * weight)
    return summed


def train_member(
    state: Floats, size: int, shape: Longs, layers: int, outputs: int, spans: Longs, ramps: Floats,
    loss: int, law: Doubles, constants: Floats,
    inputs: Floats, features: int, responses: Floats, widths: Floats, targets: int,
    row_weights: Floats, train_rows: Longs, train_count: int, held_rows: Longs, held_count: int, key: int,
    batch: int, first_step: int, last_step: int, rate: float, decay: float, lasso: float, ema_rate: float,
    held_loss: Doubles, scratch: Floats,
) -> None:  # fmt: skip
    """Take steps `first_step` to `last_step`, then sum the held-out loss. `scratch` starts as zeros.

    `state` holds the parameters, Adam's two moments and the averaged parameters, `size` values each.
    `constants` holds each target's reach, or its base under the event loss.
    """
    first, second, averaged = at(state, size), at(state, 2 * size), at(state, 3 * size)
    derived, gradient, landed = scratch, at(scratch, size), at(scratch, 2 * size)
    spare = at(scratch, 3 * size)
    weights, wanted = at(spare, 3 * CHUNK), at(spare, 4 * CHUNK)
    out = at(wanted, 2 * targets * CHUNK)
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
                parameters, derived, shape, layers, outputs, int(loss != _FIELD and loss != _SQUARED),
                spans, places, CHUNK, x, slopes, 1 - held, out,
            )  # fmt: skip
            summed += _score(loss, out, wanted, weights, constants, targets, 1 / batch)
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
