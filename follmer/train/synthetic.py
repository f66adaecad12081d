"""Making up plausible conditions from a model's outline."""

import math

import numpy as np

from follmer.engine.model import FeatureSummary
from follmer.statistics import normal
from follmer.tables.encoder import Encoder
from follmer.tables.learning import ONE_HOT_LEVELS
from follmer.train.feature_summary import REACH

_LOOSENESS = 0.05  # each score's own noise, so that the copula's rows surround the real ones
_UNSEEN_SHARE = 0.01


def copula_rows(
    feature_summary: FeatureSummary, encoder: Encoder, rows: int, rng: np.random.Generator
) -> np.ndarray:
    """(rows, width) in float32, which cover each feature's whole range."""
    scores = _gaussian(
        feature_summary.loadings * np.float32(math.sqrt(1 - _LOOSENESS**2)), np.float32(1), rows, rng
    )
    grid = np.linspace(-REACH, REACH, len(feature_summary.quantiles))
    features = np.empty_like(scores)
    for at, quantiles in enumerate(feature_summary.quantiles.T):
        features[:, at] = np.interp(scores[:, at], grid, quantiles)
    return _with_categories(features, scores, feature_summary.means, encoder, rng)


def cluster_rows(
    feature_summary: FeatureSummary, encoder: Encoder, rows: int, rng: np.random.Generator
) -> np.ndarray:
    """(rows, width) in float32, which lie close to the real ones. Without clusters, there are none."""
    parts = [np.zeros((0, encoder.width), np.float32)]
    shares = feature_summary.cluster_shares.astype(np.float64)
    for at, count in enumerate(rng.multinomial(rows, shares / shares.sum()) if len(shares) else ()):
        mean = feature_summary.cluster_means[at]
        spread = feature_summary.cluster_spreads[at]
        offsets = _gaussian(feature_summary.cluster_loadings[at], spread, count, rng)
        features = (mean + offsets).clip(feature_summary.quantiles[0], feature_summary.quantiles[-1])
        parts.append(_with_categories(features, offsets / (spread + 1e-6), mean, encoder, rng))
    return rng.permutation(np.concatenate(parts))


def _gaussian(
    loadings: np.ndarray, spread: np.ndarray | np.float32, rows: int, rng: np.random.Generator
) -> np.ndarray:
    """What the factors leave of each feature's variance is its own noise."""
    shared = rng.standard_normal((rows, len(loadings)), np.float32) @ loadings
    own = np.sqrt((spread**2 - (loadings**2).sum(axis=0)).clip(0))
    return shared + own * rng.standard_normal(shared.shape, np.float32)


def _with_categories(
    features: np.ndarray, scores: np.ndarray, means: np.ndarray, encoder: Encoder, rng: np.random.Generator
) -> np.ndarray:
    """Make each category one of its levels, or now and then an unseen one."""
    rows = len(features)
    grid = np.linspace(-6, 6, 97)
    for column, place in encoder.category_places():
        known = len(column.levels)
        common = min(known, ONE_HOT_LEVELS, column.table.shape[1])
        # Levels race with exponential times, at their frequencies. The scores bring in the correlations.
        chances = np.interp(scores[:, place][:, :common], grid, normal.cdf(grid))
        shares = means[place][:common].clip(1e-3)
        levels = (-np.log(chances) / shares).argmin(axis=1) if common else np.zeros(rows, np.int64)
        if known > common:
            rare = rng.random(rows) > shares.sum()
            levels[rare] = rng.integers(common, known, size=rare.sum())
        levels[rng.random(rows) < _UNSEEN_SHARE] = known
        features[:, place] = column.table[levels]
    return features
