"""Holding rows within the training range. `engine/extrapolation.py` gives the formulas and the shapes."""

import math

from follmer.kernels.cpu.source.lanes import Doubles, Floats, Longs, at, inlined
from follmer.kernels.training_spec import DISTANCE_LIMIT


@inlined
def _unsquashed(encoded: float) -> float:
    size = abs(1.0 * encoded)
    return math.copysign(16 / max(8 - size, 16 / DISTANCE_LIMIT) if size > 4 else size, encoded)


def first_outside(
    features: Floats, rows: int, width: int, low: Floats, high: Floats, numeric: int,
    unseen_features: Longs, unseen_values: Floats, categories: int, found: Longs,
) -> None:  # fmt: skip
    found[0] = rows
    for row in range(rows):
        own, outside = at(features, row * width), False
        for column in range(numeric):
            outside |= (own[column] < low[column]) | (own[column] > high[column])
        for category in range(categories):
            outside |= own[unseen_features[category]] == unseen_values[category]
        if outside:
            found[0] = row
            return


def hold_rows(
    features: Floats, rows: int, width: int, low: Floats, high: Floats, numeric: int,
    unseen_features: Longs, unseen_values: Floats, categories: int, targets: int,
    slope: Doubles, slope_variance: Doubles, unseen_variance: Doubles,
    time: int, drift: Doubles, compounding: Doubles, growth: Doubles, terms: Doubles,
) -> None:  # fmt: skip
    """Holds `features` in place, and adds to `terms`, which starts as zeros."""
    stride = targets * rows
    for row in range(rows):
        own, ahead = at(features, row * width), 0.0
        shift, rate = at(terms, row), at(terms, stride + row)
        absolute, relative = at(terms, 2 * stride + row), at(terms, 3 * stride + row)
        for column in range(numeric):
            value = own[column]
            if low[column] <= value <= high[column]:
                continue
            own[column] = min(max(value, low[column]), high[column])
            distance = _unsquashed(value) - _unsquashed(own[column])
            ahead = distance if column == time else ahead
            first = ((distance > 0) * numeric + column) * targets
            for target in range(targets):
                shift[target * rows] += distance * slope[first + target]
                absolute[target * rows] += distance * distance * slope_variance[first + target]
        for category in range(categories):
            if own[unseen_features[category]] == unseen_values[category]:
                for target in range(targets):
                    absolute[target * rows] += unseen_variance[category * targets + target]
        for target in range(targets if ahead else 0):
            trend, size, g = 0.0, abs(ahead), at(growth, target)
            for feature in range(width):
                trend += own[feature] * drift[feature * targets + target]
            shift[target * rows] += ahead * trend
            rate[target * rows] = ahead * compounding[target]
            absolute[target * rows] += g[0] + size * (g[targets] + size * g[2 * targets])
            relative[target * rows] = g[3 * targets] + size * (g[4 * targets] + size * g[5 * targets])
