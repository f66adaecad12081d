"""Text tables row by row: finding the separator and the header, and naming the line that is wrong."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.tables.frames import GAPS, check_column_count, folded
from follmer.tables.text import CERTAIN_DECIMAL_COMMA

HEAD_ROWS = 200  # the layout is judged from this many
_TITLE_ROWS = 10
_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it is also a decimal mark
_SPLIT_VALUE = "A value that holds the separator, as with a thousands separator, needs quotes around it."
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?\s*")
_LINE_END = re.compile(r"\r\n?|\n")
_QUOTED_CELL = re.compile(rf'(?<![^{_SEPARATORS}\r\n ])"(?:[^"]|"")*+"(?![^{_SEPARATORS}\r\n ])')
_LIST = re.compile(r"\d,\d\d?,\d")
_STARTS_WITH_A_QUOTATION = re.compile(r'"[^"]+" +[^"\s]')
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


@dataclass
class Skipped:
    """Counts the blank rows that are as wide as the table, since each may be a record of missing values."""

    rows: int = 0


def split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    # Spaces outside a cell's quotes go, as the csv module would misread them. All other spaces stay.
    opening, closing = (
        rf'(?<![^{separator}]) +"(?=[^"{separator}\r\n])',
        rf'(?<=[^"{separator}])" +(?![^{separator}\r\n])',
    )
    padded = re.compile(f"{opening}|{closing}")
    lines = (padded.sub('"', line) if '" ' in line or ' "' in line else line for line in lines)
    # A title is prose, and may quote as prose does.
    title = [
        line.replace('"', "") if _is_quoting_title(line, separator) else line for line in islice(lines, 1)
    ]
    reader, line = csv.reader(chain(title, lines), delimiter=separator, strict=True), 1
    try:
        for record, cells in enumerate(reader, 1):
            if reader.line_num > line and holds_rows(cells, separator):
                raise FollmerError(
                    f'lines {line} and {reader.line_num} each have a stray quote ("), which would join the '
                    "rows between them into one cell. Remove them, or double them and quote their cells."
                )
            yield Row(line, record, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise FollmerError(
            f'line {line} has a stray or unclosed quote ("). Remove it, or double it and quote the cell.'
        ) from None


def _is_quoting_title(line: str, separator: str) -> bool:
    return separator not in line.rstrip(f"{separator}\r\n") and bool(_STARTS_WITH_A_QUOTATION.match(line))


def holds_rows(cells: Sequence[str], separator: str) -> bool:
    """Whether a cell of several lines splits just as the table's rows do, as between two stray quotes."""
    for at, cell in enumerate(cells):
        if cell.count(separator) >= 4:  # an address of two or three lines can fit by chance
            first, *others = _LINE_END.split(cell)
            whole, between = len(cells) - 1, [line.count(separator) for line in others[:-1] if line]
            ends_fit = others and (first.count(separator), others[-1].count(separator)) == (whole - at, at)
            if ends_fit and 2 * between.count(whole) >= len(between):
                return True
    return False


def _usual(counts: Iterable[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count), default=0)


def _is_numbers(row: Row) -> bool:
    """Numbers alone, other than the 0, 1, 2... that pandas writes over unnamed columns."""
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    return all(map(_NUMBER.fullmatch, cells)) and cells != [str(at) for at in range(len(cells))]


def find_separator(lines: Sequence[str]) -> str:
    """The one that splits the most lines evenly. A table of one column gets the tab."""
    # What is inside quotes says nothing, and a wrong separator would not see the quotes.
    lines = [line for line in _LINE_END.split(_QUOTED_CELL.sub("text", "".join(lines))) if line.strip()]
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


def _is_wide_title(rows: Sequence[Row]) -> bool:
    """A title with as many cells as the table is told by the gap under it, and the names after the gap."""
    if len(rows) < 3:
        return False
    title, header, first = rows
    names = [cell.strip() for cell in header.cells[header.margin : header.extent]]
    return (
        header.record - title.record > first.record - header.record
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
    usual = _usual(row.extent for row in head)
    at = next(at for at, row in enumerate(head) if row.extent >= usual)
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


def has_decimal_commas(head: Sequence[Row], later: Iterable[Row]) -> bool:
    """`later` holds rows that may settle it, and is read only if those of `head` do not."""
    if any(_DECIMAL_POINT.fullmatch(cell.strip()) for row in head for cell in row.cells):
        return False
    return _shows_decimal_commas(head) or _shows_decimal_commas([*head, *islice(later, HEAD_ROWS)])


def _shows_decimal_commas(rows: Sequence[Row]) -> bool:
    """Beside 1,2,3 in its column, 1,2 is a list."""
    return any(
        any(re.match(CERTAIN_DECIMAL_COMMA, cell.strip()) for cell in column if "," in cell)
        and not any(map(_LIST.search, column))
        for column in zip_longest(*(row.cells for row in rows), fillvalue="")
    )


def rows_with_decimal_commas(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Found without splitting the other lines, so that a whole file can be searched."""
    likely = re.compile(r",(?<=\d,)(?!\d{3}(?!\d))\d|,(?<=\b0,)\d|,(?<=\d{4},)\d")
    for line in lines:
        if "," in line and likely.search(line):
            yield Row(0, 0, [cell.strip('"\r\n') for cell in line.split(separator)])


def body(rows: Iterable[Row], header: Row, skipped: Skipped) -> Iterator[list[str]]:
    """The cells under the header, without blank rows."""
    width = header.extent
    for row in rows:
        if row.line <= header.line:
            continue
        # In a table of one column, "" is how a missing value is written.
        if not row.extent and not (width == 1 and row.cells == [""]):
            skipped.rows += max(len(row.cells), 1) >= width
            continue
        if not row.extent <= width <= len(row.cells):
            raise FollmerError(
                f"line {row.line} has {counted(max(row.extent, min(len(row.cells), width)), 'cell')}; the "
                f"header on line {header.line} has {width}. "
                + (_SPLIT_VALUE if row.extent > width else "Complete the line, or remove it.")
            )
        yield row.cells[:width]
