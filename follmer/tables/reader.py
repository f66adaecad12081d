"""Tables from files, in batches. Text stays text here; follmer.tables.cells decides what it means."""

from __future__ import annotations

import io
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa

from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.tables.arrow import from_numpy
from follmer.tables.delimited import delimited_source, from_rows, open_text
from follmer.tables.frames import POSITIONAL, as_frame, check_column_count
from follmer.tables.rows import Skipped
from follmer.tables.sources import BATCH_CELLS, Source

_OTHER_FORMATS = (b"ARROW1\0", b"BZh91AY&", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


@dataclass(frozen=True)
class TableStream:
    names: list[str]
    rows: int | None  # None when only reading the whole file would tell
    skipped: Skipped  # by the latest reading of the batches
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
        blank = self.skipped.rows
        return [
            f"Skipped {counted(blank, 'blank row')}, so the output has that many fewer. "
            "Use --keep with an id column to line the rows up."
        ] * (blank > 0)


def read_table(path: str | os.PathLike[str], encoding: str = "utf-8") -> pa.Table:
    with open_table(path, encoding) as table:
        return pa.concat_tables(table.batches(sys.maxsize))


@contextmanager
def open_table(
    path: str | os.PathLike[str], encoding: str = "utf-8", expected: Sequence[str] = ()
) -> Iterator[TableStream]:
    """Delimited text (gzipped too), Parquet, xlsx or .npy, told apart by content. "-" is standard input.

    A folder is a Parquet data set. `expected` column names tell the header from a title of the same width.
    """
    name = os.fspath(path)
    label = "standard input" if name == "-" else name
    skipped = Skipped()
    with ExitStack() as stack:
        with explained(label):
            if name == "-":
                name = _spooled(sys.stdin.buffer, stack)
            elif not (os.path.isfile(name) or os.path.isdir(name)):  # a pipe can be read only once
                name = _spooled(stack.enter_context(open(name, "rb")), stack)
            names, rows, columns, metadata = _open(os.path.abspath(name), encoding, expected, stack, skipped)
            check_column_count(len(names))
            if not names:
                raise FollmerError("it has no columns.")
        yield TableStream(names, rows, skipped, label, columns, metadata)


@contextmanager
def explained(label: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise FollmerError(
            f"Cannot read {label}: it is not {getattr(error, 'encoding', 'utf-8').upper()} text. Save it as "
            "UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16."
        ) from None
    except (OSError, ValueError, EOFError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise FollmerError(f"Cannot read {label}: {cause.rstrip('.')}.") from None


def _spooled(source: IO[Any], stack: ExitStack) -> str:
    name = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="follmer-")), "table")
    as_text = isinstance(source, io.TextIOBase)
    with open(name, "w", encoding="utf-8", newline="") if as_text else open(name, "wb") as copy:
        shutil.copyfileobj(source, copy)
    return name


def _open(path: str, encoding: str, expected: Sequence[str], stack: ExitStack, skipped: Skipped) -> Source:
    if os.path.isdir(path):
        return _folder(path)
    with open(path, "rb") as file:
        start = file.read(8)
    if start.startswith(b"PAR1\x15"):
        return _parquet(path)
    if start.startswith(b"\x93NUMPY"):
        return _npy(path)
    if start.startswith(b"PK\x03\x04"):
        from follmer.tables.workbook import sheet_rows

        return from_rows(lambda: sheet_rows(path), expected, skipped)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise FollmerError("it is an old or password-protected workbook. Save it as a plain .xlsx or as CSV.")
    if start.startswith(_OTHER_FORMATS):
        raise FollmerError(
            "it is a Feather, bzip2, xz or zstd file. Save it as Parquet, or as plain or gzipped CSV."
        )
    zipped = start.startswith(b"\x1f\x8b")
    if encoding.lower().replace("-", "") != "utf8":
        try:
            with open_text(path, zipped, encoding) as text:
                path, zipped = _spooled(text, stack), False
        except LookupError:
            raise FollmerError(f"there is no text encoding called {encoding!r}.") from None
    return delimited_source(path, zipped, expected, skipped)


def _parquet(path: str) -> Source:
    from follmer.tables.dataset import is_index, open_file

    with open_file(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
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
