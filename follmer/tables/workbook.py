"""The rows of an xlsx workbook, as text."""

import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

import openpyxl

from follmer.errors import FollmerError
from follmer.tables.rows import HEAD_ROWS, Row


def sheet_rows(path: str) -> Iterator[Row]:
    """From the first visible sheet that holds a table. Empty sheets and cover notes are passed over."""
    try:
        with open(path, "rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and other parts that we do not read
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            yield from _rows(max(visible, key=_likeness_to_a_table))
    except Exception as error:  # a damaged workbook surfaces as zip, XML, key and type errors alike
        raise FollmerError(f"it is not a readable .xlsx workbook ({error}).") from None


def _likeness_to_a_table(sheet: Any) -> tuple[bool, bool]:
    filled = [sum(map(bool, row.cells)) for row in islice(_rows(sheet), HEAD_ROWS)]
    return sum(count > 1 for count in filled) > 1, sum(map(bool, filled)) > 1


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table
    width = 0
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value).removesuffix(" 00:00:00") for value in values]
        width = max(width, len(cells))
        yield Row(line, line, cells + [""] * (width - len(cells)))
