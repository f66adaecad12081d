"""The response columns: their names, units and supports, and the way back from a value to its latent."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from follmer.kernels.law_spec import LINK_REACH, Support

Gain = np.ndarray | float


@dataclass(frozen=True, eq=False)
class Response:
    """Networks work on `(latent − offset) / unit`, and a `Support` turns the latent into a value."""

    names: tuple[str, ...]
    flat: bool  # fitted on a 1-D y, so results have no target axis
    offset: np.ndarray  # (targets,), float64
    unit: np.ndarray  # (targets,), float64; 0 where all but the point masses is one value
    supports: tuple[Support, ...]

    @cached_property
    def lower(self) -> np.ndarray:
        """(targets,): no draw is less."""
        return np.array([_ends(support).min() for support in self.supports])

    @cached_property
    def upper(self) -> np.ndarray:
        return np.array([_ends(support).max() for support in self.supports])

    @cached_property
    def discrete(self) -> np.ndarray:
        """(targets,), bool: whether draws tie, on a grid or on point masses."""
        return np.array([bool(support.step or len(point_masses(support))) for support in self.supports])

    @cached_property
    def mass_edges(self) -> tuple[np.ndarray, ...]:
        """The latent value at each target's point masses. With a gain, all lie outside the body."""
        return tuple(latent_interval(support, support.masses)[0] for support in self.supports)


def point_masses(support: Support) -> np.ndarray:
    return np.concatenate([support.masses, support.plateaus[:, 0]])


def _ends(support: Support) -> np.ndarray:
    body = support.values if len(support.values) else [support.least, support.greatest]
    return np.concatenate([body, support.masses])


def grid_places(support: Support, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the grid's first value at or over `y`, and of its last at or under it."""
    if len(support.values):
        gap = np.where(np.isnan(y), np.nan, 0.0)
        return support.values.searchsorted(y, "left") + gap, support.values.searchsorted(y, "right") - 1 + gap
    place = (y * support.divisor - support.origin) / support.step
    # A value that passed through float32 is still on its grid.
    slack = np.minimum(1e-9 + 1.2e-7 * np.abs(y) * support.divisor / support.step, 0.01)
    return np.ceil(place - slack), np.floor(place + slack)


def grid_values(support: Support, places: np.ndarray) -> np.ndarray:
    """The inverse of `grid_places`, but for a list, whose latent values are its places themselves."""
    return (places * support.step + support.origin) / support.divisor


def inwards(support: Support, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The narrowest interval that holds the same values of the grid and point masses as [low, high]."""
    if not support.step:
        return low, high
    places = grid_places(support, low)[0], grid_places(support, high)[1]
    if len(support.values):
        start, end = (support.values[place.clip(0, len(support.values) - 1).astype(int)] for place in places)
    else:
        start, end = (grid_values(support, place) for place in places)
    for mass in support.masses:
        held = (low <= mass) & (mass <= high)
        start = np.where(held, np.minimum(start, mass), start)
        end = np.where(held, np.maximum(end, mass), end)
    return start, end


def latent_interval(support: Support, y: np.ndarray, gain: Gain = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """The body is under `y` where its latent is under the first, and at most `y` up to the second.

    They coincide where the response is continuous. NaN passes through.
    """
    low = high = start = end = y
    if support.step:
        first, last = grid_places(support, y)
        low, high = grid_values(support, first), grid_values(support, last)
        start, end = grid_values(support, first - 0.5), grid_values(support, last + 0.5)
    for value, length in support.plateaus[::-1]:
        start = start + length * (start > value)
        end = end + length * (end >= value)
    same = start is end
    start = unlinked(support, start / gain)
    end = start if same else unlinked(support, end / gain)
    start = np.where(low <= support.least, -np.inf, np.where(low > support.greatest, np.inf, start))
    end = np.where(high < support.least, -np.inf, np.where(high >= support.greatest, np.inf, end))
    return start, end


def unlinked(support: Support, y: np.ndarray) -> np.ndarray:
    """The inverse of the link. It is infinite at a soft bound, and beyond."""
    latent = y
    for sign, distance in _distances(support, y):
        with np.errstate(divide="ignore"):
            latent = latent + sign * support.softness * np.log(-np.expm1(-distance))
    return latent


def link_stretch(support: Support, y: np.ndarray) -> np.ndarray:
    """The derivative of `unlinked`."""
    with np.errstate(divide="ignore"):
        return sum((1 / np.expm1(distance) for _, distance in _distances(support, y)), np.ones(y.shape))


def _distances(support: Support, y: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """From each soft bound, in units of the softness."""
    return [
        (sign, (sign * (y - bound) / support.softness).clip(0, LINK_REACH))
        for sign, bound in ((1, support.floor), (-1, support.ceiling))
        if support.softness and np.isfinite(bound)
    ]
