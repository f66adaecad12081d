"""What the readers of each format share, and the table in a grid of text cells."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from follmer.tables import numerals
from follmer.tables.arrow import from_numpy, from_strings, matches
from follmer.tables.frames import DECIMAL_MARKS
from follmer.tables.rows import HEAD_ROWS, Row, blank_rows, column_names

BATCH_CELLS = 2_000_000

Cells = list[pa.Array]  # some rows, by column
# A format's names, row count, batches of columns and metadata.
Source = tuple[list[str], int | None, Callable[[int], Iterator[Cells]], dict[bytes, bytes]]


@dataclass(frozen=True)
class Grid:
    """Delimited text or a sheet."""

    header: Row
    head: list[Row]  # the first rows under it that hold something
    body: Callable[[], Iterator[Cells]]  # all rows under it that are as wide, blank ones too
    commas_separate: bool = False
    typed: bool = False  # its numbers were stored as such, and show a point whatever its text cells show


@dataclass
class Blanks:
    """Counts blank rows, as of the latest reading. Each may be a record of missing values."""

    inside: int = 0  # above a row that holds something, and kept
    at_the_end: int = 0  # left out


def by_column(rows: Sequence[Sequence[str]], width: int) -> Cells:
    return [from_strings([row[at] or None if at < len(row) else None for row in rows]) for at in range(width)]


def grid_source(grid: Grid, blanks: Blanks) -> Source:
    margin = min(row.margin for row in (grid.header, *grid.head))

    def columns(size: int) -> Iterator[Cells]:
        for cells in _without_blank_end(grid.body(), blanks):
            for start in range(0, len(cells[0]), size):
                yield [column[start : start + size] for column in cells[margin:]]

    short = len(grid.head) < HEAD_ROWS // 2
    count = sum(len(cells[0]) for cells in columns(BATCH_CELLS)) if short else None
    return column_names(grid.header)[margin:], count, columns, {DECIMAL_MARKS: _decimal_marks(grid).encode()}


def _without_blank_end(batches: Iterable[Cells], blanks: Blanks) -> Iterator[Cells]:
    blanks.inside = blanks.at_the_end = 0
    for cells in batches:
        blank = blank_rows(cells)
        end = 0 if blank.all() else len(blank) - int(np.argmin(blank[::-1]))
        if end:
            blanks.inside += blanks.at_the_end + int(np.count_nonzero(blank[:end]))
            if blanks.at_the_end:
                yield [pa.nulls(blanks.at_the_end, pa.large_string())] * len(cells)
            blanks.at_the_end = 0
            yield [column[:end] for column in cells]
        blanks.at_the_end += len(blank) - end


def _decimal_marks(grid: Grid) -> str:
    """What the first rows show, or else the first later ones that show a mark."""
    head = by_column([row.cells for row in grid.head], grid.header.extent)
    if grid.typed:  # only a cell with a comma is surely text, and 1.234 may be a stored number
        marks = numerals.marks_of_table([cells.filter(from_numpy(matches(cells, ","))) for cells in head])
        return ".," if "," in marks else marks
    marks = numerals.marks_of_table(head)
    if not marks and (not grid.commas_separate or numerals.may_be_either(pa.concat_arrays(head)).any()):
        marks = next(filter(None, map(numerals.marks_of_table, grid.body())), "")
    return marks if len(marks) == 1 else ""
