"""Tables from files, in batches. Text stays text here; follmer.tables.cells decides what it means."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from follmer.errors import FollmerError
from follmer.phrases import counted, listed
from follmer.tables.arrow import from_numpy
from follmer.tables.delimited import delimited_grid
from follmer.tables.frames import POSITIONAL, as_frame, check_column_count
from follmer.tables.sources import BATCH_CELLS, Blanks, Source, grid_source

_CODECS = {b"\x1f\x8b": "gzip", b"BZh91AY&": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected workbook. Save it as a plain .xlsx or as CSV",
    b"\xfd7zXZ": "an xz archive. Unpack it",
    b"7z\xbc\xaf": "a 7z archive. Unpack it",
    b"FEA1": "Feather of version 1. Save it again, or as Parquet",
    b"SQLite f": "a SQLite database. Export the table as CSV or Parquet",
    b"%PDF-": "a PDF document, not a table",
    b"\x80\x04": "a pickle. Save the table as Parquet or CSV",
    b"\x80\x05": "a pickle. Save the table as Parquet or CSV",
}
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class TableStream:
    names: list[str]
    rows: int | None  # None when only reading the whole file would tell
    blanks: Blanks
    _label: str
    _columns: Callable[[int], Iterator[list[pa.Array]]]
    _metadata: dict[bytes, bytes]

    def batches(self, rows_per_batch: int) -> Generator[pa.Table, None, None]:
        """The rows in order, at most `rows_per_batch` at a time. No rows come as one empty batch."""
        size = max(1, min(rows_per_batch, BATCH_CELLS // len(self.names)))
        with explained(self._label):
            for columns in self._columns(size):
                yield pa.Table.from_arrays(columns, self.names, metadata=self._metadata)

    def blank_row_notices(self) -> list[str]:
        """For a table that is answered row by row, once it has been read."""
        inside, last = self.blanks.inside, self.blanks.at_the_end
        return [f"Took {counted(inside, 'blank row')} above others for missing values."] * (inside > 0) + [
            f"Skipped {counted(last, 'blank row')} at the end, so the output has that many fewer."
        ] * (last > 0)


def read_table(path: str | os.PathLike[str], encoding: str = "utf-8", sheet: str | None = None) -> pa.Table:
    with open_table(path, encoding, sheet=sheet) as table:
        return pa.concat_tables(table.batches(sys.maxsize))


@contextmanager
def open_table(
    path: str | os.PathLike[str],
    encoding: str = "utf-8",
    expected: Sequence[str] = (),
    sheet: str | None = None,
) -> Iterator[TableStream]:
    """Delimited text, JSON lines, Parquet, Feather, xlsx or .npy, told apart by content.

    "-" is standard input, and a folder is a Parquet data set. `expected` column names tell the header from a
    title of the same width.
    """
    name = os.fspath(path)
    label = "standard input" if name == "-" else name
    blanks = Blanks()
    with ExitStack() as stack:
        with explained(label):
            if name == "-":
                name = _spooled(sys.stdin.buffer, stack)
            elif not (os.path.isfile(name) or os.path.isdir(name)):  # a pipe can be read only once
                name = _spooled(stack.enter_context(open(name, "rb")), stack)
            names, rows, columns, metadata = _open(os.path.abspath(name), encoding, sheet, expected, blanks)
            check_column_count(len(names))
            if not names:
                raise FollmerError("it has no columns.")
        yield TableStream(names, rows, blanks, label, columns, metadata)


@contextmanager
def explained(label: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise FollmerError(
            f"Cannot read {label}: it is not {getattr(error, 'encoding', 'utf-8').upper()} text. Save it as "
            "UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16."
        ) from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise FollmerError(f"Cannot read {label}: {cause.rstrip('.')}.") from None


def _spooled(source: IO[bytes], stack: ExitStack) -> str:
    name = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="follmer-")), "table")
    with open(name, "wb") as copy:
        shutil.copyfileobj(source, copy)
    return name


def _open(path: str, encoding: str, sheet: str | None, expected: Sequence[str], blanks: Blanks) -> Source:
    start = b"" if os.path.isdir(path) else _start(path, None)
    if start.startswith(b"PK\x03\x04"):
        from follmer.tables.workbook import sheet_grid

        _check_is_workbook(path)
        return grid_source(sheet_grid(path, sheet, expected), blanks)
    for magic, what in _NOT_READ.items():
        if start.startswith(magic):
            raise FollmerError(f"it is {what}.")
    if sheet is not None:
        raise FollmerError(f"it is not an .xlsx workbook, so it has no sheet {sheet!r}.")
    if os.path.isdir(path):
        return _folder(path)
    for magic, read in {b"PAR1\x15": _parquet, b"ARROW1\0": _feather, b"\x93NUMPY": _npy}.items():
        if start.startswith(magic):
            return read(path)
    codec = next((name for magic, name in _CODECS.items() if start.startswith(magic)), None)
    if json := _JSON.match(_start(path, codec)):
        if json[1]:
            raise FollmerError(
                "it is a JSON array. Save it as JSON lines, with one object a line, or as CSV."
            )
        return _json_lines(path, codec)

    def open_text() -> IO[str]:
        name = "utf-8-sig" if encoding.lower().replace("-", "") == "utf8" else encoding
        try:
            return io.TextIOWrapper(_stream(path, codec), name, newline="")
        except LookupError:
            raise FollmerError(f"there is no text encoding called {encoding!r}.") from None

    return grid_source(delimited_grid(open_text, expected), blanks)


def _stream(path: str, codec: str | None) -> IO[bytes]:
    file = open(path, "rb")  # noqa: SIM115
    return file if codec is None else pa.CompressedInputStream(file, codec)


def _start(path: str, codec: str | None) -> bytes:
    with _stream(path, codec) as file:
        return file.read(256)


def _check_is_workbook(path: str) -> None:
    if not zipfile.is_zipfile(path):
        raise FollmerError("it is a workbook or a zip archive that is cut short.")
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if "content.xml" in members or "xl/workbook.bin" in members:
        raise FollmerError("it is an .ods or .xlsb workbook. Save it as .xlsx or as CSV.")
    if "[Content_Types].xml" not in members:
        raise FollmerError(f"it is a zip archive, of {listed([repr(name) for name in members])}. Unpack it.")


def _in_batches(table: pa.Table, size: int) -> Iterator[list[pa.Array]]:
    for start in range(0, max(len(table), 1), size):
        yield [column.combine_chunks() for column in table[start : start + size].columns]


def _json_lines(path: str, codec: str | None) -> Source:
    """Read whole, since any line may add a column or widen a type."""
    from pyarrow import json

    def read(text: Sequence[str]) -> pa.Table:
        schema = pa.schema(dict.fromkeys(text, pa.string()))
        options = json.ReadOptions(use_threads=False), json.ParseOptions(explicit_schema=schema)
        try:
            with _stream(path, codec) as file:
                return json.read_json(file, *options)
        except pa.ArrowInvalid as error:
            raise FollmerError(
                f"each line must be a JSON object, with null for a missing number, not NaN or text ({error})."
            ) from None

    table = read([])
    # pyarrow would drop the zones of times, so they stay text.
    if times := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
        table = read(times).select(table.column_names)
    if len(table) == 1 and all(map(pa.types.is_nested, table.schema.types)):
        raise FollmerError("it is one JSON object. Save it as JSON lines, with one object a row, or as CSV.")
    return table.column_names, len(table), lambda size: _in_batches(table, size), {}


def _feather(path: str) -> Source:
    from follmer.tables.dataset import is_index

    with open(path, "rb") as file:
        schema = pa.ipc.open_file(file).schema
    wanted = [at for at, name in enumerate(schema.names) if not is_index(name)]

    def columns(size: int) -> Iterator[list[pa.Array]]:
        with open(path, "rb") as file:
            stored = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            for at in range(stored.num_record_batches):
                yield from _in_batches(pa.Table.from_batches([stored.get_batch(at)]).select(wanted), size)
            if not stored.num_record_batches:
                yield [pa.nulls(0, schema.types[at]) for at in wanted]

    return [schema.names[at] for at in wanted], None, columns, {}


def _parquet(path: str) -> Source:
    from follmer.tables.dataset import is_index, open_file

    with open_file(path) as file:
        schema = file.schema_arrow
        rows = file.metadata.num_rows
    wanted = [at for at, name in enumerate(schema.names) if not is_index(name)]

    def columns(size: int) -> Iterator[list[pa.Array]]:
        if not rows:
            yield [pa.nulls(0, schema.types[at]) for at in wanted]
        with open_file(path) as file:
            for batch in file.iter_batches(size, use_threads=False):
                yield [batch.column(at) for at in wanted]

    return [schema.names[at] for at in wanted], rows, columns, {}


def _folder(path: str) -> Source:
    from follmer.tables.dataset import open_dataset, read_part

    dataset = open_dataset(path)

    def columns(size: int) -> Iterator[list[pa.Array]]:
        for part in dataset.parts(sys.maxsize):
            for batch in read_part(part, dataset.schema, size):
                yield [column.chunk(0) for column in batch.columns]

    return dataset.schema.names, sum(dataset.files.values()), columns, {}


def _npy(path: str) -> Source:
    def mapped() -> np.ndarray:
        array = np.load(path, mmap_mode="r")
        return array[:, None] if array.ndim == 1 and not array.dtype.names else array

    def columns(size: int) -> Iterator[list[pa.Array]]:
        for start in range(0, max(whole.rows, 1), size):
            # Mapped afresh for each batch, or the pages already read would stay in memory.
            frame = as_frame(np.array(mapped()[start : start + size]))
            values = [frame.column(at).values for at in range(len(frame.names))]
            yield [from_numpy(column) if isinstance(column, np.ndarray) else column for column in values]

    whole = as_frame(mapped())
    return list(whole.names), whole.rows, columns, {} if whole.named else {POSITIONAL: b""}
