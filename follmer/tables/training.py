"""From the caller's columns to the arrays that training needs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.tables import cells, learning
from follmer.tables.by_row import read_targets, row_column, row_groups, row_weights, target_frame
from follmer.tables.copies import find_copies, merge_copies
from follmer.tables.encoder import Encoder, Numeric
from follmer.tables.exposure import exposed_rows
from follmer.tables.frames import Column, Frame, Kind, as_frame, check_distinct, find_columns, is_one_column
from follmer.tables.limits import ABSURD, MAX_WIDTH
from follmer.tables.matching import locate
from follmer.tables.notices import Notices

if TYPE_CHECKING:
    import pyarrow as pa

_FRACTION = re.compile(r"[.,]\d*[1-9]")


@dataclass(frozen=True, eq=False)
class TrainingSet:
    encoder: Encoder
    features: np.ndarray  # float32 (rows, width); a category's target means are out of fold
    targets: np.ndarray  # float64 (rows, targets)
    target_names: tuple[str, ...]
    flat: bool  # y was 1-D
    weights: np.ndarray | None  # float64 (rows,)
    groups: np.ndarray | None  # int64 (rows,), numbered from 0
    rows_without_target: int
    notices: list[str]
    times: np.ndarray | None = None  # float64 (rows,), the time column's own values


def prepare(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    categorical: Any = (),
    target_means: bool = True,
    time: str | int | None = "auto",
    exposure: str | int | None = None,
) -> TrainingSet:
    """Fit an encoder, and encode the rows that have every target and a weight above zero.

    `categorical` picks, by name, position or mask, columns of categories that look like numbers.
    Without `target_means` no feature depends on `y`, as a bootstrap needs: its replicates share them.
    `time` is the column that orders the rows; "auto" takes a lone date column. Copies of a row become one
    row that has their total weight.
    """
    frame = as_frame(X)
    responses = target_frame(frame, y)
    check_distinct(frame.names)
    check_distinct(responses.names)
    if not frame.rows:
        raise FollmerError("The table has no rows to learn from.")
    targets = read_targets(responses)
    _check_no_total(frame, targets)
    used = ~np.isnan(targets).any(axis=1)
    without_target = int(np.count_nonzero(~used))
    if not used.any():
        raise FollmerError(f"No row has a value for the target {', '.join(map(repr, responses.names))}.")
    notices = [f"Left out {counted(without_target, 'row')} with no target."] * (without_target > 0)
    weights = None if sample_weight is None else row_weights(frame, sample_weight, used)
    if weights is not None:
        used &= weights > 0
    exposed = None
    if exposure is not None:
        exposed, used = exposed_rows(frame, exposure, targets, used, notices)
    rows = slice(None) if used.all() else np.flatnonzero(used)
    targets = targets[rows]
    weights = None if weights is None else weights[rows]
    grouping = groups
    by_name = isinstance(groups, str | int) or (
        groups is not None and as_frame(groups, allow_flat=True).named
    )
    group_name = row_column(frame, groups, "groups").name if by_name else None
    declared = set(locate(frame, categorical, "categorical"))

    def fitted(rows: slice | np.ndarray, heard: list[str]) -> tuple[Encoder, np.ndarray, Any, Any]:
        groups = None if grouping is None else row_groups(frame, grouping, rows)
        return *_fit(frame, declared, rows, targets, weights, groups, target_means, exposed, heard), groups

    encoder, features, levels, groups = fitted(rows, heard := [])
    first = find_copies(features[:, : len(encoder.numeric)], levels, targets)
    if first is not None:
        kept, weights = merge_copies(first, weights)
        targets = targets[kept]
        heard = [f"Merged {counted(len(first) - len(kept), 'row')} into the rows that they are copies of."]
        rows = np.flatnonzero(used)[kept]
        encoder, features, _, groups = fitted(rows, heard)
    notices += heard
    time = str(time) if isinstance(time, int) and time in frame.integer_labels else time
    encoder = replace(learning.with_time(encoder, time), group=group_name)
    names = tuple(name.strip() for name in responses.names)
    times = None if (every := encoder.times(frame)) is None else every[rows]
    return TrainingSet(
        encoder, features, targets, names, is_one_column(y), weights, groups, without_target, notices, times
    )


def select(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """The named columns, found in any letter case or spacing, under the table's own names."""
    return table.select(find_columns(table.column_names, names))


def split_columns(
    table: pa.Table,
    targets: Sequence[str],
    drop: Sequence[str] = (),
    weight: str | None = None,
    group: str | None = None,
) -> tuple[pa.Table, pa.Table, pa.Table | None, pa.Table | None]:
    """X, y, weights and groups for `prepare`, each a table. Every column not named is a feature.

    A column with neither a name nor a value only spaces out a sheet, and is left out.
    """
    names = table.column_names
    y, weights, groups, dropped = (
        find_columns(names, [name for name in wanted if name is not None])
        for wanted in (targets, [weight], [group], drop)
    )
    for position in y:
        if [*y, *weights, *groups, *dropped].count(position) > 1:
            raise FollmerError(f"The target {names[position]!r} is named twice, or also given another role.")
    spacers = [
        at
        for at, name in enumerate(names)
        if name.startswith("Unnamed: ") and table.column(at).null_count == len(table)
    ]
    features = sorted(set(range(len(names))).difference(y, weights, groups, dropped, spacers))
    return (
        table.select(features),
        table.select(y),
        table.select(weights) if weights else None,
        table.select(groups) if groups else None,
    )


def _is_id(column: Column, kind: Kind | None, rows: slice | np.ndarray) -> bool:
    """Text whose values nearly all differ, or whole numbers that do and are called an id."""
    if kind is not None and not (kind == "number" and learning.has_id_name(column.name)):
        return False
    codes, texts = cells.distinct(column)
    whole = kind is None or not any(map(_FRACTION.search, texts))
    return whole and learning.is_nearly_unique(codes[rows], texts)


def _feature_numbers(column: Column, kind: Kind) -> np.ndarray:
    try:
        return cells.numbers(column, kind)
    except FollmerError as error:
        raise FollmerError(f"{error} If the column holds categories, declare it categorical.") from None


def _check_no_total(frame: Frame, targets: np.ndarray) -> None:
    """A spreadsheet's last row often adds up the others, and would pass for a wild response."""
    last = targets[-1]
    others = np.nan_to_num(targets[:-1])
    adds_up = np.isclose(last, others.sum(axis=0), rtol=1e-5, atol=0) & (np.count_nonzero(others, axis=0) > 1)
    if not adds_up.any():
        return
    # A sum can match by chance, so it must also be labelled, or dwarf a good many rows.
    labelled = frame.names and "total" in str(frame.column(0).values[-1]).lower()
    dwarfs = (np.count_nonzero(others, axis=0) >= 10) & (np.abs(last) > 2 * np.abs(others).max(axis=0))
    if labelled or (adds_up & dwarfs).any():
        raise FollmerError(f"The last row, {len(targets):,}, is the total of the rows above it. Remove it.")


def _fit(
    frame: Frame,
    declared: set[int],
    rows: slice | np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | None,
    groups: np.ndarray | None,
    target_means: bool,
    exposure: str | None,
    notices: list[str],
) -> tuple[Encoder, np.ndarray, list[np.ndarray]]:
    """The encoder, the features, and each categorical column's levels."""
    numeric: list[Numeric] = []
    categories = []
    odd = Notices()
    empty = []
    exposed = None
    numbers = np.empty((len(targets), len(frame.names)), order="F")  # columns never filled cost no memory
    for position in range(len(frame.names)):
        column = frame.column(position)
        kind = None if position in declared or column.declared_category else cells.kind_of(column)
        if column.name == exposure:
            numbers[:, len(numeric)] = values = cells.numbers(column, kind or "number")[rows]
            exposed = len(numeric)
            # Uncentred, so that the conditioner can recover it, and 0 exactly.
            numeric.append(Numeric(column.name, kind or "number", 0.0, float(values.mean())))
        elif position not in declared and _is_id(column, kind, rows):
            notices.append(
                f"Column {column.name!r} is not used: nearly all its values differ, as an id's do."
            )
        elif kind is None:
            codes, labels = cells.labels(column)
            if "" in labels and (codes[rows] == labels.index("")).all():
                empty.append(column.name)
                continue
            categories.append(
                learning.learn_categorical(
                    column.name, codes[rows], labels, targets, weights, groups, target_means
                )
            )
        else:
            values = _feature_numbers(column, kind)
            if len(absurd := np.flatnonzero(np.abs(values) >= ABSURD)):
                odd.absurd(column.name, absurd)
            if np.isnan(values := values[rows]).all():
                empty.append(column.name)
                continue
            numbers[:, len(numeric)] = values
            zoned = cells.has_zone(column) if kind == "date" else None
            numeric.append(replace(learning.learn_numeric(column.name, kind, values), zoned=zoned))
    notices += odd.messages()
    names = tuple(name.strip() for name in frame.names)
    categorical = tuple(column for column, _, _ in categories)
    encoder = Encoder(tuple(numeric), categorical, names, frame.named, empty=tuple(empty), exposure=exposed)
    if encoder.width > MAX_WIDTH:
        raise FollmerError(
            f"The columns encode as {encoder.width:,} features, and the limit is {MAX_WIDTH:,}."
        )
    features = encoder.encode_numbers(numbers[:, : len(numeric)], Notices())
    for (fitted, place), (_, levels, held_out) in zip(encoder.category_places(), categories, strict=True):
        features[:, place] = fitted.table[levels]
        features[:, place.stop - held_out.shape[1] : place.stop] = held_out
    return encoder, features, [levels for _, levels, _ in categories]
