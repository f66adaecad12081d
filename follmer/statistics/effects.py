"""Averages of the conditional mean over given rows, and their differences, with confidence intervals.

The rows are taken as fixed. Estimates are debiased as `train/debiasing.py` describes.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from follmer.engine.debiasing import headroom
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError, FollmerWarning
from follmer.statistics.confidence import statistic, student_multiplier
from follmer.statistics.intervals import one_level
from follmer.tables.counterfactual import feature_name, listed_values, usual_values, with_values
from follmer.tables.notices import Notices

_REPLICATE_ROWS = 2048  # a replicate's departure from the fit is averaged over at most this many rows


@dataclass(frozen=True, eq=False)
class Estimate:
    """Each part has a last axis of targets, except for a model fitted on a 1-D `y`."""

    estimate: Any
    standard_error: Any
    lower: Any
    upper: Any


@dataclass(frozen=True, eq=False)
class PartialDependence(Estimate):
    """An `Estimate` with a first axis for the values that `column` was set to."""

    column: str
    values: np.ndarray


def average(
    model: Model, features: np.ndarray, weights: np.ndarray | None, level: float, options: Options
) -> Estimate:
    """The weighted mean of the rows' conditional means. Each part is (targets,)."""
    level = _checked(model, level)
    return _bounded(model, _interval(model, _replicated(model, features, weights, options), level))


def effect(
    model: Model,
    treated: np.ndarray,
    control: np.ndarray,
    weights: tuple[np.ndarray | None, np.ndarray | None],
    level: float,
    options: Options,
) -> Estimate:
    """The average over `treated` less that over `control`. Each part is (targets,)."""
    level = _checked(model, level)
    first = _replicated(model, treated, weights[0], options)
    return _interval(model, first - _replicated(model, control, weights[1], options), level)


def partial_dependence(
    model: Model,
    data: Any,
    column: Any,
    values: Any,
    weights: np.ndarray | None,
    level: float,
    options: Options,
) -> PartialDependence:
    """The average of the table `data`, with `column` set to each value. Each part is (values, targets)."""
    level = _checked(model, level)
    encoder = model.encoder
    name = feature_name(encoder, column)
    values = usual_values(encoder, data, name) if values is None else listed_values(values)
    notices = [Notices() for _ in values]
    curve = [
        _replicated(model, with_values(encoder, data, {name: value}, heard), weights, options)
        for value, heard in zip(values, notices, strict=True)
    ]
    for message in dict.fromkeys(message for heard in notices for message in heard.messages()):
        warnings.warn(message, FollmerWarning, stacklevel=3)
    found = _bounded(model, _interval(model, np.stack(curve, axis=1), level))
    return PartialDependence(**vars(found), column=name, values=values)


def _bounded(model: Model, found: Estimate) -> Estimate:
    bounds = model.response.lower, model.response.upper
    return replace(found, **{end: vars(found)[end].clip(*bounds) for end in ("estimate", "lower", "upper")})


def _checked(model: Model, level: float) -> float:
    level = one_level(level)
    if model.debiasing is None:
        warnings.warn(
            "this bootstrap, from an older version or the paper's procedure, cannot debias an average, so "
            "effects may be too small and intervals too narrow; fit it again with the default procedure",
            FollmerWarning,
            stacklevel=4,
        )
    return level


def _replicated(
    model: Model, features: np.ndarray, weights: np.ndarray | None, options: Options
) -> np.ndarray:
    """(replicates, targets): the estimate, then each replicate's error about its own truth.

    That truth is the fit before debiasing.
    """
    shares = np.ones(len(features)) if weights is None else weights
    if not len(features):
        raise FollmerError("there are no rows to average over")
    shares = shares / shares.sum()
    rows, sampled = _representatives(shares)
    means = statistic(model, features[rows], options=options)[0]
    values = sampled @ (means - means[0])
    fitted = (
        means[0] if len(rows) == len(features) else statistic(model.fitted(), features, None, options)[0][0]
    )
    values[0] = shares @ fitted
    if (debiasing := model.debiasing) is not None:
        sums = debiasing.basis.sums(features, shares[:, None] * headroom(model.response, fitted))
        values += (sums * debiasing.coefficients).sum(axis=1)
    return values


def _representatives(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their shares: a systematic sample, in a shuffled order that tables of one length share."""
    if len(shares) <= _REPLICATE_ROWS:
        return np.arange(len(shares)), shares
    order = np.random.default_rng(0).permutation(len(shares))
    places = np.searchsorted(shares[order].cumsum(), (np.arange(_REPLICATE_ROWS) + 0.5) / _REPLICATE_ROWS)
    rows, counts = np.unique(order[places], return_counts=True)
    return rows, counts / _REPLICATE_ROWS


def _interval(model: Model, values: np.ndarray, level: float) -> Estimate:
    """A Student-t interval on the replicates' root mean square error, which counts what bias is left."""
    estimate, errors = values[0], values[1:]
    standard_error = np.sqrt((errors**2).mean(axis=0))
    half = student_multiplier(model, level, len(errors)) * standard_error
    return Estimate(estimate, standard_error, estimate - half, estimate + half)
