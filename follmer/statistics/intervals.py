"""Prediction intervals: from quantiles, by the Föllmer paper's Student-t rule, or split conformal.

Each is (replicates, rows, 2, targets). With several targets, each interval covers its own target.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from follmer.engine.laws import rows_per_chunk
from follmer.engine.limits import draw_count, one_of
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.response import inwards
from follmer.engine.sampling import DEFAULTS, moments
from follmer.errors import FollmerError
from follmer.statistics import normal
from follmer.statistics.chance import effective_rows
from follmer.statistics.summaries import checked_levels, quantiles

METHODS = ("auto", "quantile", "student-t", "conformal")
PAPER_DRAWS = 200

# Conformal intervals come from one nested family. The member of size s runs from the quantile at Φ(−s) to
# that at Φ(s), in straight lines between these knots. Past the last it widens at its average rate, so it
# reaches any outcome, however wrong the model.
_KNOTS = np.linspace(0, 3, 49)
_EXPORTED_LEVELS = [*(step / 200 for step in range(1, 200)), 0.998, 0.999]


def interval(
    model: Model,
    features: np.ndarray,
    level: float,
    method: str = "auto",
    options: Options = DEFAULTS,
    *,
    draws: int = PAPER_DRAWS,
    seed: int = 0,
    first_row: int = 0,
) -> np.ndarray:
    """`auto` is conformal for a calibrated model, and otherwise quantile. Only `student-t` takes draws."""
    level = one_level(level)
    one_of("interval method", method, METHODS)
    if method == "student-t":
        return _student_t(model, features, level, options, draws, seed, first_row)
    if method == "conformal" or (method == "auto" and model.conformal_scores is not None):
        return _conformal(model, features, level, options)
    return quantiles(model, features, [(1 - level) / 2, (1 + level) / 2], options)


def calibrate(
    model: Model,
    features: np.ndarray,
    y: np.ndarray,
    options: Options = DEFAULTS,
    weights: np.ndarray | None = None,
) -> Model:
    """The model with a score for each held-out row: the size of the first interval that holds its `y`."""
    if model.kind == "bootstrap":
        raise FollmerError("calibration needs a single fit, and this model is a bootstrap")
    known = ~np.isnan(y).any(axis=1)
    if weights is not None:
        weights = weights / weights.max()
        known &= weights > 0
    if not known.any():
        raise FollmerError("no row has a value for every target, so there is nothing to calibrate on")
    features = features[known]
    y = y[known]
    scores = np.empty(y.shape)
    size = rows_per_chunk(model, 4 * len(_KNOTS))
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        lows, highs = _ends(model, features[rows], _KNOTS, options)[:, 0]
        rate = _outer_rate(model, lows[:, -1], highs[:, -1])
        scores[rows] = np.maximum(_first_reach(highs, y[rows], rate), _first_reach(-lows, -y[rows], rate))
    order = np.argsort(scores, axis=0)
    return replace(
        model,
        conformal_scores=np.take_along_axis(scores, order, axis=0),
        conformal_weights=None if weights is None else weights[known][order],
    )


def conformal_supports(model: Model, level: float) -> bool:
    scores = model.conformal_scores
    return scores is not None and bool((_ranks(model, scores, level) <= len(scores)).all())


def conformal_size(model: Model, level: float) -> np.ndarray:
    """Each target's score at this level, which the calibration must support."""
    scores = model.conformal_scores
    assert scores is not None
    return np.sort(scores, axis=0)[_ranks(model, scores, level) - 1, np.arange(model.targets)]


def calibration_table(model: Model) -> dict[str, Any] | None:
    """What an exported graph needs to give conformal intervals, as JSON values. None without calibration."""
    if model.conformal_scores is None:
        return None
    response = model.response
    levels = [level for level in _EXPORTED_LEVELS if conformal_supports(model, level)]
    return {
        "levels": levels,
        "scores": [conformal_size(model, level).clip(0).tolist() for level in levels],
        "last_knot": _KNOTS[-1],
        "unit": np.where(response.unit > 0, response.unit, 1).tolist(),
        "lower": np.nan_to_num(response.lower).tolist(),
        "upper": np.nan_to_num(response.upper).tolist(),
    }


def _ranks(model: Model, scores: np.ndarray, level: float) -> np.ndarray:
    """By target. Weights are as in Tibshirani et al. (2019). A new row's own is not known, so it is taken as
    the mean weight of a row drawn from the weighted population."""
    if (weights := model.conformal_weights) is None:
        return np.full(model.targets, conformal_rank(len(scores), level))
    total = weights.sum(axis=0)
    wanted = level * (total + np.square(weights).sum(axis=0) / total)
    return 1 + (np.cumsum(weights, axis=0) < wanted - 1e-9).sum(axis=0)


def one_level(level: Any) -> float:
    levels = checked_levels(level)
    if len(levels) != 1:
        raise FollmerError(f"an interval takes one level, such as 0.9, not {level!r}")
    return float(levels[0])


def _student_t(
    model: Model, features: np.ndarray, level: float, options: Options, draws: int, seed: int, first_row: int
) -> np.ndarray:
    """Föllmer paper, section 5.3: mean ± t·s·√(1 + 1/N), here also held within the target's bounds."""
    from scipy.special import stdtrit

    draws = draw_count(draws, 2)
    found = moments(model, features, draws, seed, options, first_row=first_row)
    half = stdtrit(draws - 1, (1 + level) / 2) * np.sqrt(found[..., 1] * (draws + 1) / (draws - 1))
    ends = np.stack([found[..., 0] - half, found[..., 0] + half], axis=2)
    return ends.clip(model.response.lower, model.response.upper)


def conformal_rank(rows: int, level: float) -> int:
    return max(1, math.ceil((rows + 1) * level - 1e-9))  # 10 · 0.9 must not round up to 10


def order_statistic(values: np.ndarray, level: float) -> np.ndarray:
    rank = conformal_rank(len(values), level) - 1
    return np.partition(values, rank, axis=0)[rank]


def _conformal(model: Model, features: np.ndarray, level: float, options: Options) -> np.ndarray:
    scores, response = model.conformal_scores, model.response
    if scores is None:
        raise FollmerError("a conformal interval needs a model that was calibrated on held-out rows")
    if not conformal_supports(model, level):
        weights = model.conformal_weights
        worth = "" if weights is None else f", worth {effective_rows(weights[:, 0]):,.0f} under their weights"
        raise FollmerError(
            f"a conformal interval at {level:g} needs {math.ceil(level / (1 - level) - 1e-9):,} calibration "
            f"rows, and the model has {len(scores):,}{worth}; calibrate on more, or use the quantile method"
        )
    # The slack keeps an outcome whose score ties with this one inside, whatever the rounding.
    size = conformal_size(model, level).clip(0) * (1 + 1e-9) + 1e-9
    before = np.minimum(np.searchsorted(_KNOTS, size) - 1, len(_KNOTS) - 2)
    used, where = np.unique([before, before + 1], return_inverse=True)
    ends = _ends(model, features, _KNOTS[used], options)
    targets = np.arange(model.targets)
    inner, outer = (ends[..., knot, targets] for knot in where.reshape(2, -1))
    low, high = inner + (np.minimum(size, _KNOTS[-1]) - _KNOTS[before]) / _KNOTS[1] * (outer - inner)
    beyond = np.maximum(size - _KNOTS[-1], 0) * _outer_rate(model, *outer)
    low, high = low - beyond, high + beyond
    for target, support in enumerate(response.supports):
        low[..., target], high[..., target] = inwards(support, low[..., target], high[..., target])
    return np.stack([low, high], axis=2).clip(response.lower, response.upper) + 0.0  # no −0


def _ends(model: Model, features: np.ndarray, sizes: np.ndarray, options: Options) -> np.ndarray:
    """The lower, then the upper ends of the family's members: (2, replicates, rows, sizes, targets)."""
    found = quantiles(model, features, normal.cdf(np.concatenate([-sizes, sizes])), options)
    return np.stack(np.split(found, 2, axis=2))


def _outer_rate(model: Model, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """How fast an end moves past the last knot. A row whose law is one point borrows the target's spread."""
    unit = model.response.unit
    return np.where(high > low, (high - low) / (2 * _KNOTS[-1]), np.where(unit > 0, unit, 1))


def _first_reach(ends: np.ndarray, y: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """The least size at which a rising end, (rows, knots, targets), reaches `y`. 0 if it starts there."""
    short = (ends < y[:, None]).sum(axis=1)
    before = (short - 1).clip(0)
    inner, outer = (
        np.take_along_axis(ends, knot[:, None], axis=1)[:, 0]
        for knot in (before, np.minimum(before + 1, len(_KNOTS) - 1))
    )
    slope = np.where(outer > inner, (outer - inner) / _KNOTS[1], rate)
    return np.where(short > 0, _KNOTS[before] + (y - inner) / slope, 0)
