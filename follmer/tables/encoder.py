"""From a table's columns to the float32 features that the networks see."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from follmer.errors import FollmerError, FollmerWarning
from follmer.phrases import counted, named_rows
from follmer.tables import cells
from follmer.tables.frames import GAPS, Column, Frame, Kind, as_frame
from follmer.tables.limits import ABSURD
from follmer.tables.matching import match_columns
from follmer.tables.notices import Notices

CYCLES = {"day": 86_400.0, "week": 7 * 86_400.0, "year": 365.2425 * 86_400.0}
_LAZY_CELLS = 1 << 22
_BLOCK_CELLS = 8192  # few enough to stay in cache, and for the allocator to reuse their memory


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
        exact, unseen = self._exact, len(self.levels)
        rows = [
            exact[text] if text in exact else self._loose.get(cells.label_key(text).casefold(), unseen)
            for text in labels
        ]
        return np.array(rows, np.int64)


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


def _warn(notices: Notices) -> None:
    for message in notices.messages():
        warnings.warn(message, FollmerWarning, stacklevel=3)


@dataclass(frozen=True, eq=False)
class LazyFeatures:
    """Encodes each run of rows as it is asked for, and gives its notices with the last."""

    encoder: Encoder
    numbers: np.ndarray
    notices: Notices

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> np.ndarray:
        features = self.encoder.encode_numbers(self.numbers[rows], self.notices, rows.start)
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
        if self._takes_directly(data):
            features = self.encode_numbers(data, heard, first_row)
        else:
            numbers, categories = self._read(as_frame(data), first_row, heard)
            features = self.encode_numbers(numbers, heard, first_row)
            for (column, place), (codes, labels) in zip(self.category_places(), categories, strict=True):
                rows = column.rows_for(labels)
                features[:, place] = column.table[rows[codes]]
                if (unseen := rows == len(column.levels)).any():
                    examples = (labels[code] for code in np.flatnonzero(unseen))
                    heard.unseen(column.name, int(unseen[codes].sum()), examples)
        if notices is None:
            _warn(heard)
        return features

    def encode_lazily(self, data: Any) -> np.ndarray | LazyFeatures:
        """For a caller that only takes consecutive runs of rows. A large array is then never copied whole."""
        large = self._takes_directly(data) and data.size > _LAZY_CELLS
        return LazyFeatures(self, data, Notices()) if large else self.encode(data)

    def raw(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        """float64 (rows, numeric) with NaN for missing, and (rows, categorical) of str objects.

        A category that matches a level is spelt as that level.
        """
        numbers, categories = self._read(as_frame(data), 0, Notices())
        texts = np.empty((len(numbers), len(categories)), object)
        for at, (column, (codes, labels)) in enumerate(zip(self.categorical, categories, strict=True)):
            rows = zip(column.rows_for(labels), labels, strict=True)
            spelt = [column.levels[row] if row < len(column.levels) else label for row, label in rows]
            texts[:, at] = np.array(spelt, object)[codes]
        return np.ascontiguousarray(numbers), texts

    def describe(self) -> list[tuple[str, str]]:
        """Each training column's name, and how it was read."""
        read = {
            column.name: f"category, {counted(len(column.levels), 'level')}" for column in self.categorical
        }
        for column in self.numeric:
            parts: list[str] = ["yes/no" if column.kind == "boolean" else column.kind]
            parts += [f"{name} cycle" for name, period in CYCLES.items() if period in column.periods]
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
        features = np.empty((len(numbers), self.width), np.float32)
        step = _BLOCK_CELLS // (len(self.numeric) + 1) + 1
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, len(numbers) if self.numeric else 0, step):
                block = slice(start, start + step)
                self._encode_block(numbers[block], features[block], notices, first_row + start)
        return features

    def _encode_block(self, numbers: np.ndarray, out: np.ndarray, notices: Notices, first_row: int) -> None:
        centre, spread, flagged, cyclic, periods = self._vectors
        scaled = np.subtract(numbers, centre, order="C")
        scaled /= spread
        out[:, : len(centre)] = scaled
        middle, radius = self._near
        if (far := np.abs(scaled - middle) > radius).any():
            far &= np.abs(numbers) < ABSURD  # those have a notice of their own
            for at in np.flatnonzero(far.any(axis=0)):
                notices.far(self.numeric[at].name, first_row + np.flatnonzero(far[:, at]))
        if self._ordinary and np.maximum.reduce(np.abs(out[:, : len(centre)]), None, initial=0) < 4:
            return
        numbers = np.ascontiguousarray(numbers, np.float64)
        flat = scaled.reshape(-1)
        unusual = (~(np.abs(flat) <= 4)).nonzero()[0]
        if len(unusual):
            flat[unusual] = squash(flat[unusual])
            rows, columns = np.divmod(unusual[np.isnan(numbers.reshape(-1)[unusual])], len(centre))
            for at in np.setdiff1d(columns, flagged):
                notices.missing(self.numeric[at].name, first_row + rows[columns == at])
        if np.fmax.reduce(np.abs(numbers), axis=None) >= ABSURD:
            absurd = np.abs(numbers) >= ABSURD
            for at in np.flatnonzero(absurd.any(axis=0)):
                notices.absurd(self.numeric[at].name, first_row + np.flatnonzero(absurd[:, at]))
        flags, waves = len(centre), len(centre) + len(flagged)
        out[:, :flags] = scaled
        if len(flagged):
            out[:, flags:waves] = np.isnan(numbers[:, flagged])
        if len(cyclic):
            angle = 2 * np.pi * (numbers[:, cyclic] % periods / periods)
            out[:, waves : waves + 2 * len(cyclic) : 2] = np.nan_to_num(np.sin(angle))
            out[:, waves + 1 : waves + 2 * len(cyclic) : 2] = np.nan_to_num(np.cos(angle))

    @cached_property
    def _ordinary(self) -> bool:
        """Whether values within four spreads of their centres need nothing more than scaling."""
        return not any(
            column.flag_missing or column.periods or abs(column.centre) + 4 * column.spread >= ABSURD
            for column in self.numeric
        )

    @cached_property
    def _near(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle and half the length of each column's `near`, scaled."""
        centre, spread = self._vectors[:2]
        low, high = (np.array([column.near for column in self.numeric]).T - centre) / spread
        return (low + high) / 2, (high - low) / 2

    @cached_property
    def _vectors(self) -> tuple[np.ndarray, ...]:
        return (
            np.array([column.centre for column in self.numeric]),
            np.array([column.spread for column in self.numeric]),
            np.flatnonzero([column.flag_missing for column in self.numeric]),
            np.array([at for at, column in enumerate(self.numeric) for _ in column.periods], np.int64),
            np.array([period for column in self.numeric for period in column.periods]),
        )

    def _takes_directly(self, data: Any) -> bool:
        plain = type(data) is np.ndarray and data.dtype.kind in "biuf" and data.ndim == 2
        return plain and data.shape[1] == len(self.names) == len(self.numeric)

    def _read(
        self, frame: Frame, first_row: int, notices: Notices
    ) -> tuple[np.ndarray, list[tuple[np.ndarray, list[str]]]]:
        columns = (frame.column(position, first_row, notices) for position in self._positions(frame))
        numbers = np.empty((frame.rows, len(self.numeric)), order="F")
        for at, column in enumerate(self.numeric):
            given = next(columns)
            numbers[:, at] = cells.numbers(given, column.kind)
            # A plain array can give dates only as epoch seconds. Elsewhere 45292 or 20240101 may be meant.
            mixed_up = isinstance(given.values, np.ndarray) and (given.values.dtype.kind == "M") != (
                column.kind == "date"
            )
            if mixed_up and frame.named and not np.isnan(numbers[:, at]).all():
                raise FollmerError(
                    f"Column {given.name!r} holds {cells.kind_of(given)}s, but {column.kind}s in training."
                )
            if column.zoned is not None and not mixed_up and not np.isnan(numbers[:, at]).all():
                _check_zone(given, column.zoned)
            if column.kind == "boolean" and frame.named:
                _check_yes_or_no(given.name, numbers[:, at], first_row)
        return numbers, [cells.labels(column) for column in columns]

    def _positions(self, frame: Frame) -> list[int]:
        if (positions := match_columns(frame, self.names, self.named, self.used)) is None:
            raise FollmerError(
                f"X has {len(frame.names)} features, but follmer is expecting {len(self.names)} features "
                "as input. Columns without names are matched by position."
            )
        return positions
