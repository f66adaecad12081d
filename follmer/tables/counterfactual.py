"""A table's rows as they would be with some columns set to given values."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from follmer.errors import FollmerError
from follmer.phrases import listed
from follmer.tables import cells
from follmer.tables.encoder import Encoder
from follmer.tables.frames import Column, Frame, as_frame, folded, is_one_column
from follmer.tables.limits import ABSURD
from follmer.tables.matching import locate, match_columns
from follmer.tables.notices import Notices

_POINTS = 20  # along a numeric column
_LEVELS = 50  # of a categorical one
_TRIMMED = 0.05  # of a numeric column's rows at either end, where the fit knows least


def feature_name(encoder: Encoder, column: Any) -> str:
    """The model's own name for a feature that is given by name or position."""
    if not isinstance(column, str | Integral) or isinstance(column, bool):
        raise FollmerError(f"column must be one name or position, not {column!r}")
    wanted = str(column) if str(column) in encoder.names else column
    name = encoder.names[locate(Frame(encoder.names, 0, True, lambda at: []), wanted, "column")[0]]
    if name not in encoder.used:
        raise FollmerError(f"the model does not read column {name!r}, so setting it changes nothing")
    return name


def with_values(encoder: Encoder, data: Any, values: Mapping[str, Any], notices: Notices) -> np.ndarray:
    """The encoded rows, with each named feature set to its value in all of them."""
    for name, value in values.items():
        _check_value(encoder, name, value)
    frame = as_frame(data)
    if frame.named and encoder.named:  # a column that is set need not be there
        absent = [name for name in values if folded(name) not in map(folded, frame.names)]
        frame = replace(frame, names=(*frame.names, *absent))
    positions = (
        match_columns(frame, encoder.names, encoder.named, encoder.used) or []
    )  # else encoding says why
    names = dict(zip(positions, encoder.used, strict=False))

    def source(at: int) -> Any:
        return np.repeat([values[names[at]]], frame.rows) if names.get(at) in values else frame.source(at)

    return encoder.encode(replace(frame, source=source), notices)


def usual_values(encoder: Encoder, data: Any, name: str) -> np.ndarray:
    """A category's commonest levels in these rows, a number's few values, or else its evenly spaced range."""
    numbers, texts = encoder.raw(data)
    if (place := encoder.used.index(name)) >= len(encoder.numeric):
        place -= len(encoder.numeric)
        levels, counts = np.unique(texts[:, place], return_counts=True)
        known = np.isin(levels, encoder.categorical[place].levels)
        values = np.sort(levels[known][np.argsort(-counts[known], kind="stable")[:_LEVELS]])
    else:
        present = numbers[np.abs(numbers[:, place]) < ABSURD, place]
        if len(values := np.unique(present)) > _POINTS:
            low, high = np.quantile(present, [_TRIMMED, 1 - _TRIMMED])
            values = np.linspace(low, high, _POINTS)
            values = np.unique(values.round() if (present == present.round()).all() else values)
        if encoder.numeric[place].kind == "date":
            values = values.round().astype("M8[s]")
    if not len(values):
        raise FollmerError(f"the rows hold no known value of {name!r}, so give the values to set it to")
    return values


def listed_values(values: Any) -> np.ndarray:
    if not is_one_column(values) or not len(values):
        raise FollmerError(f"values must be a list of one or more values, not {values!r}")
    return np.asarray(values)


def as_numbers(encoder: Encoder, name: str, values: np.ndarray) -> np.ndarray | None:
    """Values of a numeric feature as the encoder reads them, with a date in epoch seconds."""
    kinds = {column.name: column.kind for column in encoder.numeric}
    return cells.numbers(_column(name, values), kinds[name]) if name in kinds else None


def _column(name: str, values: Any) -> Column:
    return as_frame({name: values}).column(0)


def _check_value(encoder: Encoder, name: str, value: Any) -> None:
    """A misspelt value would be read as missing or unseen, and give an effect that looks sound."""
    numbers = as_numbers(encoder, name, np.array([value]))
    if numbers is not None and not abs(numbers[0]) < ABSURD:
        raise FollmerError(f"column {name!r} cannot be set to {value!r}, which is missing or infinite")
    for column in encoder.categorical:
        if column.name == name:
            label = cells.labels(_column(name, np.array([value])))[1]
            if column.rows_for(label)[0] == len(column.levels):
                known = listed([repr(level) for level in column.levels])
                raise FollmerError(f"column {name!r} had no level {label[0]!r} in training; it had {known}")
