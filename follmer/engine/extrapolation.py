"""What a model says about rows unlike its training rows.

Outside the data a network's outputs mean nothing. So networks only see features held within the training
range, and the location and scale are then moved and widened by how far outside the row was.
"""

from dataclasses import dataclass

import numpy as np

from follmer.kernels.cpu.compiled import Kernel
from follmer.kernels.training_spec import DISTANCE_LIMIT

FIRST_OUTSIDE = Kernel("extrapolation", "first_outside")
HOLD = Kernel("extrapolation", "hold_rows")


@dataclass(frozen=True, eq=False)
class Extrapolation:
    """All is in the networks' units, and every array is C-contiguous.

    A row's *distance* `d` in a numeric column is how far its value lies outside [low, high], with its sign,
    before the encoder's squashing. With `h` the distance in time, a row has four *terms* for each target:

        shift    = Σ d·slope[side] + h·(held features·drift)
        rate     = h·compounding
        absolute = Σ d²·slope_variance[side] + Σ unseen·unseen_variance + growth[0]·([h ≠ 0], |h|, h²)
        relative = growth[1]·([h ≠ 0], |h|, h²)

    Then `v = absolute + relative·s²`, μ becomes `μ + shift + rate·μ + tilt·√v`, and s becomes `√(s² + v)`.
    """

    low: np.ndarray  # (numeric,), float32; the numeric columns are the first features
    high: np.ndarray  # likewise
    # A category is unseen where this feature has this value, which no level gives it.
    unseen_features: np.ndarray  # (categories,), int64
    unseen_values: np.ndarray  # (categories,), float32
    unseen_variance: np.ndarray  # (categories, targets), float64 like all that follow
    slope: np.ndarray  # (2, numeric, targets): below the range, then above it
    slope_variance: np.ndarray  # likewise
    time: int | None  # the feature that holds it
    drift: np.ndarray  # (width, targets): how a row's trend differs from the column's slope
    compounding: np.ndarray  # (targets,)
    growth: np.ndarray  # (2, 3, targets)
    # (replicates, targets): 0 for a fit, and a normal score for each bootstrap replicate. Replicates learn
    # from the same range, so without it they would agree about what lies outside.
    tilt: np.ndarray

    def __call__(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The held features and their terms, (4, targets, rows), or None for those if no row is outside."""
        rows, width = features.shape
        targets = len(self.compounding)
        ranges = (
            rows, width, self.low, self.high, len(self.low),
            self.unseen_features, self.unseen_values, len(self.unseen_values),
        )  # fmt: skip
        FIRST_OUTSIDE(features, *ranges, first := np.empty(1, np.int64))
        if first[0] == rows:
            return features, None
        held = features.copy()
        terms = np.zeros((4, targets, rows))
        HOLD(
            held, *ranges, targets, self.slope, self.slope_variance, self.unseen_variance,
            -1 if self.time is None else self.time, self.drift, self.compounding, self.growth, terms,
        )  # fmt: skip
        return held, terms

    def applied(
        self, terms: np.ndarray, location: np.ndarray, scale: np.ndarray, target: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """One target's μ and s, each (replicates, rows), from those that the held features gave."""
        shift, rate, absolute, relative = terms[:, target]
        variance = scale * scale
        added = absolute + relative * variance
        location = location + (shift + rate * location)
        if self.tilt.any():
            location += self.tilt[:, target, None] * np.sqrt(added)
        return location, np.sqrt(variance + added)


def unsquashed(encoded: np.ndarray) -> np.ndarray:
    """The inverse of `encoder.squash`, in float64, up to DISTANCE_LIMIT."""
    size = np.abs(encoded, dtype=np.float64)
    return np.copysign(np.where(size > 4, 16 / np.maximum(8 - size, 16 / DISTANCE_LIMIT), size), encoded)


def distances(encoded: np.ndarray, held: np.ndarray) -> np.ndarray:
    return unsquashed(encoded) - unsquashed(held)
