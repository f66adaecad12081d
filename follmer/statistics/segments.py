"""Splitting rows by a column, to score each part on its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from follmer.errors import FollmerError
from follmer.tables import cells
from follmer.tables.by_row import row_column

MAX_SEGMENTS = 1000
_MOST_NUMBERS = 31  # hours and days of the month stay apart
_RANGES = 5


@dataclass(frozen=True, eq=False)
class Segments:
    name: str
    labels: tuple[str, ...]
    codes: np.ndarray  # (rows,), into labels


def segments_of(X: Any, by: Any) -> Segments | None:
    """A segment for each value of a column. Numbers or dates of many values are cut at their quintiles."""
    if by is None:
        return None
    column = row_column(X, by, "by")
    codes, labels = cells.labels(column)
    kind = None if column.declared_category else cells.kind_of(column)
    first = np.unique(codes, return_index=True)[1]
    if kind is None:
        order = sorted(codes[first], key=lambda code: (not labels[code], labels[code]))
    else:
        numbers = cells.numbers(column, kind)
        order = codes[first][np.argsort(numbers[first])].tolist()
        if np.count_nonzero(~np.isnan(numbers[first])) > _MOST_NUMBERS:
            return Segments(column.name, *_ranges(numbers, kind == "date"))
    if len(order) > MAX_SEGMENTS:
        raise FollmerError(
            f"Column {column.name!r} has {len(order):,} values, and scores are split by at most "
            f"{MAX_SEGMENTS:,}."
        )
    places = np.zeros(len(labels), np.int64)
    places[order] = np.arange(len(order))
    return Segments(column.name, tuple(labels[code] or "missing" for code in order), places[codes])


def _ranges(numbers: np.ndarray, dates: bool) -> tuple[tuple[str, ...], np.ndarray]:
    def shown(value: float) -> str:
        return date_text(value) if dates else f"{value:.6g}"

    cuts = np.nanquantile(numbers, np.arange(1, _RANGES) / _RANGES, method="lower")
    ranks = np.where(np.isnan(numbers), _RANGES, np.searchsorted(cuts, numbers))
    present, codes = np.unique(ranks, return_inverse=True)
    parts = (numbers[codes == code] for code in range(len(present)))
    ends = (dict.fromkeys([shown(part.min()), shown(part.max())]) for part in parts if not np.isnan(part[0]))
    return (*map(" to ".join, ends), *["missing"] * int(_RANGES in present)), codes


def date_text(epoch_seconds: float) -> str:
    return str(np.datetime_as_string(np.datetime64(round(epoch_seconds), "s"), unit="auto"))


def segment_sums(values: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """From (rows, ...) to (count, ...): the sum over the rows of each code."""
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    sums = np.zeros((count, *values.shape[1:]))
    sums[present] = np.add.reduceat(values if len(present) == 1 else values[order], starts, dtype=np.float64)
    return sums
