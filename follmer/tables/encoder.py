"""From a table's columns to the float32 features that the networks see."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from follmer.errors import FollmerError, FollmerWarning
from follmer.phrases import counted, named_rows
from follmer.tables import cells
from follmer.tables.exposure import check_exposures
from follmer.tables.frames import GAPS, Column, Frame, Kind, as_frame
from follmer.tables.limits import ABSURD
from follmer.tables.matching import match_columns
from follmer.tables.notices import Notices

if TYPE_CHECKING:
    from follmer.kernels.cpu.encoding import RowEncoder, TextIndex

CYCLES = {"day": 86_400.0, "week": 7 * 86_400.0, "year": 365.2425 * 86_400.0}
_LAZY_CELLS = 1 << 20
_BLOCK_CELLS = 1 << 20  # of raw numbers, which may need a copy as float64

Numbers = np.ndarray | list[np.ndarray]  # (rows, numeric), or each numeric column


@dataclass(frozen=True)
class Numeric:
    """A column encoded as squash((x − centre) / spread), or 0 where x is missing.

    A date's x is in epoch seconds, UTC, and a boolean's is 0 or 1. A column that was constant in training
    has an infinite `spread`, and encodes as 0 whatever it holds.
    """

    name: str
    kind: Kind
    centre: float
    spread: float
    flag_missing: bool = False
    periods: tuple[float, ...] = ()  # each adds sin then cos of 2π·x/period, both 0 unless x is finite
    near: tuple[float, float] = (-ABSURD, ABSURD)  # an x beyond these is far outside the training rows
    zoned: bool | None = None  # whether the training dates had a time zone, where that is known


@dataclass(frozen=True, eq=False)
class Categorical:
    """A column encoded as its level's row of `table`, float32 (levels + 1, k); unseen values get the last."""

    name: str
    levels: tuple[str, ...]
    table: np.ndarray

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {level: row for row, level in enumerate(self.levels)}

    @cached_property
    def _loose(self) -> dict[str, int]:
        # Where training had empty cells and no level NA, a query's NA is how its program writes them.
        gaps = dict.fromkeys(GAPS, self._exact[""]) if "" in self._exact else {}
        return gaps | {cells.label_key(level).casefold(): row for level, row in reversed(self._exact.items())}

    def rows_for(self, labels: Sequence[str]) -> np.ndarray:
        """The table row of each label. One that matches no level exactly may differ in case and spacing."""
        exact = self._exact
        unseen = len(self.levels)
        rows = [
            exact[text] if text in exact else self._loose.get(cells.label_key(text).casefold(), unseen)
            for text in labels
        ]
        return np.array(rows, np.int64)

    @cached_property
    def _index(self) -> TextIndex:
        from follmer.kernels.cpu.encoding import TextIndex
        from follmer.tables.arrow import from_strings

        return TextIndex(from_strings(self.levels))

    def read(self, given: Column, codes: np.ndarray | None, notices: Notices) -> np.ndarray:
        """int32 table rows for the cells of `given`, or those that `codes` pick. Unseen ones are noted."""
        if isinstance(given.values, np.ndarray):
            rows = np.full(len(given.values), -1, np.int32)
        else:
            rows = self._index.find(given.values)
        picked = rows if codes is None else rows.take(codes)
        if picked.min(initial=0) >= 0:
            return picked
        others = np.flatnonzero(picked < 0)
        spelt, labels = cells.labels(
            cells.taken(given, others if codes is None else np.arange(len(rows))[codes[others]])
        )
        picked[others] = self.noted_rows(spelt, labels, notices)[spelt]
        return picked

    def noted_rows(self, codes: np.ndarray, labels: Sequence[str], notices: Notices) -> np.ndarray:
        """As `rows_for`, with a notice of the unseen labels that `codes` pick."""
        rows = self.rows_for(labels)
        if (unseen := rows == len(self.levels)).any():
            examples = (labels[code] for code in np.flatnonzero(unseen).tolist())
            notices.unseen(self.name, int(unseen[codes].sum()), examples)
        return rows


def squash(values: np.ndarray) -> np.ndarray:
    """Unchanged within ±4; an excess e beyond counts as e / (1 + e/4), so nothing passes ±8. NaN gives 0."""
    size = np.maximum(np.abs(values), 4)
    return np.where(size > 4, np.copysign(8 - 16 / size, values), np.where(size == 4, values, 0))


def _check_yes_or_no(name: str, values: np.ndarray, first_row: int) -> None:
    """Surveys often code the two as 1 and 2."""
    if len(bad := np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))):
        where = named_rows(bad[:1] + first_row)
        raise FollmerError(f"Column {name!r}, {where}: {values[bad[0]]:g} is neither yes (1) nor no (0).")


def _check_zone(given: Column, zoned: bool) -> None:
    if cells.has_zone(given) != zoned:
        now, then = ("no", "one") if zoned else ("a", "none")
        raise FollmerError(
            f"Column {given.name!r} has {now} time zone, but had {then} in training. "
            + ("Add the zone that its times are in." if zoned else "Give local times, as training did.")
        )


def _read_numbers(column: Numeric, given: Column, named: bool) -> np.ndarray:
    """A column of numbers or booleans is not copied."""
    stored = given.values.dtype.kind if isinstance(given.values, np.ndarray) else None
    values = cells.numbers(given, column.kind) if stored in (None, "M") else given.values
    # A plain array can give dates only as epoch seconds. Elsewhere 45292 or 20240101 may be meant.
    mixed_up = stored is not None and (stored == "M") != (column.kind == "date")
    if mixed_up and named and not np.isnan(values).all():
        raise FollmerError(
            f"Column {given.name!r} holds {cells.kind_of(given)}s, but {column.kind}s in training."
        )
    if column.zoned is not None and not mixed_up and not np.isnan(values).all():
        _check_zone(given, column.zoned)
    if column.kind == "boolean" and named and stored != "b":
        _check_yes_or_no(given.name, values, given.first_row)
    return values


def _ordinary_range(column: Numeric) -> tuple[float, float]:
    low, high = column.near if column.spread < np.inf else (-np.inf, np.inf)
    largest = np.nextafter(ABSURD, 0)
    return max(low, -largest), min(high, largest)


def _note_odd_values(column: Numeric, values: np.ndarray, notices: Notices, first_row: int) -> None:
    low, high = _ordinary_range(column)
    values = values.astype(np.float64, copy=False)
    rows = np.flatnonzero(~((values >= low) & (values <= high)))
    missing = np.isnan(values[rows])
    absurd = np.abs(values[rows]) >= ABSURD
    for note, picked in (
        (notices.far, ~missing & ~absurd),
        (notices.missing, missing & (not column.flag_missing)),
        (notices.absurd, absurd),
    ):
        if picked.any():
            note(column.name, first_row + rows[picked])


def _wave(values: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """The sine and cosine of 2π·values/period, or zeros where a value is not finite."""
    turns = np.divide(values, period, dtype=np.float64)
    known = np.isfinite(turns)
    turns[~known] = 0
    angle = (2 * np.pi * (turns - np.rint(turns))).astype(np.float32)
    return np.sin(angle), np.cos(angle) * known


def _warn(notices: Notices) -> None:
    for message in notices.messages():
        warnings.warn(message, FollmerWarning, stacklevel=3)


@dataclass(frozen=True, eq=False)
class LazyFeatures:
    """Encodes each run of rows as it is asked for, and gives its notices with the last."""

    encoder: Encoder
    rows: int
    numbers: Numbers
    levels: list[np.ndarray]
    notices: Notices

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> np.ndarray:
        features = self.encoder.features(self.numbers, self.levels, range(self.rows)[rows], self.notices)
        if rows.stop >= len(self):
            _warn(self.notices)
        return features


@dataclass(frozen=True, eq=False)
class Encoder:
    """The layout is: numeric values, missing flags, sin and cos of periods, each category's table row."""

    numeric: tuple[Numeric, ...]
    categorical: tuple[Categorical, ...]
    names: tuple[str, ...]  # every training column in order, also those left out
    named: bool = True  # False when fitted on an array, whose names are made up
    time: str | None = None  # the numeric column that orders the rows
    group: str | None = None  # the column that gave the fit's groups, if it had a name
    empty: tuple[str, ...] = ()  # the columns that were left out for holding nothing
    exposure: int | None = None  # its place among the numeric columns

    @cached_property
    def width(self) -> int:
        numeric = sum(1 + column.flag_missing + 2 * len(column.periods) for column in self.numeric)
        return numeric + sum(column.table.shape[1] for column in self.categorical)

    @cached_property
    def used(self) -> tuple[str, ...]:
        """The columns that a query must have: the numeric ones, then the categorical."""
        return (*(column.name for column in self.numeric), *(column.name for column in self.categorical))

    def encode(self, data: Any, notices: Notices | None = None, first_row: int = 0) -> np.ndarray:
        """float32 (rows, width). `first_row` counts the rows of earlier batches, for messages."""
        heard = Notices() if notices is None else notices
        rows, numbers, levels = self._read(data, first_row, heard)
        features = self.features(numbers, levels, range(rows), heard, first_row)
        if notices is None:
            _warn(heard)
        return features

    def encode_lazily(self, data: Any) -> np.ndarray | LazyFeatures:
        """For a caller that only takes consecutive runs of rows. A large table is never encoded whole."""
        notices = Notices()
        lazy = LazyFeatures(self, *self._read(data, 0, notices), notices)
        return lazy if len(lazy) * self.width > _LAZY_CELLS else lazy[0 : len(lazy)]

    def times(self, data: Any) -> np.ndarray | None:
        """The time column's values, if there is one: float64 (rows,), with NaN for missing."""
        frame = as_frame(data)
        for numeric, position in zip(self.numeric, self._positions(frame), strict=False):
            if numeric.name == self.time:
                return np.asarray(_read_numbers(numeric, frame.column(position), frame.named), np.float64)
        return None

    def raw(self, data: Any, warn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """float64 (rows, numeric) with NaN for missing, and (rows, categorical) of str objects.

        A category that matches a level is spelt as that level. With `warn`, the others get a notice.
        """
        frame = as_frame(data)
        notices = Notices()
        positions = iter(self._positions(frame))
        numbers = np.empty((frame.rows, len(self.numeric)))
        for at, numeric in enumerate(self.numeric):
            numbers[:, at] = _read_numbers(numeric, frame.column(next(positions)), frame.named)
        texts = np.empty((frame.rows, len(self.categorical)), object)
        for at, column in enumerate(self.categorical):
            codes, labels = cells.labels(frame.column(next(positions)))
            rows = zip(column.noted_rows(codes, labels, notices), labels, strict=True)
            spelt = [column.levels[row] if row < len(column.levels) else label for row, label in rows]
            texts[:, at] = np.array(spelt, object)[codes]
        if warn:
            _warn(notices)
        return numbers, texts

    def describe(self) -> list[tuple[str, str]]:
        """Each training column's name, and how it was read."""
        read = {
            column.name: f"category, {counted(len(column.levels), 'level')}" for column in self.categorical
        }
        for column in self.numeric:
            parts: list[str] = ["yes/no" if column.kind == "boolean" else column.kind]
            parts += [f"{name} cycle" for name, period in CYCLES.items() if period in column.periods]
            parts += ["exposure"] * (self.exposure is not None and column is self.numeric[self.exposure])
            parts += ["time"] * (column.name == self.time)
            parts += ["constant"] * (column.spread == np.inf) + ["has missing values"] * column.flag_missing
            read[column.name] = ", ".join(parts)
        read |= dict.fromkeys(self.empty, "left out: empty")
        return [(name, read.get(name, "left out: an id")) for name in self.names]

    def category_places(self) -> Iterator[tuple[Categorical, slice]]:
        """Each categorical column, with the features that it fills."""
        start = self.width - sum(column.table.shape[1] for column in self.categorical)
        for column in self.categorical:
            yield column, slice(start, start := start + column.table.shape[1])

    def encode_numbers(self, numbers: np.ndarray, notices: Notices, first_row: int = 0) -> np.ndarray:
        """(rows, numeric) raw values to (rows, width) features, in which the categories are left to fill."""
        return self.features(numbers, [], range(len(numbers)), notices, first_row)

    def features(
        self, numbers: Numbers, levels: list[np.ndarray], rows: range, notices: Notices, first_row: int = 0
    ) -> np.ndarray:
        """float32 (rows, width) for consecutive `rows` of raw numbers and of each category's table rows."""
        features = np.empty((len(rows), self.width), np.float32)
        if (at := self.exposure) is not None:
            given = (numbers.T if isinstance(numbers, np.ndarray) else numbers)[at]
            check_exposures(self.numeric[at].name, given[rows.start : rows.stop], first_row + rows.start)
        step = _BLOCK_CELLS // (len(self.numeric) + 1) + 1
        for start in range(0, len(rows), step):
            block = slice(rows.start + start, min(rows.start + start + step, rows.stop))
            own = numbers[block] if isinstance(numbers, np.ndarray) else [column[block] for column in numbers]
            out = features[start : start + step]
            odd = self._kernel.encode(own, [column[block] for column in levels], out)
            columns = own.T if isinstance(own, np.ndarray) else own
            for at in odd:
                _note_odd_values(self.numeric[at], columns[at], notices, first_row + block.start)
            for at, period, place in self._waves:
                out[:, place], out[:, place + 1] = _wave(columns[at], period)
        return features

    @cached_property
    def _kernel(self) -> RowEncoder:
        from follmer.kernels.cpu.encoding import RowEncoder

        scaling = [(column.centre, column.spread, *_ordinary_range(column)) for column in self.numeric]
        flagged = np.array([column.flag_missing for column in self.numeric], np.int64)
        return RowEncoder(
            np.array(scaling, np.float64),
            flagged * (len(flagged) - 1 + flagged.cumsum()),
            [np.ascontiguousarray(column.table, np.float32) for column in self.categorical],
            [place.start for _, place in self.category_places()],
        )

    @cached_property
    def _waves(self) -> list[tuple[int, float, int]]:
        """Each period, with its column and the feature that is its sine."""
        first = sum(1 + column.flag_missing for column in self.numeric)
        periods = [(at, period) for at, column in enumerate(self.numeric) for period in column.periods]
        return [(at, period, first + 2 * count) for count, (at, period) in enumerate(periods)]

    def _read(self, data: Any, first_row: int, notices: Notices) -> tuple[int, Numbers, list[np.ndarray]]:
        """The count of rows, their raw numbers, and each category's table rows."""
        plain = type(data) is np.ndarray and data.dtype.kind in "biuf" and data.ndim == 2
        if plain and data.shape[1] == len(self.names) == len(self.numeric):
            return len(data), data, []
        frame = as_frame(data)
        positions = iter(self._positions(frame))
        numbers = [
            _read_numbers(column, frame.column(next(positions), first_row, notices), frame.named)
            for column in self.numeric
        ]
        levels = [column.read(*frame.coded(next(positions)), notices) for column in self.categorical]
        return frame.rows, numbers, levels

    def _positions(self, frame: Frame) -> list[int]:
        if (positions := match_columns(frame, self.names, self.named, self.used)) is None:
            raise FollmerError(
                f"X has {len(frame.names)} features, but follmer is expecting {len(self.names)} features "
                "as input. Columns without names are matched by position."
            )
        return positions
