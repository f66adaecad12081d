"""A batch of examples inside the kernel: their rows, noise and ramps.

A batch is *staged* in the member's scratch as columns of `batch` floats: the examples' weights, what each
output should be, each one's width, and then the network's plain inputs.
"""

import triton
import triton.language as tl

from follmer.kernels.gpu.functions import clip, normal_quantile
from follmer.kernels.gpu.noise import box_muller, uniform
from follmer.kernels.gpu.training import layout
from follmer.kernels.sampling_spec import TIME_INPUTS
from follmer.kernels.training_spec import PROBIT_LIMIT, Loss

CRPS, FIELD, SQUARED, EVENT, MATCH = (tl.constexpr(loss.value) for loss in Loss)
LEAST_TAIL = tl.constexpr(PROBIT_LIMIT)
TIMES = tl.constexpr(TIME_INPUTS)
TILE = tl.constexpr(layout.TILE)
STAGED = tl.constexpr(32 * layout.WARPS)  # an example a thread
GATHERED = tl.constexpr(16)  # features at once


@triton.jit
def words(
    key: tl.tensor, example: tl.tensor, step: tl.tensor, slot: tl.tensor, HELD: tl.constexpr
) -> tl.tuple:
    zero = tl.zeros(example.shape, tl.int32)
    # Counters of 64 bits would silently select another generator.
    return tl.philox(
        tl.load(key),
        example.to(tl.uint32),
        (zero + step).to(tl.uint32),
        (zero + slot).to(tl.uint32),
        (zero + HELD).to(tl.uint32),
    )


@triton.jit
def draw_time(word: tl.tensor, law: tl.tuple) -> tl.tuple:
    """t, σ and the factor on the example's weight."""
    low, span, times_t, over_sigma, _ = law
    drawn = low + span * uniform(word)
    # The exact cosine: the fast one's error is absolute, and 1/σ would magnify it.
    t = tl.sin(drawn)
    sigma = tl.cos(drawn)
    return t, sigma, tl.where(times_t != 0, t, 1.0) / tl.where(over_sigma != 0, sigma, 1.0)


@triton.jit
def stage(
    staged: tl.tensor,
    data: tl.tuple,
    features: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    number: tl.tensor,
    batch: tl.tensor,
    law: tl.tuple,
    LOSS: tl.constexpr,
    TARGETS: tl.constexpr,
    LEARN: tl.constexpr,
) -> None:
    """Batch `number` (int64) of the `count` rows at `order`. Held-out ones past the last weigh 0."""
    inputs, targets, widths, weights = data
    for start in range(0, batch, STAGED):
        slot = start + tl.arange(0, STAGED)
        inside, place, column = slot < batch, number * batch + slot, staged + slot
        row = tl.load(order + place % count)
        if LEARN:
            example, step = slot, number
        else:
            example, step = place, 0

        weight, plain = tl.load(weights + row), column + (1 + 2 * TARGETS) * batch
        if LOSS == FIELD:
            t, sigma, factor = draw_time(words(key, example, step, 0, 1 - LEARN)[0], law)
            weight *= factor
            tl.store(plain + TARGETS * batch, t, inside)
            tl.store(plain + (TARGETS + 1) * batch, sigma, inside)
            plain += (TARGETS + TIMES) * batch
        if not LEARN:
            weight = tl.where(place < count, weight, 0.0)
        tl.store(column, weight, inside)

        for target in range(TARGETS):
            cell = row * TARGETS + target
            y, width = tl.load(targets + cell), tl.load(widths + cell)
            if LOSS != EVENT and LOSS != MATCH:
                drawn = words(key, example, step, 1 + target, 1 - LEARN)
                y += width * (uniform(drawn[2]) - 0.5)
            if LOSS == FIELD:
                if law[4] != 0:
                    y = clip(y, LEAST_TAIL, 1 - LEAST_TAIL)
                    y = normal_quantile(y, 1.0 - y)
                normal = box_muller(drawn[0], drawn[1])[0]
                tl.store(column + (1 + 2 * TARGETS + target) * batch, t * y + sigma * normal, inside)
                y = sigma * y - t * normal
            else:
                tl.store(column + (1 + TARGETS + target) * batch, width, inside)
            tl.store(column + (1 + target) * batch, y, inside)

        for first in range(0, features, GATHERED):
            feature = first + tl.arange(0, GATHERED)[None, :]
            wanted = inside[:, None] & (feature < features)
            values = tl.load(inputs + row[:, None] * features + feature, wanted, other=0.0)
            tl.store(plain[:, None] + feature * batch, values, wanted)
    tl.debug_barrier()


@triton.jit
def input_panel(examples: tl.tensor, number: tl.tensor, sources: tl.tuple) -> tl.tensor:
    """(examples, inputs): the inputs with these numbers. `examples` points into the first staged column.

    Each is `(staged − low)·slope − centre`, clipped if a ramp. The constant and padding have slope 0.
    """
    offsets, lows, slopes, centres, first_ramp = sources
    # Offsets come in tiles, so the compiler sees that a thread may load four examples at once.
    offset = tl.load(offsets + number) * TILE
    values = tl.load(examples[:, None] + offset[None, :])
    values = (values - tl.load(lows + number)[None, :]) * tl.load(slopes + number)[None, :]
    values = tl.where(number[None, :] >= first_ramp, clip(values, 0.0, 1.0), values)
    return values - tl.load(centres + number)[None, :]
