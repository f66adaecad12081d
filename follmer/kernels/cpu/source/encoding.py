"""Encoding a table's columns where they lie. `cpu/encoding.py` gives the layouts."""

import math
from typing import Any

from llvmlite import ir
from numba.core import types

from follmer.kernels.cpu.source.lanes import (
    F32,
    I32,
    I64,
    Doubles,
    Floats,
    Longs,
    as_words,
    at,
    inlined,
    instruction,
)

_TILE = 1 << 15  # features, which stay in cache while one column after another is written
_GOLDEN = -0x61C8864680B583EB  # 2⁶⁴ over the golden ratio, for Fibonacci hashing


def _loader(result: types.Type, stored: ir.Type) -> Any:
    return instruction(result, None)(
        lambda b, address: b.load(b.inttoptr(address, stored.as_pointer()), align=1)
    )


_double = _loader(types.float64, ir.DoubleType())
_long = _loader(types.int64, I64)
_float = _loader(types.float32, F32)
_int = _loader(types.int32, I32)
_byte = _loader(types.uint8, ir.IntType(8))


def encode_rows(
    columns: Longs, scaling: Doubles, flags: Longs, numeric: int, levels: Longs, tables: Longs,
    categorical: int, rows: int, width: int, out: Floats, odd: Longs,
) -> None:  # fmt: skip
    tile_rows = max(32, _TILE // max(width, 1))
    for first in range(0, rows, tile_rows):
        last = min(first + tile_rows, rows)
        for column in range(numeric):
            address, stride, whole = columns[3 * column], columns[3 * column + 1], columns[3 * column + 2]
            centre, spread = scaling[4 * column], scaling[4 * column + 1]
            low, high = scaling[4 * column + 2], scaling[4 * column + 3]
            flag = flags[column]
            for row in range(first, last):
                value = float(_long(address + row * stride)) if whole else _double(address + row * stride)
                scaled = (value - centre) / spread
                size = abs(scaled)
                if not size <= 4:  # as `tables.encoder.squash`
                    scaled = math.copysign(8 - 16 / size, scaled) if size > 4 else 0.0
                out[row * width + column] = scaled
                if flag:
                    out[row * width + flag] = value != value
                if not low <= value <= high and not (flag and value != value):
                    odd[column] = 1
        for column in range(categorical):
            table, count, place = tables[3 * column], tables[3 * column + 1], tables[3 * column + 2]
            for row in range(first, last):
                own = table + 4 * count * _int(levels[column] + 4 * row)
                _copy_floats(own, count, at(out, row * width + place))


@instruction(types.none, None, None)
def _copy_four(builder: ir.IRBuilder, address: ir.Value, to: ir.Value) -> None:
    four = ir.VectorType(F32, 4).as_pointer()
    builder.store(builder.load(builder.inttoptr(address, four), align=4), builder.bitcast(to, four), align=4)


@inlined
def _copy_floats(address: int, count: int, to: Floats) -> None:
    if count < 4:
        to[0] = _float(address)
        to[count // 2] = _float(address + 4 * (count // 2))
        to[count - 1] = _float(address + 4 * (count - 1))
        return
    for start in range(0, count - 4, 4):
        _copy_four(address + 4 * start, at(to, start))
    _copy_four(address + 4 * (count - 4), at(to, count - 4))


@inlined
def _word(address: int, count: int, end: int) -> int:
    """The first `count` of 8 bytes, with none read from `end` on."""
    if address + 8 <= end:
        return _long(address) & ~(-1 << 4 * count << 4 * count)
    word = 0
    for byte in range(count):
        word |= _byte(address + byte) << 8 * byte
    return word


@inlined
def _slot(start: int, length: int, end: int, slots: Longs, mask: int) -> tuple[int, int, int]:
    """Where linear probing finds the text, or else a free slot; and the text's first and last 8 bytes."""
    head = _word(start, min(length, 8), end)
    tail = _word(start + max(length - 8, 0), min(length, 8), end)
    key = (head + length) * _GOLDEN
    for middle in range(8, length - 8, 8):
        key = (key ^ (key >> 29) ^ _long(start + middle)) * _GOLDEN
    place = ((key ^ (key >> 29) ^ tail) * _GOLDEN >> 36) & mask
    while slots[5 * place] >= 0:
        slot = at(slots, 5 * place)
        difference = (slot[1] ^ length) | (slot[2] ^ head) | (slot[3] ^ tail)
        if not difference:
            for middle in range(8, length - 8, 8):
                difference |= _long(start + middle) ^ _long(slot[4] + middle)
            if not difference:
                break
        place = (place + 1) & mask
    return 5 * place, head, tail


def find_texts(
    offsets: Longs, text: int, valid: int, first: int, count: int, slots: Longs, mask: int, insert: int,
    out: Floats,
) -> None:  # fmt: skip
    found = as_words(out)
    end = text + offsets[count]
    for row in range(count):
        start, length = text + offsets[row], offsets[row + 1] - offsets[row]
        if valid:
            length *= (_byte(valid + ((first + row) >> 3)) >> ((first + row) & 7)) & 1
        place, head, tail = _slot(start, length, end, slots, mask)
        slot = at(slots, place)
        if insert:
            slot[0], slot[1], slot[2], slot[3], slot[4] = row, length, head, tail, start
        found[row] = slot[0]
