"""The trainer's kernel. `training_spec.py` defines a step, and `layout.py` where the parameters lie."""

import triton
import triton.language as tl

from follmer.kernels.gpu.training import layout
from follmer.kernels.gpu.training.examples import stage
from follmer.kernels.gpu.training.head import WIDTH
from follmer.kernels.gpu.training.layers import (
    AVERAGED,
    backward,
    first_backward,
    first_forward,
    middle_forward,
    top_forward,
)
from follmer.kernels.torch_parts import ROSTER_COLUMNS

COPIES = tl.constexpr(len(layout.COPIES))
LAYER = tl.constexpr((layout.WIDTH + 1) * layout.WIDTH)
ROSTER = tl.constexpr(len(ROSTER_COLUMNS))
KEY, DATASET, TRAIN, HELD = (
    tl.constexpr(ROSTER_COLUMNS.index(name)) for name in ("key", "dataset", "train start", "held start")
)
# Triton would compile again when one of these is 1 or a multiple of 16. Other sizes always are multiples.
_COUNTS = ["rows", "input_rows", "features", "first_ramp", "first_step", "steps"]
_FLAGS = ["times_t", "over_sigma", "probit"]


@triton.jit(do_not_specialize=_COUNTS + _FLAGS)
def run_batches(
    state: tl.tensor,  # (members, COPIES, size)
    scratch: tl.tensor,  # (programs, scratch_size)
    totals: tl.tensor,  # (programs,), float64
    active: tl.tensor,  # (programs,), int64
    rates: tl.tensor,  # (programs,)
    corrections: tl.tensor,  # (steps, 2): Adam's factors on its moments
    roster: tl.tensor,
    order: tl.tensor,
    inputs: tl.tensor,
    targets: tl.tensor,
    widths: tl.tensor,
    weights: tl.tensor,
    constants: tl.tensor,  # for each target: its reach under CRPS, and its base under EVENT
    offsets: tl.tensor,  # (padded_inputs,), as are the next four; see `input_panel`
    lows: tl.tensor,
    slopes: tl.tensor,
    centres: tl.tensor,
    lassos: tl.tensor,
    size: tl.tensor,
    scratch_size: tl.tensor,
    padded_inputs: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    input_rows: tl.tensor,  # 0 where the data sets share their inputs
    features: tl.tensor,
    first_ramp: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    decay: tl.tensor,
    ema_rate: tl.tensor,
    time_low: tl.tensor,
    time_span: tl.tensor,
    times_t: tl.tensor,
    over_sigma: tl.tensor,
    probit: tl.tensor,
    LOSS: tl.constexpr,
    TARGETS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    PANEL: tl.constexpr,
    MIDDLES: tl.constexpr,  # hidden layers between the first and the top one
    LEARN: tl.constexpr,
) -> None:
    """Take `steps` for one member or, without LEARN, sum its held-out loss under the averaged weights."""
    program = tl.program_id(0).to(tl.int64)
    member = tl.load(active + program)
    entry = roster + member * ROSTER
    dataset = tl.load(entry + DATASET)
    cells = dataset * rows * TARGETS
    data = (inputs + dataset * input_rows * features, targets + cells, widths + cells, weights)
    law = (time_low, time_span, times_t, over_sigma, probit)
    sources = (offsets, lows, slopes, centres, first_ramp)

    span = entry + (TRAIN if LEARN else HELD)
    own_order, count = order + tl.load(span), tl.load(span + 1)
    first = state + (member * COPIES + (0 if LEARN else AVERAGED)) * size
    second = first + padded_inputs * WIDTH
    sums = scratch + program * scratch_size
    below_top, staged = sums + MIDDLES * WIDTH * batch, sums + (MIDDLES + 2) * WIDTH * batch

    if LEARN:
        number = first_step.to(tl.int64)
        stop = number + steps
    else:
        number, stop = tl.zeros((), tl.int64), (count + batch - 1) // batch
    total = tl.zeros((), tl.float64)
    while number < stop:
        stage(staged, data, features, own_order, count, entry + KEY, number, batch, law, LOSS, TARGETS, LEARN)
        if LEARN:
            factors = corrections + 2 * (number - first_step)
            adam = (size, tl.load(rates + program), decay, ema_rate, tl.load(factors), tl.load(factors + 1))
        else:
            adam = (size,)  # type: ignore[assignment]
        first_forward(first, staged, sums, sources, padded_inputs, batch, PANEL)
        for up in range(MIDDLES):
            middle_forward(second + up * LAYER, sums + up * WIDTH * batch, batch, LOSS)
        top = second + MIDDLES * LAYER
        total += top_forward(top, below_top, staged, constants, batch, adam, LOSS, TARGETS, HEAD_ROWS, LEARN)
        if LEARN:
            for down in range(MIDDLES + 1):
                backward(top - down * LAYER, below_top - down * WIDTH * batch, batch, adam, LOSS)
            first_backward(first, staged, sums, sources, lassos, padded_inputs, batch, adam, PANEL)
        number += 1
    if not LEARN:
        tl.store(totals + program, total)
