"""The standard normal law on arrays, accurate in the far tail. Importing scipy would slow a small job."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from follmer.kernels.cpu.law import normal_cdf

_ASYMPTOTIC = -30.0  # below this, three terms of the tail's series are good to 1e-7


def _each(function: Callable[[float], float], values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, values.ravel().tolist()), np.float64, values.size).reshape(values.shape)


def cdf(scores: np.ndarray | float) -> np.ndarray:
    return normal_cdf(np.asarray(scores))


def quantile(levels: ArrayLike) -> np.ndarray:
    return _each(NormalDist().inv_cdf, np.asarray(levels))


def student_widening(freedom: int) -> float:
    """Student's 95% point over the normal's, by Abramowitz and Stegun's series 26.7.5."""
    s = NormalDist().inv_cdf(0.95) ** 2
    terms = (
        (s + 1) / 4,
        (5 * s**2 + 16 * s + 3) / 96,
        (3 * s**3 + 19 * s**2 + 17 * s - 15) / 384,
        (79 * s**4 + 776 * s**3 + 1482 * s**2 - 1920 * s - 945) / 92160,
    )
    return 1 + sum(term / freedom**power for power, term in enumerate(terms, 1))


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
