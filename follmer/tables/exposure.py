"""A column of exposures: how long, or how much, each row was at risk."""

import numpy as np

from follmer.errors import FollmerError
from follmer.phrases import counted, named_rows
from follmer.tables.by_row import row_column
from follmer.tables.cells import kind_of, numbers
from follmer.tables.frames import Frame
from follmer.tables.limits import ABSURD


def check_exposures(
    name: str, values: np.ndarray, first_row: int = 0, used: np.ndarray | bool = True
) -> None:
    if len(bad := np.flatnonzero(used & ~((values >= 0) & (values < ABSURD)))):
        raise FollmerError(
            f"The exposure {name!r} is missing, negative or infinite in {named_rows(bad + first_row)}."
        )


def exposed_rows(
    frame: Frame, column: str | int, targets: np.ndarray, used: np.ndarray, notices: list[str]
) -> tuple[str, np.ndarray]:
    """The column's name, and the `used` rows that have any exposure: the others teach nothing."""
    if isinstance(column, bool) or not isinstance(column, str | int | np.integer):
        raise FollmerError("exposure must be a column of X, by name or position, since queries need it too.")
    found = row_column(frame, column, "exposure")
    if kind_of(found) == "date":
        raise FollmerError(f"The exposure {found.name!r} holds dates, but must be a length or an amount.")
    values = numbers(found, kind_of(found) or "number")
    check_exposures(found.name, values, used=used)
    if len(negative := np.flatnonzero(used & (targets < 0).any(axis=1))):
        raise FollmerError(
            f"With an exposure, a target cannot be negative, as it is in {named_rows(negative)}."
        )
    if not (kept := used & (values > 0)).any():
        raise FollmerError(f"The exposure {found.name!r} is 0 in every row.")
    if impossible := int(np.count_nonzero(used & ~kept & targets.any(axis=1))):
        notices.append(f"Left out {counted(impossible, 'row')} with a target above 0 but no exposure.")
    return found.name, kept
