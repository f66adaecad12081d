"""Between numpy and Arrow through their buffers.

pa.array, pa.scalar and to_numpy all import pandas when it is installed, which costs more than a small job.
In some versions, to_pandas_dtype needs it.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMBERS = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {pa.from_numpy_dtype(code).id: np.dtype(code) for code in _NUMBERS}
_TEXT = {pa.string().id, pa.string_view().id, pa.null().id}


def from_numpy(values: np.ndarray) -> pa.Array:
    """A 1-D numeric, boolean or datetime64 array, not copied when it is contiguous."""
    if values.dtype.kind == "M":
        ticks = from_numpy(values.astype("M8[us]").view(np.int64)).cast(pa.timestamp("us"))
        valid = from_numpy(~np.isnat(values)).buffers()[1]
        return pa.Array.from_buffers(ticks.type, len(values), [valid, ticks.buffers()[1]])
    if values.dtype == bool:
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    buffer = pa.py_buffer(np.ascontiguousarray(values, values.dtype.newbyteorder("=")))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def from_strings(texts: Sequence[str | None]) -> pa.Array:
    encoded = [(text or "").encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    valid = np.packbits(np.array([text is not None for text in texts], bool), bitorder="little")
    buffers = [pa.py_buffer(part) for part in (valid, offsets, b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def to_numpy(array: pa.Array, null: float = np.nan) -> np.ndarray:
    """A numeric or boolean array, with `null` in its gaps. Without gaps the result may be read-only."""
    if pa.types.is_boolean(array.type):
        values = to_numpy(array.cast(pa.uint8()), null)
        return values.view(bool) if values.dtype == np.uint8 else values
    dtype = _DTYPES[array.type.id]
    if not len(array):
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return np.where(to_numpy(array.is_valid()), values, null) if array.null_count else values


def characters(cells: pa.Array) -> np.ndarray:
    """The bytes of a large_string array's cells, end to end."""
    if not len(cells) or cells.buffers()[2] is None:
        return np.empty(0, np.uint8)
    offsets = np.frombuffer(cells.buffers()[1], np.int64)
    return np.frombuffer(cells.buffers()[2], np.uint8)[
        offsets[cells.offset] : offsets[cells.offset + len(cells)]
    ]


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return to_numpy(pc.match_substring_regex(cells, pattern), False).astype(bool)


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with dictionaries decoded and all text as large_string."""
    if pa.types.is_dictionary(column.type):
        if pa.types.is_string_view(column.type.value_type):  # as polars gives; Arrow cannot decode these
            column = column.cast(pa.dictionary(column.type.index_type, pa.large_string()))
        column = column.cast(column.type.value_type)
    if column.type.id in _TEXT:
        column = column.cast(pa.large_string())
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays([pa.nulls(0, column.type), *column.chunks])
