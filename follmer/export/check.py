"""Checking an exported file against the engine, on the same made-up rows and the same noise."""

import os
from dataclasses import replace

import numpy as np

from follmer.engine.laws import RowLaws
from follmer.engine.limits import MAX_DRAWS
from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.engine.relations import WEIGHTS
from follmer.errors import FollmerError
from follmer.export.runtime import Arrays, OnnxSampler
from follmer.kernels.sampling_spec import NOISE_COLUMN, TABLE_COLUMNS, adds_noise
from follmer.tables.encoder import Encoder
from follmer.tables.notices import Notices

TOLERANCE = 1e-3  # of a residual, or of the scale if that is more
# Two float32 evaluations of μ differ by about this share of its size, which matters only where the
# response is nearly a function of the features.
_LOCATION_ROUNDING = 1e-5
# Noise on the divide between two modes magnifies rounding without limit, so a row may have a few misses.
_ROWS, _DRAWS, _MISSES = 48, 32, 2


def check_export(path: str | os.PathLike[str], model: Model, options: Options, from_knots: bool) -> None:
    rng = np.random.default_rng(0)
    graph = OnnxSampler(path, threads=1)
    table = table_for(model, options)
    options = Options(backend="cpu") if from_knots else replace(options, backend="cpu", precision="float32")
    columns, encoded = probe_columns(model.encoder, rng)
    noise = rng.standard_normal((1 + len(table), _ROWS, _DRAWS, model.targets), np.float32)
    # A step graph that reads the knots leaves its state still, but for any noise that the solver adds.
    start = noise[0]
    if from_knots:
        noise[1:] = 0
        start = start * np.float32(table[:, TABLE_COLUMNS.index("a")].prod()) if adds_noise(table) else start
    drawn = graph.sample_columns(
        {"encoded": encoded} if graph.metadata["fixed"] else columns,
        noise=noise[0],
        step_noise=noise[1:][table[:, NOISE_COLUMN] != 0] if adds_noise(table) else None,
    )

    rows = model.conditioner(encoded, model.response)
    rounding = np.zeros(model.targets)
    for target in np.flatnonzero(model.response.unit).tolist():
        location, scale = rows.location_and_scale(target)
        size = model.response.unit[target] + np.abs(location - model.response.offset[target])
        rounding[target] = ((_LOCATION_ROUNDING * size + 4e-16 * np.abs(location)) / scale).max()
    # The law is monotone, so the slack is applied before the link, and a tie in rounding may fall either way.
    residuals = model.residuals
    low, high = np.empty((2, 1, *drawn.shape))
    slack = TOLERANCE * np.maximum(np.abs(residuals.values), 1) + rounding[:, None]
    for side, out in ((-1, low), (1, high)):
        moved = replace(residuals, values=(residuals.values + side * slack).astype(np.float32))
        laws = RowLaws(replace(model, residuals=moved, relations=None), options, rows)
        laws.draw(start[None], out, MAX_DRAWS, step_noise=None if from_knots else noise[1:, None])
    if model.relations is not None:  # these are not monotone, and pass one target's slack on to others
        weights = np.abs(model.relations.limits[:, WEIGHTS:]).max(axis=0)
        middle = (low + high) / 2
        spread = high - low + 2 * ((high - low) @ weights)[..., None]
        model.relations.enforce(middle)
        low, high = middle - spread, middle + spread
    misses = np.count_nonzero(~((low[0] <= drawn) & (drawn <= high[0])), axis=1)
    if misses.max() > _MISSES:
        raise disagreement(misses.sum(), drawn.size)


def disagreement(misses: int, values: int) -> FollmerError:
    return FollmerError(
        f"the exported graph disagrees with the model on {misses:,} of {values:,} test values, "
        "so no file was written; please report this, with the versions of onnx and onnxruntime"
    )


def probe_columns(encoder: Encoder, rng: np.random.Generator) -> tuple[Arrays, np.ndarray]:
    """Raw columns with missing, outlying and unseen values among them, and their encoding."""
    numbers = rng.standard_normal((_ROWS, len(encoder.numeric)))
    numbers[:4] *= 6
    numbers[4:8][numbers[4:8] > 0] = np.nan
    numbers *= [column.spread if column.spread < np.inf else 1 for column in encoder.numeric]
    numbers += [column.centre for column in encoder.numeric]
    if encoder.exposure is not None:
        numbers[:, encoder.exposure] = np.abs(np.nan_to_num(numbers[:, encoder.exposure]))
    encoded = encoder.encode_numbers(numbers, Notices())
    texts = np.empty((_ROWS, len(encoder.categorical)), object)
    for at, (column, place) in enumerate(encoder.category_places()):
        choices = (*column.levels, "never seen in training")
        texts[:, at] = labels = [choices[row] for row in rng.integers(len(choices), size=_ROWS)]
        encoded[:, place] = column.table[column.rows_for(labels)]
    return {"features": numbers} | ({"categories": texts} if encoder.categorical else {}), encoded
