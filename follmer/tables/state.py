"""An encoder as JSON values and arrays. What comes back from a file is untrusted, and checked in full."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, get_args

import numpy as np

from follmer.errors import FollmerError
from follmer.tables.encoder import CYCLES, Categorical, Encoder, Numeric
from follmer.tables.frames import Kind
from follmer.tables.limits import ABSURD, MAX_CATEGORIES, MAX_COLUMNS, MAX_WIDTH


def to_state(encoder: Encoder) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    numeric = [
        # JSON has no infinity, so a constant column's spread is null.
        asdict(column)
        | {"periods": list(column.periods), "near": list(column.near)}
        | {"spread": None if column.spread == np.inf else column.spread}
        for column in encoder.numeric
    ]
    categorical = [{"name": column.name, "levels": list(column.levels)} for column in encoder.categorical]
    meta = {
        "names": list(encoder.names),
        "named": encoder.named,
        "empty": list(encoder.empty),
        "numeric": numeric,
        "categorical": categorical,
        "time": encoder.time,
        "group": encoder.group,
        "exposure": encoder.exposure,
    }
    return meta, {f"category{at}": column.table for at, column in enumerate(encoder.categorical)}


def from_state(meta: Any, arrays: Any) -> Encoder:
    """The inverse of `to_state`. Its input is untrusted: anything wrong raises FollmerError."""
    _require(isinstance(arrays, Mapping), "tables")
    names = _texts(meta, "names", MAX_COLUMNS)
    numeric = tuple(map(_numeric, _items(meta, "numeric", len(names))))
    categorical = tuple(
        _categorical(entry, arrays.get(f"category{at}"))
        for at, entry in enumerate(_items(meta, "categorical", len(names)))
    )
    used = [column.name for column in numeric] + [column.name for column in categorical]
    _require(len(set(used)) == len(used) and set(used) <= set(names), "names")
    order = {name: at for at, name in enumerate(names)}
    _require(list(numeric) == sorted(numeric, key=lambda column: order[column.name]), "order")
    time, group = meta.get("time"), meta.get("group")
    _require(time is None or time in used[: len(numeric)], "time")
    _require(group is None or _texts({"group": [group]}, "group", 1) == (group,), "group")
    empty = _texts({"empty": []} | meta, "empty", len(names))  # format 1 has none
    exposure = meta.get("exposure")
    _require(exposure is None or (type(exposure) is int and 0 <= exposure < len(numeric)), "exposure")
    encoder = Encoder(numeric, categorical, names, _field(meta, "named", bool), time, group, empty, exposure)
    _require(encoder.width <= MAX_WIDTH, "width")
    return encoder


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise FollmerError(f"The model's description of its columns is damaged (bad {part}).")


def _field(entry: Any, key: str, *types: type) -> Any:
    _require(isinstance(entry, dict) and key in entry and type(entry[key]) in types, key)
    return entry[key]


def _items(entry: Any, key: str, limit: int) -> list[Any]:
    items = _field(entry, key, list)
    _require(len(items) <= limit, key)
    return items


def _texts(entry: Any, key: str, limit: int) -> tuple[str, ...]:
    texts = _items(entry, key, limit)
    _require(all(isinstance(text, str) for text in texts) and len(set(texts)) == len(texts), key)
    _require(
        not any("\ud800" <= letter <= "\udfff" for text in texts if not text.isascii() for letter in text),
        key,
    )
    return tuple(texts)


def _numeric(entry: Any) -> Numeric:
    kind, centre = _field(entry, "kind", str), _field(entry, "centre", float, int)
    spread = _field(entry, "spread", float, int, type(None))
    periods = _items(entry, "periods", len(CYCLES))
    _require(kind in get_args(Kind), "kind")
    _require(abs(centre) <= ABSURD, "centre")
    _require(spread is None or 0 < spread <= 2 * ABSURD, "spread")
    _require(all(type(period) in (float, int) and 1 <= period <= ABSURD for period in periods), "periods")
    near = _items(entry, "near", 2) if "near" in entry else [-ABSURD, ABSURD]
    _require(len(near) == 2 and all(type(end) in (float, int) and abs(end) <= ABSURD for end in near), "near")
    return Numeric(
        _field(entry, "name", str),
        kind,
        float(centre),
        np.inf if spread is None else float(spread),
        _field(entry, "flag_missing", bool),
        tuple(map(float, periods)),
        (float(near[0]), float(near[1])),
        _field({"zoned": None} | entry, "zoned", bool, type(None)),
    )


def _categorical(entry: Any, table: Any) -> Categorical:
    levels = _texts(entry, "levels", MAX_CATEGORIES)
    _require(isinstance(table, np.ndarray) and table.dtype == np.float32 and table.ndim == 2, "table")
    _require(len(table) == len(levels) + 1 and table.size > 0 and bool(np.isfinite(table).all()), "table")
    return Categorical(_field(entry, "name", str), levels, table)
