"""Learning how the location goes on past each feature's range, and how much an unseen category may differ."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from follmer.engine.conditioner import Conditioner, Ensemble
from follmer.engine.extrapolation import Extrapolation, distances
from follmer.kernels.law_spec import Curve
from follmer.kernels.training_spec import LOG_SCALE_LIMIT, mean_link
from follmer.statistics import normal
from follmer.tables.encoder import Encoder
from follmer.train.examples import Examples
from follmer.train.policy import EXTRAPOLATION

Locate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from features to μ and s: (rows, targets)
_PURPOSE = 17


def locator(ensemble: Ensemble, reach: np.ndarray, threads: int | None) -> Locate:
    """For an ensemble whose first outputs are each target's μ and log s."""

    def locate(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = ensemble(np.ascontiguousarray(features, np.float32), threads)[0].astype(np.float64)
        log_scale = outputs[:, len(reach) : 2 * len(reach)].clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)
        return mean_link(outputs[:, : len(reach)], reach), np.exp(log_scale)

    return locate


def residual_size(residuals: Curve) -> np.ndarray:
    """For each target, the standard deviation of a Gaussian with the same 90% interval, in units of s."""
    ends = normal.quantile([0.05, 0.95])
    return np.array([np.ptp(residuals[0, at](ends)) for at in range(residuals.values.shape[1])]) / np.ptp(
        ends
    )


def tilted(conditioner: Conditioner, fitted: Extrapolation | None, numbers: Sequence[int]) -> Conditioner:
    """The conditioner of these bootstrap replicates, with the fit's extrapolation and a tilt for each."""
    if fitted is None:
        return conditioner
    # Kronecker sequences, so that even a few replicates' tilts are spread evenly.
    steps = np.sqrt((2 * np.arange(len(fitted.compounding)) + 1) ** 2 + 4) / 2 + 0.5
    levels = np.outer(numbers, steps) % 1
    return replace(
        conditioner, extrapolation=replace(fitted, tilt=normal.quantile(levels.clip(1e-6, 1 - 1e-6)))
    )


def fit_extrapolation(
    encoder: Encoder, examples: Examples, locate: Locate, size: np.ndarray
) -> Extrapolation:
    """All but time. Variances are divided by the square of `residual_size`, which multiplies them later."""
    features = examples.features
    targets = len(size)
    numeric = len(encoder.numeric)
    slopes = np.zeros((2, 2, numeric, targets))
    count = int(np.clip(EXTRAPOLATION.probe_rows // max(numeric, 1), 2, EXTRAPOLATION.edge_rows))
    for column in range(numeric):
        if np.ptp(features[:, column]) and column != encoder.exposure:
            for side in range(2):
                slopes[:, side, column] = _edge_slope(features, column, side, count, locate)
    places, values, variances = _unseen(encoder, examples, locate)
    low, high = features[:, :numeric].min(axis=0), features[:, :numeric].max(axis=0)
    return Extrapolation(
        low=low,
        high=high,
        slope=slopes[0],
        slope_variance=slopes[1] / size**2,
        unseen_features=np.array(places, np.int64),
        unseen_values=np.array(values, np.float32),
        unseen_variance=np.reshape(variances, (-1, targets)) / size**2,
        time=None,
        drift=np.zeros((features.shape[1], targets)),
        compounding=np.zeros(targets),
        growth=np.zeros((2, 3, targets)),
        tilt=np.zeros((1, targets)),
    )


def located_along(
    rows: np.ndarray, column: int, values: np.ndarray, locate: Locate
) -> tuple[np.ndarray, np.ndarray]:
    """μ and s with one feature set to each of `values`: (values, rows, targets)."""
    moved = np.tile(rows, (len(values), 1))
    moved[:, column] = np.repeat(values, len(rows))
    location, scale = locate(moved)
    return location.reshape(len(values), len(rows), -1), scale.reshape(len(values), len(rows), -1)


def _edge_slope(
    features: np.ndarray, column: int, side: int, count: int, locate: Locate
) -> tuple[np.ndarray, np.ndarray]:
    """The slope to go on with, shrunk by how unsure it is, and the variance of the true one about it."""
    inwards = features[:, column] * (1 - 2 * side)
    nearest = np.argpartition(inwards, min(count, len(inwards)) - 1)[:count]
    edge, opposite = features[[inwards.argmin(), inwards.argmax()], column]
    values = edge + (opposite - edge) * np.array([0, *EXTRAPOLATION.windows])
    location, scale = located_along(features[nearest], column, values, locate)
    secants = (location[1:] - location[0]) / distances(values[1:], values[:1])[:, None, None]
    mean = secants.mean(axis=(0, 1))
    # A feature has unit variance, so this is the usual standard error of a regression slope.
    sampling = EXTRAPOLATION.standard_errors**2 * (scale[0] ** 2).mean(axis=0) / len(features)
    variance = secants.var(axis=(0, 1)) + sampling
    slope = mean**3 / (mean**2 + variance)
    bend = EXTRAPOLATION.bend * (secants[0] - secants[1]).mean(axis=0)
    return slope, variance + (mean - slope) ** 2 + bend**2 + (EXTRAPOLATION.doubt * mean) ** 2


def _unseen(
    encoder: Encoder, examples: Examples, locate: Locate
) -> tuple[list[int], list[float], list[np.ndarray]]:
    """For each category, a feature and value that mark it unseen, and the variance between its levels.

    That is measured by hiding the level of some training rows, with every level counted alike.
    """
    rng = examples.generator(_PURPOSE)
    features = examples.features
    count = max(
        64, min(EXTRAPOLATION.level_rows, EXTRAPOLATION.probe_rows // max(len(encoder.categorical), 1))
    )
    sample = features[rng.permutation(len(features))[: 16 * count]]
    places = []
    values = []
    variances = []
    for column, place in encoder.category_places():
        marks = np.flatnonzero((column.table[:-1] != column.table[-1]).all(axis=0))
        if not len(marks):  # it has one level
            continue
        places.append(place.start + int(marks[0]))
        values.append(column.table[-1, marks[0]])
        # Levels too rare for an indicator are pooled by their count, which is the mark.
        width = marks[0] + 1 if marks[0] else column.table.shape[1]
        chances = _level_shares(column.table[:-1, :width], sample[:, place][:, :width], rng)
        shown = sample[rng.choice(len(sample), count, p=chances)]
        hidden = shown.copy()
        hidden[:, place] = column.table[-1]
        (location, scale), (guess, guessed_scale) = locate(shown), locate(hidden)
        levels = len(column.levels)
        # As a Student-t prediction interval, with two more degrees of freedom so that it suits two levels.
        few = (levels + 1) / (levels - 1) * normal.student_widening(levels + 1) ** 2
        between = ((location - guess) ** 2).mean(axis=0) * few
        variances.append(between + np.maximum((scale**2 - guessed_scale**2).mean(axis=0), 0))
    return places, values, variances


def _level_shares(levels: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Weights for encoded rows under which every level counts alike. Several levels may share an encoding."""
    keys = (np.concatenate([levels, rows]) * rng.random(rows.shape[1])).sum(axis=1)
    of_level, of_row = np.split(np.unique(keys, return_inverse=True)[1], [len(levels)])
    shares = np.bincount(of_level)[of_row] / np.bincount(of_row)[of_row]
    return shares / shares.sum()
