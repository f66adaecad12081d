"""What a column's cells mean. Text from files and from frames is typed here and nowhere else."""

import re
from typing import Literal

import numpy as np

from follmer.tables.frames import Column

Kind = Literal["number", "boolean", "date"]

_WHOLE_DECIMAL = re.compile(r"-?\d+[.,]0+")


def kind_of(column: Column) -> Kind | None:
    """None for categories. A column is of the kind that most cells suggest, whatever the others hold."""
    if isinstance(column.values, np.ndarray):
        kinds: dict[str, Kind] = {"b": "boolean", "M": "date"}
        return kinds.get(column.values.dtype.kind, "number")
    from follmer.tables import text

    return text.kind_of(column)


def numbers(column: Column, kind: Kind) -> np.ndarray:
    """float64 (rows,) with NaN for missing. A cell that is not of `kind` is an error."""
    values = column.values
    if not isinstance(values, np.ndarray):
        from follmer.tables import text

        return text.numbers(column, kind)
    if values.dtype.kind == "M":
        micro = values.astype("M8[us]")
        return np.where(np.isnat(micro), np.nan, micro.view(np.int64) / 1e6)
    return np.ascontiguousarray(values, np.float64)


def labels(column: Column) -> tuple[np.ndarray, list[str]]:
    """Codes (rows,) into a list of distinct labels. Missing is "", and 3.0 is "3" in any source."""
    if isinstance(column.values, np.ndarray):
        distinct, codes = np.unique(column.values, return_inverse=True)
        if distinct.dtype.kind == "M":
            texts = np.datetime_as_string(distinct, unit="auto").tolist()
        else:
            texts = distinct.astype(str).tolist()
        texts = ["" if text in ("nan", "NaT") else text for text in texts]
    else:
        from follmer.tables import text

        codes, texts = text.distinct(column)
    index: dict[str, int] = {}
    merged = [index.setdefault(_label(text), len(index)) for text in texts]
    return np.array(merged, np.int64)[codes], list(index)


def _label(text: str) -> str:
    text = text.strip()
    return text.rstrip("0")[:-1] if _WHOLE_DECIMAL.fullmatch(text) else text
