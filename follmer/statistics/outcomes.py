"""Lining up the caller's responses with a model's targets."""

from typing import Any

import numpy as np

from follmer.engine.model import Model
from follmer.errors import FollmerError
from follmer.tables.by_row import read_targets, repeated_frame, row_weights, target_frame
from follmer.tables.frames import Frame, positional_names
from follmer.tables.matching import match_columns


def outcomes(model: Model, X: Any, y: Any) -> np.ndarray:
    """float64 (rows of `X`, targets), with NaN for missing. `y` is read as a fit reads it."""
    frame = target_frame(X, y)
    return read_targets(frame, _positions(model, frame))


def thresholds(model: Model, X: Any, y: Any) -> np.ndarray:
    """Like `outcomes`, but one value may stand for every row, and values may be infinite."""
    repeated = repeated_frame(X, y)
    frame = repeated or target_frame(X, y)
    positions = [0] * model.targets if repeated and not repeated.named else _positions(model, frame)
    return read_targets(frame, positions, finite=False)


def _positions(model: Model, frame: Frame) -> list[int]:
    names = model.response.names
    if len(frame.names) == len(names) == 1:
        return [0]
    named = names not in (("y",), positional_names(len(names), "y"))
    if (positions := match_columns(frame, names, named, names, "y")) is None:
        raise FollmerError(
            f"y must have a row for each row of X and a column for each target, {(frame.rows, len(names))}, "
            f"but has shape {(frame.rows, len(frame.names))}"
        )
    return positions


def outcome_weights(X: Any, given: Any, y: np.ndarray) -> np.ndarray | None:
    """How much each outcome counts: (rows,), or None for equally. A row with no target needs no weight."""
    known = ~np.isnan(y).any(axis=1)
    return None if given is None or not known.any() else np.where(known, row_weights(X, given, known), 0)
