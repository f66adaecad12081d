"""A block of `LANES` 32-bit values as a numba type, with one LLVM vector instruction an operation.

A block is wider than a register. LLVM splits it for the chip at hand, so one source serves all chips.
A number beside a block is broadcast.
"""

import operator
import typing
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from follmer.kernels.cpu.chip import LANES, SPAN

# What kernels annotate with. The pointer names carry their numba type, from which `lower` signs a kernel.
Block = Any
Floats = typing.Annotated[Any, types.CPointer(types.float32)]
Doubles = typing.Annotated[Any, types.CPointer(types.float64)]
Longs = typing.Annotated[Any, types.CPointer(types.int64)]

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)

# No exceptions, reference counts or wrappers, so the machine code calls nothing of numba's.
_BARE: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
inlined: Any = numba.njit(forceinline=True, **_BARE)
routine: Any = numba.njit(**_BARE)


class BlockType(types.Type):
    def __init__(self, name: str, element: ir.Type, scalar: types.Type) -> None:
        super().__init__(name)
        self.vector, self.scalar = ir.VectorType(element, LANES), scalar


REAL = BlockType("real_block", F32, types.float32)
WORD = BlockType("word_block", I32, types.uint32)
MASK = BlockType("mask_block", ir.IntType(1), types.boolean)


@register_model(BlockType)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: BlockType) -> None:
        super().__init__(manager, kind, kind.vector)


def lower(kernel: Callable[..., None], entry: str) -> str:
    """Compile an annotated kernel to LLVM IR whose entry point is named `entry`."""
    scalars = {int: types.int64, float: types.float64}
    hints = [hint for name, hint in kernel.__annotations__.items() if name != "return"]
    signature = types.void(*(scalars.get(hint) or hint.__metadata__[0] for hint in hints))
    dispatcher = routine(kernel)
    dispatcher.compile(signature)
    (compiled,) = dispatcher.overloads.values()
    return compiled.library.get_llvm_str().replace(compiled.fndesc.llvm_func_name, entry)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def shuffle(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, order: typing.Iterable[int]) -> ir.Value:
    indices = list(order)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(indices)), indices))


def _as_block(
    context: Any, builder: ir.IRBuilder, value: ir.Value, given: Any, wanted: BlockType
) -> ir.Value:
    if isinstance(given, BlockType):
        return value
    scalar = context.cast(builder, value, given, wanted.scalar)
    first = builder.insert_element(ir.Constant(wanted.vector, ir.Undefined), scalar, I32(0))
    return shuffle(builder, first, first, [0] * LANES)


def _codegen(emit: Callable[..., ir.Value], operands: tuple[Any, ...]) -> Callable[..., ir.Value]:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        parts = zip(values, signature.args, operands, strict=True)
        return emit(
            builder,
            *(
                _as_block(context, builder, value, given, wanted) if isinstance(wanted, BlockType) else value
                for value, given, wanted in parts
            ),
        )

    return generate


def instruction(result: Any, *operands: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels call. `None` takes an operand as it is."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, given: tuple[Any, ...]) -> Any:
            blocks = zip(given, operands, strict=True)
            if any(isinstance(kind, BlockType) and kind != wanted for kind, wanted in blocks):
                return None
            return result(*given), _codegen(emit, operands)

        by_count = [
            lambda context: typer(context, ()),
            lambda context, a: typer(context, (a,)),
            lambda context, a, b: typer(context, (a, b)),
            lambda context, a, b, c: typer(context, (a, b, c)),
        ]
        return intrinsic(by_count[len(operands)])

    return define


def _define_operator(symbol: Any, kind: BlockType, result: BlockType, emit: Callable[..., ir.Value]) -> None:
    def typer(left: Any, right: Any) -> BlockType | None:
        fits = all(side == kind or isinstance(side, types.Number) for side in (left, right))
        return result if fits and kind in (left, right) else None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        block = next(side for side in signature.args if isinstance(side, BlockType))
        return _codegen(emit, (block, block))(context, builder, signature, values)

    type_callable(symbol)(lambda context: typer)
    for sides in ((BlockType, BlockType), (BlockType, types.Number), (types.Number, BlockType)):
        lower_builtin(symbol, *sides)(generate)


_B = ir.IRBuilder
for _symbol, _emit in {operator.add: _B.fadd, operator.sub: _B.fsub, operator.mul: _B.fmul}.items():
    _define_operator(_symbol, REAL, REAL, _emit)
for _symbol, _emit in {operator.xor: _B.xor, operator.and_: _B.and_, operator.or_: _B.or_}.items():
    _define_operator(_symbol, WORD, WORD, _emit)
_define_operator(operator.truediv, REAL, REAL, _B.fdiv)
_define_operator(operator.lshift, WORD, WORD, _B.shl)
_define_operator(operator.rshift, WORD, WORD, _B.lshr)
_define_operator(operator.gt, REAL, MASK, lambda b, x, y: b.fcmp_ordered(">", x, y))


def _math(name: str, operands: int) -> Any:
    full_name = f"llvm.{name}.v{LANES}f32"
    return instruction(REAL, *[REAL] * operands)(lambda b, *values: call(b, full_name, REAL.vector, *values))


fma, sqrt, absolute, copysign = _math("fmuladd", 3), _math("sqrt", 1), _math("fabs", 1), _math("copysign", 2)
splat = instruction(REAL, REAL)(lambda b, x: x)
splat_word = instruction(WORD, WORD)(lambda b, x: x)
where = instruction(REAL, MASK, REAL, REAL)(_B.select)
# As in the x86 instructions, a NaN in the second operand comes through.
maximum = instruction(REAL, REAL, REAL)(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
minimum = instruction(REAL, REAL, REAL)(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
bits = instruction(WORD, REAL)(lambda b, x: b.bitcast(x, WORD.vector))
from_bits = instruction(REAL, WORD)(lambda b, x: b.bitcast(x, REAL.vector))
from_signed = instruction(REAL, WORD)(lambda b, x: b.sitofp(x, REAL.vector))
add_words = instruction(WORD, WORD, WORD)(_B.add)
truncate = instruction(WORD, REAL)(lambda b, x: b.fptosi(x, WORD.vector))
any_lane = instruction(types.boolean, MASK)(
    lambda b, x: b.icmp_unsigned("!=", b.bitcast(x, ir.IntType(LANES)), ir.IntType(LANES)(0))
)
# On numbers, with no branch, so that LLVM can vectorise the loop around it.
either = instruction(types.float64, None, None, None)(_B.select)
lane_numbers = instruction(WORD)(lambda b: ir.Constant(WORD.vector, list(range(LANES))))


@instruction(types.float32, REAL)
def total(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The sum of a block's lanes, in a fixed order."""
    while (half := x.type.count // 2) >= 1:
        x = builder.fadd(shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half)))
    return builder.extract_element(x, I32(0))


@instruction(REAL, None, None)
def load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), REAL.vector.as_pointer()), align=4)


@instruction(types.none, None, None, REAL)
def store(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [index]), REAL.vector.as_pointer()), align=4)


def _at(context: Any, pointer: Any, index: Any) -> Any:
    """The pointer `index` elements on."""
    return pointer(pointer, types.int64), lambda _, builder, __, values: builder.gep(values[0], [values[1]])


at: Any = intrinsic(_at)


@instruction(types.CPointer(types.uint32), None)
def as_words(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.bitcast(pointer, I32.as_pointer())


def _pair(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [first, second])


@instruction(types.UniTuple(WORD, 2), WORD, WORD)
def interleave(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """x₀, y₀, x₁, y₁, …, as two blocks."""
    order = [side * LANES + lane for lane in range(LANES) for side in (0, 1)]
    return _pair(builder, shuffle(builder, x, y, order[:LANES]), shuffle(builder, x, y, order[LANES:]))


@instruction(types.UniTuple(WORD, 2), WORD, WORD)
def multiply_wide(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The high and low words of each product. Even and odd lanes are multiplied where they lie."""
    wide = ir.VectorType(I64, LANES // 2)
    mask, shift = (ir.Constant(wide, [value] * wide.count) for value in (0xFFFFFFFF, 32))
    left, right = builder.bitcast(x, wide), builder.bitcast(y, wide)
    even = builder.mul(builder.and_(left, mask), builder.and_(right, mask))
    odd = builder.mul(builder.lshr(left, shift), builder.lshr(right, shift))
    even, odd = builder.bitcast(even, WORD.vector), builder.bitcast(odd, WORD.vector)
    orders = ([lane - lane % 2 + half + lane % 2 * LANES for lane in range(LANES)] for half in (1, 0))
    return _pair(builder, *(shuffle(builder, even, odd, order) for order in orders))


@instruction(types.UniTuple(REAL, 2), None, None)
def gather_pairs(builder: ir.IRBuilder, pointer: ir.Value, indices: ir.Value) -> ir.Value:
    """`pointer[indices]` and `pointer[indices + 1]`, by one 64-bit load a lane. `indices` is in memory."""
    places, wide = builder.bitcast(indices, I32.as_pointer()), ir.DoubleType()
    pairs = ir.Constant(ir.VectorType(wide, LANES), ir.Undefined)
    # In this order, the shuffles below stay within the halves of a register.
    order = [lane & ~6 | (lane & 2) << 1 | (lane & 4) >> 1 for lane in range(LANES)]
    for slot, lane in enumerate(order):
        index = builder.zext(builder.load(builder.gep(places, [I32(lane)])), I64)
        address = builder.bitcast(builder.gep(pointer, [index]), wide.as_pointer())
        pairs = builder.insert_element(pairs, builder.load(address, align=4), I32(slot))
    both = builder.bitcast(pairs, ir.VectorType(F32, 2 * LANES))
    return _pair(
        builder, *(shuffle(builder, both, both, (2 * slot + side for slot in order)) for side in (0, 1))
    )


@instruction(types.CPointer(types.float32))
def local_span(builder: ir.IRBuilder) -> ir.Value:
    """Room for SPAN values on the stack."""
    room = cgutils.alloca_once(builder, ir.ArrayType(F32, SPAN))
    room.align = 64
    return builder.bitcast(room, F32.as_pointer())


def constant_table(name: str, values: list[float]) -> Any:
    """A function that gives a pointer to these float32 values, which are part of the machine code."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        table = cgutils.global_constant(builder, name, ir.Constant(ir.ArrayType(F32, len(values)), values))
        return builder.bitcast(table, F32.as_pointer())

    return instruction(types.CPointer(types.float32))(emit)
