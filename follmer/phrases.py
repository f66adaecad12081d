"""Counts, lists, quotations and tables as messages write them."""

from collections.abc import Sequence

import numpy as np

SHOWN = 5


def listed(items: Sequence[object], total: int | None = None) -> str:
    """The first few of `items`, which stand for `total` in all."""
    shown = ", ".join(map(str, items[:SHOWN]))
    hidden = (total or len(items)) - len(items[:SHOWN])
    return f"{shown} and {hidden:,} more" if hidden else shown


def named_rows(rows: Sequence[int] | np.ndarray, total: int | None = None) -> str:
    """Row indices as people count them: the first row under the header is row 1."""
    total = total or len(rows)
    return f"row{'s' * (total > 1)} {listed([row + 1 for row in rows[:SHOWN]], total)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def aligned(rows: Sequence[Sequence[object]], numeric: bool = False) -> list[str]:
    """A table's lines. With `numeric`, columns after the first are set to the right."""
    from rich.cells import cell_len

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - cell_len(cell))
        return gap + cell if numeric and at else cell + gap

    return ["  ".join(padded(at, cell) for at, cell in enumerate(row)).rstrip() for row in cells]
