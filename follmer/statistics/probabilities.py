"""Probabilities of given responses. `y` is float64 (rows, targets), and NaN there gives NaN.

With several targets, each gets its own marginal probability.
"""

import numpy as np

from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.response import latent_interval
from follmer.engine.sampling import DEFAULTS
from follmer.errors import FollmerError
from follmer.kernels.noise import WORD, Stream, philox, stream_keys
from follmer.kernels.sampling_spec import Transform
from follmer.statistics import normal
from follmer.statistics.flowmap import FlowMap, invert, over_chunks
from follmer.statistics.marginals import LAW_DRAWS, fixed_draws, shares

_HELD = 48  # values a row that the inversion holds, and few enough rows to stay in cache
_NARROW = 1e-7  # between scores this close, density times width is more exact than a difference of CDFs


def cdf(model: Model, features: np.ndarray, y: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """P(Y ≤ y): (replicates, rows, targets)."""
    return _tail(model, features, y, options, upper=False)


def exceedance(model: Model, features: np.ndarray, y: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """P(Y > y): (replicates, rows, targets). With one target it keeps its digits where 1 − cdf would be 0."""
    return _tail(model, features, y, options, upper=True)


def cdf_limits(model: Model, features: np.ndarray, y: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """P(Y < y) and P(Y ≤ y), which differ by the mass at y: (replicates, rows, targets, 2)."""

    def work(flow: FlowMap, rows: slice) -> np.ndarray:
        if model.targets > 1:
            return shares(fixed_draws(flow, LAW_DRAWS), y[rows])
        low, high, _ = _score_interval(flow, *_latent_ends(model, y[rows]))
        return normal.cdf(np.stack([low, high], axis=-1))[:, :, None]

    held = _HELD if model.targets == 1 else LAW_DRAWS
    return over_chunks(model, features, options, held, (model.targets, 2), work)


def randomised(limits: np.ndarray, seed: int, first_row: int) -> np.ndarray:
    """A uniform point between each pair of (..., rows, targets, 2), keyed by the row's global number."""
    rows, targets = limits.shape[-3:-1]
    row = np.arange(first_row, first_row + rows, dtype=np.uint64)[:, None]
    # No draw is numbered WORD, so these are unrelated to the draws of the same seed.
    word = philox(stream_keys(seed, Stream.SAMPLING, 0), row & WORD, row >> 32, WORD, np.arange(targets))[0]
    return limits[..., 0] + (word + 0.5) / 2**32 * (limits[..., 1] - limits[..., 0])


def log_prob(model: Model, features: np.ndarray, y: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """(replicates, rows): the log mass of a whole number, point mass or bound, else the log density."""
    if model.targets > 1:
        raise FollmerError(
            f"log_prob needs a model of one target, and this one has {model.targets}; "
            "judge it by the energy score, or fit the target alone"
        )

    def work(flow: FlowMap, rows: slice) -> np.ndarray:
        start, end = _latent_ends(model, y[rows])
        low, high, log_slope = _score_interval(flow, start, end)
        with np.errstate(divide="ignore", invalid="ignore"):
            # Where the response is continuous, a width of 1 leaves the density.
            width = np.where((start < end) | bool(model.response.transform.whole[0]), end - start, 1)
            narrow = normal.log_density(high) + log_slope + np.log(width)
            found = np.where(high - low < _NARROW, narrow, normal.log_mass(low, high))
        return np.where(np.isnan(high), np.nan, found)

    return over_chunks(model, features, options, _HELD, (), work)


def _tail(model: Model, features: np.ndarray, y: np.ndarray, options: Options, upper: bool) -> np.ndarray:
    if model.targets > 1:
        below = cdf_limits(model, features, y, options)[..., 1]
        return 1 - below if upper else below

    def work(flow: FlowMap, rows: slice) -> np.ndarray:
        end = _latent_ends(model, y[rows])[1]
        scores = _score_interval(flow, end, end)[1]
        return normal.cdf(-scores if upper else scores)[..., None]

    return over_chunks(model, features, options, _HELD, (1,), work)


def _latent_ends(model: Model, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(rows,) each. Y < y where the latent value is under the first, and Y ≤ y under the second."""
    transform, response = model.response.transform, model.response
    lower, upper = (transform.lower, transform.upper) if response.unit[0] else (response.offset,) * 2
    start, end = _unbounded_ends(transform, y)
    start = np.where(y <= lower, -np.inf, np.where(y > upper, np.inf, start))
    end = np.where(y < lower, -np.inf, np.where(y >= upper, np.inf, end))
    return start[:, 0], end[:, 0]


def _unbounded_ends(transform: Transform, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if transform.whole[0]:
        return latent_interval(transform, np.ceil(y))[0], latent_interval(transform, np.floor(y))[1]
    return latent_interval(transform, y)


def _score_interval(flow: FlowMap, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, ...]:
    """The normal scores of both ends, and the log derivative at the second: (replicates, rows) each."""
    high, log_slope = invert(flow, end)
    if not (apart := start < end).any():
        return high, high, log_slope
    return np.where(apart, invert(flow, np.where(apart, start, np.nan))[0], high), high, log_slope
