"""Reducing the training features to aggregates, and making up plausible conditions from them."""

import math

import numpy as np

from follmer.engine.model import Outline
from follmer.tables.encoder import Encoder
from follmer.tables.learning import ONE_HOT_LEVELS

_REACH, _LEVELS = 3.0, 33  # quantiles are kept at this many normal scores within ±_REACH
_FACTORS = 32
_ROWS, _CELLS = 4096, 1 << 21  # of the sample that is summarised
_LOOSENESS = 0.05  # each score's own noise, so that made-up rows surround the real ones
_UNSEEN_SHARE = 0.01


def outline_of(features: np.ndarray) -> Outline:
    rng, (rows, width) = np.random.default_rng(0), features.shape
    size = min(rows, _ROWS, max(_CELLS // max(width, 1), 256))
    sample = features[rng.choice(rows, size, replace=False)]
    grid = np.linspace(-_REACH, _REACH, _LEVELS)
    levels, ordered = _normal_cdf(grid), np.sort(sample, axis=0)
    scores = np.empty(sample.shape)
    for at, (column, values) in enumerate(zip(ordered.T, sample.T, strict=True)):
        ranks = column.searchsorted(values, "left") + column.searchsorted(values, "right")
        scores[:, at] = np.interp(ranks / (2 * size), levels, grid)
    scores -= scores.mean(axis=0)
    scores /= np.linalg.norm(scores, axis=0) + 1e-6
    # A randomised factorisation of the correlations, which is exact up to _FACTORS features.
    sketch = scores @ (scores.T @ (scores @ rng.standard_normal((width, min(width, _FACTORS)))))
    # Only the singular values and right vectors are kept: the left ones would describe single rows.
    _, sizes, directions = np.linalg.svd(np.linalg.qr(sketch)[0].T @ scores, full_matrices=False)
    parts = ordered[(levels * size).astype(int)], sizes[:, None] * directions, features.mean(0, np.float64)
    return Outline(*(np.ascontiguousarray(part, np.float32) for part in parts))


def made_up_features(outline: Outline, encoder: Encoder, rows: int, rng: np.random.Generator) -> np.ndarray:
    """(rows, width) in float32. Each category is one of its levels, or now and then an unseen one."""
    loadings = outline.loadings * np.float32(math.sqrt(1 - _LOOSENESS**2))
    own = np.sqrt((1 - (loadings**2).sum(axis=0)).clip(0))
    scores = rng.standard_normal((rows, len(loadings)), np.float32) @ loadings
    scores += own * rng.standard_normal(scores.shape, np.float32)
    grid = np.linspace(-_REACH, _REACH, len(outline.quantiles))
    features = np.empty_like(scores)
    for at, quantiles in enumerate(outline.quantiles.T):
        features[:, at] = np.interp(scores[:, at], grid, quantiles)
    for column, place in encoder.category_places():
        known = len(column.levels)
        common = min(known, ONE_HOT_LEVELS, column.table.shape[1])
        # Levels race with exponential times, at their frequencies. The scores bring in the correlations.
        chances = np.interp(scores[:, place][:, :common], 2 * grid, _normal_cdf(2 * grid))
        shares = outline.means[place][:common].clip(1e-3)
        times = -np.log(chances) / shares
        levels = times.argmin(axis=1)
        if known > common:
            rare = rng.random(rows) > shares.sum()
            levels[rare] = rng.integers(common, known, size=rare.sum())
        levels[rng.random(rows) < _UNSEEN_SHARE] = known
        features[:, place] = column.table[levels]
    return features


def _normal_cdf(scores: np.ndarray) -> np.ndarray:
    return np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in scores])
