"""Reading text cells as numbers, booleans and dates, or saying which cell cannot be."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from follmer.errors import FollmerError
from follmer.phrases import named_rows, quoted
from follmer.tables import dates, numerals
from follmer.tables.arrow import characters, from_numpy, from_strings, matches, to_numpy
from follmer.tables.frames import GAPS, UNCOMPUTED, Column, Kind

_GAPS = from_strings(GAPS)
_NULL = pa.nulls(1, pa.large_string())[0]
_TRUTH = {"yes": 1, "no": 0, "true": 1, "false": 0, "y": 1, "n": 0, "t": 1, "f": 0, "1": 1, "0": 0}
_INFINITY = r"(?i)^[-+−]?inf(inity)?$"
# Measurements too: such a column is refused rather than taken for categories.
_NUMBER_LIKE = (
    r"(?i)^[-+−(]?(\p{Sc}\pZ*)?[-+−(]?([.,]?\d[\d.,'’\pZ]*(e[-+]?\d+)?|inf)[-)]?"
    r"(\pZ?[%\p{Sc}]|\pZ[a-z°/]{1,4})?\)?$|^\p{Sc}\pZ*-$"
)
# These may as well be labels, such as 2WD or 36 months, unless there are many numbers and one unit.
_DIGITS = r"[-+]?\d[\d.,]*"
_MEASURE = (
    rf"^(['<>~]|({numerals.CURRENCY})\pZ?)?{_DIGITS}"
    r"(\pZ?[\pL°][\pL°²³/]{0,9})?$"
)
_GROUPED = r"[-+]?\d[\d.,'’\pZ]*"
_AMOUNT = rf"^[-+]?(({numerals.CURRENCY})\pZ{_GROUPED}|{_GROUPED}\pZ({numerals.CURRENCY}))$"
_NOT_NUMBERS = {
    f"^{UNCOMPUTED}$": "is a formula with no saved result. Open the workbook in a spreadsheet, and save it",
    r"^#": "is a spreadsheet error. Correct or empty the cell",
    f"{_MEASURE}|{_NUMBER_LIKE}": "is not a plain number. Write it without units or other symbols",
}
_ERROR = rf"^(#(DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?|{UNCOMPUTED})$"
_SAMPLE = 2_000


def _tidy(cells: pa.Array) -> pa.Array:
    """Without the spaces around them, and with every spelling of a missing value as null."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), _GAPS), _NULL, cells)


def _refuse(column: Column, bad: np.ndarray, problem: str) -> NoReturn:
    rows = np.flatnonzero(bad)
    value = quoted(column.values[int(rows[0])].as_py())
    others = f" It is the first of {len(rows):,} such cells: {named_rows(rows + column.first_row)}."
    raise FollmerError(
        f"Column {column.name!r}, {named_rows(rows[:1] + column.first_row)}: {value} {problem}."
        + others * (len(rows) > 1)
    )


def distinct(cells: pa.Array) -> tuple[np.ndarray, list[str]]:
    encoded = cells.dictionary_encode(null_encoding="encode")
    return to_numpy(encoded.indices), [text or "" for text in encoded.dictionary.to_pylist()]


def _sample(cells: pa.Array) -> pa.Array:
    if len(cells) <= _SAMPLE:
        return cells
    return cells.take(from_numpy(np.random.default_rng(0).integers(len(cells), size=_SAMPLE)))


def kind_of(column: Column) -> Kind | None:
    sample = _tidy(_sample(column.values)).drop_null()
    if len(sample) < _SAMPLE // 2:
        sample = _sample(_tidy(column.values).drop_null())
    dated = matches(sample, dates.DATE_LIKE)
    if not matches(sample, dates.SEASON).any():
        dated |= matches(sample, dates.PERIOD)
    if 2 * np.count_nonzero(dated) > len(sample):
        return "date"
    if 2 * np.count_nonzero(matches(sample, f"{_ERROR}|{dates.CLOCK}|{_NUMBER_LIKE}")) >= len(sample):
        return "number"
    texts = sample.unique()
    if len(texts) > 20 and matches(texts, _NUMBER_LIKE).mean() > 0.9:  # numbers, and one word in most rows
        return "number"
    if matches(texts, _AMOUNT).mean() > 0.9:
        return "number"
    if len(texts) > 20 and (measures := matches(texts, _MEASURE)).mean() > 0.9:
        units = pc.replace_substring_regex(texts.filter(from_numpy(measures)), _DIGITS, "0").unique()
        if len(units) <= 2 and "0th" not in units.to_pylist():  # year and years, but not 5th and 6th
            return "number"
    if not pc.any(pc.is_in(pc.ascii_lower(sample), from_strings(list(_TRUTH)))).as_py():
        return None
    words = set(pc.ascii_lower(_tidy(column.values.unique())).drop_null().to_pylist())
    return "boolean" if words <= {"yes", "no", "true", "false"} or words in ({"y", "n"}, {"t", "f"}) else None


def numbers(column: Column, kind: Kind) -> np.ndarray:
    readers: dict[Kind, Callable[[Column], np.ndarray]] = {
        "number": _decimals,
        "boolean": _booleans,
        "date": _dates,
    }
    return readers[kind](column)


def _cast(cells: pa.Array, target: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        cells[:64].cast(target)  # a failing cast is slow, as it words an error for every bad cell
        return cells.cast(target)
    return None


def _decimals(column: Column) -> np.ndarray:
    known = column.notices.decimal_marks
    marks = known.get(column.name, column.decimal_marks)
    clean = _cast(column.values, pa.float64())
    pointed = marks != "." and (characters(column.values) == ord(".")).any()
    if clean is not None and not pointed:
        return to_numpy(clean)
    if clean is not None and numerals.marks_shown(numerals.readings(column.values[:64])) == ".":
        known[column.name] = "."
        return to_numpy(clean)
    cells = _tidy(column.values)
    if matches(cells.drop_null()[:1], dates.CLOCK).any():
        return _by_distinct_text(column, dates.clock_seconds, "is not a time or a duration, as others are")
    if not pointed:
        clean = _cast(pc.replace_substring(cells, ",", ".") if marks == "," else cells, pa.float64())
        if clean is not None:
            return to_numpy(clean)
    return _shown_numbers(column, numerals.with_zeros(cells))


def _shown_numbers(column: Column, cells: pa.Array) -> np.ndarray:
    valid = numerals.readings(cells)
    bad = ~(valid["."] | valid[","] | matches(cells, _INFINITY)) & to_numpy(cells.is_valid())
    if bad.any():
        _refuse_as_numbers(column, cells, bad)
    if (odd := numerals.odd_units(cells)).any():
        _refuse(column, odd, "is not in the currency or the per cent that others are in")
    known = column.notices.decimal_marks
    marks = numerals.marks_shown(valid) or known.get(column.name) or column.decimal_marks
    marks = marks or numerals.implied_mark(cells)
    if len(marks) == 1:
        known[column.name] = marks
    else:
        # With no sign to the contrary, 1.234 is a decimal.
        doubted = marks or numerals.groups_thousands(cells, ".")
        if (unclear := numerals.may_be_either(cells) & matches(cells, "[.,]" if doubted else ",")).any():
            _refuse(
                column,
                unclear,
                "may have a thousands separator or a decimal mark, and no other number tells which. "
                "Save the numbers without thousands separators, or with another count of decimals",
            )
    plain = numerals.plain(cells, valid[","] & (~valid["."] | (marks == ",")))
    if (clean := _cast(plain, pa.float64())) is None:  # two signs, or an exponent and a %
        _refuse_as_numbers(column, cells, matches(plain, r"^[-+][-+]|[eE].*e"))
    return to_numpy(clean)


def _refuse_as_numbers(column: Column, cells: pa.Array, bad: np.ndarray) -> NoReturn:
    cell = cells[int(bad.argmax()) :][:1]
    for pattern, problem in _NOT_NUMBERS.items():
        if matches(cell, pattern)[0]:
            _refuse(column, bad, problem)
    if column.first_row == 0 and bad[0] and not bad[1:].any():
        _refuse(
            column, bad, "is not a number. Correct it, or remove its row if that is units or a second header"
        )
    _refuse(column, bad, "is not a number. Correct or empty the cell")


def _by_distinct_text(column: Column, read: Callable[[str], float | None], problem: str) -> np.ndarray:
    codes, texts = distinct(column.values)
    values = [np.nan if text.lower() in GAPS else read(text) for text in map(str.strip, texts)]
    if None in values:
        _refuse(column, np.array([value is None for value in values])[codes], problem)
    return np.array(values, np.float64)[codes]


def _booleans(column: Column) -> np.ndarray:
    return _by_distinct_text(
        column, lambda text: _TRUTH.get(text.lower().removesuffix(".0")), "is neither yes nor no"
    )


def _may_start_with_years(cells: pa.Array) -> bool:
    """As in 24-01-31: the last pair could always be a day, and takes more values than the first."""
    texts = cells.filter(from_numpy(matches(cells, dates.SHORT))).unique().to_pylist()
    firsts = {text[:2] for text in texts}
    lasts = {text[6:8] for text in texts}
    return len(lasts) > len(firsts) and min(lasts) >= "01" and max(lasts) <= "31"


def has_zone(cells: pa.Array) -> bool:
    """The first date tells, since `numbers` refuses a column in which only some have a zone."""
    first = _tidy(cells[:64]).drop_null() or _tidy(cells).drop_null()
    return bool(matches(first[:1], dates.ZONED).any())


def _dates(column: Column) -> np.ndarray:
    for zone in (None, "UTC"):
        if (clean := _cast(column.values, pa.timestamp("us", zone))) is not None:
            return to_numpy(clean.cast(pa.int64())) / 1e6
    cells = _tidy(column.values)
    zoned = matches(cells, dates.ZONED)
    if zoned.any() and (bare := ~zoned & matches(cells, dates.DATE_LIKE)).any():
        _refuse(column, bare, "has no time zone, but others have one. Give one to all, or to none")
    known = column.notices.day_first
    if column.name not in known:
        days, months = matches(cells, dates.DAY_FIRST).sum(), matches(cells, dates.MONTH_FIRST).sum()
        if days and _may_start_with_years(cells):
            _refuse(
                column,
                matches(cells, dates.SHORT),
                "is an ambiguous date: day or year may be first. Write it as YYYY-MM-DD",
            )
        if days or months:
            known[column.name] = bool(days >= months)
        elif (unclear := matches(cells, dates.EITHER_FIRST)).any():
            _refuse(
                column, unclear, "is an ambiguous date: day or month may be first. Write it as YYYY-MM-DD"
            )
    return _by_distinct_text(
        column,
        lambda text: dates.epoch_seconds(text, known.get(column.name, True)),
        "is not a date, or not in the order of the others. Write it as YYYY-MM-DD",
    )
