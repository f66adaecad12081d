"""One view of arrays, lists, pandas, polars and Arrow, and finding columns in it by name."""

from __future__ import annotations

import difflib
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from follmer.errors import FollmerError
from follmer.phrases import listed
from follmer.tables.limits import MAX_COLUMNS
from follmer.tables.notices import Notices

# What the reader knows about a file travels in the Arrow schema's metadata.
POSITIONAL = b"follmer.positional"
DECIMAL_MARKS = b"follmer.decimal_marks"

Kind = Literal["number", "boolean", "date"]

# Not "-", which is as often a zero, or part of a row of units.
GAPS = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?")
UNCOMPUTED = "#FORMULA!"  # stands for a workbook's formula that was saved without its result


@dataclass(frozen=True)
class Column:
    name: str
    values: Any  # a 1-D numpy array of booleans, numbers or datetime64, or else an Arrow array of text
    declared_category: bool = False  # its source's own type says so
    decimal_marks: str = ""  # those that its file is known to use: a point, a comma, both or neither
    first_row: int = 0  # for messages
    notices: Notices = field(default_factory=Notices)  # what earlier batches have shown
    zoned: bool = False  # its source's own type has a time zone


@dataclass(frozen=True)
class Frame:
    names: tuple[str, ...]
    rows: int
    named: bool  # False when the source has no names, and `names` are made up
    source: Callable[[int], Any]
    decimal_marks: str = ""
    numbered: bool = False  # a data frame with the labels 0, 1, 2..., which may be names or positions
    integer_labels: frozenset[int] = frozenset()  # those of its names that are integers in the source
    index: Any = None  # pandas' row labels

    def column(self, position: int, first_row: int = 0, notices: Notices | None = None) -> Column:
        """Converted only now, so that a column which nobody asks for may hold anything."""
        name = self.names[position].strip()
        source = self.source(position)
        values, declared = _plain_values(source, name)
        zoned = isinstance(values, np.ndarray) and values.dtype.kind == "M" and _has_zone(source)
        return Column(name, values, declared, self.decimal_marks, first_row, notices or Notices(), zoned)

    def coded(self, position: int) -> tuple[Column, np.ndarray | None]:
        """For a categorical type, its values and each row's code. For another, the column and None."""
        source = self.source(position)
        name = self.names[position].strip()
        if _is(source, "pandas", "Categorical"):
            return Column(name, _category_texts(source)), source.codes
        return Column(name, _plain_values(source, name)[0]), None


def positional_names(count: int, stem: str = "x") -> tuple[str, ...]:
    return tuple(f"{stem}{position}" for position in range(count))


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise FollmerError(f"The table has {count:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _is(data: object, library: str, *classes: str) -> bool:
    """isinstance, without importing a library that the caller does not use."""
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple([getattr(module, name, ()) for name in classes]))


def _has_zone(source: Any) -> bool:
    kind = getattr(source, "type", None) if _is(source, "pyarrow", "Array", "ChunkedArray") else None
    kind = getattr(source, "dtype", kind)
    kind = getattr(kind, "pyarrow_dtype", kind)
    return (getattr(kind, "tz", None) or getattr(kind, "time_zone", None)) is not None


def _row_labels(data: Any) -> Any:
    return data.index if _is(data, "pandas", "Series", "DataFrame") else None


def check_same_order(index: Any, other: Any, first: str, second: str) -> None:
    """Rows pair by position, which cannot be meant where pandas would pair them otherwise."""
    if index is None or other is None or index.nlevels != other.nlevels or index.equals(other):
        return
    if index.isin(other).all() and other.isin(index).all():
        raise FollmerError(
            f"{first} and {second} have the same index labels in different orders. Align them with .loc or "
            ".sort_index(), or pass .to_numpy() to pair their rows by position."
        )


def is_one_column(data: Any) -> bool:
    if _is(data, "pyarrow", "Array", "ChunkedArray"):
        return True
    if hasattr(data, "shape"):
        return len(data.shape) == 1
    return not isinstance(data, Mapping) and _as_array(data).ndim == 1


def as_frame(data: Any, stem: str = "x", allow_flat: bool = False) -> Frame:
    """Columns without names are called `stem`0, `stem`1...; `allow_flat` takes 1-D data as one column."""
    frame = data if isinstance(data, Frame) else _frame(data, stem, allow_flat)
    check_column_count(len(frame.names))
    return frame


def _frame(data: Any, stem: str, allow_flat: bool) -> Frame:
    if _is(data, "polars", "Series") or _is(data, "pandas", "Series"):
        name = str(data.name or stem)
        return Frame((name,), len(data), bool(data.name), lambda _: data, index=_row_labels(data))
    if _is(data, "pyarrow", "Array", "ChunkedArray"):
        return Frame((stem,), len(data), False, lambda _: data)
    if _is(data, "pyarrow", "Table", "RecordBatch"):
        notes = data.schema.metadata or {}
        names = tuple(data.schema.names)
        marks = notes.get(DECIMAL_MARKS, b"").decode()
        return Frame(names, data.num_rows, POSITIONAL not in notes, data.column, marks)
    if _is(data, "polars", "LazyFrame"):
        raise FollmerError("A lazy frame has no rows yet; pass its .collect().")
    if _is(data, "polars", "DataFrame"):
        return Frame(tuple(data.columns), len(data), True, data.to_series)
    if _is(data, "pandas", "DataFrame"):
        return _pandas_frame(data, stem)
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        data = {key: [row.get(key) for row in data] for key in keys}
    if isinstance(data, Mapping) and not hasattr(data, "toarray"):  # one kind of sparse matrix is a dict
        columns = list(data.values())
        if not all(map(is_one_column, columns)) or len(set(map(len, columns))) != 1:
            raise FollmerError("A dict of columns needs a sequence of the same length under every name.")
        indexes = {repr(name): at for name in data if (at := _row_labels(data[name])) is not None}
        first = next(iter(indexes), "")
        for name, index in indexes.items():
            check_same_order(indexes[first], index, first, name)
        names = tuple(map(str, data))
        rows = len(columns[0])
        integers = frozenset(name for name in data if isinstance(name, int))
        return Frame(
            names, rows, True, columns.__getitem__, integer_labels=integers, index=indexes.get(first)
        )
    array = _as_array(data)
    if array.ndim == 1 and array.dtype.names:
        return _frame({name: array[name] for name in array.dtype.names}, stem, allow_flat)
    if array.ndim == 1 and allow_flat:
        return Frame((stem,), len(array), False, lambda _: array)
    if array.ndim != 2:
        raise FollmerError(
            f"Expected a 2D array of rows by columns, all rows of one length, but got shape {array.shape}. "
            "Reshape your data with .reshape(-1, 1) for one column or .reshape(1, -1) for one row."
        )
    return Frame(positional_names(array.shape[1], stem), len(array), False, lambda at: array[:, at])


def _pandas_frame(data: Any, stem: str) -> Frame:
    labels = data.columns.tolist()
    numbered = labels == list(range(len(labels)))
    return Frame(
        positional_names(len(labels), stem) if numbered else tuple(map(str, labels)),
        len(data),
        not numbered,
        # The public way takes 40 times as long, which outweighs encoding a few thousand rows.
        getattr(data, "_get_column_array", lambda at: data.iloc[:, at]),
        numbered=numbered,
        integer_labels=frozenset(() if numbered else (label for label in labels if isinstance(label, int))),
        index=data.index,
    )


def _unwrapped(series: Any) -> Any:
    """A pandas column's own array, which is far quicker to ask than the Series."""
    return series.values if isinstance(series.dtype, np.dtype) else series.array


def _category_texts(categorical: Any) -> Any:
    """They may be intervals or of mixed types, which Arrow refuses. A null follows, for the code −1."""
    from follmer.tables.arrow import from_strings

    return from_strings([*map(_cell_text, categorical.categories.tolist()), None])


def _as_array(data: Any) -> np.ndarray:
    if hasattr(data, "toarray"):
        raise FollmerError("A sparse matrix is not supported; pass its .toarray().")
    if isinstance(data, np.ma.MaskedArray):
        if data.dtype.kind in "mM":  # as objects, these may turn into bare counts of ticks
            return np.where(np.ma.getmaskarray(data), np.array("NaT", data.dtype), data.data)
        return np.where(np.ma.getmaskarray(data), np.array(None), data.data.astype(object))
    # Python objects stay as they are, since numpy would turn NaN beside a string into "nan".
    return np.asarray(data) if hasattr(data, "__array__") else np.array(data, dtype=object)


def _plain_values(source: Any, name: str) -> tuple[Any, bool]:
    if type(source) is np.ndarray and source.dtype.kind in "biufM":
        return source, False
    if _is(source, "polars", "Series"):
        # Arrow has no 128-bit integers, and text keeps every digit.
        source = (source.cast(str) if str(source.dtype).endswith("Int128") else source).to_arrow()
    if _is(source, "pandas", "Series"):
        source = _unwrapped(source)
    if _is(source, "pandas", "Categorical"):
        from follmer.tables.arrow import from_numpy

        texts = _category_texts(source)
        return texts.take(from_numpy(source.codes.astype(np.int64) % len(texts))), True
    if _is(source, "pandas.api.extensions", "ExtensionArray"):
        if source.dtype.kind == "M" or hasattr(source.dtype, "numpy_dtype") or source.dtype.type is str:
            import pyarrow as pa

            source = pa.array(source)
    elif type(source) is np.ndarray and source.dtype == object and "pandas" in sys.modules:
        import pyarrow as pa

        # Text and gaps convert at once. Other objects are read one by one below.
        with suppress(pa.ArrowException, UnicodeError):
            return pa.array(source, pa.large_string(), from_pandas=True), False
    if _is(source, "pyarrow", "Array", "ChunkedArray"):
        return _arrow_values(source, name)
    array = _as_array(source)
    if array.dtype.kind == "c":
        raise FollmerError(f"Complex data not supported, as in column {name!r}.")
    if array.dtype.kind == "m":
        return _seconds(array), False
    return array if array.dtype.kind in "biufM" else _object_values(array.tolist(), name), False


def _seconds(durations: Any) -> Any:
    if np.datetime_data(durations.dtype)[0] in "YM":  # these count at their average lengths
        durations = durations.astype("m8[s]")
    return durations / np.timedelta64(1, "s")


def _object_values(cells: list[Any], name: str) -> Any:
    types = set(map(type, cells))
    if any(issubclass(kind, list | tuple | dict | set | np.ndarray | complex) for kind in types):
        raise FollmerError(f"Column {name!r} holds values that are neither numbers, dates nor text.")
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in types):
        numbers = np.array(cells)
        if numbers.dtype.kind in "biuf":
            return numbers
    from follmer.tables.arrow import from_strings

    return from_strings(list(map(_cell_text, cells)))


def _cell_text(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, np.timedelta64):
        cell = _seconds(cell)
    # NaN and NaT differ from themselves; pandas' NA refuses to say.
    return None if cell is None or type(cell).__name__ == "NAType" or cell != cell else str(cell)


def _arrow_values(source: Any, name: str) -> tuple[Any, bool]:
    import pyarrow as pa

    from follmer.tables.arrow import to_numpy, whole

    array = whole(source)
    declared = pa.types.is_dictionary(source.type)
    types = pa.types
    if types.is_large_string(array.type):
        return array, declared
    if types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    if types.is_time(array.type):
        array = array.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    if types.is_timestamp(array.type) or types.is_duration(array.type):
        ticks = to_numpy(array.cast(pa.int64()), np.iinfo(np.int64).min)
        unit = f"{'M' if types.is_timestamp(array.type) else 'm'}8[{array.type.unit}]"
        return _plain_values(ticks.view(unit), name)[0], declared
    # Integers and booleans with gaps go on as text, which keeps their kind and every digit.
    exact = types.is_integer(array.type) or types.is_boolean(array.type)
    if types.is_floating(array.type) or (exact and not array.null_count):
        return to_numpy(array), declared
    try:
        return array.cast(pa.large_string()), declared
    except pa.ArrowException:
        raise FollmerError(f"Column {name!r} holds {array.type}, not numbers, dates or text.") from None


def folded(text: str) -> str:
    """What is left of a name without its letter case and spacing."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def check_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(name.strip() for name in names).items():
        if count > 1:
            raise FollmerError(f"Column {name!r} appears {count} times. Rename or remove the duplicates.")


def find_columns(available: Sequence[str], wanted: Sequence[str], others: Sequence[str] = ()) -> list[int]:
    """Where each wanted name is: the same name if there is one, else one in another case or spacing.

    A column that exactly bears another wanted name, or one of `others`, never stands in.
    """
    claimed = {name.strip() for name in (*wanted, *others)}
    exact, loose = defaultdict(list), defaultdict(list)
    for position, name in enumerate(available):
        exact[name.strip()].append(position)
        if name.strip() not in claimed:
            loose[folded(name)].append(position)
    found = {
        name: exact.get(name) or loose.pop(folded(name), []) for name in dict.fromkeys(map(str.strip, wanted))
    }
    for name, positions in found.items():
        if len(positions) > 1:
            raise FollmerError(f"Column {name!r} appears {len(positions)} times. Rename the duplicates.")
    if missing := [name for name, positions in found.items() if not positions]:
        nearest = difflib.get_close_matches(folded(missing[0]), loose, n=1)
        present = [repr(name) for name in available]
        hint = f"Did you mean {present[loose[nearest[0]][0]]}?" if nearest else f"It has {listed(present)}."
        raise FollmerError(f"The table has no column {listed([repr(name) for name in missing])}. {hint}")
    return [found[name.strip()][0] for name in wanted]
