"""Delimited text, parsed by pyarrow.csv a block of whole records at a time.

pyarrow reads past a stray quote without a word, so each block's quoting is checked before it is parsed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from follmer.errors import FollmerError
from follmer.tables import rows as text_rows
from follmer.tables.arrow import characters, from_numpy, to_numpy, whole
from follmer.tables.frames import check_column_count
from follmer.tables.limits import MAX_RECORD
from follmer.tables.rows import Row
from follmer.tables.sources import Cells, Grid

_HEAD_BLOCK = 1 << 14  # characters
_BLOCK = 1 << 21
_INSIDE = r'"(?:[^"]++|"")*+'  # a quoted cell, up to its closing quote
_UNCLOSED = re.compile(rf"{_INSIDE}\Z")
_STARTS_WITH_A_QUOTATION = re.compile(r'"[^"]+" +[^"\s]')


def delimited_grid(open_text: Callable[[], IO[str]], expected: Sequence[str]) -> Grid:
    """`open_text` gives the file from its start, with its line ends as they are."""
    with open_text() as text:
        lines = list(islice(filter(str.strip, text), text_rows.HEAD_ROWS))
        if any("\0" in line for line in lines):
            raise FollmerError("it holds NUL bytes. If it is UTF-16 text, pass --encoding utf-16.")
    separator = text_rows.find_separator(lines)
    with open_text() as text:
        blocks = _blocks(text, separator, _HEAD_BLOCK, 1)
        header, head = text_rows.read_head(
            (row for line, block in blocks for row in _rows(block, separator, line)), expected
        )
    width = max(header.extent, text_rows.usual(len(row.cells) for row in head))

    def body() -> Iterator[Cells]:
        with open_text() as text:
            for _ in range(header.last_line):
                text.readline()
            for line, block in _blocks(text, separator, _BLOCK, header.last_line + 1):
                cells = _cells(block, separator, width, header.extent)
                if cells is None or (b'"' in block and _joins_rows(cells, separator)):
                    text_rows.refuse(_rows(block, separator, line), header)
                yield cells

    return Grid(header, head, body, commas_separate=separator == ",")


def _blocks(text: IO[str], separator: str, size: int, line: int) -> Iterator[tuple[int, bytes]]:
    """Whole, rightly quoted records as UTF-8, each block with the number of its first line."""
    while block := text.read(size) + text.readline(MAX_RECORD):
        if line == 1:
            block = _with_plain_title(block, separator)
        encoded = block.encode()
        if '"' in block and not _quotes_pair_up(encoded, separator):
            encoded = _requoted(block, text, separator, line).encode()
        if len(encoded) > MAX_RECORD and not encoded.endswith((b"\n", b"\r")):
            raise FollmerError(f"line {line + _line_ends(encoded)} has over {MAX_RECORD:,} characters.")
        yield line, encoded
        line += _line_ends(encoded)


def _quotes_pair_up(block: bytes, separator: str) -> bool:
    """Whether the quotes open and close cells in turn, as programs write them."""
    codes = np.frombuffer(b"\n" + block + b"\n", np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    edges = np.zeros(256, bool)
    edges[list(f'{separator}\r\n"'.encode())] = True
    outside = np.concatenate([codes.take(quotes[::2] - 1), codes.take(quotes[1::2] + 1)])
    return len(quotes) % 2 == 0 and bool(edges.take(outside).all())


def _requoted(rest: str, text: IO[str], separator: str, line: int) -> str:
    """A block without spaces outside quotes, and with the lines of `text` that end its last cell."""
    inner = f"[^{separator}\\r\\n]"
    padded = re.compile(rf'(?<!{inner}) *+({_INSIDE}(?:"|\Z)) *+(?!{inner})')
    # A quote opens a cell, which must end at the closing one, or lies inside a cell, as in 5" nail.
    quoting = re.compile(rf'(?:[^"]++|(?<!{inner}){_INSIDE}"(?!{inner})|(?<={inner})")*+')
    checked = []
    while True:
        if ' "' in rest or '" ' in rest:
            rest = padded.sub(r"\1", rest)
        end = quoting.match(rest).end()  # type: ignore[union-attr]
        checked.append(rest[:end])
        if not (rest := rest[end:]):
            return "".join(checked)
        if len(rest) > MAX_RECORD or not _UNCLOSED.match(rest) or not (more := _through_a_quote(text)):
            raise FollmerError(
                f"line {line + _line_ends(''.join(checked).encode())} has a stray or unclosed quote "
                '("). Remove it, or double it and quote the cell.'
            )
        rest += more


def _with_plain_title(block: str, separator: str) -> str:
    """A title is prose, and may quote as prose does."""
    title = text_rows.LINE_END.split(block, 1)[0]
    quotes = separator not in title.rstrip(separator) and _STARTS_WITH_A_QUOTATION.match(title)
    return title.replace('"', "") + block[len(title) :] if quotes else block


def _through_a_quote(text: IO[str]) -> str:
    """The next lines, as far as one that may close a quoted cell. Nothing, if none does."""
    lines = []
    length = 0
    while length < MAX_RECORD and (line := text.readline(MAX_RECORD)):
        lines.append(line)
        length += len(line)
        if '"' in line.replace('""', ""):
            return "".join(lines)
    return ""


def _line_ends(block: bytes) -> int:
    codes = np.frombuffer(block, np.uint8)
    feeds = codes == ord("\n")
    if b"\r" not in block:
        return int(np.count_nonzero(feeds))
    returns = codes == ord("\r")
    return int(np.count_nonzero(feeds | returns) - np.count_nonzero(returns[:-1] & feeds[1:]))


def _parse(block: bytes, separator: str, width: int) -> list[tuple[np.ndarray, pa.Table]]:
    """A table for each count of cells that the records have, with their places among the records.

    `width` is the usual count. An empty line is a record only where that is 1.
    """
    others: dict[int, list[Any]] = defaultdict(list)

    def set_aside(row: Any) -> str:
        others[row.actual_columns].append(row)
        return "skip"

    def read(text: bytes, count: int) -> pa.Table:
        check_column_count(count)
        names = list(map(str, range(count)))
        # A line of its own first, or pyarrow would refuse a block of empty lines.
        text = b"".join([separator.encode().join([b"x"] * count), b"\n", text])
        table = csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=count > 1,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return table[1:]

    usual = read(block, width)
    groups = [
        (
            np.array([row.number - 2 for row in rows]),
            read("\n".join(row.text for row in rows).encode(), count),
        )
        for count, rows in list(others.items())
    ]
    free = np.ones(len(usual) + sum(len(table) for _, table in groups), bool)
    for places, _ in groups:
        free[places] = False
    return [(np.flatnonzero(free), usual), *groups]


def _rows(block: bytes, separator: str, line: int) -> Iterator[Row]:
    """Each record with its lines, for judging the layout and for messages."""
    records = {
        place: [cell or "" for cell in cells]
        for places, table in _parse(block, separator, 1)
        for place, *cells in zip(places.tolist(), *table.to_pydict().values(), strict=True)
    }
    for place in range(len(records)):
        cells = records[place]
        last = line + len(text_rows.LINE_END.findall(separator.join(cells)))
        if last > line and text_rows.holds_rows(cells, separator):
            raise FollmerError(
                f'lines {line} and {last} each have a stray quote ("), which would join the rows between '
                "them into one cell. Remove them, or double them and quote their cells."
            )
        yield Row(line, last, cells)
        line = last + 1


def _cells(block: bytes, separator: str, width: int, named: int) -> Cells | None:
    """The columns under the header's `named` cells. None if a record has too few cells, or too many."""
    fitting = []
    for places, table in _parse(block, separator, width):
        columns = [whole(column) for column in table.columns]
        # A short record is only a blank line, and a long one only has separators at its end.
        unwanted = columns if len(columns) < named else columns[named:]
        if unwanted and not text_rows.blank_rows(unwanted).all():
            return None
        if len(columns) >= named:
            fitting.append((places, columns[:named]))
    if len(fitting) == 1:
        return fitting[0][1]
    order = from_numpy(np.argsort(np.concatenate([places for places, _ in fitting])))
    return [
        pa.concat_arrays(parts).take(order) for parts in zip(*(cells for _, cells in fitting), strict=True)
    ]


def _joins_rows(columns: Cells, separator: str) -> bool:
    for column in columns:
        if characters(column).min(initial=255) <= ord("\r"):  # far quicker than searching cell by cell
            for row in np.flatnonzero(to_numpy(pc.count_substring(column, separator), 0) >= 4).tolist():
                if text_rows.holds_rows([cells[row].as_py() or "" for cells in columns], separator):
                    return True
    return False
