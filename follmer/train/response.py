"""Learning what kind of response each target is: whole, bounded, or holding point masses."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from follmer.engine.limits import MAX_TARGETS, whole_number
from follmer.engine.response import Response, latent_interval
from follmer.errors import FollmerError
from follmer.kernels.sampling_spec import Transform
from follmer.phrases import named_rows
from follmer.tables.training import TrainingSet
from follmer.train.settings import Settings

# Residuals beyond this many scales are learnt on a log scale, so that outliers cannot swamp the loss.
TAIL = 3.0
# A value is a point mass if it has this share of the rows, and enough of them to rule out chance.
ATOM_SHARE, ATOM_ROWS, MAX_ATOMS = 0.04, 10, 8
_ONLY_GAP = 1e6


def learn_response(data: TrainingSet, settings: Settings) -> Response:
    targets = whole_number("the number of targets", len(data.target_names), 1, MAX_TARGETS)
    declared = _declared_bounds(settings.bounds, data.target_names)
    whole, lower, upper = np.zeros((3, targets))
    masses: list[dict[float, float]] = []
    for target, (y, name, limits) in enumerate(zip(data.targets.T, data.target_names, declared, strict=True)):
        whole[target] = rounded = settings.discrete and _is_whole(y)
        shares = _common_values(y, data.weights) if settings.discrete else {}
        bounds = _learnt_bounds(y, shares) if limits is None else _checked_bounds(limits, y, name, rounded)
        lower[target], upper[target] = bounds
        masses.append(_point_masses(y, shares, rounded))

    atoms, gaps = np.zeros((2, targets, max(map(len, masses))))
    for target, found in enumerate(masses):
        atoms[target, : len(found)], gaps[target, : len(found)] = list(found), list(found.values())
    transform = Transform(TAIL if settings.location_scale else np.inf, atoms, gaps, whole, lower, upper)

    middles = np.mean(latent_interval(transform, data.targets), axis=0).T
    weighted: dict[str, Any] = (
        {} if data.weights is None else {"weights": data.weights, "method": "inverted_cdf"}
    )
    offset = np.array([np.quantile(column, 0.5, **weighted) for column in middles])
    unit = np.array([_spread(column, data.weights) for column in middles])
    return Response(data.target_names, data.flat, offset, unit, transform)


def standard_intervals(response: Response, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The middle and width of each response's latent interval, in the networks' units and in float32.

    Training draws uniformly from the interval, which is the transform's randomised inverse.
    """
    low, high = latent_interval(response.transform, y)
    constant = response.unit == 0
    unit = np.where(constant, 1.0, response.unit)
    # A constant target's draws ignore the networks, which are given plain noise to learn instead.
    width = np.where(constant, 1.0, (high - low) / unit)
    middle = ((low + high) / 2 - response.offset) / unit
    return middle.clip(-1e30, 1e30).astype(np.float32, order="C"), width.astype(np.float32, order="C")


def _is_whole(y: np.ndarray) -> bool:
    return bool((y == np.floor(y)).all() and np.abs(y).max() < 2**52)


def _spread(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """A standard deviation that a few wild values cannot move. It is 0 only for a constant."""
    if not len(values) or values.min() == values.max():
        return 0.0
    low, high = np.quantile(values, 0.01, method="higher"), np.quantile(values, 0.99, method="lower")
    values = values.clip(low, high) if low < high else values
    variance = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
    return max(float(variance**0.5), 0.01 * float(values.std()))  # all the weight may lie on one value


def _common_values(y: np.ndarray, weights: np.ndarray | None) -> dict[float, float]:
    """The share of each value that is common enough to be a point mass, in rising order of value."""
    values, places, counts = np.unique(y, return_inverse=True, return_counts=True)
    shares = counts / len(y) if weights is None else np.bincount(places, weights) / weights.sum()
    either_or = len(values) == 2 and len(y) >= ATOM_ROWS  # however rare one of the two is
    common = ((counts >= ATOM_ROWS) & (shares >= ATOM_SHARE) & (len(values) > 1)) | either_or
    return dict(zip(values[common].tolist(), shares[common].tolist(), strict=True))


def _point_masses(y: np.ndarray, shares: dict[float, float], whole: bool) -> dict[float, float]:
    """Each point mass, with a gap that makes it about as dense as the values around it."""
    if len(shares) <= MAX_ATOMS and np.isin(y, list(shares)).all():
        # There is nothing but point masses. Beside such gaps, the values between them get no probability.
        consecutive = whole and np.ptp(y) == len(shares) - 1
        return {} if consecutive else dict.fromkeys(shares, _ONLY_GAP * float(np.ptp(y)))
    if whole:  # rounding already gives a value its mass, unless it towers over values that spread widely
        shares = {
            value: share
            for value, share in shares.items()
            if share > 4 * np.mean(np.abs(y - value) == 1) and np.median(np.abs(y[y != value] - value)) > 2
        }
    atoms = sorted(sorted(shares, key=shares.__getitem__)[-MAX_ATOMS:])
    spread = _spread(y[~np.isin(y, atoms)]) or _spread(y)
    return {atom: spread * min(3.0, 2 * shares[atom] / max(1 - shares[atom], 0.1)) for atom in atoms}


def _learnt_bounds(y: np.ndarray, shares: dict[float, float]) -> tuple[float, float]:
    """Never negative stays so. Rows piled on the least or greatest value mark a floor or a cap."""
    least, greatest = y.min(), y.max()
    lower = least if least in shares else 0.0 if least >= 0 else -np.inf
    return lower, greatest if greatest in shares else np.inf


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


def _checked_bounds(limits: Any, y: np.ndarray, name: str, whole: bool) -> tuple[float, float]:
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
    return (np.ceil(lower), np.floor(upper)) if whole else (lower, upper)
