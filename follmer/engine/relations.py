"""Linear equalities and orderings among targets, which every draw is made to keep.

They are held in triangular form: target by target, limits that are linear in the targets before. Whatever
those are, some value within the limits leaves room for the later ones. A target with an `EQUAL` limit is
*computed*.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

LOWER = -1
EQUAL = 0
UPPER = 1
TARGET, SIDE, REFLECTS, CONSTANT, WEIGHTS = range(5)  # the columns of a limit
LEAST_WIDTH = 1e-30


@dataclass(frozen=True, eq=False)
class Step:
    """One target's limits. Each array has a row a limit: its constant, then a weight for each target."""

    target: int
    equal: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    # A draw beyond a limit is mirrored in it, since clipping would put a point mass where the data have none.
    reflects: bool


@dataclass(frozen=True, eq=False)
class Relations:
    limits: np.ndarray  # (limits, WEIGHTS + targets), float64; a target's are consecutive
    slack: np.ndarray  # (targets,), float64: how far rounding may put a recorded value from its limits

    @cached_property
    def steps(self) -> list[Step]:
        return list(self._steps())

    @cached_property
    def computed(self) -> np.ndarray:
        """(targets,), bool."""
        return np.isin(np.arange(len(self.slack)), self.limits[self.limits[:, SIDE] == EQUAL, TARGET])

    def _steps(self) -> Iterator[Step]:
        for target, rows in groupby(self.limits, lambda row: int(row[TARGET])):
            own = np.array(list(rows))
            equal, lower, upper = (own[own[:, SIDE] == side, CONSTANT:] for side in (EQUAL, LOWER, UPPER))
            yield Step(target, equal, lower, upper, bool(own[0, REFLECTS]))

    def enforce(self, draws: Any) -> None:
        """Move `draws`, a numpy array or torch tensor with targets last, onto the relations in place."""
        for step in self.steps:
            own = linear(step.equal[0], draws) if len(step.equal) else draws[..., step.target]
            low, high = limits_at(step, draws)
            inside = own.clip(low, high)
            if step.reflects:
                moved = inside != own
                low = low[moved]
                high = high[moved]
                beyond = own[moved]
                width = (high - low).clip(min=LEAST_WIDTH)
                back = (low - beyond).clip(min=0) % width - (beyond - high).clip(min=0) % width
                inside[moved] = (inside[moved] + back).clip(low, high)
            draws[..., step.target] = inside

    def broken(self, y: np.ndarray) -> np.ndarray:
        """Which of these responses, (rows, targets), break a relation by more than rounding."""
        moved = y.copy()
        self.enforce(moved)
        return (np.abs(moved - y) > self.slack + 1e-6 * np.abs(y).sum(axis=1, keepdims=True)).any(axis=1)


def linear(row: np.ndarray, values: Any) -> Any:
    """A limit's value. Terms are added in one order, so that no chunking changes a bit."""
    constant, *weights = row.tolist()
    return sum((weight * values[..., at] for at, weight in enumerate(weights) if weight), constant)


def limits_at(step: Step, values: Any) -> tuple[Any, Any]:
    """The greatest lower limit and the least upper one."""
    zero = 0 * values[..., step.target]
    low, high = zero - math.inf, zero + math.inf
    for row in step.lower:
        low = low.clip(min=linear(row, values))
    for row in step.upper:
        high = high.clip(max=linear(row, values))
    return low, high
