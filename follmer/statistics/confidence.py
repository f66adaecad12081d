"""Confidence intervals from bootstrap replicates: where a row's true mean or quantile lies.

They are not prediction intervals, which say where a new response falls and never shrink to nothing.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from follmer.engine.debiasing import headroom
from follmer.engine.laws import is_stochastic, rows_per_chunk
from follmer.engine.limits import draw_count, one_of, require_memory
from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.engine.sampling import DEFAULTS, sample
from follmer.errors import FollmerError
from follmer.kernels.sampling_spec import noisy_steps
from follmer.statistics import summaries
from follmer.statistics.intervals import conformal_rank, one_level, order_statistic

METHODS = ("auto", "bias-aware", "symmetric", "percentile", "reflected", "band")
PAPER_DRAWS = 2000
_NOISE_VALUES = 1 << 22  # in one call's noise for the solver's steps


@dataclass(frozen=True, eq=False)
class Confidence:
    """Each array is (rows, targets)."""

    estimate: np.ndarray  # from the fit to the real data
    standard_error: np.ndarray  # the replicates' standard deviation
    lower: np.ndarray
    upper: np.ndarray
    # The part of the estimate's error that more draws would remove. 0 where it comes from the flow map.
    monte_carlo_error: np.ndarray


def chosen_method(method: str, paper: bool) -> str:
    one_of("interval method", method, METHODS)
    return method if method != "auto" else "reflected" if paper else "bias-aware"


def supported_level(level: float, method: str, replicates: int) -> float:
    """An interval's end is an order statistic of the replicates, so too few of them cannot give it."""
    level = one_level(level)
    reach = (1 + level) / 2 if method in ("percentile", "reflected") else level
    if conformal_rank(replicates, reach) > replicates:
        raise FollmerError(
            f"a {method} interval at {level:g} needs at least {math.ceil(reach / (1 - reach) - 1e-9):,} "
            f"replicates, not {replicates:,}"
        )
    return level


def student_multiplier(model: Model, level: float, replicates: float = math.inf) -> float:
    """Student's t for a standard error that rests on this many replicates, and on the table's groups."""
    from scipy.special import stdtrit

    groups = math.inf if model.debiasing is None else model.debiasing.groups
    return float(stdtrit(1 / (1 / replicates + 1 / max(groups - 1, 1) + 1e-9), (1 + level) / 2))


def statistic(
    model: Model,
    features: np.ndarray,
    quantile: float | None = None,
    options: Options = DEFAULTS,
    draws: int = PAPER_DRAWS,
    seed: int = 0,
    first_row: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Each replicate's mean or quantile, and its Monte Carlo error: both (replicates, rows, targets).

    Only a stochastic solver, as in the paper's procedure, takes `draws`.
    """
    if not is_stochastic(model, options):
        if quantile is None:
            values = summaries.mean(model, features, options)
        else:
            values = summaries.quantiles(model, features, one_level(quantile), options)[:, :, 0]
        return values, np.zeros_like(values)
    if quantile is None:
        return _antithetic_means(model, features, draw_count(draws), seed, options)
    # The levels one standard error either side of the quantile's bracket its Monte Carlo error.
    level = one_level(quantile)
    draws = draw_count(draws)
    levels = (level + np.array([-1, 0, 1]) * math.sqrt(level * (1 - level) / draws)).clip(0, 1)
    size = rows_per_chunk(model, draws)
    below, values, above = np.concatenate(
        [
            np.quantile(
                sample(model, features[at : at + size], draws, seed, options, first_row=first_row + at),
                levels,
                axis=2,
            )
            for at in range(0, max(len(features), 1), size)
        ],
        axis=2,
    )
    return values, (above - below) / 2


def _antithetic_means(
    model: Model, features: np.ndarray, draws: int, seed: int, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """Means of pairs of draws from opposite noise, which all rows and replicates share, and their errors.

    The paper takes as many draws as training rows. With fewer plain ones, the reflected interval would double
    the estimate's Monte Carlo error, and cover too little.
    """
    pairs = -(-draws // 2)
    steps = noisy_steps(table_for(model, options))
    require_memory(2 * pairs * (1 + steps) * model.targets)
    noise = np.random.default_rng(seed).standard_normal((1 + steps, 1, pairs, model.targets), np.float32)
    noise, size = np.concatenate([noise, -noise], axis=2), max(1, _NOISE_VALUES // (2 * noise.size))
    means, errors = np.empty((2, model.replicates, len(features), model.targets))
    for replicate in range(model.replicates):
        own = model.select(replicate)
        for start in range(0, len(features), size):
            rows = features[start : start + size]
            shared = np.broadcast_to(noise, (1 + steps, len(rows), *noise.shape[2:]))
            drawn = sample(own, rows, 2 * pairs, 0, options, noise=shared[0], step_noise=shared[1:])[0]
            paired = (drawn[:, :pairs] + drawn[:, pairs:]) / 2
            means[replicate, start : start + size] = paired.mean(axis=1)
            errors[replicate, start : start + size] = paired.std(axis=1) / math.sqrt(max(pairs - 1, 1))
    return means, errors


def confidence(
    model: Model,
    features: np.ndarray,
    level: float = 0.95,
    method: str = "auto",
    quantile: float | None = None,
    options: Options = DEFAULTS,
    draws: int = PAPER_DRAWS,
    seed: int = 0,
) -> Confidence:
    """Replicates are reduced a chunk of rows at a time. A band holds over all of a target's rows at once."""
    count = model.replicates - 1
    method = chosen_method(method, is_stochastic(model, options))
    level = supported_level(level, method, count)
    estimate, error, below, above, noise, bias = np.zeros((6, len(features), model.targets))
    peaks = np.zeros((count, model.targets))
    size = rows_per_chunk(model, 8)
    for start in range(0, len(features), size):
        rows = slice(start, start + size)
        values, monte_carlo = statistic(model, features[rows], quantile, options, draws, seed, start)
        departures = values[1:] - values[0]
        estimate[rows], error[rows], noise[rows] = values[0], departures.std(axis=0, ddof=1), monte_carlo[0]
        if method == "band" and quantile is None and model.debiasing is not None:
            # A band fails where the fit's bias is local. Replicates of the fit cannot show that, but its
            # residuals can, so the band is the debiased mean's, stretched to hold the estimate's too.
            corrections = model.debiasing.basis(features[rows]) @ model.debiasing.coefficients
            corrections *= headroom(model.response, values[0])
            bias[rows], departures = -corrections[0], departures + corrections[1:]
        below[rows], above[rows] = margins(departures, level, method)
        if method == "band":
            peaks = np.maximum(peaks, band_peaks(departures))
    factor: np.ndarray | float = order_statistic(peaks, level) if method == "band" else 1
    # Replicates take the groups' share of the variance as known, though few groups leave it uncertain.
    if model.debiasing is not None and math.isfinite(model.debiasing.groups):
        factor = factor * student_multiplier(model, level) / NormalDist().inv_cdf((1 + level) / 2)
    bounds = model.response.lower, model.response.upper
    lower = (estimate - factor * below - np.maximum(bias, 0)).clip(*bounds)
    upper = (estimate + factor * above - np.minimum(bias, 0)).clip(*bounds)
    return Confidence(estimate, error, lower, upper, noise)


def margins(departures: np.ndarray, level: float, method: str) -> tuple[np.ndarray, np.ndarray]:
    """How far the interval reaches below and above the estimate, from (replicates, ...) departures from it.

    A band's margins are still to be multiplied by a factor that all rows share.
    """
    if method in ("percentile", "reflected"):
        below, above = (order_statistic(side * departures, (1 + level) / 2) for side in (-1, 1))
        return (above, below) if method == "reflected" else (below, above)  # reflected is the paper's eq. 11
    if method == "symmetric":
        half = order_statistic(np.abs(departures), level)
    elif method == "bias-aware":
        # The fit is smoother than the truth, so replicates of it show less bias than it has itself.
        # Adding their bias in full, rather than in quadrature, makes up for that.
        bias = departures.mean(axis=0)
        half = np.abs(bias) + order_statistic(np.abs(departures - bias), level)
    else:
        half = np.abs(departures.mean(axis=0)) + departures.std(axis=0)  # the bias in full, likewise
    return half, half


def band_peaks(departures: np.ndarray) -> np.ndarray:
    """Each replicate's largest distance from their mean, over the others' root mean square distance."""
    squares = (departures - departures.mean(axis=0)) ** 2
    others = (squares.sum(axis=0) - squares) / (len(squares) - 1)
    # Where one replicate alone departs, as a whole number's quantile may, it is measured against them all.
    others = np.where(others > 1e-9 * squares, others, squares.mean(axis=0))
    return np.sqrt(np.divide(squares, others, out=np.zeros_like(squares), where=others > 0)).max(axis=1)
