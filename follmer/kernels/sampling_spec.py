"""What every sampling back end is given and what it returns.

A back end runs, for each (replicate, row, draw) and each row of the solver table,

    u = field(z, t, σ, condition)
    z, m = a·z + b·u + c·m + s·ξ,   p·z + q·u

from `z` = standard normal noise and `m` = 0, and ends with the output transform.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

TABLE_COLUMNS = ("t", "sigma", "a", "b", "c", "s", "p", "q")
TIME_INPUTS = 2  # the field reads the table's first two columns
NOISE_COLUMN = TABLE_COLUMNS.index("s")
# A draw may run this far into the exponential tail, so that it stays finite in float32.
TAIL_REACH = 30.0


def noisy_steps(table: np.ndarray) -> int:
    return int(np.count_nonzero(table[:, NOISE_COLUMN]))


def adds_noise(table: np.ndarray) -> bool:
    """Whether a solver table is stochastic."""
    return noisy_steps(table) > 0


class BackendUnavailable(RuntimeError):
    """This machine cannot run the back end. The message says what is missing."""


@dataclass(frozen=True, eq=False)
class Network:
    """A stack of MLPs of one shape, in float32. The last layer has no activation."""

    weights: tuple[np.ndarray, ...]  # each (members, inputs, outputs)
    biases: tuple[np.ndarray, ...]  # each (members, outputs)

    @property
    def members(self) -> int:
        return self.weights[0].shape[0]

    @property
    def inputs(self) -> int:
        return self.weights[0].shape[1]

    @property
    def hidden(self) -> tuple[int, ...]:
        return tuple(weight.shape[2] for weight in self.weights[:-1])

    @property
    def outputs(self) -> int:
        return self.weights[-1].shape[2]

    def select(self, members: slice | np.ndarray) -> "Network":
        return Network(tuple(w[members] for w in self.weights), tuple(b[members] for b in self.biases))

    @staticmethod
    def join(stacks: "list[Network]") -> "Network":
        weights = zip(*(stack.weights for stack in stacks), strict=True)
        biases = zip(*(stack.biases for stack in stacks), strict=True)
        return Network(tuple(map(np.concatenate, weights)), tuple(map(np.concatenate, biases)))


@dataclass(frozen=True, eq=False)
class Transform:
    """The monotone last step, from the final state `z` to the response. All arrays are float64.

    1. Tails, in float32: with `e = clip(|z| − tail, 0, TAIL_REACH)`,
       `r = clip(z, −tail, tail) + sign(z)·(exp(e) − 1)`.
    2. Units, in float64 from here on: `y = location + scale·r`.
    3. Point masses, lowest first: `y = max(y − gap, min(y, atom))`, which is flat for a stretch `gap`.
    4. Whole numbers: `y = floor(y + 0.5)`.
    5. Bounds: `y = clip(y, lower, upper)`.
    """

    tail: float  # infinite for no stretch
    atoms: np.ndarray  # (targets, slots), rising among the slots in use
    gaps: np.ndarray  # (targets, slots), 0 in an unused slot
    whole: np.ndarray  # (targets,), 1 or 0
    lower: np.ndarray  # (targets,)
    upper: np.ndarray  # (targets,)

    @staticmethod
    def identity(targets: int, tail: float = np.inf) -> "Transform":
        unused, unbounded = np.zeros((targets, 0)), np.full(targets, np.inf)
        return Transform(tail, unused, unused, np.zeros(targets), -unbounded, unbounded)


@dataclass(frozen=True, eq=False)
class Flow:
    """All that stays the same from one batch of rows to the next."""

    field: Network  # ReLU, one member a replicate; its inputs are z, then t and σ, then the condition
    table: np.ndarray  # (evaluations, TABLE_COLUMNS), float64
    transform: Transform

    @property
    def targets(self) -> int:
        return self.field.outputs

    @property
    def stochastic(self) -> bool:
        return adds_noise(self.table)


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one launch. Arrays are C-contiguous.

    An axis marked `|1` may have length 1, and is then shared. `noise.py` defines the noise that a
    back end makes where none is given.
    """

    conditions: np.ndarray  # (replicates|1, rows, features), float32
    location: np.ndarray  # (replicates|1, rows, targets), float64
    scale: np.ndarray  # as location
    draws: int
    keys: np.ndarray  # (replicates,), uint64
    first_row: int = 0  # the global number of row 0, below 2⁶³
    first_draw: int = 0  # likewise; first_draw + draws is at most 2³¹
    noise: np.ndarray | None = None  # (replicates|1, rows|1, draws, targets), float32
    step_noise: np.ndarray | None = None  # (evaluations, replicates, rows, draws, targets), float32

    @property
    def rows(self) -> int:
        return self.conditions.shape[1]

    def in_state_units(self) -> "Batch":
        """The same rows with location 0 and scale 1."""
        return replace(self, location=np.zeros_like(self.location), scale=np.ones_like(self.scale))


class Sampler(Protocol):
    """A flow whose weights are laid out for one back end. Many threads may call one sampler."""

    path: str  # what runs, for the user: "cpu fused bfloat16", say

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        """Fill `out`: (replicates, rows, draws, targets), float64, C-contiguous."""

    def moments(self, batch: Batch, out: np.ndarray) -> None:
        """Fill `out`: (replicates, rows, targets, 2), float64, with the draws' mean and variance (ddof 0)."""
