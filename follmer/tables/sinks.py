"""The output formats. Each sink yields a function that appends a batch to its file."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from follmer.errors import FollmerError
from follmer.tables.arrow import from_numpy, from_strings, to_numpy, whole

PIECE_CELLS = 1_000_000
_ROW_GROUP_BYTES = 64 << 20  # Parquet's footer, which stays in memory, grows with the count of row groups
_NPY_HEADER_BYTES = 128
_FORMULA = r"^(\s*[=+@-]\s*\S|[\t\r])"
_SIGNED_NUMBER = r"(?i)^ *[-+](\d*[.,]?\d+(e[-+]?\d+)?|\d+\.|inf) *$"


def named_columns(table: pa.Table | None) -> list[tuple[str, Any]]:
    return [] if table is None else list(zip(table.column_names, table.columns, strict=True))


@contextmanager
def npy_sink(file: BinaryIO) -> Iterator[Callable[[Any], None]]:
    """The first array sets the shape of a row, and the type: float32 if it has that, else float64."""
    row_shape: tuple[int, ...] = ()
    dtype = None

    def append(array: np.ndarray) -> None:
        nonlocal row_shape, dtype
        if dtype is None:
            row_shape = array.shape[1:]
            dtype = "<f4" if array.dtype == np.float32 else "<f8"
        file.write(np.ascontiguousarray(array, dtype).reshape(-1).data)

    file.write(bytes(_NPY_HEADER_BYTES))  # room for the header, which needs the count of rows
    yield append
    stored = np.dtype(dtype or "<f8")
    rows = (file.tell() - _NPY_HEADER_BYTES) // (stored.itemsize * math.prod(row_shape))
    header = repr({"descr": stored.str, "fortran_order": False, "shape": (rows, *row_shape)})
    text = header.encode().ljust(_NPY_HEADER_BYTES - 11) + b"\n"
    file.seek(0)
    file.write(np.lib.format.magic(1, 0) + struct.pack("<H", len(text)) + text)


@contextmanager
def parquet_sink(file: BinaryIO) -> Iterator[Callable[[Any], None]]:
    import pyarrow.parquet as pq

    writer: Any = None
    pending: list[pa.Table] = []
    pending_bytes = 0

    def flush() -> None:
        nonlocal writer, pending_bytes
        table = pa.concat_tables(pending) if pending else pa.Table.from_arrays([], [])
        if writer is None:
            # Random floats neither repeat nor compress, and trying costs more than writing them.
            others = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
            writer = pq.ParquetWriter(
                file,
                table.schema,
                compression=dict.fromkeys(others, "snappy") or "none",
                use_dictionary=others,
                write_statistics=others,
            )
        writer.write_table(table, row_group_size=max(len(table), 1))
        pending.clear()
        pending_bytes = 0

    def append(table: pa.Table) -> None:
        nonlocal pending_bytes
        pending.append(table)
        pending_bytes += table.get_total_buffer_size() + 500 * table.num_columns  # an array's own overhead
        if pending_bytes >= _ROW_GROUP_BYTES:
            flush()

    try:
        yield append
        if pending or writer is None:
            flush()
    finally:
        if writer is not None:
            writer.close()


@contextmanager
def delimited_sink(file: BinaryIO, separator: str) -> Iterator[Callable[[Any], None]]:
    started = False
    nothing, newline, between = from_strings(["", "\n", separator])

    def append(table: pa.Table) -> None:
        nonlocal started
        if not started:
            names = _safe_text(from_strings(table.column_names)).to_pylist()
            file.write(f"{separator.join(names)}\n".encode())
            started = True
        step = PIECE_CELLS // table.num_columns + 1
        for start in range(0, len(table), step):
            cells = [
                _cells(name, whole(column)) for name, column in named_columns(table[start : start + step])
            ]
            cells[-1] = pc.binary_join_element_wise(cells[-1], newline, nothing, null_handling="replace")
            lines = pc.binary_join_element_wise(*cells, between, null_handling="replace")
            _, offsets, characters = lines.buffers()
            file.write(characters[: int(np.frombuffer(offsets, np.int64)[len(lines)])])

    yield append
    file.flush()


def _cells(name: str, column: pa.Array) -> pa.Array:
    if column.type in (pa.float64(), pa.float32()):
        values = to_numpy(column)
        # Arrow writes 3.0 as 3, but −0.0 as -0, and whole numbers from 1e10 on with an exponent.
        size = np.abs(values)
        awkward = (np.signbit(values) & (size == 0)) | (
            (size >= 1e10) & (size < 1e18) & (values == np.rint(values))
        )
        text = column.cast(pa.large_string())
        if not awkward.any():
            return text
        integers = from_numpy(np.where(awkward, values, 0).astype(np.int64)).cast(pa.large_string())
        return pc.if_else(from_numpy(awkward), integers, text)
    try:
        text = column.cast(pa.large_string())
    except pa.ArrowException:
        raise FollmerError(
            f"Column {name!r} holds {column.type}, which only Parquet output can keep."
        ) from None
    return text if pa.types.is_integer(column.type) else _safe_text(text)


def _safe_text(text: pa.Array) -> pa.Array:
    """Quoted where it must be, and behind an apostrophe where a spreadsheet would run it as a formula."""
    formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER)
    )
    nothing, apostrophe, quote = from_strings(["", "'", '"'])
    text = pc.if_else(formula, pc.binary_join_element_wise(apostrophe, text, nothing), text)
    # A spreadsheet may split on any of these, and so start a cell in the middle of the text.
    special = pc.match_substring_regex(text, r'["\r\n\t;,]')
    quoted = pc.binary_join_element_wise(quote, pc.replace_substring(text, '"', '""'), quote, nothing)
    return pc.if_else(special, quoted, text)
