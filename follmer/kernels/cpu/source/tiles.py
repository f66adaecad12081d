"""The register tile: four blocks, each a running sum of a broadcast scalar times a loaded block."""

from collections.abc import Callable

from llvmlite import ir

from follmer.kernels.cpu.chip import HAS_AVX512, HAS_BF16_DOT, LANES
from follmer.kernels.cpu.source.lanes import (
    F32,
    I32,
    REAL,
    WORD,
    Block,
    Floats,
    add_words,
    bits,
    call,
    fma,
    from_bits,
    inlined,
    instruction,
    load,
    shuffle,
    splat,
)

Tile = tuple[Block, Block, Block, Block]

_REGISTER = 16  # float32 values in an AVX-512 register
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


class _Bfloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_Bfloat(), 2 * _REGISTER)


def _by_register(builder: ir.IRBuilder, emit: Callable[..., ir.Value], *blocks: ir.Value) -> ir.Value:
    """Apply an instruction that exists only at register width."""
    parts = [
        emit(*(shuffle(builder, block, block, range(start, start + _REGISTER)) for block in blocks))
        for start in range(0, LANES, _REGISTER)
    ]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, left, right, range(2 * left.type.count)) for left, right in pairs]
    return parts[0]


if HAS_BF16_DOT:

    @instruction(REAL, REAL, REAL, REAL)
    def dot_pairs(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
        """Add the dot product of two bfloat16 pairs in each lane."""

        def dot(x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
            operands = builder.bitcast(y, _PAIRS), builder.bitcast(x, _PAIRS)
            return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *operands)

        return _by_register(builder, dot, x, y, sums)

else:

    @inlined
    def dot_pairs(x: Block, y: Block, sums: Block) -> Block:
        """The same sum without the instruction, so that a fit on any chip can measure bfloat16's error."""
        left, right = bits(x), bits(y)
        sums = fma(from_bits(left & 0xFFFF0000), from_bits(right & 0xFFFF0000), sums)
        return fma(from_bits(left << 16), from_bits(right << 16), sums)


@instruction(REAL, WORD, WORD)
def _positive_top_halves(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    order = (side * 2 * LANES + 2 * lane + 1 for lane in range(LANES) for side in (0, 1))
    halves = shuffle(builder, builder.bitcast(low, _HALVES), builder.bitcast(high, _HALVES), order)
    # A negative float is a negative integer too, so one integer maximum is the ReLU of both halves.
    positive = call(builder, f"llvm.smax.v{2 * LANES}i16", _HALVES, halves, ir.Constant(_HALVES, None))
    return builder.bitcast(positive, REAL.vector)


@inlined
def relu_pair(low: Block, high: Block) -> Block:
    """The ReLU of two blocks, rounded to bfloat16 and packed in one."""
    return _positive_top_halves(add_words(bits(low), 0x8000), add_words(bits(high), 0x8000))


@instruction(REAL, None, WORD)
def pick(builder: ir.IRBuilder, pointer: ir.Value, indices: ir.Value) -> ir.Value:
    """`pointer[indices]`, for indices that rise by 0 or 1 from lane to lane. It reads a little past them."""

    def permute(part: ir.Value) -> ir.Value:
        register = ir.VectorType(F32, _REGISTER)
        first = builder.gep(pointer, [builder.extract_element(part, I32(0))])
        window = builder.load(builder.bitcast(first, register.as_pointer()), align=4)
        order = builder.sub(part, shuffle(builder, part, part, [0] * _REGISTER))
        return call(builder, "llvm.x86.avx512.permvar.sf.512", register, window, order)

    if HAS_AVX512:
        return _by_register(builder, permute, indices)
    block = ir.Constant(REAL.vector, ir.Undefined)
    for lane in map(I32, range(LANES)):
        value = builder.load(builder.gep(pointer, [builder.extract_element(indices, lane)]))
        block = builder.insert_element(block, value, lane)
    return block


@inlined
def splat_tile(values: Floats, first: int) -> Tile:
    return splat(values[first]), splat(values[first + 1]), splat(values[first + 2]), splat(values[first + 3])


@inlined
def load_tile(blocks: Floats, first: int, stride: int) -> Tile:
    return (
        load(blocks, first),
        load(blocks, first + stride),
        load(blocks, first + 2 * stride),
        load(blocks, first + 3 * stride),
    )


def _tile_product(multiply_add: Callable[..., Block]) -> Callable[..., Tile]:
    @inlined
    def accumulate(
        tile: Tile, scalars: Floats, along: int, across: int, blocks: Floats, stride: int, terms: int
    ) -> Tile:
        """`tile[j] + Σₖ scalars[k·along + j·across] · blocks[k·stride:]`."""
        s0, s1, s2, s3 = tile
        for k in range(terms):
            block = load(blocks, k * stride)
            s0 = multiply_add(splat(scalars[k * along]), block, s0)
            s1 = multiply_add(splat(scalars[k * along + across]), block, s1)
            s2 = multiply_add(splat(scalars[k * along + 2 * across]), block, s2)
            s3 = multiply_add(splat(scalars[k * along + 3 * across]), block, s3)
        return s0, s1, s2, s3

    return accumulate


accumulate, accumulate_pairs = _tile_product(fma), _tile_product(dot_pairs)
