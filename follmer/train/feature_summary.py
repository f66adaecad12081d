"""Reducing the training features to aggregates."""

import math

import numpy as np

from follmer.engine.model import FeatureSummary
from follmer.statistics import normal

CLUSTER_ROWS = 100  # the fewest that a cluster describes

REACH, _LEVELS = 3.0, 33  # quantiles are kept at this many normal scores within ±REACH
_FACTORS = 32
_CLUSTERS = 32
_CLUSTER_VALUES = 1 << 17
_ROWS, _CELLS = 8192, 1 << 20  # of the sample that is summarised


def summarise_features(features: np.ndarray) -> FeatureSummary:
    rng = np.random.default_rng(0)
    rows, width = features.shape
    size = min(rows, _ROWS, max(_CELLS // max(width, 1), 256))
    sample = features[rng.choice(rows, size, replace=False)].astype(np.float64)
    grid = np.linspace(-REACH, REACH, _LEVELS)
    levels = normal.cdf(grid)
    ordered = np.sort(sample, axis=0)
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
    return FeatureSummary(*(np.ascontiguousarray(part, np.float32) for part in parts))


def _loadings(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(factors, width), whose columns' products are the covariances: exactly, up to _FACTORS features."""
    centred = (rows - rows.mean(axis=0)) / math.sqrt(len(rows))
    width = rows.shape[1]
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
