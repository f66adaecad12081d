"""What a bootstrap keeps in order to debias averages of its conditional mean. It holds no training row."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from follmer.engine.container import Arrays, checked, require
from follmer.engine.response import Response

_CHUNK_VALUES = 1 << 17  # stays in cache


@dataclass(frozen=True, eq=False)
class Basis:
    """Functions of the encoded features: a constant, then ramps, then products of two ramps.

    Ramp `k` is `clip(x[columns[k]], low[k], high[k]) − centre[k]`. One that spans its column is linear.
    """

    columns: np.ndarray  # (ramps,), int64
    low: np.ndarray  # (ramps,), float32
    high: np.ndarray  # likewise
    centre: np.ndarray  # likewise
    pairs: np.ndarray  # (products, 2), int64: the ramps that each multiplies

    def __len__(self) -> int:
        return 1 + len(self.columns) + len(self.pairs)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(rows, terms) in float64."""
        ramps = features[:, self.columns].clip(self.low, self.high) - self.centre
        products = ramps[:, self.pairs[:, 0]] * ramps[:, self.pairs[:, 1]]
        return np.hstack([np.ones((len(features), 1)), ramps, products])

    def chunks(self, features: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of rows, each with its terms."""
        size = max(256, _CHUNK_VALUES // len(self))
        for start in range(0, len(features), size):
            yield (rows := slice(start, start + size)), self(features[rows])

    def sums(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Each term's sum over rows of `values` times it: from (..., rows, k) to (..., terms, k)."""
        total = np.zeros((*values.shape[:-2], len(self), values.shape[-1]))
        for rows, terms in self.chunks(features):
            total += terms.T @ values[..., rows, :]
        return total


@dataclass(frozen=True, eq=False)
class Debiasing:
    """Each replicate's regression of its own residuals on the basis. See `train/debiasing.py`.

    A replicate's debiased mean is its own plus `headroom(the fit's mean) · basis(features) @ coefficients`.
    """

    basis: Basis
    coefficients: np.ndarray  # (replicates, terms, targets), float64
    groups: float  # how many groups of equal size the training rows are worth; infinite without groups


def headroom(response: Response, means: np.ndarray) -> np.ndarray:
    """How far each of (..., targets) means moves for a unit step on a log or logit scale within its bounds.

    So a correction is a factor for a positive target, such as a cost, and a shift for an unbounded one.
    """
    above = np.where(np.isfinite(response.lower), means - response.lower, 1)
    below = np.where(np.isfinite(response.upper), response.upper - means, 1)
    return (above * below).clip(0)


def debiasing_arrays(debiasing: Debiasing) -> Arrays:
    return vars(debiasing.basis) | {
        "coefficients": debiasing.coefficients,
        "groups": np.array(debiasing.groups),
    }


def read_debiasing(arrays: Arrays, replicates: int, width: int, targets: int) -> Debiasing | None:
    """From an untrusted file, which may have none."""
    if not arrays:
        return None
    columns, pairs = checked(arrays, "columns", np.int64, None), checked(arrays, "pairs", np.int64, None, 2)
    low, high, centre = (
        checked(arrays, name, np.float32, len(columns)) for name in ("low", "high", "centre")
    )
    basis = Basis(columns, low, high, centre, pairs)
    groups = float(checked(arrays, "groups", np.float64, finite=False))
    within = ((columns >= 0) & (columns < width)).all() and ((pairs >= 0) & (pairs < len(columns))).all()
    require(within and groups > 0, "its debiasing is out of range")
    return Debiasing(
        basis, checked(arrays, "coefficients", np.float64, replicates, len(basis), targets), groups
    )
