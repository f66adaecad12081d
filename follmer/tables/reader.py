"""Tables from files, in batches. Text stays text here; follmer.tables.cells decides what it means."""

from __future__ import annotations

import glob
import gzip
import io
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from follmer.errors import FollmerError
from follmer.tables import rows as text_rows
from follmer.tables.arrow import from_numpy, from_strings, to_numpy
from follmer.tables.frames import DECIMAL_COMMA, POSITIONAL, as_frame, check_column_count
from follmer.tables.notices import counted
from follmer.tables.rows import Row, Skipped

_BATCH_CELLS = 2_000_000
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
        size = max(1, min(rows_per_batch, _BATCH_CELLS // len(self.names)))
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


# A format's names, row count, batches of columns and metadata.
_Source = tuple[list[str], int | None, Callable[[int], Iterator[list[pa.Array]]], dict[bytes, bytes]]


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


def _open(path: str, encoding: str, expected: Sequence[str], stack: ExitStack, skipped: Skipped) -> _Source:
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

        return _from_rows(lambda: sheet_rows(path), expected, skipped)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise FollmerError("it is an old or password-protected workbook. Save it as a plain .xlsx or as CSV.")
    if start.startswith(_OTHER_FORMATS):
        raise FollmerError(
            "it is a Feather, bzip2, xz or zstd file. Save it as Parquet, or as plain or gzipped CSV."
        )
    zipped = start.startswith(b"\x1f\x8b")
    if encoding.lower().replace("-", "") != "utf8":
        try:
            with _text(path, zipped, encoding) as text:
                path, zipped = _spooled(text, stack), False
        except LookupError:
            raise FollmerError(f"there is no text encoding called {encoding!r}.") from None
    return _delimited(path, zipped, expected, skipped)


def _text(path: str, zipped: bool, encoding: str = "utf-8-sig") -> IO[str]:
    opener: Callable[..., IO[str]] = gzip.open if zipped else open
    return opener(path, "rt", encoding=encoding, newline="")


def _duckdb_batches(method: str, path: str, size: int, **options: Any) -> Iterator[list[pa.Array]]:
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "enable_external_file_cache": False,
        "temp_directory": "",
        "threads": min(4, os.cpu_count() or 1),  # each holds buffers of its own
    }
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            # A path is a pattern to DuckDB, and folders called key=value would become columns.
            relation = getattr(connection, method)(glob.escape(path), hive_partitioning=False, **options)
            stream = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
            for batch in stream(size):
                yield batch.columns
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        raise _Refused(str(error)) from None
    except RuntimeError as error:  # how DuckDB passes on Ctrl-C
        raise (KeyboardInterrupt() if "interrupted" in str(error) else error) from None


class _Refused(ValueError):
    """DuckDB cannot read the file."""


def _parquet(path: str) -> _Source:
    import pyarrow.parquet as pq

    from follmer.tables.dataset import is_index

    with pq.ParquetFile(path) as file:  # DuckDB would rename duplicates, and hide them
        schema, rows = file.schema_arrow, file.metadata.num_rows
    wanted = [at for at, name in enumerate(schema.names) if not is_index(name)]

    def stored(size: int) -> Iterator[list[pa.Array]]:
        if not rows:
            yield [pa.nulls(0, kind) for kind in schema.types]
        elif any(map(pa.types.is_decimal256, schema.types)):  # DuckDB would round them to doubles
            with pq.ParquetFile(path) as file:
                yield from (batch.columns for batch in file.iter_batches(size))
        else:
            yield from _duckdb_batches("read_parquet", path, size)

    def columns(size: int) -> Iterator[list[pa.Array]]:
        for batch in stored(size):
            yield [_as_saved(batch[at], schema.field(at).type) for at in wanted]

    return [schema.names[at] for at in wanted], rows, columns, {}


def _folder(path: str) -> _Source:
    from follmer.tables.dataset import open_dataset, read_part

    dataset = open_dataset(path)

    def columns(size: int) -> Iterator[list[pa.Array]]:
        for part in dataset.parts(sys.maxsize):
            for batch in read_part(part, dataset.schema, size):
                yield [column.chunk(0) for column in batch.columns]

    return dataset.schema.names, sum(dataset.files.values()), columns, {}


def _as_saved(column: pa.Array, saved: pa.DataType) -> pa.Array:
    """DuckDB forgets a duration's unit, a time's zone, and that a column is categorical."""
    if pa.types.is_dictionary(saved):
        return column.dictionary_encode()
    return column.cast(saved) if pa.types.is_duration(saved) or pa.types.is_timestamp(saved) else column


def _npy(path: str) -> _Source:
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


def _delimited(path: str, zipped: bool, expected: Sequence[str], skipped: Skipped) -> _Source:
    with _text(path, zipped) as text:
        lines = list(islice(filter(str.strip, text), text_rows.HEAD_ROWS))
    if any("\0" in line for line in lines):
        raise FollmerError("it holds NUL bytes. If it is UTF-16 text, pass --encoding utf-16.")
    separator = text_rows.find_separator(lines)

    def rows() -> Iterator[Row]:
        with _text(path, zipped) as text:
            yield from text_rows.split_rows(text, separator)

    def quickly(header: Row, size: int) -> Iterator[list[pa.Array]]:
        for batch in _duckdb_batches(
            "read_csv",
            path,
            size,
            columns={f"c{at}": "VARCHAR" for at in range(header.extent)},
            auto_detect=False,
            buffer_size=4_000_000,  # with the default of 32 MB, memory still grows past a million rows
            header=False,
            skiprows=header.record,
            sep=separator,
            quotechar='"',
            escapechar='"',
            compression="gzip" if zipped else "none",
        ):
            if _has_joined_rows(batch, separator):
                raise _Refused
            yield batch

    def with_commas() -> Iterator[Row]:
        with _text(path, zipped) as text:
            yield from text_rows.rows_with_decimal_commas(text if separator != "," else (), separator)

    aligned = any('  "' in line for line in lines)  # DuckDB would keep such quotes as part of the value
    return _from_rows(rows, expected, skipped, None if aligned else quickly, with_commas)


def _has_joined_rows(columns: list[pa.Array], separator: str) -> bool:
    for column in columns:
        characters = np.frombuffer(column.buffers()[2] or b"", np.uint8)
        if characters.min(initial=255) <= ord("\r"):  # far quicker than searching cell by cell
            for row in np.flatnonzero(to_numpy(pc.count_substring(column, separator), 0) >= 4).tolist():
                if text_rows.holds_rows([cells[row].as_py() or "" for cells in columns], separator):
                    return True
    return False


def _from_rows(
    rows: Callable[[], Iterator[Row]],
    expected: Sequence[str],
    skipped: Skipped,
    quickly: Callable[[Row, int], Iterator[list[pa.Array]]] | None = None,
    with_commas: Callable[[], Iterable[Row]] = tuple,
) -> _Source:
    """`quickly` reads for as long as the file is tidy. `rows` then takes over, or says what is wrong."""
    header, head = text_rows.read_head(rows(), expected)
    margin = min(row.margin for row in (header, *head))
    short = len(head) < text_rows.HEAD_ROWS // 2  # read sooner than DuckDB is imported

    def columns(size: int) -> Iterator[list[pa.Array]]:
        done = skipped.rows = 0
        if quickly and header.extent > 1 and not short:
            with suppress(_Refused):
                for given in quickly(header, size):
                    batch = _without_blank_rows(given)
                    skipped.rows += len(given[0]) - len(batch[0])
                    if not len(batch[0]):
                        continue
                    # Odd line ends above the data can make DuckDB skip too much, and it does not say so.
                    if (
                        not done
                        and [cells[0].as_py() or "" for cells in batch] != head[0].cells[: len(batch)]
                    ):
                        break
                    done += len(batch[0])
                    yield batch[margin:]
                if done:
                    return
        skipped.rows = 0
        remaining = islice(text_rows.body(rows(), header, skipped), done, None)
        while cells := list(islice(remaining, min(size, 1 + _BATCH_CELLS // 10 // header.extent))):
            yield [
                from_strings([cell or None for cell in column]).cast(pa.string())
                for column in islice(zip(*cells, strict=True), margin, None)
            ]

    metadata = {DECIMAL_COMMA: b""} if text_rows.has_decimal_commas(head, with_commas()) else {}
    count = sum(1 for _ in text_rows.body(rows(), header, Skipped())) if short else None
    return text_rows.column_names(header)[margin:], count, columns, metadata


def _without_blank_rows(columns: list[pa.Array]) -> list[pa.Array]:
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= to_numpy(pc.utf8_is_space(column), True).astype(bool)
        if not blank.any():
            return columns
    return [column.filter(from_numpy(~blank)) for column in columns]
