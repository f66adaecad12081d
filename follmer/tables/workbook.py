"""A sheet of an xlsx workbook, as text."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, zip_longest
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from follmer.errors import FollmerError
from follmer.tables.frames import UNCOMPUTED, folded
from follmer.tables.rows import HEAD_ROWS, Row, check_width, read_head
from follmer.tables.sources import BATCH_CELLS, Cells, Grid, by_column


def sheet_grid(path: str, sheet: str | None, expected: Sequence[str]) -> Grid:
    """The sheet of that name, or else the one visible sheet that holds a table."""
    with _opened(path) as sheets:
        title = _only_table(sheets) if sheet is None else _named(sheets, str(sheet))

    def rows() -> Iterator[Row]:
        with _opened(path) as sheets:
            yield from _rows(next(sheet for sheet in sheets if sheet.title == title), _formulas(path, title))

    def body() -> Iterator[Cells]:
        below = (row for row in rows() if row.line > header.line)
        while batch := list(islice(below, 1 + BATCH_CELLS // 10 // header.extent)):
            for row in batch:
                check_width(row, header)
            yield by_column([row.cells for row in batch], header.extent)

    header, head = read_head(rows(), expected)
    return Grid(header, head, body, typed=True)


def _only_table(sheets: list[Any]) -> str:
    """Empty sheets and cover notes are passed over."""
    likeness = {
        sheet.title: _likeness_to_a_table(sheet) for sheet in sheets if sheet.sheet_state == "visible"
    }
    best = max(likeness.values())
    titles = [title for title in likeness if likeness[title] == best]
    if len(titles) > 1 and any(best):
        raise FollmerError(
            f"several sheets hold a table: {', '.join(map(repr, titles))}. Choose one with --sheet."
        )
    return titles[0]


def _named(sheets: list[Any], name: str) -> str:
    titles = [sheet.title for sheet in sheets]
    alike = [name] if name in titles else [title for title in titles if folded(title) == folded(name)]
    if len(alike) != 1:
        raise FollmerError(f"it has no sheet {name!r}. Its sheets are {', '.join(map(repr, titles))}.")
    return alike[0]


@contextmanager
def _opened(path: str) -> Iterator[list[Any]]:
    try:
        with open(path, "rb") as file:
            yield _sheets(file, results=True)
    except FollmerError:
        raise
    except Exception as error:  # a damaged workbook surfaces as zip, XML, key and type errors alike
        raise FollmerError(f"it is not a readable .xlsx workbook ({error}).") from None


def _sheets(file: BinaryIO, results: bool) -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # about styles and other parts that we do not read
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=results).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table
    return sheets


def _formulas(path: str, title: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each line, with formulas in place of their results. It is read only as far as it is asked for."""
    with open(path, "rb") as file:
        sheet = next(sheet for sheet in _sheets(file, results=False) if sheet.title == title)
        yield from enumerate(sheet.iter_rows(values_only=True), 1)


def _likeness_to_a_table(sheet: Any) -> tuple[bool, bool]:
    filled = [sum(map(bool, row.cells)) for row in islice(_rows(sheet), HEAD_ROWS)]
    return sum(count > 1 for count in filled) > 1, sum(map(bool, filled)) > 1


def _text(cell: Any, formula: Any) -> str:
    """A formula with no saved result must not pass for a missing value."""
    value = cell.value
    if value is None:
        return UNCOMPUTED if formula is not None and cell.data_type == "n" else ""
    return value if isinstance(value, str) else str(value).removesuffix(" 00:00:00")


def _rows(sheet: Any, formulas: Iterable[tuple[int, tuple[Any, ...]]] = ()) -> Iterator[Row]:
    width = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        unsure = any(cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL for cell in row)
        written = next((values for at, values in formulas if at == line), ()) if unsure else ()
        cells = [_text(cell, formula) for cell, formula in zip_longest(row, written)]
        width = max(width, len(cells))
        yield Row(line, line, cells + [""] * (width - len(cells)))
