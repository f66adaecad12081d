"""What a column's cells mean. Text from files and from frames is typed here and nowhere else."""

import re
import unicodedata
from dataclasses import replace

import numpy as np

from follmer.tables.frames import Column, Kind

_WHOLE_DECIMAL = re.compile(r"-?\d+[.,]0+")
_WORDS = re.compile(r"\D{4,}")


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


def has_zone(column: Column) -> bool:
    """Whether a column of dates says what time zone they are in."""
    if isinstance(column.values, np.ndarray):
        return column.zoned
    from follmer.tables import text

    return text.has_zone(column.values)


def distinct(column: Column) -> tuple[np.ndarray, list[str]]:
    """Codes (rows,) into the column's distinct values, as text. Missing is ""."""
    if not isinstance(column.values, np.ndarray):
        from follmer.tables import text

        return text.distinct(column.values)
    values, codes = np.unique(column.values, return_inverse=True)
    texts = np.datetime_as_string(values, unit="auto") if values.dtype.kind == "M" else values.astype(str)
    return codes, ["" if text in ("nan", "NaT") else text.removesuffix(".0") for text in texts.tolist()]


def taken(column: Column, rows: np.ndarray) -> Column:
    if isinstance(column.values, np.ndarray):
        return replace(column, values=column.values[rows])
    from follmer.tables.arrow import from_numpy

    return replace(column, values=column.values.take(from_numpy(rows)))


def labels(column: Column) -> tuple[np.ndarray, list[str]]:
    """As `distinct`, with the spellings of one label merged under the most frequent."""
    codes, texts = distinct(column)
    counts = np.bincount(codes, minlength=len(texts)).tolist()
    merged = np.empty(len(texts), np.int64)
    spellings: list[str] = []
    index: dict[str, int] = {}
    for code in sorted(range(len(texts)), key=lambda code: (-counts[code], texts[code])):
        text = texts[code].strip()
        text = text.rstrip("0")[:-1] if _WHOLE_DECIMAL.fullmatch(text) else text
        merged[code] = at = index.setdefault(label_key(text), len(index))
        if at == len(spellings):
            spellings.append(text)
    return merged[codes], spellings


def label_key(text: str) -> str:
    """What the spellings of a label share. Case counts in codes, such as Aa and AA, but not in words."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    ordinary_case = text.islower() or text.isupper() or text.istitle() or text == text.capitalize()
    return text.casefold().removesuffix(".") if ordinary_case and _WORDS.fullmatch(text) else text
