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
