"""Checking an exported file against the float32 engine, on the same made-up rows and the same noise."""

import os
from dataclasses import replace

import numpy as np

from follmer.engine.backends import get_sampler
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import condition
from follmer.errors import FollmerError
from follmer.export.runtime import Arrays, OnnxSampler
from follmer.kernels.sampling_spec import NOISE_COLUMN
from follmer.tables.encoder import Encoder
from follmer.tables.notices import Notices

TOLERANCE = 1e-3  # in conditional standard deviations
# Two float32 evaluations of μ differ by about this share of its size, which matters only where the
# response is nearly a function of the features.
_LOCATION_ROUNDING = 1e-5
# Noise on the divide between two modes magnifies rounding without limit, so a row may have a few misses.
_ROWS, _DRAWS, _MISSES = 48, 32, 2


def check_export(path: str | os.PathLike[str], model: Model, options: Options) -> None:
    rng = np.random.default_rng(0)
    options = replace(options, backend="cpu", precision="float32")
    graph, (flow, sampler) = OnnxSampler(path, threads=1), get_sampler(model, options)
    columns, encoded = probe_columns(model.encoder, rng)
    noise = rng.standard_normal((1 + len(flow.table), _ROWS, _DRAWS, model.targets), np.float32)
    drawn = graph.sample_columns(
        {"encoded": encoded} if graph.metadata["fixed"] else columns,
        noise=noise[0],
        step_noise=noise[1:][flow.table[:, NOISE_COLUMN] != 0] if flow.stochastic else None,
    )

    batch = replace(condition(model, encoded), draws=_DRAWS, noise=noise[:1], step_noise=noise[1:, None])
    latent, low, high = np.empty((3, 1, *drawn.shape))
    get_sampler(model, options, latent=True)[1].draw(batch, latent)
    size = model.response.unit + np.abs(batch.location - model.response.offset)
    slack = TOLERANCE * latent.std(axis=2) + _LOCATION_ROUNDING * size + 4e-16 * np.abs(batch.location)
    # The transform is monotone, so the slack is applied before it and a tie in rounding may fall either way.
    sampler.draw(replace(batch, location=batch.location - slack), low)
    sampler.draw(replace(batch, location=batch.location + slack), high)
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
    encoded = encoder.encode_numbers(numbers, Notices())
    texts = np.empty((_ROWS, len(encoder.categorical)), object)
    for at, (column, place) in enumerate(encoder.category_places()):
        choices = (*column.levels, "never seen in training")
        texts[:, at] = labels = [choices[row] for row in rng.integers(len(choices), size=_ROWS)]
        encoded[:, place] = column.table[column.rows_for(labels)]
    return {"features": numbers} | ({"categories": texts} if encoder.categorical else {}), encoded
