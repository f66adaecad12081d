"""The standard normal law on arrays, accurate in the far tail. Importing scipy would slow a small job."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from follmer.kernels.cpu.law import normal_cdf

_ASYMPTOTIC = -30.0  # below this, three terms of the tail's series are good to 1e-7


def _each(function: Callable[[float], float], values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, values.ravel().tolist()), np.float64, values.size).reshape(values.shape)


def cdf(scores: np.ndarray) -> np.ndarray:
    return normal_cdf(scores)


def quantile(levels: np.ndarray) -> np.ndarray:
    return _each(NormalDist().inv_cdf, levels)


def log_density(scores: np.ndarray) -> np.ndarray:
    return -(scores**2 + math.log(2 * math.pi)) / 2


def log_cdf(scores: np.ndarray) -> np.ndarray:
    far = np.minimum(scores, _ASYMPTOTIC)
    series = log_density(far) - np.log(-far) + np.log1p(3 / far**4 - 1 / far**2)
    return np.where(scores < _ASYMPTOTIC, series, np.log(cdf(np.maximum(scores, _ASYMPTOTIC))))


def log_mass(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """log(Φ(high) − Φ(low)), taken in the lower tail, where neither term rounds to 1."""
    mirrored = low > -high
    outer, inner = log_cdf(np.where(mirrored, -high, low)), log_cdf(np.where(mirrored, -low, high))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(low < high, inner + np.log(-np.expm1(outer - inner)), -np.inf)
