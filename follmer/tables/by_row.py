"""What goes with each row of X: its targets, its weight, its group and the like.

`X` is the caller's table, or its `Frame`. `what` is the argument's name, for messages.
"""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from follmer.errors import FollmerError
from follmer.phrases import named_rows
from follmer.tables import cells
from follmer.tables.frames import Column, Frame, as_frame
from follmer.tables.limits import ABSURD
from follmer.tables.matching import check_paired, locate


def is_one_value(given: Any) -> bool:
    """A number, a duration or a string, rather than a collection."""
    if isinstance(given, str | bytes) or getattr(given, "shape", None) == ():
        return True
    return not any(hasattr(given, method) for method in ("__len__", "__array__", "__iter__"))


def row_column(X: Any, given: Any, what: str) -> Column:
    """A column of `X`, by name or position, or else one value for each of its rows."""
    frame = as_frame(X)
    if isinstance(given, str | Integral):
        return frame.column(locate(frame, given, what)[0])
    if is_one_value(given):
        raise FollmerError(f"{what} must be a column's name or one value a row, not {given!r}.")
    own = as_frame(given, what, allow_flat=True)
    if len(own.names) != 1:
        raise FollmerError(f"{what} must be one column, but has {len(own.names)}.")
    check_paired(frame, own, what)
    return own.column(0)


def row_numbers(X: Any, given: Any, what: str, first_row: int = 0) -> np.ndarray:
    """float64 (rows,), with NaN for missing: a column's name, one value a row, or one number for all."""
    if is_one_value(given) and not isinstance(given, str):
        return np.full(as_frame(X).rows, one_number(given, what))
    return _numbers(replace(row_column(X, given, what), first_row=first_row), f"{what} column").copy()


def one_number(given: Any, what: str) -> float:
    """One value, read as a cell of a column would be. A duration is its seconds."""
    return float(_numbers(as_frame(np.reshape(given, 1), what, allow_flat=True).column(0), "value")[0])


def row_weights(
    X: Any, given: Any, used: np.ndarray | None = None, what: str = "sample_weight"
) -> np.ndarray:
    """As `row_numbers`. Among the rows that the mask `used` picks, none is negative and one is above zero."""
    weights = row_numbers(X, given, what)
    used = np.ones(len(weights), bool) if used is None else used
    if len(bad := np.flatnonzero(used & ~((weights >= 0) & (weights < ABSURD)))):
        raise FollmerError(f"The weight is missing, negative or infinite in {named_rows(bad)}.")
    if not weights[used].any():
        raise FollmerError("Every sample weight is zero; at least one must be above zero.")
    return weights


def row_groups(
    X: Any, given: Any, rows: slice | np.ndarray = slice(None), what: str = "groups"
) -> np.ndarray:
    """The groups of `rows`, numbered from 0 as they first appear. A row of no group is alone in its own."""
    codes, labels = cells.labels(row_column(X, given, what))
    codes = codes[rows]
    if "" in labels:
        codes = np.where(codes == labels.index(""), len(labels) + np.arange(len(codes)), codes)
    # By first appearance, so that folds do not depend on the type of the source.
    _, first, codes = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def target_frame(X: Any, y: Any) -> Frame:
    """The columns of `y`, which has a row for each of `X`."""
    if y is None:
        raise FollmerError("This requires y to be passed, but the target y is None.")
    frame = as_frame(y, "y", allow_flat=True)
    if not frame.names:
        raise FollmerError("There is no target column.")
    check_paired(as_frame(X), frame, "y")
    return frame


def repeated_frame(X: Any, y: Any) -> Frame | None:
    """One value, or a dict of one for each target, as a row for each of `X`. None for any other `y`."""
    if y is None or not all(map(is_one_value, y.values() if isinstance(y, Mapping) else [y])):
        return None
    rows = as_frame(X).rows
    by_name = y if isinstance(y, Mapping) else {"y": y}
    frame = as_frame({name: np.full(rows, one_number(value, "y")) for name, value in by_name.items()})
    return replace(frame, named=isinstance(y, Mapping))


def read_targets(frame: Frame, positions: list[int] | None = None, finite: bool = True) -> np.ndarray:
    """float64 (rows, targets), with NaN for missing. Every method reads its `y` here."""
    positions = list(range(len(frame.names))) if positions is None else positions
    targets = np.empty((frame.rows, len(positions)))
    for at, position in enumerate(positions):
        column = frame.column(position)
        targets[:, at] = _numbers(column, "target")
        if finite and len(absurd := np.flatnonzero(np.abs(targets[:, at]) >= ABSURD)):
            raise FollmerError(
                f"The target {column.name!r} is infinite or beyond 1e30 in {named_rows(absurd)}."
            )
    return targets


def _numbers(column: Column, role: str) -> np.ndarray:
    kind = cells.kind_of(column)
    if kind == "date":
        raise FollmerError(f"The {role} {column.name!r} holds dates, but must hold numbers.")
    return cells.numbers(column, kind or "number")
