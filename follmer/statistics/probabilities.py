"""Probabilities of given responses. `y` is float64 (rows, targets), and NaN there gives NaN.

With several targets, each gets its own marginal probability, but `log_prob` is joint.
"""

from dataclasses import replace

import numpy as np

from follmer.engine.laws import RowLaws
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.response import latent_interval, link_stretch
from follmer.engine.sampling import DEFAULTS
from follmer.kernels.cpu.law import score_latents
from follmer.kernels.law_spec import Laws
from follmer.kernels.noise import WORD, Stream, philox, stream_keys
from follmer.statistics import normal
from follmer.statistics.chunks import over_chunks
from follmer.statistics.joint import computed, log_copula, points_a_row, require_density
from follmer.statistics.marginals import LAW_DRAWS, fixed_draws, shares

_HELD = 200  # values a row; enough that a chunk's arrays stay in cache
_NARROW = 1e-7  # between scores this close, density times width is more exact than a difference of CDFs


def cdf(model: Model, features: np.ndarray, y: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """P(Y ≤ y): (replicates, rows, targets)."""
    return _tail(model, features, y, options, upper=False)


def exceedance(model: Model, features: np.ndarray, y: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """P(Y > y): (replicates, rows, targets). With one target it keeps its digits where 1 − cdf would be 0."""
    return _tail(model, features, y, options, upper=True)


def cdf_limits(model: Model, features: np.ndarray, y: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """P(Y < y) and P(Y ≤ y), which differ by the mass at y: (replicates, rows, targets, 2)."""

    def work(laws: RowLaws, rows: slice) -> np.ndarray:
        if model.targets > 1:
            return shares(fixed_draws(laws, LAW_DRAWS), y[rows])
        return np.stack(law_limits(laws.marginal(), y[rows, 0], options.threads), axis=-1)[:, :, None]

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
        require_density(model)

    def work(laws: RowLaws, rows: slice) -> np.ndarray:
        if model.targets == 1:
            return law_log_prob(laws.marginal(), y[rows, 0], options.threads)
        pairs = [(laws.marginal(target), own) for target, own in enumerate(y[rows].T)]
        found = log_copula(laws, [law_limits(*pair, options.threads) for pair in pairs])
        for target in np.flatnonzero(~computed(model)):
            found += law_log_prob(*pairs[target], options.threads)
        if model.relations is not None:
            found[:, model.relations.broken(y[rows])] = -np.inf
        return np.where(np.isnan(y[rows]).any(axis=1), np.nan, found)

    held = _HELD if model.targets == 1 else _HELD + points_a_row(model) * model.field.inputs // model.targets
    return over_chunks(model, features, options, held, (), work)


def law_limits(laws: Laws, y: np.ndarray, threads: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """P(Y < y) and P(Y ≤ y) for one target, with `y` one value a row: each (replicates, rows)."""
    low, high, _ = _score_interval(laws, *_latent_ends(laws, y), threads)
    masses = laws.support.masses
    return _mixed(laws, low, masses < y[..., None]), _mixed(laws, high, masses <= y[..., None])


def law_log_prob(laws: Laws, y: np.ndarray, threads: int | None = None) -> np.ndarray:
    """(replicates, rows), as `log_prob`."""
    support = laws.support
    gain = 1.0 if laws.gain is None else laws.gain
    if support.step and not support.counted:
        half = support.step / support.divisor / 2
        support = replace(support, step=0.0, least=support.least - half, greatest=support.greatest + half)
    start, end = latent_interval(support, y, gain)
    low, high, slope = _score_interval(laws, start, end, threads)
    tied = (start < end) | bool(support.step)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        width = np.where(tied, end - start, link_stretch(support, y / gain) / gain)
        found = np.where(np.isinf(high), -np.inf, normal.log_density(high) + np.log(width / slope))
        if (wide := high - low > _NARROW).any():
            found[wide] = normal.log_mass(low[wide], high[wide])
        if laws.chances is not None:
            found += np.log(laws.chances[..., -1])
            for place, mass in enumerate(support.masses):
                own = np.log(laws.chances[..., place] + np.where(tied, np.exp(found), 0))
                found = np.where(y == mass, own, found)
    return np.where(np.isnan(y), np.nan, found)


def _tail(model: Model, features: np.ndarray, y: np.ndarray, options: Options, upper: bool) -> np.ndarray:
    if model.targets > 1:
        below = cdf_limits(model, features, y, options)[..., 1]
        return 1 - below if upper else below

    def work(row_laws: RowLaws, rows: slice) -> np.ndarray:
        laws = row_laws.marginal()
        scores = score_latents(laws, _latent_ends(laws, y[rows, 0])[1], options.threads)[0]
        over = laws.support.masses > y[rows]
        return (_mixed(laws, -scores, over) if upper else _mixed(laws, scores, ~over))[..., None]

    return over_chunks(model, features, options, _HELD, (1,), work)


def _mixed(laws: Laws, scores: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The chance of the body up to these scores, and of the point masses flagged in `counted`."""
    total = normal.cdf(scores)
    if laws.chances is None:
        return total
    whole = (total == 1) & counted.all(axis=-1)
    total *= laws.chances[..., -1]
    for place in range(counted.shape[-1]):
        total += laws.chances[..., place] * counted[..., place]
    return np.where(whole, 1.0, np.minimum(total, 1))


def _latent_ends(laws: Laws, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return latent_interval(laws.support, y, 1.0 if laws.gain is None else laws.gain)


def _score_interval(
    laws: Laws, start: np.ndarray, end: np.ndarray, threads: int | None
) -> tuple[np.ndarray, ...]:
    """The body scores of both ends, and the latent value's slope at the second: (replicates, rows) each."""
    high, slope = score_latents(laws, end, threads)
    return score_latents(laws, start, threads)[0] if (start < end).any() else high, high, slope
