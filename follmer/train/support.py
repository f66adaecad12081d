"""Learning which values a target can take: its point masses, its grid or list, and its bounds."""

import math
from dataclasses import replace

import numpy as np

from follmer.engine.response import grid_places, grid_values, link_stretch
from follmer.kernels.law_spec import Support
from follmer.train.grids import Grid, find_grid
from follmer.train.policy import SUPPORT

Bounds = tuple[float, float]
_NEIGHBOURS = 5  # on each side


def candidate_supports(
    y: np.ndarray, declared: Bounds | None, discrete: bool, exposed: bool
) -> list[Support]:
    """Supports that differ only in their link, with the one that wins a tie first."""
    values, counts = np.unique(y, return_counts=True)
    if len(values) == 1:
        return [_constant(values[0], np.zeros(int(exposed and values[0] > 0)))]
    found, cliffs = (
        _point_masses(values, counts) if discrete else (np.zeros(len(values), bool), (False, False))
    )
    if exposed:  # rows without an event come first, and counts above one are the gain's business
        found &= (values == values[-1]) & (len(values) > SUPPORT.longest_list)
    masses = np.union1d(values[found], [0.0] * exposed)
    body = ~np.isin(values, masses)
    if body.sum() == 1:
        return [_constant(values[body][0], masses)]

    lower, upper = declared or _learnt_bounds(y[~np.isin(y, masses)])
    if declared is None:
        lower = max(lower, values[0]) if found[0] or cliffs[0] else lower
        upper = min(upper, values[-1]) if found[-1] or cliffs[1] else upper
    if exposed:  # the masses lie outside the body, whatever its gain
        lower, upper = max(lower, 0.0), values[-1] if found[-1] else upper
    listed = discrete and not exposed and _is_list(values, counts)
    values = values[body]
    counts = counts[body]
    grid = find_grid(values, counts, robust_spread(np.repeat(values, counts))) if discrete else None
    support = Support(floor=lower, ceiling=upper, least=lower, greatest=upper, masses=masses)
    if listed or (discrete and not exposed and _is_list(values, counts)):
        return [Support(step=1.0, least=0.0, greatest=len(values) - 1.0, masses=masses, values=values)]
    if grid is not None:
        support = _on_grid(support, grid)
    if exposed:  # the gain multiplies the link's result, so that must start at zero and have no end
        support = replace(support, floor=0.0, ceiling=np.inf)
    return _with_links(support, np.repeat(values, counts))


def without_isolated(values: np.ndarray) -> np.ndarray:
    """Flags for all but a few values orders of magnitude beyond the rest, as a slip in the data is."""
    distances = np.abs(values - np.median(values))
    outer = np.sort(distances)[
        -(min(len(values) // 10, max(SUPPORT.isolated_rows, len(values) // 200)) + 1) :
    ]
    # Among mostly equal values, a few that differ are the whole law, and none of them is a yardstick.
    others = np.count_nonzero(distances) - np.arange(len(outer) - 1, 0, -1)
    jumps = np.flatnonzero(
        (outer[1:] > SUPPORT.isolation * outer[:-1]) & (outer[:-1] > 0) & (others >= SUPPORT.least_others)
    )
    return distances <= (outer[jumps[0]] if len(jumps) else np.inf)


def robust_spread(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """A standard deviation that a few wild values cannot move. It is 0 only for a constant."""
    if not len(values) or values.min() == values.max():
        return 0.0
    kept = without_isolated(values)
    values = values[kept]
    weights = None if weights is None else weights[kept]
    low, high = np.quantile(values, 0.01, method="higher"), np.quantile(values, 0.99, method="lower")
    values = values.clip(low, high) if low < high else values
    variance = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
    return max(float(variance**0.5), 0.01 * float(values.std()))  # all the weight may lie on one value


def _constant(value: float, masses: np.ndarray) -> Support:
    return Support(least=float(value), greatest=float(value), masses=masses)


def _point_masses(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, tuple[bool, bool]]:
    """Flags for the values with more ties than their neighbours explain, and whether each end is a cliff."""
    rows = counts.sum()
    if len(values) == 2:  # either or, however rare one of the two is
        return np.array([rows >= 2 * SUPPORT.list_rows, False]), (False, False)
    # A smooth law ties about as often next door. The median of a wider window guards against a chance dip
    # there.
    padded = np.pad(counts, _NEIGHBOURS, mode="reflect")
    windows = np.delete(np.lib.stride_tricks.sliding_window_view(padded, 2 * _NEIGHBOURS + 1), _NEIGHBOURS, 1)
    tied = np.flatnonzero(counts >= SUPPORT.least_ties)
    usual = np.ones(len(values))
    adjacent = windows[tied, _NEIGHBOURS - 1 : _NEIGHBOURS + 1].mean(axis=1)
    usual[tied] = np.maximum(adjacent, np.median(windows[tied], axis=1))
    # Every value listed has one row, so it is the further rows that are evidence. An end is one test, not
    # many.
    tests = np.full(len(values), len(values))
    tests[[0, -1]] = 1
    rate = usual - 1 + np.minimum(1, (rows - len(values) - counts + 2) / len(values))
    found = np.zeros(len(values), bool)
    for place in tied[counts[tied] >= SUPPORT.tower * usual[tied]]:
        found[place] = tests[place] * _poisson_tail(counts[place] - 1, rate[place]) < SUPPORT.chance
    if found.sum() > SUPPORT.most_masses:
        found[1:-1] &= counts[1:-1] >= SUPPORT.heaped_share * rows

    ends, inner = counts[[0, -1]], counts[[1, -2]]
    cliffs = (ends**2 >= SUPPORT.cliff_rows * inner) & (ends >= 2 * SUPPORT.cliff_rows)
    found[[0, -1]] |= cliffs & (ends >= SUPPORT.pile_share * rows) & (2 * ends >= inner)
    # A value that towers at an end is worth more than any inside, since it is a bound too.
    worth = np.where(found, counts - usual + rows * (tests == 1), -1)
    found[np.argsort(-worth, kind="stable")[min(SUPPORT.most_masses, len(values) - 1) :]] = False
    return found, (bool(cliffs[0]), bool(cliffs[1]))


def _poisson_tail(count: int, rate: float) -> float:
    """A close upper bound on the chance of `count` or more, which must exceed the rate."""
    return math.exp(count * math.log(rate) - rate - math.lgamma(count + 1)) / (1 - rate / (count + 1))


def _is_list(values: np.ndarray, counts: np.ndarray) -> bool:
    """A few values that keep recurring, and leave much of any grid through them empty."""
    short = len(values) <= SUPPORT.longest_list and counts.mean() >= SUPPORT.list_rows
    # By Good-Turing, the values seen once estimate the chance of one not seen yet.
    closed = np.count_nonzero(counts == 1) <= counts.sum() // 1000
    if not (short and closed) or (grid := find_grid(values, counts, float(np.ptp(values)))) is None:
        return short and closed
    if (counts == 1).any() and 2 * len(values) > np.ptp(values) * grid.divisor / grid.step:
        return False
    # A hole among well-filled values is no accident, unlike one in a thin tail.
    holes = np.diff(values) * grid.divisor > 1.5 * grid.step
    return bool((np.minimum(counts[1:], counts[:-1])[holes] >= 2 * SUPPORT.list_rows).any())


def _learnt_bounds(y: np.ndarray) -> Bounds:
    """What never passes zero stays so. Other natural limits count where the values crowd against them."""
    rising = np.sort(y)
    lower, upper = 0.0 if rising[0] >= 0 else -np.inf, 0.0 if rising[-1] <= 0 else np.inf
    if lower == 0 < rising[0]:
        # Values that thin out towards zero would seem to crowd against any small number, so take their logs.
        lower = max(
            [0.0, *(limit for limit in SUPPORT.limits if _crowded(-np.log(rising / limit), SUPPORT.crowding))]
        )
    # Beside a wide spread, any edge near zero would seem to be at ±1. So a limit is one of the values' size.
    for limit in (limit for limit in SUPPORT.limits if rising[0] >= -limit):
        distance = SUPPORT.share_crowding if limit == 1 and lower == 0 else SUPPORT.crowding
        if _crowded(rising[::-1] - limit, distance):
            upper = min(upper, limit)
        if limit == 1 and rising[-1] <= 1 and _crowded(-1 - rising, SUPPORT.crowding):
            lower = max(lower, -1.0)
    return lower, upper


def _crowded(excess: np.ndarray, distance: float) -> bool:
    """Whether these falling values stay under zero, within `distance` widths of their last stretch."""
    near, far = excess[min(10, len(excess) // 10)], excess[min(50, len(excess) // 2)]
    return bool(len(excess) >= 20 and excess[0] <= 0 and -near <= distance * (near - far))


def _on_grid(support: Support, grid: Grid) -> Support:
    """The body ends on values of the grid that are no point mass, and its link half a step further out."""
    support = replace(support, **vars(grid))
    first, last = grid_places(support, np.array([support.least, support.greatest]))
    taken = np.concatenate([low[low == high] for low, high in [grid_places(support, support.masses)]])
    first, last = first[0], last[1]
    while first in taken:
        first += 1
    while last in taken:
        last -= 1
    floor, least, greatest, ceiling = grid_values(
        support, np.array([first - 0.5, first, last, last + 0.5])
    ).tolist()
    return replace(support, floor=floor, least=least, greatest=greatest, ceiling=ceiling)


def _with_links(support: Support, y: np.ndarray) -> list[Support]:
    y = y[without_isolated(y)]
    distances = np.minimum(y - support.floor, support.ceiling - y)
    # Without `discrete`, rows may pile on a bound, and then so should draws.
    if np.isinf(distances).all() or np.count_nonzero(distances <= 0) >= min(SUPPORT.least_ties, len(y)):
        return [support]
    distances = distances[distances > 0]
    widest = min(SUPPORT.log_reach * distances.max(), (support.ceiling - support.floor) / 2)
    # On a grid, the end cell takes in all beyond it, so a clip piles up nothing.
    narrowest = 0.0 if support.step and support.counted else float(np.quantile(distances, 0.01)) / 3
    # The link's bend is in float32, so a softness far above the spread would round the draws.
    narrowest = min(narrowest, robust_spread(y) or narrowest)
    if not support.step:  # a draw may come as near a bound as float64 allows, but not reach it
        least, greatest = np.nextafter([support.least, support.greatest], [np.inf, -np.inf]).tolist()
        support = replace(
            support,
            least=least if np.isfinite(support.least) else -np.inf,
            greatest=greatest if np.isfinite(support.greatest) else np.inf,
        )
    probes = np.quantile(y[(y > support.floor) & (y < support.ceiling)], [0.02, 0.5, 0.98])
    chosen: list[tuple[Support, np.ndarray]] = []
    for softness in (narrowest, widest, min(float(np.median(distances)) / 2, widest)):
        candidate = replace(support, softness=softness)
        slopes = np.log(link_stretch(candidate, probes))
        if all(np.ptp(slopes - other) > np.log(SUPPORT.link_contrast) for _, other in chosen):
            chosen.append((candidate, slopes))
    # Where values come near a bound, the widest link follows the edge best. Elsewhere the plainest will do.
    near = np.quantile(distances, 0.02) < SUPPORT.near_bound * np.median(distances)
    return sorted((candidate for candidate, _ in chosen), key=lambda each: each.softness, reverse=bool(near))
