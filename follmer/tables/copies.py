"""Finding the rows that repeat another row, exactly or nearly.

A held-out row whose copy was trained on makes every width too small, so copies are merged into one weighted
row before a fit. Rows that tie by chance are real, separate observations, and are left alone.
"""

from dataclasses import dataclass

import numpy as np

from follmer.tables.learning import centre_and_spread


@dataclass(frozen=True)
class CopyPolicy:
    # Cell sizes for (features, targets), in standard deviations. Equal targets excuse a looser match.
    tolerances: tuple[tuple[float, float], ...] = (
        (0.2, 0),
        (0.03, 0.03),
        (0.02, 0),
        (2e-3, 2e-3),
        (1e-4, 1e-4),
    )
    rounding: float = 1e-4  # targets this close may differ by rounding alone
    near_rows: int = 100_000  # a larger table is searched for exact copies only: no network memorises it
    grids: int = 3  # shifted grids, since a cell's edge may fall between two near-copies
    # Near-copies stand apart: cells this much larger must leave `plateau` of the rows still distinct.
    coarser: float = 4.0
    plateau: float = 0.8
    crowd: float = 12.0  # a cell with this many times the usual rows is a dense spot, as in a skewed column
    least_share: float = 0.01  # fewer copies than this cannot move a width
    over_chance: float = 3.0  # how many times more ties there must be than chance explains
    design_rows: float = 10.0  # this many rows to a point of a grid, all alike, is a function without noise


POLICY = CopyPolicy()


def find_copies(numbers: np.ndarray, levels: list[np.ndarray], targets: np.ndarray) -> np.ndarray | None:
    """For each row, the first row that it is a copy of, or itself. None if the table has no copies.

    `numbers` is (rows, ·), standardised, and `levels` holds each categorical column's codes.
    """
    scales = [centre_and_spread(target) for target in targets.T]
    responses = [(y - centre) / spread for y, (centre, spread) in zip(targets.T, scales, strict=True)]
    if not any(spread < np.inf for _, spread in scales):
        return None  # a constant has nothing to leak
    table = _Table(list(numbers.T), levels, responses)
    best = None
    fewest = len(targets) * (1 - POLICY.least_share) - 1
    for tolerance in ((0.0, 0.0), *POLICY.tolerances * (len(targets) <= POLICY.near_rows)):
        first = table.first_alike(tolerance)
        if _distinct(first) >= fewest:
            continue
        if any(tolerance) and not _stand_apart(first, table, tolerance, fewest):
            continue
        merged = _beyond_chance(first, table, tolerance)
        if _distinct(merged) < fewest:
            best = merged
        if best is merged or not any(tolerance):  # a looser match must find more than this
            fewest = _distinct(first) * (1 - POLICY.least_share)
    return best


def merge_copies(first: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows to keep, and the total weight of each one's copies, or None if those are all equal."""
    kept = _kept(first)
    totals = np.bincount(first, weights)[kept].astype(np.float64)
    return kept, totals if np.ptp(totals) else None


@dataclass(frozen=True, eq=False)
class _Table:
    numbers: list[np.ndarray]
    levels: list[np.ndarray]
    responses: list[np.ndarray]

    def cells(
        self, rows: np.ndarray, tolerance: tuple[float, float], grid: int = 0
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """These rows' features and targets, column by column, rounded to one of the shifted grids."""
        shift = (grid + 0.382) / POLICY.grids

        def rounded(column: np.ndarray, size: float) -> np.ndarray:
            values = column[rows].astype(np.float64)
            return np.floor(values / size + shift) if size else values + 0.0  # adding 0 turns −0 into 0

        features = [rounded(column, tolerance[0]) for column in self.numbers]
        features += [rounded(column, 0) for column in self.levels]
        return features, [rounded(column, tolerance[1]) for column in self.responses]

    def first_alike(self, tolerance: tuple[float, float]) -> np.ndarray:
        """For each row, the first that shares a cell with it."""
        first = np.arange(len(self.responses[0]))
        for grid in range(POLICY.grids if any(tolerance) else 1):
            rows = _kept(first)
            features, targets = self.cells(rows, tolerance, grid)
            _, places, cells = np.unique(_hashes(features + targets, len(rows)), True, True)
            if len(places) == len(rows):
                break
            renamed = first.copy()
            renamed[rows] = rows[places[cells]]
            first = renamed[first]
        return first


def _kept(first: np.ndarray) -> np.ndarray:
    return np.flatnonzero(first == np.arange(len(first)))


def _distinct(first: np.ndarray) -> int:
    return len(_kept(first))


def _hashes(columns: list[np.ndarray], rows: int) -> np.ndarray:
    hashes = np.zeros(rows, np.uint64)
    for column in columns:
        hashes ^= column.view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _stand_apart(first: np.ndarray, table: _Table, tolerance: tuple[float, float], before: float) -> bool:
    """Whether larger cells merge few more rows. Mere neighbours on a dense curve keep merging."""
    features, targets = tolerance
    if targets > POLICY.rounding:  # equal features with targets that differ are a replicated design
        before = min(before, _distinct(table.first_alike((0, targets))))
    distinct = _distinct(first)
    left = _distinct(table.first_alike((features * POLICY.coarser, targets * POLICY.coarser)))
    return left >= POLICY.plateau * distinct and distinct - left < (before - distinct) / 2


def _beyond_chance(first: np.ndarray, table: _Table, tolerance: tuple[float, float]) -> np.ndarray:
    """`first`, less the ties that independent rows would also show."""
    rows = _kept(first)
    every_row = np.arange(len(first))
    copies = np.bincount(first)[rows]
    if any(tolerance) and copies.max() > POLICY.crowd * np.median(copies):
        return every_row
    # Shifted grids join neighbouring cells.
    features, targets = table.cells(rows, (2 * tolerance[0], 2 * tolerance[1]))
    _, cells = np.unique(_hashes(features, len(rows)), return_inverse=True)
    # The chance that another row has the same features: as if columns were independent, or as was seen.
    chance = np.ones(len(rows))
    for column in features:
        chance *= _tie_chance(column, copies)
    chance = np.maximum(chance, _share_of_others(cells, copies))
    if cells.max() + 1 == len(rows) and len(first) * np.median(chance) > POLICY.design_rows:
        return every_row
    for column in targets:
        chance *= np.maximum(_tie_chance(column, copies), _tie_chance_within(column, cells))
    unlikely = np.zeros(len(first), bool)
    unlikely[rows] = POLICY.over_chance * len(first) * chance < copies
    merged = np.where(unlikely[first], first, every_row)
    by_chance = np.minimum(len(rows) * chance, 1).sum() / 2
    # Chance ties gather among the commonest rows, whereas any row may be copied.
    repeated = copies > 1
    even = POLICY.over_chance * repeated[chance <= np.median(chance)].mean() >= repeated.mean()
    return merged if even and len(first) - _distinct(merged) > POLICY.over_chance * by_chance else every_row


def _share_of_others(codes: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The share of the table, without each row and its copies, that has that row's code."""
    return (np.bincount(codes, copies)[codes] - copies) / np.maximum(copies.sum() - copies, 1)


def _tie_chance(column: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The share of the other rows with each row's value, and at least that of a step of the column's grid."""
    values, codes = np.unique(column, return_inverse=True)
    if len(values) == 1:
        return np.ones(len(column))
    step = np.diff(values).min()
    return np.maximum(_share_of_others(codes, copies), step / (np.ptp(values) + step))


def _tie_chance_within(target: np.ndarray, cells: np.ndarray) -> float:
    """The chance of a tie given the features, from how many steps lie between the values of one cell."""
    order = np.lexsort((target, cells))
    gaps = np.diff(target[order])[np.diff(cells[order]) == 0]
    gaps = gaps[gaps > 0]
    return float(np.mean(np.diff(np.unique(target)).min() / gaps) / 2) if len(gaps) else 0.0
