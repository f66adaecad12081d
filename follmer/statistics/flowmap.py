"""The map from noise to one target, which is monotone, and its inverse.

The noise that reaches a value is that value's *normal score*: the CDF there is Φ(score).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.backends import get_sampler
from follmer.engine.limits import require_memory
from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.engine.response import compress_tails
from follmer.engine.sampling import condition, rows_per_chunk
from follmer.errors import FollmerError
from follmer.kernels.sampling_spec import Batch, adds_noise

# The inverse joins the map's values at multiples of CELL by straight lines. Density and CDF then agree
# exactly, and a cell is wide enough that float32 rounding does not show in its slope.
CELL = 2.0**-7
_REACH = 32.0  # past this much noise, the map goes on with slope 1


def is_stochastic(model: Model, options: Options) -> bool:
    return adds_noise(table_for(model, options))


@dataclass(frozen=True, eq=False)
class FlowMap:
    """The maps of some rows. After `select`, each replicate may hold different rows."""

    model: Model
    options: Options
    batch: Batch

    def __call__(self, noise: np.ndarray, latent: bool = False) -> np.ndarray:
        """From (replicates|1, rows|1, draws, targets) to (replicates, rows, draws, targets)."""
        out = np.empty((self.model.replicates, self.batch.rows, *noise.shape[2:]))
        given = replace(self.batch, draws=noise.shape[2], noise=np.ascontiguousarray(noise, np.float32))
        get_sampler(self.model, self.options, latent)[1].draw(given, out)
        return out

    def at(self, scores: np.ndarray, latent: bool = False) -> np.ndarray:
        """One target's values at scores that all rows share: (replicates, rows, scores)."""
        return self(scores[None, None, :, None], latent)[..., 0]

    def select(self, places: tuple[np.ndarray, np.ndarray]) -> "FlowMap":
        """The rows that `places_of` found."""
        replicates, rows = places
        conditions, location, scale = (
            np.ascontiguousarray(array[replicates % len(array), rows])
            for array in (self.batch.conditions, self.batch.location, self.batch.scale)
        )
        return replace(self, batch=replace(self.batch, conditions=conditions, location=location, scale=scale))


def places_of(wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An index of each replicate's wanted rows, filled up to one length with rows that are not wanted."""
    rows = np.argsort(~wanted, axis=1, kind="stable")[:, : wanted.sum(axis=1).max()]
    return np.arange(len(wanted))[:, None], rows


def over_chunks(
    model: Model,
    features: np.ndarray,
    options: Options,
    draws: int,
    shape: tuple[int, ...],
    work: Callable[[FlowMap, slice], np.ndarray],
) -> np.ndarray:
    """(replicates, rows, *shape), from `work` on chunks small enough to hold `draws` values a row."""
    if is_stochastic(model, options):
        raise FollmerError(
            f"the {options.solver or model.solver.name} solver is stochastic, so it has no flow map to read "
            "this from; use another solver, or work from draws"
        )
    if model.targets == 1:  # 16-bit rounding would make slopes noisy, and let close quantiles cross
        options = replace(options, precision="float32")
    require_memory(model.replicates * len(features) * int(np.prod(shape)))
    out, size = np.empty((model.replicates, len(features), *shape)), rows_per_chunk(model, draws)
    for start in range(0, len(features), size):
        rows = slice(start, start + size)
        out[:, rows] = work(FlowMap(model, options, condition(model, features[rows], options.threads)), rows)
    return out


def invert(flow: FlowMap, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal score of a latent value in each row, and the log of its derivative: both (replicates, rows).

    Infinities and NaN pass through.
    """
    batch, tail = flow.batch, flow.model.response.transform.tail
    shape = (flow.model.replicates, batch.rows)
    # A constant target is asked only about infinities.
    scale = np.where(batch.scale > 0, batch.scale, 1)[..., 0]
    residual = np.broadcast_to((latent - batch.location[..., 0]) / scale, shape)
    finite = np.isfinite(residual)
    residual, unchanged = np.where(finite, residual, 0), residual
    state = compress_tails(residual, tail)

    low, high, below, above = _bracket(replace(flow, batch=batch.in_state_units()), state, finite)
    with np.errstate(invalid="ignore"):
        inside = np.isfinite(high - low)
        slope = np.where(inside, (above - below) / CELL, 1)
        scores = np.where(np.isfinite(low), low + (state - below) / slope, high + (state - above))
    stretch = np.log1p(np.maximum(np.abs(residual) - tail, 0))
    return np.where(finite, scores, unchanged), -np.log(slope * scale) - stretch


def _bracket(flow: FlowMap, state: np.ndarray, searching: np.ndarray) -> np.ndarray:
    """The ends of the cell of noise that holds each state, then the states there: (4, replicates, rows).

    The search doubles outwards from 0, then halves. It asks its questions in a fixed order, so the answer
    rises with the state even where the network, far from its data, is not monotone.
    """
    tail = flow.model.response.transform.tail
    found = np.empty((4, *state.shape))
    low, high, below, above = found
    found[0::2], found[1::2] = -np.inf, np.inf
    probe = np.zeros(state.shape)
    while searching.any():
        if searching.mean() > 0.5:
            reached = flow(probe[..., None, None], latent=True)[..., 0, 0]
        else:
            places, reached = places_of(searching), np.zeros(state.shape)
            reached[places] = flow.select(places)(probe[places][..., None, None], latent=True)[..., 0, 0]
        reached = compress_tails(reached, tail)
        short = reached <= state
        for end, value, moves in ((low, below, searching & short), (high, above, searching & ~short)):
            end[:], value[:] = np.where(moves, probe, end), np.where(moves, reached, value)
        searching = searching & (high - low > CELL) & (low < _REACH) & (high > -_REACH)
        # An open end stands in as three times the other, whose midpoint doubles it.
        left = np.where(low > -np.inf, low, np.minimum(3 * high, -2))
        right = np.where(high < np.inf, high, np.maximum(3 * low, 2))
        probe = np.where(searching, (left + right) / 2, 0)
    return found
