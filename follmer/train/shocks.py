"""Learning how strongly related rows move together, from their held-out normal scores.

It matches moments: the correlation is the one at which the mean product of two related rows' scores is as
observed, which is what decides the variance of their total. An outcome on a point mass or a grid only
gives a range of scores, and stands at that range's mean. Mehler's formula then undoes the attenuation.
"""

import math
from dataclasses import replace

import numpy as np

from follmer.engine.conditioner import Conditioned
from follmer.engine.laws import RowLaws
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.shocks import ALONE, period_numbers
from follmer.kernels.law_spec import Curve
from follmer.statistics import normal
from follmer.statistics.probabilities import law_limits
from follmer.tables.training import TrainingSet
from follmer.train.forecasting import refit
from follmer.train.policy import SHOCKS
from follmer.train.regularisation import Stage
from follmer.train.settings import Settings
from follmer.train.stages import Learnt

Limits = tuple[np.ndarray, np.ndarray]  # P(Y < y) and P(Y ≤ y) at the outcomes: each (rows,)
_PURPOSE = 23


def with_shocks(
    model: Model, learnt: Learnt, data: TrainingSet, stage: Stage | None, settings: Settings
) -> Model:
    """The model with a correlation for its groups and for its periods, where the table has those.

    `stage` is how the location network was trained.
    """
    if data.groups is None and data.times is None:
        return model
    nothing = np.full(len(data.targets), ALONE)
    groups = _codes(nothing if data.groups is None else data.groups)
    periods = _codes(nothing if data.times is None else period_numbers(data.encoder, data.times))
    weights = np.ones(len(groups)) if data.weights is None else data.weights / data.weights.mean()
    fresh = learnt.held_out
    counted = weights
    # Folds split a period's rows, unless they are all of one group.
    if stage is not None and _both(groups, periods).max() > periods.max():
        fresh, scored = _in_new_periods(learnt, periods, stage, settings)
        counted = weights * scored

    def limits(rows: Conditioned, target: int) -> Limits:
        laws = RowLaws(model, Options(), rows).marginal(target, Curve.identity(1, 1))
        low, high = law_limits(laws, data.targets[:, target], settings.threads)
        return low[0], high[0]

    found = np.transpose(
        [
            correlations(
                limits(learnt.held_out, target), weights, groups, periods, limits(fresh, target), counted
            )
            for target in range(model.targets)
        ]
    )
    return replace(
        model,
        group_correlation=None if data.groups is None else found[0].copy(),
        period_correlation=None if data.times is None else found[1].copy(),
    )


def correlations(
    held_out: Limits,
    weights: np.ndarray,
    groups: np.ndarray,
    periods: np.ndarray,
    fresh: Limits,
    fresh_weights: np.ndarray,
) -> tuple[float, float]:
    """The shares of a score's variance that come from its group and from its period.

    `fresh` is from networks that saw nothing of the row's period, wherever `fresh_weights` is not 0. Groups
    and periods are numbered from 0.
    """
    scores, series = _expected_scores(*held_out, weights)
    both = _both(groups, periods)
    # A period's shock is told from pairs in different groups, and a group's is what then remains.
    fresh_scores = _expected_scores(*fresh, fresh_weights)[0]
    period = _correlation(series, *_pairs(fresh_scores, fresh_weights, periods, both))
    count, product, error = _pairs(scores, weights, groups, np.arange(len(scores)))
    apart = _pairs(scores, weights, groups, both)[0]
    group = _correlation(series, count, product, error) - period * (1 - apart / count if count else 0)
    group = max(group, 0)
    return group, min(period, SHOCKS.most - group)


def _in_new_periods(
    learnt: Learnt, periods: np.ndarray, stage: Stage, settings: Settings
) -> tuple[Conditioned, np.ndarray]:
    """The held-out rows, some located by a network that never saw their period, and which those are.

    Random folds let a network learn each day's level from its date, which hides what a new day shares.
    """
    held_out, task = learnt.held_out, learnt.location
    assert task is not None
    parts = task.examples.generator(_PURPOSE).permutation(periods.max() + 1)[periods] % SHOCKS.left_out
    subsets = [np.flatnonzero(parts[learnt.located] != part) for part in range(SHOCKS.refits)]
    if not all(map(len, subsets)):
        return held_out, np.ones(len(periods), bool)
    outputs = held_out.outputs.copy()
    targets = len(held_out.response.names)
    shuffled = list(map(task.examples.generator(_PURPOSE).permutation, subsets))
    for part, network in enumerate(refit(task, stage, shuffled, settings)):
        rows = parts == part
        outputs[:, rows, :targets] = network(held_out.features[rows], settings.threads)[..., :targets]
    return replace(held_out, outputs=outputs), parts < SHOCKS.refits


def _both(groups: np.ndarray, periods: np.ndarray) -> np.ndarray:
    return _codes(groups * (periods.max() + 1) + periods)


def _codes(numbers: np.ndarray) -> np.ndarray:
    """Numbered from 0, with a number of its own for each row that is alone."""
    alone = numbers == ALONE
    codes = np.unique(numbers, return_inverse=True)[1]
    return np.unique(np.where(alone, len(codes) + np.arange(len(codes)), codes), return_inverse=True)[1]


def _expected_scores(low: np.ndarray, high: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean score given its outcome, and the series in ρ for the mean product of two of those."""

    middle = normal.quantile(np.clip((low + high) / 2, SHOCKS.extreme, 1 - SHOCKS.extreme))
    wide = high - low > SHOCKS.extreme
    ends = normal.quantile(np.clip([low[wide], high[wide]], 1e-15, 1 - 1e-15))
    densities = np.exp(normal.log_density(ends)) / (high - low)[wide]
    scores = middle
    series = [0.0]
    for order in range(1, SHOCKS.terms + 1):
        # The mean of a Hermite polynomial over a range of scores follows from the one below, at its ends.
        means = _hermite(order, middle)
        means[wide] = -np.diff(_hermite(order - 1, ends) * densities, axis=0)[0]
        if order == 1:
            scores = means
        elif order == 2:  # held-out scores spread a little more or less than they should
            variance = max(1 + np.average(means, weights=weights), SHOCKS.extreme)
        series.append(np.average(scores * means, weights=weights) ** 2 / math.factorial(order))
    return scores, np.array(series) / variance


def _hermite(order: int, points: np.ndarray) -> np.ndarray:
    return np.polynomial.hermite_e.hermeval(points, [0] * order + [1])


def _pairs(
    scores: np.ndarray, weights: np.ndarray, together: np.ndarray, excluded: np.ndarray
) -> tuple[float, float, float]:
    """Over pairs that share `together` but not the finer `excluded`: their weight, the sum of their products,
    and that sum's standard error if they are independent. Each row counts alike, whatever its group's size.
    """
    weights = weights / np.sqrt(np.bincount(together)[together])

    def crossed(values: np.ndarray) -> float:
        return float(
            np.square(np.bincount(together, values)).sum() - np.square(np.bincount(excluded, values)).sum()
        )

    if together.max() == excluded.max():
        return 0.0, 0.0, 0.0
    variance = np.average(scores**2, weights=weights)
    return crossed(weights), crossed(weights * scores), variance * math.sqrt(2 * max(crossed(weights**2), 0))


def _correlation(series: np.ndarray, count: float, product: float, error: float) -> float:
    if count <= 0 or product <= SHOCKS.evidence * error:
        return 0.0
    tried = np.linspace(0, SHOCKS.most, 1000)
    return float(np.interp(product / count, np.polynomial.polynomial.polyval(tried, series), tried))
