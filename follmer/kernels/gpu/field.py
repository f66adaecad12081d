"""The MLP inside the fused kernel. `layout.py` describes the panels and packs the weights.

An *operand* is a tuple of float16 tiles that add up to the values: their rounding alone or, for
float32 accuracy, that and the remainder. A *matrix* is a tuple of operands by output and input panel.
"""

# Triton builds tuples by adding to them, and reads an annotated name as a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from follmer.kernels.gpu import layout
from follmer.kernels.gpu.noise import INTERPRETED

TILE = tl.constexpr(layout.TILE)
DOT_DEPTH = tl.constexpr(layout.DOT_DEPTH)
CONDITION_PANEL = tl.constexpr(layout.CONDITION_PANEL)


@triton.jit
def operand(values: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    head = values.to(tl.float16)
    parts = (head,)
    if PARTS == 2:
        parts += ((values - head.to(tl.float32)).to(tl.float16),)
    return parts


@triton.jit
def activate(values: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """The ReLU, as an operand. A NaN stays one."""
    if PARTS == 2 or INTERPRETED:
        parts = operand(tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL), PARTS)
    else:
        # One instruction rectifies and rounds two values. Its first source fills the upper half.
        CONVERT: tl.constexpr = "cvt.rn.relu.f16x2.f32 $0, $2, $1;"
        parts = (tl.inline_asm_elementwise(CONVERT, "=r,r,r", [values], tl.float16, is_pure=True, pack=2),)
    return parts


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # Unlike a tensor core, numpy's float32 product rounds a row by its place in the tile.
        total += tl.dot(left.to(tl.float64), right.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def product(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. The product of two remainders is below float32's rounding."""
    if len(left) == 2:
        total = dot(left[0], right[1], dot(left[1], right[0], total))
    return dot(left[0], right[0], total)


@triton.jit
def load_operand(
    weights: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """An operand, and the pointer past it."""
    parts = ()
    for _ in tl.static_range(PARTS):
        parts += (tl.load(weights + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]),)
        weights += ROWS * COLUMNS
    return parts, weights


@triton.jit
def load_matrix(
    weights: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """A matrix, and the pointer past it."""
    matrix = ()
    for j in tl.static_range(len(OUTPUTS)):
        column = ()
        for i in tl.static_range(len(INPUTS)):
            block, weights = load_operand(weights, INPUTS[i], OUTPUTS[j], PARTS)
            column += (block,)
        matrix += (column,)
    return matrix, weights


@triton.jit
def load_field(
    weights: tl.tensor, INPUTS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """Each layer's matrix, the bias blocks of the layers between, and the pointer to the hoisted blocks."""
    matrix, weights = load_matrix(weights, INPUTS, HIDDEN[0], PARTS)
    matrices, biases = (matrix,), ()
    for layer in tl.static_range(1, len(HIDDEN)):
        bias, weights = load_matrix(weights, (DOT_DEPTH,), HIDDEN[layer], 1)
        matrix, weights = load_matrix(weights, HIDDEN[layer - 1], HIDDEN[layer], PARTS)
        matrices += (matrix,)
        biases += (bias,)
    matrix, weights = load_matrix(weights, HIDDEN[len(HIDDEN) - 1], (OUTPUTS,), PARTS)
    matrices += (matrix,)
    return matrices, biases, weights


@triton.jit
def condition_panel(
    conditions: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, FEATURES: tl.constexpr
) -> tl.tensor:
    """Features `first` on, then a 1, with zeros on both sides. `conditions` is a column of row pointers."""
    feature = first + tl.arange(0, WIDTH)[None, :]
    values = tl.load(conditions + feature, mask=(feature >= 0) & (feature < FEATURES), other=0.0)
    return tl.where(feature == FEATURES, 1.0, values)


@triton.jit
def hoisted_terms(
    conditions: tl.tensor,
    weights: tl.tensor,
    FIRST: tl.constexpr,
    FEATURES: tl.constexpr,
    HOISTED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """What features `FIRST` on add to each panel of the first layer. Zero when nothing is hoisted."""
    terms = ()
    for j in tl.static_range(len(OUTPUTS)):
        term = tl.zeros((TILE, OUTPUTS[j]), tl.float32)
        if HOISTED > 0:
            for panel in range(HOISTED):
                values = condition_panel(
                    conditions, FIRST + panel * CONDITION_PANEL, CONDITION_PANEL, FEATURES
                )
                block, weights = load_operand(weights, CONDITION_PANEL, OUTPUTS[j], PARTS)
                term = product(operand(values, PARTS), block, term)
        terms += (term,)
    return terms


@triton.jit
def accumulate(inputs: tl.tuple, column: tl.tuple, total: tl.tensor) -> tl.tensor:
    for i in tl.static_range(len(inputs)):
        total = product(inputs[i], column[i], total)
    return total


@triton.jit
def evaluate(
    first: tl.tuple,
    further: tl.tuple,
    hoisted: tl.tuple,
    matrices: tl.tuple,
    biases: tl.tuple,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """The last layer's output, without its bias, from the operands of the input panels."""
    inputs, units = (first,), ()
    inputs += further
    for j in tl.static_range(len(hoisted)):
        units += (activate(accumulate(inputs, matrices[0][j], hoisted[j]), PARTS),)
    # A bias added by the tensor cores holds no registers between steps.
    ones = tl.full((TILE, DOT_DEPTH), 1.0, tl.float16)
    for layer in tl.static_range(len(biases)):
        inputs, units = units, ()
        for j in tl.static_range(len(biases[layer])):
            bias = tl.dot(ones, biases[layer][j][0][0])
            units += (activate(accumulate(inputs, matrices[layer + 1][j], bias), PARTS),)
    last = matrices[len(matrices) - 1][0]
    return accumulate(units, last, tl.zeros((TILE, last[0][0].shape[1]), tl.float32))
