"""The rows of an xlsx workbook, as text."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from follmer.errors import FollmerError
from follmer.tables.frames import UNCOMPUTED
from follmer.tables.rows import HEAD_ROWS, Row


def sheet_rows(path: str) -> Iterator[Row]:
    """From the first visible sheet that holds a table. Empty sheets and cover notes are passed over."""
    try:
        with open(path, "rb") as file:
            visible = [sheet for sheet in _sheets(file, results=True) if sheet.sheet_state == "visible"]
            chosen = max(visible, key=_likeness_to_a_table)
            yield from _rows(chosen, _formulas(path, chosen.title))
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
