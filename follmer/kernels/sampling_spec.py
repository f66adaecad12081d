"""What every sampling back end is given and what it returns.

A back end runs, for each (replicate, row, draw) and each row of the solver table,

    u = field(z, t, σ, condition)
    z, m = a·z + b·u + c·m + s·ξ,   p·z + q·u

from `z` = standard normal noise and `m` = 0, and returns the final `z`, in float32.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

TABLE_COLUMNS = ("t", "sigma", "a", "b", "c", "s", "p", "q")
TIME_INPUTS = 2  # the field reads the table's first two columns
NOISE_COLUMN = TABLE_COLUMNS.index("s")


def noisy_steps(table: np.ndarray) -> int:
    return int(np.count_nonzero(table[:, NOISE_COLUMN]))


def adds_noise(table: np.ndarray) -> bool:
    """Whether a solver table is stochastic."""
    return noisy_steps(table) > 0


def by_table_row(table: np.ndarray, step_noise: np.ndarray, replicates: int) -> np.ndarray:
    """From (noisy steps, rows, draws, targets) to the `step_noise` of a `Batch`."""
    steps = np.zeros((len(table), replicates, *step_noise.shape[1:]), np.float32)
    steps[table[:, NOISE_COLUMN] != 0] = step_noise[:, None]
    return steps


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
class Flow:
    """All that stays the same from one batch of rows to the next."""

    field: Network  # ReLU, one member a replicate; its inputs are z, then t and σ, then the condition
    table: np.ndarray  # (evaluations, TABLE_COLUMNS), float64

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
    draws: int
    keys: np.ndarray  # (replicates,), uint64
    first_row: int = 0  # the global number of row 0, below 2⁶³
    first_draw: int = 0  # likewise; first_draw + draws is at most 2³¹
    noise: np.ndarray | None = None  # (replicates|1, rows|1, draws, targets), float32
    step_noise: np.ndarray | None = None  # (evaluations, replicates, rows, draws, targets), float32

    @property
    def rows(self) -> int:
        return self.conditions.shape[1]


class Sampler(Protocol):
    """A flow whose weights are laid out for one back end. Many threads may call one sampler."""

    path: str  # what runs, for the user: "cpu fused bfloat16", say

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        """Fill `out` with the final states: (replicates, rows, draws, targets), float32, C-contiguous."""
