"""The parts of a graph around the field: encoding, the location-scale network and the output transform."""

from dataclasses import dataclass

import numpy as np

from follmer.engine.location import LocationScale
from follmer.engine.model import Model
from follmer.export.builder import Builder
from follmer.kernels.sampling_spec import TAIL_REACH, Transform
from follmer.kernels.training_spec import BEND, LOG_SCALE_LIMIT, SUMMARY_LIMIT
from follmer.tables.encoder import Categorical, Encoder, Numeric

ML_DOMAIN = "ai.onnx.ml"


@dataclass(frozen=True)
class Rows:
    """The names of all that depends on the rows alone."""

    conditions: str  # (rows, ·), float32
    location: str  # (rows|1, 1, targets), float64, in the response's units
    scale: str  # likewise


def encoded_columns(g: Builder, encoder: Encoder) -> str:
    """Declare the raw inputs, and encode them as `Encoder.encode` does: (rows, width), float32."""
    features = g.input("features", np.float64, "rows", len(encoder.numeric))
    parts = _numbers(g, features, encoder.numeric) if encoder.numeric else []
    if encoder.categorical:
        categories = g.input("categories", object, "rows", len(encoder.categorical))
        for at, column in enumerate(encoder.categorical):
            parts.append(_category(g, g("Gather", categories, np.int64(at), axis=1), column))
    return g.join(parts, 1) if parts else g.cast(features, np.float32)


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


def _category(g: Builder, texts: str, column: Categorical) -> str:
    # ONNX cannot fold case or spacing, so each level is also listed in the usual other spellings.
    cases = (str, str.lower, str.upper, str.title, str.capitalize)
    spellings = list(dict.fromkeys(case(level) for case in cases for level in column.levels))
    rows = g(
        "LabelEncoder",
        texts,
        domain=ML_DOMAIN,
        keys_strings=spellings,
        values_int64s=column.rows_for(spellings).tolist(),
        default_int64=len(column.levels),
    )
    return g("Gather", column.table, rows)


def condition(g: Builder, model: Model, encoded: str) -> Rows:
    """As `engine.sampling.condition`."""
    response, stack, targets = model.response, model.location_scale, model.targets
    if stack is None:
        return Rows(encoded, g.named(response.offset[None, None]), g.named(response.unit[None, None]))
    summary = _summary(g, stack, encoded)
    standard = g("Div", g("Sub", summary, stack.summary_centre), stack.summary_spread)
    wide = g.cast(summary, np.float64)
    mean, log_scale = (g("Gather", wide, half, axis=1) for half in np.arange(2 * targets).reshape(2, 1, -1))
    if stack.reach.any():  # as `training_spec.mean_link`
        excess = g("Min", g("Max", g("Sub", g("Abs", mean), np.float64(BEND)), np.float64(0)), stack.reach)
        extra = g("Sub", g("Sub", g("Exp", excess), np.float64(1)), excess)
        mean = g("Add", mean, g("Mul", g("Sign", mean), extra))
    scale = g("Exp", g("Clip", log_scale, np.float64(-LOG_SCALE_LIMIT), np.float64(LOG_SCALE_LIMIT)))
    return Rows(
        g.join([encoded, g("Clip", standard, np.float32(-SUMMARY_LIMIT), np.float32(SUMMARY_LIMIT))], 1),
        g("Add", g("Mul", mean, response.unit), response.offset),
        g("Mul", scale, response.unit),
    )


def _summary(g: Builder, stack: LocationScale, values: str) -> str:
    ramps, network = stack.ramps, stack.network
    if len(ramps):
        # A product with zeros and ones repeats the columns exactly, and far faster than Gather does.
        used = np.unique(ramps.columns)
        repeats = (used[:, None] == ramps.columns).astype(np.float32)
        rise = g("Gemm", g("Gather", values, used, axis=1), repeats, -ramps.low)
        share = g("Clip", g("Div", rise, ramps.high - ramps.low), np.float32(0), np.float32(1))
        values = g.join([values, g("Sub", share, ramps.centre)], 1)
    # All folds run as one batch of products: (folds, rows, units).
    for layer, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        if layer:
            values = g("Mul", values, g("Sigmoid", values))
        values = g("Add", g("MatMul", values, weight), bias[:, None])
    return g("ReduceMean", values, [0], keepdims=0)


def to_response(g: Builder, z: str, rows: Rows, transform: Transform) -> str:
    """The steps of `Transform`, less those that the model does not use: (rows, draws, targets)."""
    if np.isfinite(transform.tail):
        tail, reach = np.float32(transform.tail), np.float32(TAIL_REACH)
        core = g("Clip", z, -tail, tail)
        excess = g("Clip", g("Sub", z, core), -reach, reach)
        z = g("Add", core, g("Mul", g("Sign", excess), g("Sub", g("Exp", g("Abs", excess)), np.float32(1))))
    y = g("Add", g("Mul", g.cast(z, np.float64), rows.scale), rows.location)
    for atom, gap in zip(transform.atoms.T, transform.gaps.T, strict=True):
        y = g("Max", g("Sub", y, gap), g("Min", y, atom))
    if transform.whole.any():
        rounded = g("Floor", g("Add", y, np.float64(0.5)))
        y = rounded if transform.whole.all() else g("Where", transform.whole > 0, rounded, y)
    for op, bound in (("Max", transform.lower), ("Min", transform.upper)):
        if np.isfinite(bound).any():
            y = g(op, y, bound)
    return y
