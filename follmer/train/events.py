"""The chances of point masses: events, each that a row passes one mass by. See `Conditioner`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from follmer.engine.conditioner import exposures, gain_of, softplus
from follmer.kernels.law_spec import Support
from follmer.kernels.training_spec import Loss
from follmer.train.crossfit import Task
from follmer.train.examples import Examples
from follmer.train.policy import CONDITIONER

_NEWTON_STEPS = 30


def event_task(examples: Examples, supports: Sequence[Support], y: np.ndarray, exposure: int | None) -> Task:
    """`y` is (1, rows, targets). A row that stopped at an earlier mass has no exposure to a later one.

    A few ties teach a network little. So it also learns whether one target passes some of its quantiles,
    which tells it where each row lies, and those outputs are then dropped.
    """
    passed = []
    exposed = []
    for target, support in enumerate(supports):
        left = np.ones(y.shape[:2])
        for place, mass in enumerate(support.masses):
            exposed.append(left * _exposure(examples.features, exposure, place))
            passed.append(left := left * (y[..., target] != mass))
    masses = len(passed)
    if len(supports) == 1 and exposure is None:
        for level in CONDITIONER.auxiliary_levels:
            passed.append(y[..., 0] > np.quantile(y, level, method="lower"))
            # One that only repeats a mass's event would count it twice.
            share = min(passed[-1].mean(), 1 - passed[-1].mean())
            exposed.append(np.full(y.shape[:2], share > min(level, 1 - level) / 2))
            passed[-1] &= exposed[-1]
    targets, widths = (np.stack(parts, axis=2).astype(np.float32) for parts in (passed, exposed))
    examples = replace(examples, targets=targets, widths=widths)
    shares = targets[0].mean(axis=0, dtype=np.float64).clip(0.01, 0.99)
    base = _log_odds(shares, 1 - shares)
    base[:masses] = balancing_bias(examples, supports, y[0], np.zeros((y.shape[1], masses)), exposure)
    return Task(examples, Loss.EVENT, base, exposure, kept_outputs=masses)


def balancing_bias(
    examples: Examples,
    supports: Sequence[Support],
    y: np.ndarray,
    logits: np.ndarray,
    exposure: int | None,
    leaks: np.ndarray | None = None,
) -> np.ndarray:
    """What to add to the logits, (rows, masses), for each mass to get its share of `y`, (rows, targets).

    `leaks` is the share of all draws that the body, rounded to its grid, puts on each mass already.
    """
    weights = examples.weights / examples.weights.sum(dtype=np.float64)
    bias: list[float] = []
    for target, support in enumerate(supports):
        left = weights
        for place, mass in enumerate(support.masses):
            own = logits[:, len(bias)].astype(np.float64)
            scale = _exposure(examples.features, exposure, place)
            share = weights[y[:, target] == mass].sum()
            share = max(share - (0 if leaks is None else leaks[len(bias)]), share / 4)
            # Half a row either way keeps an event that was never, or always, seen from being impossible.
            margin = min(0.5 / len(y), left.sum() / 4)
            bias.append(_solve(own, scale, left, float(np.clip(share, margin, left.sum() - margin))))
            left = left * -np.expm1(-scale * softplus(own + bias[-1]))
    return np.array(bias)


def gains(
    supports: Sequence[Support], logits: np.ndarray, features: np.ndarray, exposure: int | None
) -> np.ndarray:
    """(1, rows, targets), from logits with their bias, (1, rows, masses)."""
    found = np.ones((*logits.shape[:2], len(supports)))
    first = 0
    for target, support in enumerate(supports):
        if exposure is not None and len(support.masses):
            rate = softplus(logits[..., first].astype(np.float64)) * exposures(features, exposure)
            found[..., target] = gain_of(rate)
        first += len(support.masses)
    return found


def _exposure(features: np.ndarray, exposure: int | None, place: int) -> np.ndarray:
    return np.ones(len(features)) if place or exposure is None else exposures(features, exposure)


def _solve(logits: np.ndarray, scale: np.ndarray, weights: np.ndarray, share: float) -> float:
    """The bias at which the weighted chances of no event add up to `share`: Newton's method, on log odds."""
    total = weights.sum()
    bias = 0.0
    for _ in range(_NEWTON_STEPS):
        rates = softplus(logits + bias)
        none = weights * np.exp(-scale * rates)
        stays = none.sum() + 1e-300
        passes = weights @ -np.expm1(-scale * rates) + 1e-300
        slope = none @ (scale * -np.expm1(-rates)) * total / (stays * passes) + 1e-300
        step = float(np.clip((_log_odds(stays, passes) - _log_odds(share, total - share)) / slope, -2, 2))
        bias += step
        if abs(step) < 1e-5:
            break
    return bias


def _log_odds(inside: Any, outside: Any) -> Any:
    return np.log(inside) - np.log(outside)
