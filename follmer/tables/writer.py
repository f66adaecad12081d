"""Results to Parquet, CSV, TSV or .npy, batch by batch. The file takes its name only once it is whole."""

from __future__ import annotations

import math
import os
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from follmer.atomic import atomic_write
from follmer.errors import FollmerError
from follmer.tables.arrow import from_numpy, from_strings, to_numpy, whole
from follmer.tables.limits import MAX_OUTPUT_COLUMNS

SUFFIXES = (".parquet", ".csv", ".tsv", ".npy")
_PIECE_CELLS = 1_000_000
_ROW_GROUP_BYTES = 64 << 20  # Parquet's footer, which stays in memory, grows with the count of row groups
_NPY_HEADER_BYTES = 128
_FORMULA = r"^(\s*[=+@-]\s*\S|[\t\r])"
_SIGNED_NUMBER = r"(?i)^ *[-+](\d*[.,]?\d+(e[-+]?\d+)?|\d+\.|inf) *$"

PathLike = str | os.PathLike[str]


def check_output_path(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of `inputs` under any name."""
    if os.fspath(path) == "-":
        return
    folder = Path(path).parent
    if not folder.is_dir():
        raise FollmerError(f"Cannot write {path}: there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise FollmerError(f"Cannot write {path}: the folder {folder} is read-only.")
    if os.path.exists(Path(path)) and not os.path.isfile(path):
        raise FollmerError(f"Cannot write {path}: it is a folder or a device, not a file.")
    for source in inputs:
        # A file inside a Parquet data set is a part of it.
        same = os.path.isdir(source) and Path(path).resolve().is_relative_to(Path(source).resolve())
        with suppress(OSError):
            same |= os.path.samestat(os.stat(path), os.stat(0 if os.fspath(source) == "-" else source))
        if same:
            raise FollmerError(
                f"The output {path} is also an input, and would be overwritten. Choose another."
            )


def check_table_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """As `check_output_path`, and refuse a name that gives no table format."""
    if os.fspath(path) != "-" and Path(path).suffix.lower() not in SUFFIXES:
        raise FollmerError(f"Cannot tell the format of {path}. End its name with {', '.join(SUFFIXES)}.")
    check_output_path(path, inputs)


@contextmanager
def open_output(path: PathLike, inputs: Iterable[PathLike] = (), first_row: int = 0) -> Iterator[Output]:
    """The format follows the suffix. "-" is CSV on standard output. The long form counts from `first_row`."""
    if os.fspath(path) == "-":
        sys.stdout.flush()
        with _delimited(sys.stdout.buffer, ",") as append:
            yield Output(append, False, first_row)
        return
    check_table_output(path, inputs)
    suffix = Path(path).suffix.lower()
    with atomic_write(path) as file:
        if suffix == ".npy":
            sink = _npy(file)
        elif suffix == ".parquet":
            sink = _parquet(file)
        else:
            sink = _delimited(file, "\t" if suffix == ".tsv" else ",")
        with sink as append:
            yield Output(append, suffix == ".npy", first_row)


class Output:
    """Takes consecutive batches of rows. The caller may reuse its arrays once a call returns."""

    def __init__(self, append: Callable[[Any], None], bare_array: bool, first_row: int) -> None:
        self._append, self.bare_array, self._rows = append, bare_array, first_row

    def write(self, columns: Mapping[str, np.ndarray], kept: pa.Table | None = None) -> None:
        """The kept columns, then `columns`, each (rows,). A .npy file is (rows, columns)."""
        if self.bare_array:
            self._write_array(np.column_stack(list(columns.values())), kept)
        else:
            results = [(name, from_numpy(np.array(values))) for name, values in columns.items()]
            self._write_table(_named_columns(kept) + results)

    def write_draws(
        self, draws: np.ndarray, target_names: Sequence[str], kept: pa.Table | None = None, long: bool = False
    ) -> None:
        """(rows, draws, targets) as one row for each input row, or with `long` one for each draw."""
        rows, count, targets = draws.shape
        if self.bare_array and long:
            raise FollmerError("A .npy file has no long form. Leave out --long, or write Parquet or CSV.")
        if self.bare_array:
            self._write_array(draws[:, :, 0] if targets == 1 else draws, kept)
        elif long:
            self._write_long(draws, target_names, kept)
        elif (width := count * targets + len(_named_columns(kept))) > MAX_OUTPUT_COLUMNS:
            raise FollmerError(
                f"The table would have {width:,} columns, and the limit is {MAX_OUTPUT_COLUMNS:,}. "
                "Use --long for one row a draw, or write a .npy file."
            )
        else:
            columns = np.empty((targets, count, rows))
            for start in range(0, rows, 256):  # transposing in strips stays in cache
                columns[:, :, start : start + 256] = draws[start : start + 256].T
            names = [f"{name}_{draw}" for name in target_names for draw in range(count)]
            results = map(from_numpy, columns.reshape(len(names), rows))
            self._write_table(_named_columns(kept) + list(zip(names, results, strict=True)))
        self._rows += rows

    def write_part(
        self, part: np.ndarray, first: int, count: int, target_names: Sequence[str], kept: pa.Table | None
    ) -> None:
        """(draws, targets) from draw `first` on, of a row whose `count` draws are too many to hold.

        A table gets the long form. A .npy file takes its shape from an earlier `write_draws`, of no rows.
        """
        if self.bare_array:
            self._write_array(part, kept)
        else:
            self._write_long(part[None], target_names, kept, first)
        self._rows += first + len(part) == count

    def _write_long(
        self, draws: np.ndarray, target_names: Sequence[str], kept: pa.Table | None, first_draw: int = 0
    ) -> None:
        rows, count, targets = draws.shape
        flat, step = draws.reshape(rows * count, targets), _PIECE_CELLS // (targets + 3)
        carried = [(name, whole(column)) for name, column in _named_columns(kept)]
        for start in range(0, max(len(flat), 1), step):
            piece = flat[start : start + step]
            row, draw = np.divmod(np.arange(start, start + len(piece)), count)
            self._write_table(
                [("row", from_numpy(self._rows + row))]
                + [(name, column.take(from_numpy(row))) for name, column in carried]
                + [("draw", from_numpy(first_draw + draw))]
                + [(name, from_numpy(piece[:, at].copy())) for at, name in enumerate(target_names)]
            )

    def _write_array(self, array: np.ndarray, kept: pa.Table | None) -> None:
        if _named_columns(kept):
            raise FollmerError(
                "A .npy file cannot hold kept columns. Leave out --keep, or write Parquet or CSV."
            )
        self._append(array)

    def _write_table(self, columns: list[tuple[str, Any]]) -> None:
        names = [name for name, _ in columns]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise FollmerError(
                f"The output would have two columns called {name!r}. Rename or do not keep it."
            )
        self._append(pa.Table.from_arrays([column for _, column in columns], names))


def _named_columns(table: pa.Table | None) -> list[tuple[str, Any]]:
    return [] if table is None else list(zip(table.column_names, table.columns, strict=True))


@contextmanager
def _npy(file: BinaryIO) -> Iterator[Callable[[Any], None]]:
    first_shape: tuple[int, ...] = ()

    def append(array: np.ndarray) -> None:
        nonlocal first_shape
        first_shape = first_shape or array.shape
        file.write(np.ascontiguousarray(array, "<f8").reshape(-1).data)

    file.write(bytes(_NPY_HEADER_BYTES))  # room for the header, which needs the count of rows
    yield append
    rows = (file.tell() - _NPY_HEADER_BYTES) // (8 * math.prod(first_shape[1:]))
    header = repr({"descr": "<f8", "fortran_order": False, "shape": (rows, *first_shape[1:])})
    text = header.encode().ljust(_NPY_HEADER_BYTES - 11) + b"\n"
    file.seek(0)
    file.write(np.lib.format.magic(1, 0) + struct.pack("<H", len(text)) + text)


@contextmanager
def _parquet(file: BinaryIO) -> Iterator[Callable[[Any], None]]:
    import pyarrow.parquet as pq

    writer: Any = None
    pending: list[pa.Table] = []
    pending_bytes = 0

    def flush() -> None:
        nonlocal writer, pending_bytes
        table = pa.concat_tables(pending) if pending else pa.Table.from_arrays([], [])
        if writer is None:
            # Random doubles neither repeat nor compress, and trying costs more than writing them.
            others = [field.name for field in table.schema if field.type != pa.float64()]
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
def _delimited(file: BinaryIO, separator: str) -> Iterator[Callable[[Any], None]]:
    started = False
    nothing, newline, between = from_strings(["", "\n", separator])

    def append(table: pa.Table) -> None:
        nonlocal started
        if not started:
            names = _safe_text(from_strings(table.column_names)).to_pylist()
            file.write(f"{separator.join(names)}\n".encode())
            started = True
        step = _PIECE_CELLS // table.num_columns + 1
        for start in range(0, len(table), step):
            cells = [
                _cells(name, whole(column)) for name, column in _named_columns(table[start : start + step])
            ]
            cells[-1] = pc.binary_join_element_wise(cells[-1], newline, nothing, null_handling="replace")
            lines = pc.binary_join_element_wise(*cells, between, null_handling="replace")
            _, offsets, characters = lines.buffers()
            file.write(characters[: int(np.frombuffer(offsets, np.int64)[len(lines)])])

    yield append
    file.flush()


def _cells(name: str, column: pa.Array) -> pa.Array:
    if column.type == pa.float64():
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
