"""Delimited text, and any other source of rows of text, as batches of columns."""

from __future__ import annotations

import glob
import gzip
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from follmer.errors import FollmerError
from follmer.tables import rows as text_rows
from follmer.tables.arrow import from_numpy, from_strings, to_numpy
from follmer.tables.frames import DECIMAL_COMMA
from follmer.tables.rows import Row, Skipped
from follmer.tables.sources import BATCH_CELLS, Source


def open_text(path: str, zipped: bool, encoding: str = "utf-8-sig") -> IO[str]:
    opener: Callable[..., IO[str]] = gzip.open if zipped else open
    return opener(path, "rt", encoding=encoding, newline="")


def delimited_source(path: str, zipped: bool, expected: Sequence[str], skipped: Skipped) -> Source:
    with open_text(path, zipped) as text:
        lines = list(islice(filter(str.strip, text), text_rows.HEAD_ROWS))
    if any("\0" in line for line in lines):
        raise FollmerError("it holds NUL bytes. If it is UTF-16 text, pass --encoding utf-16.")
    separator = text_rows.find_separator(lines)

    def rows() -> Iterator[Row]:
        with open_text(path, zipped) as text:
            yield from text_rows.split_rows(text, separator)

    def quickly(header: Row, size: int) -> Iterator[list[pa.Array]]:
        for batch in _duckdb_batches(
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
        with open_text(path, zipped) as text:
            yield from text_rows.rows_with_decimal_commas(text if separator != "," else (), separator)

    aligned = any('  "' in line for line in lines)  # DuckDB would keep such quotes as part of the value
    return from_rows(rows, expected, skipped, None if aligned else quickly, with_commas)


def _has_joined_rows(columns: list[pa.Array], separator: str) -> bool:
    for column in columns:
        characters = np.frombuffer(column.buffers()[2] or b"", np.uint8)
        if characters.min(initial=255) <= ord("\r"):  # far quicker than searching cell by cell
            for row in np.flatnonzero(to_numpy(pc.count_substring(column, separator), 0) >= 4).tolist():
                if text_rows.holds_rows([cells[row].as_py() or "" for cells in columns], separator):
                    return True
    return False


def from_rows(
    rows: Callable[[], Iterator[Row]],
    expected: Sequence[str],
    skipped: Skipped,
    quickly: Callable[[Row, int], Iterator[list[pa.Array]]] | None = None,
    with_commas: Callable[[], Iterable[Row]] = tuple,
) -> Source:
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
        while cells := list(islice(remaining, min(size, 1 + BATCH_CELLS // 10 // header.extent))):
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


def _duckdb_batches(path: str, size: int, **options: Any) -> Iterator[list[pa.Array]]:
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
            relation = connection.read_csv(glob.escape(path), hive_partitioning=False, **options)
            stream = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
            for batch in stream(size):
                yield batch.columns
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        raise _Refused(str(error)) from None
    except RuntimeError as error:  # how DuckDB passes on Ctrl-C
        raise (KeyboardInterrupt() if "interrupted" in str(error) else error) from None


class _Refused(ValueError):
    """DuckDB cannot read the file."""
