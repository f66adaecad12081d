"""Text tables row by row: finding the separator and the header, and naming the line that is wrong."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.tables.arrow import to_numpy
from follmer.tables.frames import GAPS, check_column_count, folded

HEAD_ROWS = 200  # the layout is judged from this many
_TITLE_ROWS = 10
_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it is also a decimal mark
_SPLIT_VALUE = "A value that holds the separator, as with a thousands separator, needs quotes around it."
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?\s*")
LINE_END = re.compile(r"\r\n?|\n")
_QUOTED_CELL = re.compile(rf'(?<![^{_SEPARATORS}\r\n ])"(?:[^"]|"")*+"(?![^{_SEPARATORS}\r\n ])')


@dataclass(frozen=True)
class Row:
    line: int  # where it starts, from 1
    last_line: int  # another, where a cell holds a line break
    cells: list[str]

    @property
    def extent(self) -> int:
        """How many cells it has, up to the last that holds something."""
        extent = len(self.cells)
        while extent and not self.cells[extent - 1].strip():
            extent -= 1
        return extent

    @property
    def margin(self) -> int:
        """How many empty cells it starts with."""
        return next((at for at, cell in enumerate(self.cells) if cell.strip()), 0)


def holds_rows(cells: Sequence[str], separator: str) -> bool:
    """Whether a cell of several lines splits just as the table's rows do, as between two stray quotes."""
    for at, cell in enumerate(cells):
        if cell.count(separator) >= 4:  # an address of two or three lines can fit by chance
            first, *others = LINE_END.split(cell)
            whole = len(cells) - 1
            between = [line.count(separator) for line in others[:-1] if line]
            ends_fit = others and (first.count(separator), others[-1].count(separator)) == (whole - at, at)
            if ends_fit and 2 * between.count(whole) >= len(between):
                return True
    return False


def usual(counts: Iterable[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count), default=0)


def _is_numbers(row: Row) -> bool:
    """Numbers alone, other than the 0, 1, 2... that pandas writes over unnamed columns."""
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    return all(map(_NUMBER.fullmatch, cells)) and cells != [str(at) for at in range(len(cells))]


def find_separator(lines: Sequence[str]) -> str:
    """The one that splits the most lines evenly. A table of one column gets the tab."""
    # What is inside quotes says nothing, and a wrong separator would not see the quotes.
    lines = [line for line in LINE_END.split(_QUOTED_CELL.sub("text", "".join(lines))) if line.strip()]
    scores = {}
    for separator in _SEPARATORS:
        rows = [Row(0, 0, line.split(separator)) for line in lines]
        split = [row for row in rows if len(row.cells) > 1]
        width = usual(len(row.cells) for row in split)
        even = sum(abs(len(row.cells) - width) <= 1 for row in split)
        one_column_of_decimals = (
            (width, separator) == (2, ",") and _is_numbers(split[0]) and len(rows[0].cells) == 1
        )
        # Under a long title a short table is the lesser part, but then it ends the file.
        common = 2 * even >= len(rows) or (
            even > 1 and len(rows) < HEAD_ROWS and rows[-even:] == split[-even:]
        )
        if even and common and not one_column_of_decimals:
            scores[separator] = even
    return max(scores, key=scores.__getitem__, default="\t")


def _is_wide_title(rows: Sequence[Row]) -> bool:
    """A title with as many cells as the table is told by the gap under it, and the names after the gap."""
    if len(rows) < 3:
        return False
    title, header, first = rows
    names = [cell.strip() for cell in header.cells[header.margin : header.extent]]
    return (
        header.line - title.last_line > first.line - header.last_line
        and header.extent >= first.extent
        and all(name[:1].isalpha() and name.lower() not in GAPS for name in names)
        and any(map(_NUMBER.fullmatch, first.cells))
    )


def _rows_above_names(rows: Sequence[Row], expected: Sequence[str]) -> int:
    """If the first row lacks an expected name and one just under it has all, the first is a title."""
    wanted = set(map(folded, expected))
    for at, row in enumerate(rows):
        cells = set(map(folded, row.cells))
        if wanted <= cells and not (at and any(map(_NUMBER.fullmatch, cells - wanted))):
            return at
    return 0


def read_head(rows: Iterator[Row], expected: Sequence[str] = ()) -> tuple[Row, list[Row]]:
    """The header, and the first rows under it. What lies above, such as a title, is passed over."""
    head = list(islice((row for row in rows if row.extent), HEAD_ROWS))
    if not head:
        raise FollmerError("it is empty.")
    width = usual(row.extent for row in head)
    at = next(at for at, row in enumerate(head) if row.extent >= width)
    if at and any(map(_NUMBER.fullmatch, head[at].cells)) and head[at - 1].extent > 1:
        at -= 1  # that was data under a header which is too short
    elif _is_wide_title(head[at : at + 3]):
        at += 1
    at += _rows_above_names(head[at : at + _TITLE_ROWS], expected)
    if _is_numbers(head[at]):
        raise FollmerError(f"line {head[at].line} holds numbers, where a header should name the columns.")
    if at == len(head) - 1:
        raise FollmerError("it has a header but no rows.")
    check_column_count(head[at].extent)
    return head[at], head[at + 1 :]


def column_names(header: Row) -> list[str]:
    return [
        cell.strip("\ufeff").strip() or f"Unnamed: {at}"
        for at, cell in enumerate(header.cells[: header.extent])
    ]


def blank_rows(columns: Sequence[pa.Array]) -> np.ndarray:
    """The rows that hold nothing but spaces."""
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= to_numpy(pc.utf8_is_space(column), True).astype(bool)
        if not blank.any():
            break
    return blank


def check_width(row: Row, header: Row) -> None:
    width = header.extent
    if row.extent and not row.extent <= width <= len(row.cells):
        raise FollmerError(
            f"line {row.line} has {counted(max(row.extent, min(len(row.cells), width)), 'cell')}; the "
            f"header on line {header.line} has {width}. "
            + (_SPLIT_VALUE if row.extent > width else "Complete the line, or remove it.")
        )


def refuse(rows: Iterable[Row], header: Row) -> NoReturn:
    """Name the first line that is wrong, among rows of which one is known to be."""
    for row in rows:
        check_width(row, header)
    raise FollmerError(f"the rows do not fit the header on line {header.line}.")
