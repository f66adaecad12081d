"""Lining up the caller's responses with a model's targets."""

from numbers import Real
from typing import Any

import numpy as np

from follmer.engine.model import Model
from follmer.errors import FollmerError
from follmer.tables.frames import as_frame, find_columns, positional_names
from follmer.tables.training import numeric_targets


def outcomes(model: Model, y: Any, rows: int) -> np.ndarray:
    """float64 (rows, targets), with NaN for missing. Named columns are matched by name."""
    if y is None:
        raise FollmerError("y is None, but responses are needed")
    frame, names = as_frame(y, "y", allow_flat=True), model.response.names
    if frame.named and len(frame.names) > 1 and names != positional_names(len(names), "y"):
        y = dict(zip(names, map(frame.source, find_columns(frame.names, names)), strict=True))
    return _checked(model, numeric_targets(y), rows)


def thresholds(model: Model, y: Any, rows: int) -> np.ndarray:
    """Like `outcomes`, but one number may stand for every row, and numbers may be infinite."""
    if isinstance(y, Real):
        return np.full((rows, model.targets), float(y))
    if type(y) is np.ndarray and y.dtype.kind in "biuf":
        if y.ndim == 0:
            return thresholds(model, y.item(), rows)
        return _checked(model, (y[:, None] if y.ndim == 1 else y).astype(np.float64), rows)
    return outcomes(model, y, rows)


def _checked(model: Model, y: np.ndarray, rows: int) -> np.ndarray:
    if y.shape != (rows, model.targets):
        raise FollmerError(
            f"y must have a row for each row of X and a column for each target, {(rows, model.targets)}, "
            f"but has shape {y.shape}"
        )
    return y
