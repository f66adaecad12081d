"""The gradient of `forward.py`'s pass, and the AdamW step. Gradients are laid out as the parameters are."""

from follmer.kernels.cpu.chip import CHUNK, LANES, TILE
from follmer.kernels.cpu.layout import ACTIVATIONS, BIAS, ENTRY, TERMS, UNITS, WEIGHTS
from follmer.kernels.cpu.source.forward import active_ramp, ramp_weights
from follmer.kernels.cpu.source.functions import clip
from follmer.kernels.cpu.source.lanes import (
    Floats,
    Longs,
    absolute,
    at,
    fma,
    load,
    routine,
    splat,
    sqrt,
    store,
    total,
    where,
)
from follmer.kernels.cpu.source.tiles import accumulate, load_tile
from follmer.kernels.training_spec import BETA_1, BETA_2, EPSILON

# A dead unit's values decay towards the subnormal range, where arithmetic is many times slower.
_NEGLIGIBLE = 1e-25


@routine
def transpose_layers(parameters: Floats, derived: Floats, shape: Longs, layers: int) -> None:
    for layer in range(1, layers):
        entry = at(shape, layer * ENTRY)
        terms, units = entry[TERMS], entry[UNITS]
        source, transposed = at(parameters, entry[WEIGHTS]), at(derived, entry[WEIGHTS])
        for first in range(0, terms, 16):
            for unit in range(units):
                for offset in range(16):
                    transposed[unit * terms + first + offset] = source[(first + offset) * units + unit]


@routine
def _add_products(
    sums: Floats, count: int, width: int, scalars: Floats, along: int, across: int, blocks: Floats
) -> None:
    """`sums[i] += Σ_row scalars[row·along + i·across] · blocks[row]`, for `count` rows of `width` sums."""
    for unit in range(0, width, LANES):
        for first in range(0, count, TILE):
            tile = load_tile(sums, first * width + unit, width)
            tile = accumulate(
                tile, at(scalars, first * across), along, across, at(blocks, unit), width, CHUNK
            )
            for member in range(TILE):
                store(sums, (first + member) * width + unit, tile[member])


@routine
def _pull_back(
    deltas: Floats, width: int, scalars: Floats, along: int, across: int, weights: Floats, terms: int
) -> None:
    """Multiply each row's slopes, held in `deltas`, by the error that the next layer sends back."""
    zero = splat(0.0)
    for unit in range(0, width, LANES):
        for row in range(0, CHUNK, TILE):
            tile = (zero, zero, zero, zero)
            tile = accumulate(tile, at(scalars, row * across), along, across, at(weights, unit), width, terms)
            for member in range(TILE):
                cell = (row + member) * width + unit
                store(deltas, cell, load(deltas, cell) * tile[member])


@routine
def backward(
    parameters: Floats, derived: Floats, shape: Longs, layers: int, outputs: int, spans: Longs,
    places: Floats, activations: Floats, slopes: Floats, errors: Floats, gradient: Floats, landed: Floats,
) -> None:  # fmt: skip
    """Add one chunk's gradient, given the loss's derivatives `errors`: (outputs, CHUNK). Overwrites `slopes`.

    A ramp's weight gets only the rows that lie on it. `landed` sums those rows' errors for `settle_ramps`.
    """
    head = at(shape, layers * ENTRY)
    width, top = head[TERMS], head[ACTIVATIONS]
    _add_products(at(gradient, head[WEIGHTS]), outputs, width, errors, 1, CHUNK, at(activations, top))
    for output in range(outputs):
        for row in range(0, CHUNK, LANES):
            gradient[head[BIAS] + output] += total(load(errors, output * CHUNK + row))
    _pull_back(at(slopes, top), width, errors, CHUNK, 1, at(parameters, head[WEIGHTS]), outputs)

    for layer in range(layers - 1, -1, -1):
        entry = at(shape, layer * ENTRY)
        terms, units, below = entry[TERMS], entry[UNITS], entry[ACTIVATIONS]
        deltas = at(slopes, entry[ENTRY + ACTIVATIONS])
        _add_products(at(gradient, entry[WEIGHTS]), terms, units, at(activations, below), terms, 1, deltas)
        for unit in range(0, units, LANES):
            sums = load(gradient, entry[BIAS] + unit)
            for row in range(CHUNK):
                sums = sums + load(deltas, row * units + unit)
            store(gradient, entry[BIAS] + unit, sums)
        if layer:
            _pull_back(at(slopes, below), terms, deltas, 1, units, at(derived, entry[WEIGHTS]), units)

    units, deltas, partial = (
        shape[UNITS],
        at(slopes, shape[ENTRY + ACTIVATIONS]),
        ramp_weights(gradient, shape),
    )
    for span in range(spans[0]):
        for row in range(CHUNK):
            ramp, fraction = active_ramp(spans, places, span, row)
            for unit in range(0, units, LANES):
                cell, delta = ramp * units + unit, load(deltas, row * units + unit)
                store(partial, cell, fma(fraction, delta, load(partial, cell)))
                store(landed, cell, load(landed, cell) + delta)


@routine
def settle_ramps(gradient: Floats, landed: Floats, shape: Longs, spans: Longs, ramps: Floats) -> None:
    """Give each ramp's weight the rows that lie above it, and the share of its centre. Clears `landed`."""
    units, partial = shape[UNITS], ramp_weights(gradient, shape)
    for unit in range(0, units, LANES):
        every_row = load(gradient, shape[BIAS] + unit)
        for span in range(spans[0]):
            above = splat(0.0)
            for ramp in range(spans[2 * span + 3] - 1, spans[2 * span + 1] - 1, -1):
                cell = ramp * units + unit
                store(partial, cell, fma(-ramps[3 * ramp + 2], every_row, load(partial, cell) + above))
                above = above + load(landed, cell)
                store(landed, cell, 0.0)


@routine
def adam(
    parameters: Floats, first: Floats, second: Floats, averaged: Floats, gradient: Floats,
    start: int, stop: int, step: int, rate: float, decay: float, lasso: float, ema_rate: float,
) -> None:  # fmt: skip
    """Update entries `start` to `stop`, and clear their gradient."""
    stride, unbias = rate / (1 - BETA_1 ** (step + 1)), 1 / (1 - BETA_2 ** (step + 1))
    pull = max(rate * lasso, _NEGLIGIBLE)
    for cell in range(start, stop, LANES):
        slope = load(gradient, cell)
        mean = fma(load(first, cell), BETA_1, slope * (1 - BETA_1))
        square = fma(load(second, cell), BETA_2, fma(slope, slope, _NEGLIGIBLE) * (1 - BETA_2))
        move = mean / (sqrt(square * unbias) + EPSILON)
        value = fma(move, -stride, load(parameters, cell) * (1 - rate * decay))
        value = value - clip(value, -pull, pull)
        average = load(averaged, cell)
        average = fma(value - average, ema_rate, average)
        store(first, cell, where(splat(_NEGLIGIBLE) > absolute(mean), 0.0, mean))
        store(second, cell, square)
        store(parameters, cell, value)
        store(averaged, cell, where(splat(_NEGLIGIBLE) > absolute(average), 0.0, average))
        store(gradient, cell, 0.0)
