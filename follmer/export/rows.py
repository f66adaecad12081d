"""The encoding of raw columns as ONNX."""

from functools import partial, reduce

import numpy as np

from follmer.export.builder import Builder
from follmer.tables.encoder import Categorical, Encoder, Numeric

ML_DOMAIN = "ai.onnx.ml"


def encoded_columns(g: Builder, encoder: Encoder) -> str:
    """Declare the raw inputs, and encode them as `Encoder.encode` does: (rows, width), float32."""
    return encoded_with_levels(g, encoder)[0]


def encoded_with_levels(g: Builder, encoder: Encoder) -> tuple[str, list[str]]:
    """`encoded_columns`, and each category's row of its table: (rows,)."""
    features = g.input("features", np.float64, "rows", len(encoder.numeric))
    parts = _numbers(g, features, encoder.numeric) if encoder.numeric else []
    levels = []
    if encoder.categorical:
        categories = g.input("categories", object, "rows", len(encoder.categorical))
        for at, column in enumerate(encoder.categorical):
            levels.append(_levels(g, g("Gather", categories, np.int64(at), axis=1), column))
            parts.append(g("Gather", column.table, levels[-1]))
    return g.join(parts, 1) if parts else g.cast(features, np.float32), levels


def unseen_rows(g: Builder, encoder: Encoder, levels: list[str]) -> str:
    """bool (rows,): whether any of a row's categories matched no level."""
    pairs = zip(levels, encoder.categorical, strict=True)
    flags = [g("Equal", rows, np.int64(len(column.levels))) for rows, column in pairs]
    return reduce(partial(g, "Or"), flags) if flags else g("Expand", np.False_, g("Shape", "features", end=1))


def _numbers(g: Builder, raw: str, columns: tuple[Numeric, ...]) -> list[str]:
    def unless_nan(test: str, value: str) -> str:
        return g.cast(g("Where", g("IsNaN", test), np.float64(0), value), np.float32)

    centre, spread = np.array([(column.centre, column.spread) for column in columns], np.float64).T
    scaled = g("Div", g("Sub", raw, centre), spread)
    # squash(v) = clip(v, ±4)·(2 − 4 / max(|v|, 4)).
    four = np.float64(4)
    stretch = g("Sub", np.float64(2), g("Div", four, g("Max", g("Abs", scaled), four)))
    squashed = g("Mul", g("Clip", scaled, -four, four), stretch)
    parts = [unless_nan(scaled, squashed)]
    if flagged := [at for at, column in enumerate(columns) if column.flag_missing]:
        parts.append(g.cast(g("IsNaN", g("Gather", raw, flagged, axis=1)), np.float32))
    if cyclic := [at for at, column in enumerate(columns) for _ in column.periods * 2]:
        periods = np.repeat([period for column in columns for period in column.periods], 2)
        within = g("Mod", g("Gather", raw, cyclic, axis=1), periods, fmod=1)
        # Each cosine is a sine, a quarter turn on.
        angle = g("Add", g("Mul", within, 2 * np.pi / periods), np.resize([0, np.pi / 2], len(periods)))
        parts.append(unless_nan(angle, g("Sin", angle)))
    return parts


def _levels(g: Builder, texts: str, column: Categorical) -> str:
    # ONNX cannot fold case or spacing, so each level is also listed in the usual other spellings.
    cases = (str, str.lower, str.upper, str.title, str.capitalize)
    wholes = {f"{level}.0": level for level in column.levels if level.removeprefix("-").isdecimal()}
    spellings = list(dict.fromkeys([*(case(level) for case in cases for level in column.levels), *wholes]))
    return g(
        "LabelEncoder",
        texts,
        domain=ML_DOMAIN,
        keys_strings=spellings,
        values_int64s=column.rows_for([wholes.get(text, text) for text in spellings]).tolist(),
        default_int64=len(column.levels),
    )
