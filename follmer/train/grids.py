"""Finding the regular grid that a target's values lie on."""

from dataclasses import dataclass

import numpy as np

from follmer.train.policy import SUPPORT

_DIVISORS = tuple(10.0**digits for digits in range(13))  # decimals first, then common fractions
_FRACTIONS = (3.0, 6.0, 7.0, 9.0, 12.0, 24.0, 60.0, 255.0)
_EXACT = 2.0**52


@dataclass(frozen=True)
class Grid:
    """The values `(k·step + origin)/divisor`, for whole `k`."""

    step: float
    origin: float
    divisor: float
    counted: bool  # see `Support`


def find_grid(values: np.ndarray, counts: np.ndarray, spread: float) -> Grid | None:
    """`values` are distinct and rising, and there are at least two."""
    # Values that passed through float32 lie only that near their grid.
    rounding = 1.2e-7 if (values == values.astype(np.float32)).all() else 1e-14
    for divisor in sorted((*_DIVISORS, *_FRACTIONS)):
        scaled = values * divisor
        slack = rounding * np.abs(scaled) * (divisor > 1)
        if np.abs(scaled).max() > _EXACT or slack.max() > 0.01:
            break
        if (np.abs(scaled - np.round(scaled)) <= slack).all():
            return _coarsest(np.round(scaled).astype(np.int64), divisor, counts, spread)
    return _any_step(values, spread, rounding)


def _coarsest(numbers: np.ndarray, divisor: float, counts: np.ndarray, spread: float) -> Grid | None:
    step = int(np.gcd.reduce(np.diff(numbers)))
    # A few values share a factor by chance, unless they keep recurring.
    if float(step) ** -min(len(numbers) - 1, 30) > SUPPORT.chance and counts.mean() < SUPPORT.list_rows:
        step = 1
    decimal = step == 1 and divisor > 1
    if decimal and step / divisor < SUPPORT.finest_grid * spread:
        return None
    counted = not decimal or step / divisor >= SUPPORT.recording_step * spread
    return Grid(float(step), float(numbers[0] % step), divisor, counted)


def _any_step(values: np.ndarray, spread: float, rounding: float) -> Grid | None:
    """A step that no short decimal gives, as a change of units leaves."""
    gaps = np.diff(values)
    step = gaps.min()
    if len(values) < 4 or step < SUPPORT.finest_grid * spread:
        return None
    places = np.concatenate([[0], np.round(gaps / step).cumsum()])
    step = (values[-1] - values[0]) / places[-1]
    slack = min(4 * rounding * np.abs(values).max(), 1e-3 * step)
    on_grid = (np.abs(values[0] + places * step - values) <= slack).all()
    return Grid(float(step), float(values[0]), 1.0, True) if on_grid else None
