"""The response of a fit: its targets' supports and units, and the training rows in those units."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from follmer.engine.limits import MAX_TARGETS, whole_number
from follmer.engine.response import Response, grid_places, unlinked
from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.law_spec import Support
from follmer.phrases import counted, named_rows
from follmer.tables.training import TrainingSet
from follmer.train.examples import Examples
from follmer.train.policy import SUPPORT
from follmer.train.settings import Settings
from follmer.train.support import candidate_supports, robust_spread, without_isolated

_SHORT = 0.25  # of the way from a bound to the nearest value inside it


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Responses at the training rows. Arrays are (datasets, rows, targets)."""

    y: np.ndarray
    gain: np.ndarray  # see `Conditioner`

    def take(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(self.y[:, rows], self.gain[:, rows])


def without_slips(data: TrainingSet) -> TrainingSet:
    """Less the few rows whose target is orders of magnitude beyond all others, and would drown them."""
    kept = np.all([without_isolated(y) for y in data.targets.T], axis=0)
    if kept.all():
        return data
    worst = data.targets[~kept].flat[np.abs(data.targets[~kept]).argmax()]
    message = (
        f"Left out {counted(int((~kept).sum()), 'row')} whose target, such as {worst:g}, lies over "
        f"{SUPPORT.isolation:,.0f} times further out than all the others."
    )
    warnings.warn(message, FollmerWarning, stacklevel=2)
    return replace(
        data,
        features=data.features[kept],
        targets=data.targets[kept],
        times=None if data.times is None else data.times[kept],
        weights=None if data.weights is None else data.weights[kept],
        groups=None if data.groups is None else np.unique(data.groups[kept], return_inverse=True)[1],
    )


def learn_supports(data: TrainingSet, settings: Settings) -> list[list[Support]]:
    """Each target's candidates. See `candidate_supports`."""
    whole_number("the number of targets", len(data.target_names), 1, MAX_TARGETS)
    declared = _declared_bounds(settings.bounds, data.target_names)
    exposed = data.encoder.exposure is not None
    return [
        candidate_supports(
            y, None if limits is None else _checked_bounds(limits, y, name), settings.discrete, exposed
        )
        for y, name, limits in zip(data.targets.T, data.target_names, declared, strict=True)
    ]


def in_body(supports: Sequence[Support], y: np.ndarray) -> np.ndarray:
    """Flags for the values of `y`, (..., targets), that are no point mass."""
    return np.stack([~np.isin(y[..., at], support.masses) for at, support in enumerate(supports)], axis=-1)


def response_of(
    names: tuple[str, ...], flat: bool, supports: Sequence[Support], outcomes: Outcomes, weights: np.ndarray
) -> Response:
    """With units that put the latent values of the first data set near a standard normal's."""
    offset, unit = np.zeros((2, len(supports)))
    for target, (support, body) in enumerate(zip(supports, in_body(supports, outcomes.y[0]).T, strict=True)):
        if support.least == support.greatest:
            offset[target] = support.least
            continue
        start, end = _cells(support, outcomes.y[0, body, target], outcomes.gain[0, body, target])
        middles = (start + end) / 2
        offset[target] = np.quantile(middles, 0.5, weights=weights[body], method="inverted_cdf")
        unit[target] = robust_spread(middles, weights[body]) or max(support.softness, 1.0)
    return Response(names, flat, offset, unit, tuple(supports))


def latent_examples(examples: Examples, response: Response, outcomes: Outcomes) -> Examples:
    """Each value's latent cell, as a middle and width in the networks' units. A point mass has width −1.

    Training draws uniformly from the cell, which is the rounding's randomised inverse.
    """
    middles, widths = np.zeros((2, *outcomes.y.shape), np.float32)
    body = in_body(response.supports, outcomes.y)
    for target, (support, unit) in enumerate(zip(response.supports, response.unit, strict=True)):
        own = body[..., target]
        # A constant's draws ignore the networks, which are given plain noise to learn instead.
        widths[..., target] = np.where(own, 1, -1)
        if unit and own.any():
            start, end = _cells(support, outcomes.y[..., target][own], outcomes.gain[..., target][own])
            middles[..., target][own] = (((start + end) / 2 - response.offset[target]) / unit).clip(
                -1e30, 1e30
            )
            widths[..., target][own] = ((end - start) / unit).clip(0, 1e30)
    return replace(examples, targets=middles, widths=widths)


def _cells(support: Support, y: np.ndarray, gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    y = grid_places(support, y)[0] if len(support.values) else y
    half = support.step / support.divisor / 2
    if not support.softness:
        return (y - half) / gain, (y + half) / gain
    # A bound is infinitely far off. A value on one, or a cell that reaches one, stops short of it.
    inside = (y / gain)[(y / gain > support.floor) & (y / gain < support.ceiling)]
    low = support.floor + _SHORT * (inside.min() - support.floor) if support.floor > -np.inf else -np.inf
    high = support.ceiling - _SHORT * (support.ceiling - inside.max()) if support.ceiling < np.inf else np.inf
    low, high = (
        max(low, np.nextafter(support.floor, np.inf)),
        min(high, np.nextafter(support.ceiling, -np.inf)),
    )
    start, end = (((y + side * half) / gain).clip(low, high) for side in (-1, 1))
    return unlinked(support, start), unlinked(support, end)


def _declared_bounds(bounds: Any, names: tuple[str, ...]) -> list[Any]:
    """For each target, a pair, or `None` where its bounds are to be learnt."""
    if isinstance(bounds, str) and bounds == "auto":
        return [None] * len(names)
    if not isinstance(bounds, Mapping):
        return [(None, None) if bounds is None else bounds] * len(names)
    places: dict[Any, int] = {
        key: place for place, name in enumerate(names) for key in (place, name.casefold())
    }
    declared: list[Any] = [None] * len(names)
    for key, limits in bounds.items():
        place = places.get(key.strip().casefold() if isinstance(key, str) else key)
        if place is None:
            raise FollmerError(
                f"bounds name {key!r}, which is not a target; the targets are {', '.join(names)}"
            )
        declared[place] = (None, None) if limits is None else limits
    return declared


def _checked_bounds(limits: Any, y: np.ndarray, name: str) -> tuple[float, float]:
    try:
        low, high = limits
        lower, upper = -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except (TypeError, ValueError):
        raise FollmerError(f'bounds must be "auto", None or a pair (lower, upper), not {limits!r}') from None
    if not lower < upper:
        raise FollmerError(
            f"the lower bound of {name!r}, {lower:g}, must lie below its upper bound, {upper:g}"
        )
    if len(outside := np.flatnonzero((y < lower) | (y > upper))):
        raise FollmerError(
            f"the target {name!r} lies outside its bounds [{lower:g}, {upper:g}] in {named_rows(outside)} "
            f"of those used, where the first value is {y[outside[0]]:g}"
        )
    return lower, upper
