"""Ranges of chance: where a statistic of independent rows falls, but for `alpha`, if the model is right."""

from bisect import bisect_left

import numpy as np

_TAIL_SHARE = 0.05  # of the simulated values, to fit each tail on
_HEAVIEST = 0.5  # the largest shape of those tails


def share_range(share: float, weights: np.ndarray, alpha: float) -> tuple[float, float]:
    """For the weighted share of rows with an event, whose probabilities average `share`.

    It is the binomial range, which unequal probabilities can only narrow (Hoeffding, 1956). Weighted rows
    count as fewer rows, by their third moment, so that one heavy row's event is not taken for several.
    """
    from scipy.special import bdtr, bdtrc

    rows = max(round(weights.sum() * np.square(weights).sum() / (weights**3).sum()), 1)
    low = bisect_left(range(rows), alpha / 2, key=lambda count: bdtr(count, rows, share))
    high = bisect_left(range(rows), -alpha / 2, key=lambda count: -bdtrc(count, rows, share))
    return low / rows, high / rows


def simulated_range(values: np.ndarray, alpha: float) -> tuple[float, float]:
    """For a statistic of which `values` are independent simulations, which may be far fewer than 1/alpha."""
    return -_upper_end(-values, alpha / 2), _upper_end(values, alpha / 2)


def _upper_end(values: np.ndarray, beyond: float) -> float:
    """A generalised Pareto tail, fitted by probability-weighted moments, and never lighter than exponential.

    The end is no lower than the simulations' own quantile, which matters where they tie.
    """
    count = max(round(_TAIL_SHARE * len(values)), 2)
    top = np.sort(values)[-count - 1 :]
    excess = top[1:] - top[0]
    if not excess.any():
        return float(top[0])
    weighted = np.mean(excess * np.linspace(1, 0, count))
    shape = np.clip(2 - excess.mean() / max(excess.mean() - 2 * weighted, 1e-300), 1e-3, _HEAVIEST)
    growth = ((count / len(values) / beyond) ** shape - 1) / shape
    fitted = top[0] + excess.mean() * (1 - shape) * growth
    fitted = min(fitted, 0) if top[-1] <= 0 else fitted  # a sum of amounts keeps its sign
    return float(max(fitted, np.quantile(values, 1 - beyond, method="higher")))


def effective_rows(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / np.square(weights).sum())
