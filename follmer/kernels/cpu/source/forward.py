"""An MLP's forward pass with units across the lanes, for training and for the location-scale network.

A row's result never depends on its neighbours, and a single row costs little. `cpu/layout.py` describes
the `shape` table and the `parameters` and `derived` buffers.

Ramps cost two loads a column however many there are: all ramps below a value are 1 and all above are 0,
so their share of the first layer is a running sum of weights plus a fraction of the way to the next sum.
"""

import numpy as np

from follmer.kernels.cpu.chip import CHUNK, LANES, SPAN, TILE
from follmer.kernels.cpu.layout import ACTIVATIONS, BIAS, ENTRY, TERMS, UNITS, WEIGHTS
from follmer.kernels.cpu.source.functions import clip, exp
from follmer.kernels.cpu.source.lanes import (
    Floats,
    Longs,
    at,
    fma,
    inlined,
    load,
    local_span,
    maximum,
    routine,
    splat,
    store,
    total,
    where,
)
from follmer.kernels.cpu.source.tiles import accumulate


@inlined
def ramp_weights(buffer: Floats, shape: Longs) -> Floats:
    return at(buffer, shape[WEIGHTS] + shape[TERMS] * shape[UNITS])


@routine
def sum_ramps(parameters: Floats, derived: Floats, shape: Longs, spans: Longs, ramps: Floats) -> None:
    """Derive each column's running sums of ramp weights, and the first bias less the ramps' centres."""
    units, weights, sums = shape[UNITS], ramp_weights(parameters, shape), ramp_weights(derived, shape)
    for unit in range(0, units, LANES):
        bias = load(parameters, shape[BIAS] + unit)
        for span in range(spans[0]):
            running = splat(0.0)
            for ramp in range(spans[2 * span + 1], spans[2 * span + 3]):
                weight = load(weights, ramp * units + unit)
                running, bias = running + weight, fma(-ramps[3 * ramp + 2], weight, bias)
                store(sums, ramp * units + unit, running)
        store(derived, shape[BIAS] + unit, bias)


@routine
def locate(x: Floats, stride: int, rows: int, spans: Longs, ramps: Floats, places: Floats) -> None:
    """How far along its column's ramps each value lies, counted in ramps: (spans, CHUNK)."""
    for span in range(spans[0]):
        first, column, end = spans[2 * span + 1], spans[2 * span + 2], spans[2 * span + 3]
        for row in range(rows):
            places[span * CHUNK + row] = x[row * stride + column]
        for row in range(0, rows, LANES):
            value, place = load(places, span * CHUNK + row), splat(0.0)
            for ramp in range(first, end):
                place = place + clip((value - ramps[3 * ramp]) * ramps[3 * ramp + 1], 0.0, 1.0)
            store(places, span * CHUNK + row, place)


@inlined
def active_ramp(spans: Longs, places: Floats, span: int, row: int) -> tuple[int, float]:
    """The ramp that a value lies on, and how far up it."""
    first, place = spans[2 * span + 1], places[span * CHUNK + row]
    whole = min(int(place), spans[2 * span + 3] - first - 1) if place > 0 else 0
    return first + whole, place - np.float32(whole)


@routine
def _add_ramps(derived: Floats, shape: Longs, spans: Longs, places: Floats, rows: int, out: Floats) -> None:
    """A column at a time, so that its running sums stay in cache."""
    units, sums = shape[UNITS], ramp_weights(derived, shape)
    for span in range(spans[0]):
        for row in range(rows):
            ramp, fraction = active_ramp(spans, places, span, row)
            later = ramp > spans[2 * span + 1]
            above, own = at(sums, ramp * units), at(out, row * units)
            below, rest = at(above, -units * later), (np.float32(1) - fraction) * np.float32(later)
            for unit in range(0, units, LANES):
                store(
                    own, unit, fma(fraction, load(above, unit), fma(rest, load(below, unit), load(own, unit)))
                )


@routine
def _activate(values: Floats, slopes: Floats, count: int, silu: int, learning: int) -> None:
    if not silu:
        for cell in range(0, count, LANES):
            x = load(values, cell)
            store(values, cell, maximum(0.0, x))
            store(slopes, cell, where(x > 0.0, 1.0, 0.0))
        return
    # In two loops, since one would wait on its own long chain.
    powers = local_span()
    for start in range(0, count, SPAN):
        own, length = at(values, start), min(SPAN, count - start)
        for cell in range(0, length, LANES):
            store(powers, cell, exp(0.0 - load(own, cell)))
        for cell in range(0, length, LANES):
            gate = 1.0 / (1.0 + load(powers, cell))
            value = load(own, cell) * gate
            store(own, cell, value)
            if learning:
                store(slopes, start + cell, fma(value, 1.0 - gate, gate))


@routine
def forward(
    parameters: Floats, derived: Floats, shape: Longs, layers: int, outputs: int, silu: int,
    spans: Longs, places: Floats, rows: int, activations: Floats, slopes: Floats, learning: int, out: Floats,
) -> None:  # fmt: skip
    """From the inputs at the start of `activations` to `out`: (outputs, CHUNK)."""
    for layer in range(layers):
        entry = at(shape, layer * ENTRY)
        terms, units, written = entry[TERMS], entry[UNITS], entry[ENTRY + ACTIVATIONS]
        source, weights = at(activations, entry[ACTIVATIONS]), at(parameters, entry[WEIGHTS])
        for unit in range(0, units, LANES):
            bias = load(parameters if layer else derived, entry[BIAS] + unit)
            for row in range(0, rows, TILE):
                tile = (bias, bias, bias, bias)
                tile = accumulate(tile, at(source, row * terms), 1, terms, at(weights, unit), units, terms)
                for member in range(TILE):
                    store(activations, written + (row + member) * units + unit, tile[member])
        if not layer:
            _add_ramps(derived, shape, spans, places, rows, at(activations, written))
        _activate(at(activations, written), at(slopes, written), rows * units, silu, learning)

    head = at(shape, layers * ENTRY)
    terms = head[TERMS]
    for output in range(outputs):
        for row in range(rows):
            sums = splat(0.0)
            for term in range(0, terms, LANES):
                weight = load(parameters, head[WEIGHTS] + output * terms + term)
                sums = fma(load(activations, head[ACTIVATIONS] + row * terms + term), weight, sums)
            out[output * CHUNK + row] = total(sums) + parameters[head[BIAS] + output]


def prepare_stack(
    parameters: Floats, derived: Floats, size: int, members: int, shape: Longs, spans: Longs, ramps: Floats
) -> None:
    for member in range(members):
        sum_ramps(
            at(parameters, member * size), at(derived, member * shape[ENTRY + WEIGHTS]), shape, spans, ramps
        )


def evaluate_stack(
    parameters: Floats, derived: Floats, size: int, members: int, shape: Longs, layers: int, outputs: int,
    spans: Longs, ramps: Floats, inputs: Floats, features: int, rows: int,
    out: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """Add the mean of a SiLU stack's members to `out`: (rows, outputs)."""
    results, places = scratch, at(scratch, outputs * CHUNK)
    activations, share, stride = at(places, spans[0] * SPAN), 1 / members, shape[TERMS]
    # One member takes a whole span of rows, since all members' weights together would not stay in cache.
    for top in range(0, rows, SPAN):
        for member in range(members):
            for start in range(top, min(top + SPAN, rows), CHUNK):
                live, located = min(CHUNK, rows - start), at(places, (start - top) * spans[0])
                for row in range(live):
                    source, copy = at(inputs, (start + row) * features), at(activations, row * stride)
                    for feature in range(features):
                        copy[feature] = source[feature]
                if not member:
                    locate(activations, stride, live, spans, ramps, located)
                forward(
                    at(parameters, member * size), at(derived, member * shape[ENTRY + WEIGHTS]),
                    shape, layers, outputs, 1,
                    spans, located, live, activations, activations, 0, results,
                )  # fmt: skip
                for row in range(live):
                    for output in range(outputs):
                        out[(start + row) * outputs + output] += results[output * CHUNK + row] * share
