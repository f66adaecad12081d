"""Reducing the training features to aggregates, and making up plausible conditions from them."""

import math

import numpy as np

from follmer.engine.model import Outline
from follmer.tables.encoder import Encoder
from follmer.tables.learning import ONE_HOT_LEVELS

CLUSTER_ROWS = 100  # the fewest that a cluster describes

_REACH, _LEVELS = 3.0, 33  # quantiles are kept at this many normal scores within ±_REACH
_FACTORS, _CLUSTERS, _CLUSTER_VALUES = 32, 32, 1 << 17
_ROWS, _CELLS = 8192, 1 << 20  # of the sample that is summarised
_LOOSENESS = 0.05  # each score's own noise, so that the copula's rows surround the real ones
_UNSEEN_SHARE = 0.01


def outline_of(features: np.ndarray) -> Outline:
    rng, (rows, width) = np.random.default_rng(0), features.shape
    size = min(rows, _ROWS, max(_CELLS // max(width, 1), 256))
    sample = features[rng.choice(rows, size, replace=False)].astype(np.float64)
    grid = np.linspace(-_REACH, _REACH, _LEVELS)
    levels, ordered = _normal_cdf(grid), np.sort(sample, axis=0)
    scores = np.empty(sample.shape)
    for at, (column, values) in enumerate(zip(ordered.T, sample.T, strict=True)):
        ranks = column.searchsorted(values, "left") + column.searchsorted(values, "right")
        scores[:, at] = np.interp(ranks / (2 * size), levels, grid)
    loadings = _loadings(scores / (scores.std(axis=0) + 1e-6), rng)
    clusters = _clusters(sample, min(_CLUSTERS, _CLUSTER_VALUES // max(loadings.size, 1)), rng)

    def each(values: list[np.ndarray], *shape: int) -> np.ndarray:
        return np.reshape(values, (len(clusters), *shape))

    parts = (
        ordered[(levels * size).astype(int)],
        loadings,
        features.mean(axis=0, dtype=np.float64),
        np.array([len(cluster) / size for cluster in clusters]),
        each([cluster.mean(axis=0) for cluster in clusters], width),
        each([_loadings(cluster, rng) for cluster in clusters], *loadings.shape),
        each([cluster.std(axis=0) for cluster in clusters], width),
    )
    return Outline(*(np.ascontiguousarray(part, np.float32) for part in parts))


def _loadings(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(factors, width), whose columns' products are the covariances: exactly, up to _FACTORS features."""
    centred, width = (rows - rows.mean(axis=0)) / math.sqrt(len(rows)), rows.shape[1]
    basis = np.eye(width)
    if width > _FACTORS:
        basis = np.linalg.qr(centred.T @ (centred @ rng.standard_normal((width, _FACTORS))))[0]
    projected = centred @ basis
    variances, directions = np.linalg.eigh(projected.T @ projected)
    return (basis @ directions * np.sqrt(variances.clip(0))).T


def _clusters(sample: np.ndarray, most: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Keep cutting in two the cluster whose variance falls most by it."""
    if len(sample) < 2 * CLUSTER_ROWS or not sample.size or most < 2:
        return []
    cuts = [_best_cut(sample, rng)]
    while len(cuts) < most and max(cut[0] for cut in cuts) > 0:
        _, rows, place = cuts.pop(int(np.argmax([cut[0] for cut in cuts])))
        cuts += [_best_cut(half, rng) for half in np.split(rows, [place])]
    return [rows for _, rows, _ in cuts]


def _best_cut(rows: np.ndarray, rng: np.random.Generator) -> tuple[float, np.ndarray, int]:
    """The fall in the sum of squares, the rows in order along their longest axis, and where to cut them."""
    counts = np.arange(CLUSTER_ROWS, len(rows) - CLUSTER_ROWS + 1)
    if not len(counts):
        return 0.0, rows, 0
    axis = _loadings(rows, rng)[-1]
    along = (rows - rows.mean(axis=0)) @ axis / (np.linalg.norm(axis) + 1e-30)
    order = along.argsort()
    falls = along[order].cumsum()[counts - 1] ** 2 * len(rows) / (counts * (len(rows) - counts))
    return float(falls.max()), rows[order], int(counts[falls.argmax()])


def copula_rows(outline: Outline, encoder: Encoder, rows: int, rng: np.random.Generator) -> np.ndarray:
    """(rows, width) in float32, which cover each feature's whole range."""
    scores = _gaussian(outline.loadings * np.float32(math.sqrt(1 - _LOOSENESS**2)), np.float32(1), rows, rng)
    grid = np.linspace(-_REACH, _REACH, len(outline.quantiles))
    features = np.empty_like(scores)
    for at, quantiles in enumerate(outline.quantiles.T):
        features[:, at] = np.interp(scores[:, at], grid, quantiles)
    return _with_categories(features, scores, outline.means, encoder, rng)


def cluster_rows(outline: Outline, encoder: Encoder, rows: int, rng: np.random.Generator) -> np.ndarray:
    """(rows, width) in float32, which lie close to the real ones. Without clusters, there are none."""
    parts, shares = [np.zeros((0, encoder.width), np.float32)], outline.cluster_shares.astype(np.float64)
    for at, count in enumerate(rng.multinomial(rows, shares / shares.sum()) if len(shares) else ()):
        mean, spread = outline.cluster_means[at], outline.cluster_spreads[at]
        offsets = _gaussian(outline.cluster_loadings[at], spread, count, rng)
        features = (mean + offsets).clip(outline.quantiles[0], outline.quantiles[-1])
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
    rows, grid = len(features), np.linspace(-6, 6, 97)
    for column, place in encoder.category_places():
        known = len(column.levels)
        common = min(known, ONE_HOT_LEVELS, column.table.shape[1])
        # Levels race with exponential times, at their frequencies. The scores bring in the correlations.
        chances = np.interp(scores[:, place][:, :common], grid, _normal_cdf(grid))
        shares = means[place][:common].clip(1e-3)
        levels = (-np.log(chances) / shares).argmin(axis=1) if common else np.zeros(rows, np.int64)
        if known > common:
            rare = rng.random(rows) > shares.sum()
            levels[rare] = rng.integers(common, known, size=rare.sum())
        levels[rng.random(rows) < _UNSEEN_SHARE] = known
        features[:, place] = column.table[levels]
    return features


def _normal_cdf(scores: np.ndarray) -> np.ndarray:
    return np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in scores])
