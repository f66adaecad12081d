"""The pooled residual curve: a smooth map from a normal score to the residual, ending in fitted tails.

Beyond a score `z₀`, the curve's slope is `b·exp(γ·(z² − z₀²)/2)`. The shape γ is the extreme-value index of a
generalised Pareto tail, but 0 gives exactly a Gaussian's. It is estimated by exponential regression on the
spacings of the order statistics (Beirlant and others, 1999), and shrunk towards 0.
"""

from dataclasses import dataclass

import numpy as np

from follmer.kernels.law_spec import Curve
from follmer.statistics import normal
from follmer.train.policy import TAILS
from follmer.train.support import without_isolated

SCORES = np.linspace(-TAILS.reach, TAILS.reach, TAILS.knots)
_SHAPES = np.linspace(*TAILS.shapes, 31)
_LEAST_STEP = 1e-6  # float32 still tells the knots apart


@dataclass(frozen=True)
class Tail:
    """An upper tail. A lower one is that of the negated residuals."""

    start: float  # z₀
    shape: float
    slope: float

    def rise(self, scores: np.ndarray) -> np.ndarray:
        """From z₀ to each of these rising scores; 0 for those under it."""
        beyond = np.maximum(scores, self.start)
        middles = (beyond[1:] + beyond[:-1]) / 2
        slopes = self.slope * np.exp(self.shape * (middles**2 - self.start**2) / 2)
        return np.concatenate([[0], (slopes * np.diff(beyond)).cumsum()])


@dataclass(frozen=True, eq=False)
class ResidualLaw:
    values: np.ndarray  # at SCORES, float32
    lower: Tail
    upper: Tail

    @property
    def curve(self) -> Curve:
        return Curve(self.values, TAILS.reach)

    def described(self) -> dict[str, dict[str, float]]:
        """Each tail's shape, and the level within the body at which it takes over."""
        return {
            "lower": {"shape": round(self.lower.shape, 3), "level": float(normal.cdf(-self.lower.start))},
            "upper": {"shape": round(self.upper.shape, 3), "level": float(normal.cdf(self.upper.start))},
        }


GAUSSIAN = ResidualLaw(SCORES.astype(np.float32), Tail(0.0, 0.0, 1.0), Tail(0.0, 0.0, 1.0))


def fit_residual_law(
    guess: np.ndarray, low: np.ndarray, high: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> ResidualLaw:
    """Each residual is known to lie in [low, high], and `guess` is a point of that."""
    law = _fit(guess, weights)
    rounded = np.flatnonzero(high - low > 0.05)
    for _ in range(TAILS.imputations if len(rounded) else 0):
        start, end = (normal.cdf(law.curve.inverse(side[rounded].clip(-1e30, 1e30))) for side in (low, high))
        drawn = law.curve(
            normal.quantile((start + rng.random(len(rounded)) * (end - start)).clip(1e-9, 1 - 1e-9))
        )
        guess = guess.copy()
        guess[rounded] = drawn.clip(low[rounded], high[rounded])
        law = _fit(guess, weights)
    return law


def rising(values: np.ndarray) -> np.ndarray:
    """The same curve in float32, with every step upwards and its middle where it was."""
    steps = np.maximum(np.diff(values), _LEAST_STEP * (1 + np.abs(values[1:])))
    middle = len(values) // 2
    # Summed from the middle outwards, so that a huge far tail does not cost the body its digits.
    left, right = steps[:middle][::-1].cumsum()[::-1], steps[middle:].cumsum()
    return (values[middle] + np.concatenate([-left, [0], right])).astype(np.float32)


def _fit(residuals: np.ndarray, weights: np.ndarray) -> ResidualLaw:
    kept = without_isolated(residuals)
    order = np.argsort(residuals[kept])
    residuals = residuals[kept][order]
    weights = weights[kept][order].astype(np.float64)
    rows = weights.sum() ** 2 / (weights**2).sum()
    levels = (weights.cumsum() - weights / 2) / weights.sum()
    scores = normal.quantile(levels.clip(1e-9, 1 - 1e-9))
    centre = np.average(residuals, weights=weights)
    spread = np.sqrt(np.average((residuals - centre) ** 2, weights=weights) * rows / max(rows - 1, 1))
    line = centre + (spread or 1.0) * SCORES
    if rows < 10 or not spread:
        return ResidualLaw(rising(line), GAUSSIAN.lower, GAUSSIAN.upper)

    lower, upper = _tail(-residuals[::-1], -scores[::-1], rows), _tail(residuals, scores, rows)
    rough = np.interp(SCORES.clip(-lower.start, upper.start), scores, residuals)
    rough += upper.rise(SCORES) - lower.rise(SCORES)[::-1]
    # On a scale where skewed and heavy laws are nearly straight, smoothing hardly biases them.
    middle = np.interp(0, scores, residuals)
    width = max(np.ptp(np.interp([-1, 1], scores, residuals)), 1e-6)
    straight = np.arcsinh((rough - middle) / width)
    window = np.exp(normal.log_density(SCORES[np.abs(SCORES) <= 4 * TAILS.bandwidth] / TAILS.bandwidth))
    smooth = np.convolve(np.pad(straight, len(window) // 2, "edge"), window / window.sum(), "valid")
    outer = np.maximum(SCORES - upper.start, -lower.start - SCORES) / TAILS.bandwidth
    values = middle + width * np.sinh(smooth + (straight - smooth) * (outer + 0.5).clip(0, 1))
    trust = rows**2 / (rows**2 + TAILS.gaussian_rows**2)
    # The line takes its slope from the body, or a few outliers would set it.
    line = middle + min(spread, width) * SCORES
    return ResidualLaw(rising(line + trust * (values - line)), lower, upper)


def _tail(residuals: np.ndarray, scores: np.ndarray, rows: float) -> Tail:
    beyond = min(TAILS.rows, rows / 5)
    start = -float(normal.quantile(beyond / rows))
    used = scores[1:] > -normal.quantile(min(rows / 3, max(beyond, TAILS.shape_rows * rows**0.5)) / rows)
    middles = ((scores[1:] + scores[:-1]) / 2)[used]
    gaps = np.diff(scores)[used]
    slopes = np.diff(residuals)[used] / np.maximum(gaps, 1e-12)
    # Each slope is its expectation times a standard exponential. For each shape, find the best scale.
    growth = _SHAPES[:, None] * (middles**2 - start**2) / 2
    flattened = slopes * np.exp(-growth)
    scales = _scale(flattened)
    ratios = flattened / scales[:, None]
    misfit = np.minimum(ratios, TAILS.huber) + TAILS.huber * np.log(np.maximum(ratios / TAILS.huber, 1))
    cost = (misfit + growth + np.log(scales)[:, None]).sum(axis=1) + np.abs(_SHAPES) / TAILS.prior
    shape = float(np.average(_SHAPES, weights=np.exp(cost.min() - cost)))

    flattened = slopes * np.exp(-shape * (middles**2 - start**2) / 2)
    own = flattened[middles > start]
    broad = _scale(flattened)
    # The outermost rows speak for the scale only as far as they differ from the others by more than chance.
    contrast = np.log(_scale(own) / broad) if len(own) else 0.0
    return Tail(float(start), shape, float(broad * np.exp(contrast**3 / (contrast**2 + 4 / beyond))))


def _scale(slopes: np.ndarray) -> np.ndarray:
    """The Huber mean of exponential variables, along the last axis."""
    scale = slopes.mean(axis=-1) + 1e-9
    for _ in range(12):
        scale = np.minimum(slopes, TAILS.huber * scale[..., None]).mean(axis=-1) + 1e-9
    return scale
