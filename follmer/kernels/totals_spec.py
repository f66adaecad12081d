"""Sums across rows, and the shocks that rows share: what every back end is given, and what it computes.

A *scenario* is one draw of every row. In scenario `d`, a row whose draw `d` is `y` adds

    weight · min(max(y − deductible, floor), limit)

to its segment, in float64. A sum is kept as two float64, its rounded value and what rounding left out
(Knuth's TwoSum). That is about 32 digits, so the order of the rows does not show in the rounded result.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from follmer.kernels.law_spec import Counters, Laws


@dataclass(frozen=True, eq=False)
class Terms:
    """What each row adds, and where. Arrays are (rows,) and C-contiguous."""

    segments: np.ndarray  # int64
    weights: np.ndarray  # float64, like the next two
    deductibles: np.ndarray
    limits: np.ndarray
    floor: float  # 0, or −∞ where every deductible is 0 and every limit infinite

    def __getitem__(self, rows: slice) -> "Terms":
        return replace(self, **{name: own[rows] for name, own in vars(self).items() if name != "floor"})


@dataclass(frozen=True, eq=False)
class Shock:
    """One target's scores under a Gaussian factor copula.

    A row's score in draw `d` is the sum over factors of `loading · Φ⁻¹(u)`, in float32 and in order. `u` is
    that of packed `Counters` under the factor's key, with the row's group in place of its number. Each row is
    its own group in factor 0. A row's squared loadings sum to 1, so its own law is unchanged.
    """

    keys: np.ndarray  # (replicates, factors), uint64
    groups: np.ndarray  # (rows, factors), int64, of which all 64 bits count
    loadings: np.ndarray  # (replicates, rows, factors), float32


class Reducer(Protocol):
    """A back end's sums. `sums` is one target's: (segments, replicates, 2, scenarios), float64.

    Only its last axis need be contiguous. The pair is the rounded sum and the remainder.
    """

    def add_laws(
        self, laws: Laws, counters: Counters, shock: Shock | None, terms: Terms, sums: np.ndarray
    ) -> None:
        """Add the draws that `LawSampler.draw` makes from `counters`, or from the shock's scores."""

    def add_draws(self, draws: np.ndarray, terms: Terms, sums: np.ndarray) -> None:
        """Add stored draws: (replicates, rows, scenarios), float64, which may be strided."""

    def scores(self, shock: Shock, first_draw: int, out: np.ndarray) -> None:
        """Fill `out`, (replicates, rows, draws) in float32, which may be strided."""
