"""Text tables row by row: finding the separator and the header, and naming the line that is wrong."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from follmer.errors import FollmerError
from follmer.tables.frames import check_column_count
from follmer.tables.notices import counted
from follmer.tables.text import CERTAIN_DECIMAL_COMMA

HEAD_ROWS = 200  # the layout is judged from this many
_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it is also a decimal mark
_SPLIT_VALUE = "A value that holds the separator, as with a thousands separator, needs quotes around it."
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?\s*")
_DECIMAL_POINT = re.compile(r"[-+]?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))")


@dataclass(frozen=True)
class Row:
    line: int  # where it starts, from 1
    record: int  # the same, when a line break inside quotes is not counted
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


def split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    # Spaces outside a cell's quotes go, as the csv module would misread them. All other spaces stay.
    opening, closing = (
        rf'(?<![^{separator}]) +"(?=[^"{separator}\r\n])',
        rf'(?<=[^"{separator}])" +(?![^{separator}\r\n])',
    )
    padded = re.compile(f"{opening}|{closing}")
    lines = (padded.sub('"', line) if '" ' in line or ' "' in line else line for line in lines)
    reader, line = csv.reader(lines, delimiter=separator, strict=True), 1
    try:
        for record, cells in enumerate(reader, 1):
            yield Row(line, record, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise FollmerError(
            f'line {line} has a stray or unclosed quote ("). Remove it, or double it and quote the cell.'
        ) from None


def _usual(counts: Iterable[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count), default=0)


def _is_numbers(row: Row) -> bool:
    """Numbers alone, other than the 0, 1, 2... that pandas writes over unnamed columns."""
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    return all(map(_NUMBER.fullmatch, cells)) and cells != [str(at) for at in range(len(cells))]


def find_separator(lines: Sequence[str]) -> str:
    """The one that splits the most lines evenly. A table of one column gets the tab."""
    lines = [line for line in lines if line.strip()]
    scores = {}
    for separator in _SEPARATORS:
        rows: list[Row] = []
        with suppress(csv.Error):
            rows.extend(Row(0, 0, cells) for cells in csv.reader(lines, delimiter=separator))
        split = [row for row in rows if len(row.cells) > 1]
        usual = _usual(len(row.cells) for row in split)
        even = sum(abs(len(row.cells) - usual) <= 1 for row in split)
        one_column_of_decimals = (
            (usual, separator) == (2, ",") and _is_numbers(split[0]) and len(rows[0].cells) == 1
        )
        # Under a long title a short table is the lesser part, but then it ends the file.
        common = 2 * even >= len(rows) or (
            even > 1 and len(rows) < HEAD_ROWS and rows[-even:] == split[-even:]
        )
        if even and common and not one_column_of_decimals:
            scores[separator] = even
    return max(scores, key=scores.__getitem__, default="\t")


def read_head(rows: Iterator[Row]) -> tuple[Row, list[Row]]:
    """The header, and the first rows under it. What lies above, such as a title, is passed over."""
    head = list(islice((row for row in rows if row.extent), HEAD_ROWS))
    if not head:
        raise FollmerError("it is empty.")
    usual = _usual(row.extent for row in head)
    at = next(at for at, row in enumerate(head) if row.extent >= usual)
    if at and any(map(_NUMBER.fullmatch, head[at].cells)) and head[at - 1].extent > 1:
        at -= 1  # that was data under a header which is too short
    if _is_numbers(head[at]):
        raise FollmerError(f"line {head[at].line} holds numbers, where a header should name the columns.")
    if at == len(head) - 1:
        raise FollmerError("it has a header but no rows.")
    check_column_count(head[at].extent)
    return head[at], head[at + 1 :]


def column_names(header: Row) -> list[str]:
    return [cell.strip() or f"Unnamed: {at}" for at, cell in enumerate(header.cells[: header.extent])]


def has_decimal_commas(rows: Sequence[Row]) -> bool:
    cells = [cell.strip() for row in rows for cell in row.cells]
    commas = any(re.match(CERTAIN_DECIMAL_COMMA, cell) for cell in cells if "," in cell)
    return commas and not any(map(_DECIMAL_POINT.fullmatch, cells))


def body(rows: Iterable[Row], header: Row) -> Iterator[list[str]]:
    """The cells under the header, without blank rows."""
    width = header.extent
    for row in rows:
        # In a table of one column, "" is how a missing value is written.
        if row.line <= header.line or not (row.extent or (width == 1 and row.cells == [""])):
            continue
        if not row.extent <= width <= len(row.cells):
            raise FollmerError(
                f"line {row.line} has {counted(max(row.extent, min(len(row.cells), width)), 'cell')}; the "
                f"header on line {header.line} has {width}. "
                + (_SPLIT_VALUE if row.extent > width else "Complete the line, or remove it.")
            )
        yield row.cells[:width]
