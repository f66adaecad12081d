"""Proper scores of draws against outcomes, unbiased for any number of draws from two up. Lower is better."""

import numpy as np

_PARTNERS = 8  # pairing each draw with a few others adds little variance to pairing it with all


def crps(draws: np.ndarray, y: np.ndarray) -> np.ndarray:
    """E|Y − y| − E|Y − Y′|/2 over distinct pairs, from (..., draws) and (...)."""
    count = draws.shape[-1]
    errors = np.sort(draws - y[..., None])
    signed_ranks = (2 * np.arange(count) - count + 1) / (count * (count - 1))
    return np.abs(errors).mean(axis=-1) - (errors * signed_ranks).sum(axis=-1)


def energy_score(draws: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The CRPS with Euclidean distances, from independent draws (..., targets, draws) and (..., targets)."""

    def mean_length(vectors: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(vectors).sum(axis=-2)).mean(axis=-1)

    shifts = range(1, min(_PARTNERS, draws.shape[-1] - 1) + 1)
    between = sum(mean_length(draws - np.roll(draws, shift, axis=-1)) for shift in shifts) / len(shifts)
    return mean_length(draws - y[..., None]) - between / 2


def pinball(quantiles: np.ndarray, y: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The quantile loss of (rows, levels, targets) at (rows, targets), shaped as `quantiles`."""
    errors = y[:, None] - quantiles
    return errors * (levels[:, None] - (errors < 0))


def featureless_crps(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each outcome's CRPS under the weighted law of the others, as a model with no features would score.

    `y` is (rows, targets). The pairs' term is taken over all distinct pairs, which keeps the mean unbiased.
    """
    order = np.argsort(y, axis=0)
    values = np.take_along_axis(y, order, axis=0)
    values -= values[len(y) // 2]
    shares = weights[order] / weights.sum()
    below = np.cumsum(shares, axis=0)
    moments = np.cumsum(shares * values, axis=0)
    sums = values * (2 * below - 1) + moments[-1] - 2 * moments
    distances = np.empty(y.shape)
    np.put_along_axis(distances, order, sums / (1 - shares).clip(1e-12), axis=0)
    return distances - np.average(distances, axis=0, weights=weights) / 2
