"""A row's law for one target, as a few dozen numbers: what every back end is given, and what it computes.

The law is a monotone map from a standard normal *score* `z` to the response.

1. **Point masses.** Mass `k` takes up the stretch of `u = Φ(z)` from `start[k]` to `start[k] + chance[k]`,
   which lies just after the part of the body that is under it. A `u` on no mass loses the stretches under
   it and is divided by the body's chance, and the normal quantile of that is the *body score*.
2. **Knots.** The row's curve takes the body score to the flow's final *state*.
3. **Residual.** A curve that all rows share takes the state to a residual `r`. It holds the fitted tails.
4. **Units**, in float64 from here on: the *latent* value is `x = location + scale·r`.
5. **Link** and **grid**, which `Support` defines.

Steps 1 to 3 are in float32, with probabilities carried as both `u` and `1 − u` so that both tails keep
their digits. A point mass is placed to about 1e-7.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

# Least-squares fits, highest power first. With s = √(−2 ln p) and p ≤ ½, −Φ⁻¹(p) = s − P(s)/Q(s) within 2e-6.
QUANTILE_P = (0.00260380523, 0.703646921, 5.0664232, 2.98804389)
QUANTILE_Q = (0.147191726, 2.04118432, 3.70848109, 1.0)
LEAST_CHANCE = 1e-30  # that formula holds down to here
# With t = 1/(1 + TAIL_RATE·z) and z ≥ 0, Φ(−z) = t·exp(P(t) − z²/2) within a relative 1e-6.
TAIL_RATE = 0.35
TAIL_P = (
    -0.192216815,
    0.782723627,
    -1.07717825,
    0.42800871,
    -0.0683058612,
    0.405026241,
    0.997460862,
    -1.96866635,
)
LINK_REACH = 80.0  # in units of softness; past this, exp(−·) would leave float32's range
LEAST_SLOPE = 1e-3  # of a row's knots
PACKED_SLOT = 0xFFFFFFFF  # the last word of the counters that `Counters.packed` uses

RULES = ("floor", "ceiling", "softness", "step", "origin", "divisor", "least", "greatest")


def _nothing(*shape: int) -> np.ndarray:
    return np.zeros((0, *shape))


@dataclass(frozen=True, eq=False)
class Curve:
    """Rising piecewise-linear functions, with even knots on ±reach. The end pieces go on for ever."""

    values: np.ndarray  # (..., knots), float32
    reach: float

    @staticmethod
    def identity(*shape: int) -> "Curve":
        return Curve(np.tile(np.array([-1, 1], np.float32), (*shape, 1)), 1.0)

    @property
    def knots(self) -> np.ndarray:
        return np.linspace(-self.reach, self.reach, self.values.shape[-1])

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Curve":
        return Curve(self.values[index], self.reach)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """One curve's values, in float64."""
        return extended(points, self.knots, self.values)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        return extended(values, self.values, self.knots)


def extended(points: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Linear interpolation through (xs, ys), continued along the end pieces."""
    xs, ys = xs.astype(np.float64), ys.astype(np.float64)
    under = np.minimum(points - xs[0], 0) * ((ys[1] - ys[0]) / max(xs[1] - xs[0], 1e-300))
    over = np.maximum(points - xs[-1], 0) * ((ys[-1] - ys[-2]) / max(xs[-1] - xs[-2], 1e-300))
    return np.interp(points, xs, ys) + under + over


@dataclass(frozen=True, eq=False)
class Support:
    """The values that a target can take, and the monotone map onto them from the latent value `x`.

    1. Link: `y = gain·(clip(x, floor, ceiling) + c·(f(x − floor) − f(x − ceiling)))`, where `c` is the
       softness and `f(d) = ln(1 + exp(−|d|/c))`. That is a softplus: the identity far inside the bounds,
       and a log or logit link within `c` of them. With `c = 0` it is a clip.
    2. Plateaus, lowest first: `y = max(y − length, min(y, value))`. Only format-1 models have any.
    3. Grid, if `step > 0`: `k = floor((y·divisor − origin)/step + ½)`, `y = (k·step + origin)/divisor`.
    4. `y = clip(y, least, greatest)`.
    5. With a list of `values`, the steps so far gave a place in it, and `y = values[y]`.
    """

    floor: float = -np.inf
    ceiling: float = np.inf
    softness: float = 0.0
    step: float = 0.0
    origin: float = 0.0
    divisor: float = 1.0  # keeps a decimal grid's values exactly those that its digits would parse to
    least: float = -np.inf
    greatest: float = np.inf
    masses: np.ndarray = field(default_factory=_nothing)  # the point masses, rising
    values: np.ndarray = field(default_factory=_nothing)  # rising
    plateaus: np.ndarray = field(default_factory=lambda: _nothing(2))  # each a value and a length
    # False where the grid is only the precision that values were recorded to, so that they have a density.
    counted: bool = True

    @cached_property
    def rules(self) -> np.ndarray:
        """RULES, the three counts, then the masses, the values and the plateaus, in float64."""
        lists = (self.masses, self.values, self.plateaus)
        head = [getattr(self, name) for name in RULES] + [len(part) for part in lists]
        return np.concatenate([head, *(part.ravel() for part in lists)], dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Laws:
    """One target's laws at some rows. An axis marked `|1` may have length 1, and is then shared."""

    support: Support
    residuals: Curve  # (replicates, ·)
    knots: Curve  # (replicates|1, rows|1, ·): an odd number of them, or else `Curve.identity`
    location: np.ndarray  # (replicates, rows), float64, C-contiguous like all that follow
    scale: np.ndarray  # as location
    gain: np.ndarray | None  # as location; None for 1
    chances: np.ndarray | None  # (replicates, rows, masses + 1), ending with the body's; None without masses
    edges: np.ndarray = field(default_factory=_nothing)  # the latent value at each mass; ±∞ outside the body

    @property
    def shape(self) -> tuple[int, ...]:
        return self.location.shape


@dataclass(frozen=True, eq=False)
class Counters:
    """Scores that the back end makes itself, with the keys of `noise.py`.

    Packed, draw `d` takes word `d % 4` of the counter `(row low word, row high word, d // 4, PACKED_SLOT)`.
    Then `u` is `noise.uniform` of that word, and `1 − u` is that of its complement. Otherwise the score is
    the starting noise that `noise.py` defines, at a quarter of the rate, as format-1 models have it.
    """

    keys: np.ndarray  # (replicates,), uint64
    first_row: int = 0
    first_draw: int = 0
    packed: bool = True


Scores = Counters | np.ndarray  # an array is (replicates|1, rows|1, draws), float32


class LawSampler(Protocol):
    """A back end's evaluation of laws. `out` is (replicates, rows, draws), and may be strided."""

    def draw(self, laws: Laws, scores: Scores, out: np.ndarray, states: np.ndarray | None = None) -> None:
        """Fill `out`, float32 or float64. Given `states`, float32 and shaped alike, they stand for step 2."""

    def body_scores(self, laws: Laws, scores: Scores, out: np.ndarray) -> None:
        """Fill `out`, float32, with the result of step 1. It is finite on a mass, and means nothing there."""


def float32_limits(support: Support) -> tuple[float, float]:
    """The least and greatest float32 within the support, which plain rounding could leave."""
    if support.step or not support.softness:
        return -np.inf, np.inf
    with np.errstate(over="ignore"):
        least, greatest = np.float32(support.least), np.float32(support.greatest)
    if float(least) < support.least:
        least = np.nextafter(least, np.float32(np.inf))
    if float(greatest) > support.greatest:
        greatest = np.nextafter(greatest, np.float32(-np.inf))
    return float(least), float(greatest)
