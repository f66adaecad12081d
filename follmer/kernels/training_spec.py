"""What every training back end is given, and the arithmetic that all of them do.

A trainer holds a stack of MLPs, which share nothing but their shape. One step of one member is:

1. Take the next `batch` of `train_rows`, going round and round. Whole passes cancel most of the noise that
   rows drawn at random would leave in the averaged weights.
2. Make their noise. Under the member's key, example `i` of step `n` takes its time from the first Philox
   word of the counter `(i, n, 0, 0)`. For target `d`, the counter `(i, n, 1 + d, 0)` gives a normal (the
   first of `box_muller`'s pair) and, from the third word, `y = target + width·(uniform − ½)`.
3. Take the gradient of the mean of `weight · loss`, with the loss summed over targets.
4. Apply AdamW and then the lasso, and move the averaged weights towards the new ones by `ema_rate`.

The held-out loss is the weighted mean under the averaged weights. Its example `i` is `held_rows[i]`, with
the counters `(i, 0, ·, 1)`, so every evaluation sees the same noise.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

import numpy as np

from follmer.kernels.sampling_spec import TIME_INPUTS, Network

BETA_1 = 0.9
BETA_2 = 0.99
EPSILON = 1e-8
BATCH_MULTIPLE = 64
# Keeps exp(log s) and the standardised error finite while a fit is far off.
LOG_SCALE_LIMIT = 15.0
SUMMARY_LIMIT = (
    8.0  # on the standardised outputs that a field is given, since half precision needs them small
)
BEND = 1.0
DISTANCE_LIMIT = 1e6  # in a feature's standard deviations; float32 resolves no more once it is squashed
LEAST_RATE = 1e-12  # keeps the log of an event's chance finite
PROBIT_LIMIT = 2e-6  # the least tail probability that float32 jitter resolves


def mean_link(output: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """μ from the network's output. It grows exponentially from ±BEND for a stretch `reach`, which may be 0.

    A network extrapolates along straight lines. The bend lets it follow a heavy-tailed mean.
    """
    excess = (np.abs(output) - BEND).clip(0, reach)
    return output + np.copysign(np.expm1(excess) - excess, output)


class Loss(IntEnum):
    CRPS = 0  # SiLU; the outputs give μ (see `mean_link`), then log s, of a Gaussian for each target
    FIELD = 1  # ReLU; z, t and σ come before the inputs, and the output's squared error is taken from u
    SQUARED = 2  # ReLU; the output's squared error from y
    # SiLU; the log loss of events (y is 1 or 0), whose chance is 1 − exp(−width·softplus(output + base)).
    # At a width of 1 that is logistic regression, and in general the width is an exposure. No jitter.
    EVENT = 3
    MATCH = 4  # SiLU; the output's squared error from y, times the width. No jitter.

    @property
    def silu(self) -> bool:
        return self not in (Loss.FIELD, Loss.SQUARED)


@dataclass(frozen=True)
class TimeLaw:
    """`t` and `σ` are the sine and cosine of an angle that is uniform on [low, high]. See `Loss.FIELD`."""

    low: float = 0.0
    high: float = np.pi / 2
    times_t: bool = False  # the loss is weighted by t
    over_sigma: bool = False  # the loss is weighted by 1/σ


@dataclass(frozen=True, eq=False)
class PiecewiseLinearEncoding:
    """Piecewise-linear features that follow a network's plain inputs.

    Ramp `k` is `clip((x[columns[k]] − low[k]) / (high[k] − low[k]), 0, 1) − centre[k]`. A column's ramps
    are consecutive, and each starts where the last ended.
    """

    columns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    low: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    high: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    centre: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    def __len__(self) -> int:
        return len(self.columns)


@dataclass(frozen=True, eq=False)
class Member:
    dataset: int  # its place along the lesson's first axis
    key: int  # a uint64 Philox key
    train_rows: np.ndarray  # int64, shuffled
    held_rows: np.ndarray  # int64; a row may repeat, to average the noise


@dataclass(frozen=True, eq=False)
class TrainingProblem:
    """Arrays are float32 and C-contiguous. An axis marked `|1` may have length 1, and is then shared."""

    loss: Loss
    inputs: np.ndarray  # (datasets|1, rows, features)
    targets: np.ndarray  # (datasets, rows, targets)
    # As targets: the width of the uniform jitter around each. Under CRPS, a negative one leaves its cell out.
    widths: np.ndarray
    weights: np.ndarray  # (rows,)
    batch: int  # a multiple of BATCH_MULTIPLE
    decay: float = 0.0  # a step multiplies the weights by 1 − rate·decay
    lasso: float = 0.0  # a step moves the weights of `inputs` and `ramps` up to rate·lasso towards zero
    ramps: PiecewiseLinearEncoding = field(default_factory=PiecewiseLinearEncoding)
    reach: float | np.ndarray = 0.0  # one, or one a target; see `mean_link`
    time: TimeLaw = field(default_factory=TimeLaw)
    base: float | np.ndarray = 0.0  # one, or one a target; see `Loss.EVENT`
    # For a field: a jittered target is a probability, kept PROBIT_LIMIT from 0 and 1, and y is its normal
    # quantile.
    probit: bool = False

    def layer_sizes(self, hidden: tuple[int, ...]) -> list[int]:
        targets = self.targets.shape[2]
        inputs = self.inputs.shape[2] + len(self.ramps) + (targets + TIME_INPUTS) * (self.loss == Loss.FIELD)
        return [inputs, *hidden, 2 * targets if self.loss == Loss.CRPS else targets]


def held_weights(problem: TrainingProblem, members: list[Member]) -> np.ndarray:
    return np.array([problem.weights[member.held_rows].sum(dtype=np.float64) for member in members])


class Trainer(Protocol):
    """What the fitting loop drives. `active` holds member numbers."""

    def advance(self, active: np.ndarray, steps: range, rates: np.ndarray, ema_rate: float) -> np.ndarray:
        """Take these steps, counted from 0, at one rate an active member. Return their held-out losses."""

    def keep(self, active: np.ndarray) -> None:
        """Remember these members' averaged weights."""


class StackTrainer(Trainer, Protocol):
    """Made from a lesson, its members and their starting network."""

    path: str

    def kept(self) -> Network:
        """Each member as last remembered, or as it started."""
