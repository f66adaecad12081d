"""Which of a table's columns the caller means, and which rows go together."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from follmer.errors import FollmerError
from follmer.tables.frames import Frame, check_same_order, find_columns, folded


def match_columns(
    frame: Frame, names: Sequence[str], named: bool, used: Sequence[str], stem: str = "x"
) -> list[int] | None:
    """Where `frame` holds each `used` one of the training columns `names`, for features and targets alike.

    Columns match by name where both sides have names, and integer labels are names. Without `named`, the
    training names were made up from `stem`. None means that positions must do, but the counts differ.
    """
    known = set(names)
    if frame.named:
        # The label 2 is the column that an array's model calls x2.
        given = [
            stem + name if name.isdigit() and name not in known and stem + name in known else name
            for name in frame.names
        ]
        if named or given != list(frame.names) or _bears_made_up_names(given, names, used):
            return find_columns(given, used, others=names)
    elif frame.numbered and not known.isdisjoint(labels := [str(at) for at in range(len(frame.names))]):
        return find_columns(labels, used, others=names)
    if len(frame.names) != len(names):
        return None
    position_of = {name: at for at, name in enumerate(names)}
    return [position_of[name] for name in used]


def _bears_made_up_names(given: Sequence[str], names: Sequence[str], used: Sequence[str]) -> bool:
    """Not so for x1, x2, x3, which are the caller's own names for the array's x0, x1, x2."""
    position_of = {name: at for at, name in enumerate(names)}
    shared = [position_of[name] for name in map(folded, given) if name in position_of]
    in_order = len(given) == len(names) and shared == sorted(shared)
    return bool(shared) and (not in_order or set(used) <= set(map(folded, given)))


def locate(frame: Frame, wanted: Any, what: str) -> list[int]:
    """The positions of the columns that an argument called `what` picks.

    `wanted` is a name, a position, several of these, or a mask with a boolean for each column. An integer
    that labels a column of a data frame is that column's name.
    """
    entries = [wanted] if isinstance(wanted, str) or not np.iterable(wanted) else list(wanted)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != len(frame.names):
            raise FollmerError(
                f"{what} is a mask of {len(entries):,} booleans, but there are {len(frame.names):,} columns."
            )
        labels = list(map(str, wanted.keys())) if hasattr(wanted, "keys") else []  # as a Series has
        order = locate(frame, labels, what) if sorted(labels) == sorted(frame.names) else range(len(entries))
        return [position for position, picked in zip(order, entries, strict=True) if picked]
    return [_position(frame, entry, what) for entry in entries]


def _position(frame: Frame, entry: Any, what: str) -> int:
    if isinstance(entry, bool | np.bool_):
        raise FollmerError(f"{what} mixes booleans with columns. Give a mask, or names and positions.")
    if not isinstance(entry, Integral):
        return find_columns(frame.names, [str(entry)])[0]
    if int(entry) in frame.integer_labels:
        return frame.names.index(str(entry))
    if not 0 <= int(entry) < len(frame.names):
        raise FollmerError(f"{what} asks for column {entry}, which is not among the {len(frame.names)}.")
    return int(entry)


def check_paired(frame: Frame, other: Frame, what: str) -> None:
    """`other`, which the caller knows as `what`, must have a row for each of `frame`, in the same order."""
    if other.rows != frame.rows:
        raise FollmerError(
            f"Inconsistent numbers of rows: X has {frame.rows:,}, but {what} has {other.rows:,}."
        )
    check_same_order(frame.index, other.index, "X", what)
