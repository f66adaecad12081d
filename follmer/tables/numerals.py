"""Numbers as a spreadsheet shows them: 6,211.38, 6.211,38, 6 211,38, $6211.38, (7) and 12%.

Only 1,234 and 1.234 can be read in two ways. Their column settles which, or else their file.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from follmer.tables.arrow import characters, from_numpy, from_strings, matches, to_numpy

CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?|kr\.?|zł|Kč"
_BEFORE = rf"^[-+−(]?(({CURRENCY})\pZ*[-+−(]?)?"
_AFTER = rf"\)?(\pZ?(%|{CURRENCY}))?\)?$"
_EXPONENT = r"([eE][-+]?\d+)?"


def _number(mark: str, separator: str) -> str:
    """Digits with this decimal mark, grouped by threes, or by twos and a last three as in India."""
    between = rf"[{separator}'’\pZ]"
    grouped = rf"[1-9]\d{{0,2}}({between}\d{{3}})+|[1-9]\d?({between}\d\d)+{between}\d{{3}}"
    return rf"{_BEFORE}(({grouped}|\d+)([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}{_AFTER}"


_WRITTEN_WITH = {".": _number(".", ","), ",": _number(",", ".")}
_EITHER = rf"{_BEFORE}[1-9]\d{{0,2}}[.,]\d{{3}}{_AFTER}"
_DOLLARS = r"^[-+−(]?(US)?[$£¥₹]"  # those who write these first write decimal points
_LIST = r"^\d+(,\d+)*,\d\d?(,\d+)+$"


def may_be_either(cells: pa.Array) -> np.ndarray:
    return matches(pc.utf8_trim_whitespace(cells), _EITHER)


def readings(cells: pa.Array) -> dict[str, np.ndarray]:
    """For each decimal mark, the cells that are numbers with it."""
    return {mark: matches(cells, pattern) for mark, pattern in _WRITTEN_WITH.items()}


def marks_shown(valid: dict[str, np.ndarray]) -> str:
    """The decimal marks that some cell of these `readings` can only be read with."""
    return "." * bool((valid["."] & ~valid[","]).any()) + "," * bool((valid[","] & ~valid["."]).any())


def marks_of_table(columns: Sequence[pa.Array]) -> str:
    """The marks that its columns of numbers show. Beside 1,2,3 in its column, 1,2 is a list."""
    marks = ""
    for column in columns:
        if ((characters(column) | 2) == ord(".")).any():  # a point or a comma
            cells = pc.utf8_trim_whitespace(column.unique())
            valid = readings(cells)
            numbers = valid["."] | valid[","]
            if 2 * numbers.sum() >= len(cells) and not (matches(cells, _LIST) & ~numbers).any():
                marks += marks_shown(valid)
    return "".join(mark for mark in ".," if mark in marks)


def groups_thousands(cells: pa.Array, separator: str) -> bool:
    """Whether 1,230 stands beside 950. Decimals would be all padded with zeros, or all trimmed of them."""
    return bool(
        matches(cells, rf"{_BEFORE}\d+[{separator}]\d\d0{_AFTER}").any()
        and matches(cells, rf"{_BEFORE}[1-9]\d{{0,2}}{_AFTER}").any()
    )


def implied_mark(cells: pa.Array) -> str:
    """For a column in which no cell shows its mark: a point if commas can only group thousands."""
    return "." * bool(groups_thousands(cells, ",") or matches(cells, _DOLLARS).any())


def plain(cells: pa.Array, with_comma: np.ndarray) -> pa.Array:
    """Numbers as Arrow can cast them. The mask `with_comma` picks those whose decimal mark is a comma."""
    cells = pc.replace_substring_regex(cells, rf"{CURRENCY}|[\pZ'’)]", "")
    commas = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    cells = pc.if_else(from_numpy(with_comma), commas, pc.replace_substring(cells, ",", ""))
    # As an exponent, so that 12.3% is the very number that 0.123 is.
    return pc.replace_substring(pc.replace_substring_regex(cells, "[(−]", "-"), "%", "e-2")


def with_zeros(cells: pa.Array) -> pa.Array:
    """The accounting format shows zero as a currency sign and a dash."""
    dash = matches(cells, rf"^(({CURRENCY})\pZ*-|-\pZ*({CURRENCY}))$")
    return pc.if_else(from_numpy(dash), from_strings(["0"])[0], cells)


def odd_units(cells: pa.Array) -> np.ndarray:
    """Cells in another currency than the first, or with no % where others have one. Zero needs no unit."""
    units = pc.replace_substring_regex(cells, rf"^.*?({CURRENCY}|%|$).*$", r"\1")
    named = [unit for unit in units.unique().to_pylist() if unit]
    if not named:
        return np.zeros(len(cells), bool)
    allowed = from_strings([named[0]] if named[0] == "%" else [named[0], ""])
    return matches(cells, "[1-9]") & ~to_numpy(pc.is_in(units, allowed))
