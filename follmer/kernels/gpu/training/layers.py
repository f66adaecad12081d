"""A batch's way through the hidden layers and back, a layer at a time, and the update.

Only one layer's gradient is in registers at once, and it is applied as soon as the batch has passed. Between
layers a batch waits in scratch as `sums`, (batch, WIDTH) before the activation. On the way back the loss's
slopes in those sums take their place. The top layer's own sums go straight into the head.

Which thread holds which element is the compiler's choice, and may differ between a load and a store. So a
barrier stands between any two uses of an address of which one is a store.
"""

import triton
import triton.language as tl

from follmer.kernels import training_spec
from follmer.kernels.gpu.functions import clip
from follmer.kernels.gpu.training import layout
from follmer.kernels.gpu.training.examples import FIELD, SQUARED, TILE, input_panel
from follmer.kernels.gpu.training.head import WIDTH, judge

BETA_1, BETA_2, EPSILON = map(
    tl.constexpr, (training_spec.BETA_1, training_spec.BETA_2, training_spec.EPSILON)
)
FIRST_MOMENT, SECOND_MOMENT = tl.constexpr(layout.FIRST_MOMENT), tl.constexpr(layout.SECOND_MOMENT)
AVERAGED = tl.constexpr(layout.AVERAGED)
BIAS = tl.constexpr(layout.WIDTH**2)  # from the start of a later layer


@triton.jit
def split(values: tl.tensor) -> tl.tuple:
    """The values rounded to TF32's eleven bits, and the remainders. A NaN stays one in the remainder."""
    rounded = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return rounded, values - rounded


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right` by three TF32 products. Triton's own "tf32x3" needs a second accumulator."""
    left_rounded, left_rest = split(left)
    right_rounded, right_rest = split(right)
    total = tl.dot(left_rest, right_rounded, total, input_precision="tf32")
    total = tl.dot(left_rounded, right_rest, total, input_precision="tf32")
    return tl.dot(left_rounded, right_rounded, total, input_precision="tf32")


@triton.jit
def rows_at(start: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return start + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def activate(sums: tl.tensor, LOSS: tl.constexpr) -> tl.tuple:
    """The units, and their slopes in `sums`."""
    if LOSS != FIELD and LOSS != SQUARED:
        gate = 1.0 / (1.0 + tl.exp(-sums))
        units = sums * gate
        slopes = gate + units * (1.0 - gate)
    else:
        units, slopes = tl.where(sums < 0, 0.0, sums), tl.where(sums > 0, 1.0, 0.0)
    return units, slopes


@triton.jit
def update(parameters: tl.tensor, gradient: tl.tensor, lasso: tl.tensor, adam: tl.tuple) -> None:
    """AdamW, the lasso and the average, at these pointers. A member's copies lie `size` apart."""
    size, rate, decay, ema_rate, first_correction, second_correction = adam
    value, averaged = tl.load(parameters), tl.load(parameters + AVERAGED * size)
    first, second = tl.load(parameters + FIRST_MOMENT * size), tl.load(parameters + SECOND_MOMENT * size)
    tl.debug_barrier()
    first += (1 - BETA_1) * (gradient - first)
    second += (1 - BETA_2) * (gradient * gradient - second)
    value -= rate * (
        first * first_correction / (tl.sqrt(second * second_correction) + EPSILON) + decay * value
    )
    value -= clip(value, -rate * lasso, rate * lasso)
    tl.store(parameters, value)
    tl.store(parameters + FIRST_MOMENT * size, first)
    tl.store(parameters + SECOND_MOMENT * size, second)
    tl.store(parameters + AVERAGED * size, averaged + ema_rate * (value - averaged))


@triton.jit
def update_layer(layer: tl.tensor, gradients: tl.tuple, adam: tl.tuple) -> None:
    """Rows of weights, then one of biases."""
    weights, biases = gradients
    update(rows_at(layer, weights.shape[0]), weights, 0.0, adam)
    update(layer + weights.shape[0] * WIDTH + tl.arange(0, WIDTH), biases, 0.0, adam)


@triton.jit
def no_gradients(ROWS: tl.constexpr) -> tl.tuple:
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((WIDTH,), tl.float32)


@triton.jit
def forward_tile(layer: tl.tensor, below: tl.tensor, LOSS: tl.constexpr) -> tl.tensor:
    """A tile's sums in this layer, from the pointers to its sums in the layer below."""
    units = activate(tl.load(below), LOSS)[0]
    sums = dot(units, tl.load(rows_at(layer, WIDTH)), tl.zeros((TILE, WIDTH), tl.float32))
    return sums + tl.load(layer + BIAS + tl.arange(0, WIDTH))[None, :]


@triton.jit
def first_forward(
    layer: tl.tensor,
    staged: tl.tensor,
    sums: tl.tensor,
    sources: tl.tuple,
    padded_inputs: tl.tensor,
    batch: tl.tensor,
    PANEL: tl.constexpr,
) -> None:
    for start in range(0, batch, TILE):
        total = tl.zeros((TILE, WIDTH), tl.float32)
        for first in range(0, padded_inputs, PANEL):
            values = input_panel(staged + start + tl.arange(0, TILE), first + tl.arange(0, PANEL), sources)
            total = dot(values, tl.load(rows_at(layer + first * WIDTH, PANEL)), total)
        tl.store(rows_at(sums + start * WIDTH, TILE), total)
    tl.debug_barrier()


@triton.jit
def first_backward(
    layer: tl.tensor,
    staged: tl.tensor,
    slopes: tl.tensor,
    sources: tl.tuple,
    lassos: tl.tensor,
    padded_inputs: tl.tensor,
    batch: tl.tensor,
    adam: tl.tuple,
    PANEL: tl.constexpr,
) -> None:
    for first in range(0, padded_inputs, PANEL):
        number = first + tl.arange(0, PANEL)
        # Transposed, since Hopper's fast product needs 64 rows and a panel may have 16.
        gradient = tl.zeros((WIDTH, PANEL), tl.float32)
        for start in range(0, batch, TILE):
            values = input_panel(staged + start + tl.arange(0, TILE), number, sources)
            gradient = dot(tl.trans(tl.load(rows_at(slopes + start * WIDTH, TILE))), values, gradient)
        update(
            rows_at(layer + first * WIDTH, PANEL), tl.trans(gradient), tl.load(lassos + number)[:, None], adam
        )
    tl.debug_barrier()


@triton.jit
def middle_forward(layer: tl.tensor, below: tl.tensor, batch: tl.tensor, LOSS: tl.constexpr) -> None:
    for start in range(0, batch, TILE):
        tile = rows_at(below + start * WIDTH, TILE)
        tl.store(tile + batch * WIDTH, forward_tile(layer, tile, LOSS))
    tl.debug_barrier()


@triton.jit
def top_forward(
    layer: tl.tensor,
    below: tl.tensor,
    staged: tl.tensor,
    constants: tl.tensor,
    batch: tl.tensor,
    adam: tl.tuple,
    LOSS: tl.constexpr,
    TARGETS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    LEARN: tl.constexpr,
) -> tl.tensor:
    """The batch's summed loss. To LEARN, this also updates the head and leaves the top layer's slopes."""
    head, gradients = layer + BIAS + WIDTH, no_gradients(HEAD_ROWS)
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, batch, TILE):
        tile, examples = rows_at(below + start * WIDTH, TILE), staged + start + tl.arange(0, TILE)
        units, unit_slopes = activate(forward_tile(layer, tile, LOSS), LOSS)
        losses, slopes, gradients = judge(
            units, head, gradients, examples, batch, constants, LOSS, TARGETS, HEAD_ROWS
        )
        total += losses
        if LEARN:
            tl.store(tile + batch * WIDTH, slopes * unit_slopes)
    if LEARN:
        update_layer(head, gradients, adam)
    tl.debug_barrier()
    return tl.sum(total.to(tl.float64), 0)


@triton.jit
def backward(
    layer: tl.tensor, below: tl.tensor, batch: tl.tensor, adam: tl.tuple, LOSS: tl.constexpr
) -> None:
    """Update a later layer from its slopes, and replace the sums `below` by theirs."""
    gradient, bias_gradient = no_gradients(WIDTH)
    for start in range(0, batch, TILE):
        tile = rows_at(below + start * WIDTH, TILE)
        units, unit_slopes = activate(tl.load(tile), LOSS)
        slopes = tl.load(tile + batch * WIDTH)
        gradient = dot(tl.trans(units), slopes, gradient)
        bias_gradient += tl.sum(slopes, 0)
        passed = dot(slopes, tl.trans(tl.load(rows_at(layer, WIDTH))), tl.zeros((TILE, WIDTH), tl.float32))
        tl.debug_barrier()
        tl.store(tile, passed * unit_slopes)
    update_layer(layer, (gradient, bias_gradient), adam)
    tl.debug_barrier()
