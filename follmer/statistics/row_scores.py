"""Scores of held-out rows, a chunk at a time, summed by segment."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from follmer.engine.laws import is_stochastic, rows_per_chunk
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import moments, sample
from follmer.statistics.intervals import conformal_supports, interval
from follmer.statistics.joint import lacks_density
from follmer.statistics.marginals import order_statistics, shares
from follmer.statistics.probabilities import cdf_limits, log_prob, randomised
from follmer.statistics.scores import crps, energy_score, pinball
from follmer.statistics.segments import segment_sums
from follmer.statistics.summaries import mean, quantiles

PINBALL_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


@dataclass(frozen=True, eq=False)
class Scored:
    """One chunk of rows."""

    rows: slice
    draws: np.ndarray  # (rows, targets, draws)
    pit: np.ndarray  # (rows, targets): the CDF at the outcome, with ties split at random
    tied: np.ndarray  # (targets,), bool: some outcome has a probability of its own
    scores: dict[str, np.ndarray]  # each (rows,), (rows, targets) or (rows, levels, targets)

    def add_to(self, sums: dict[str, np.ndarray], weights: np.ndarray, codes: np.ndarray, count: int) -> None:
        """Add each score's weighted sum in each of `count` segments. The arguments cover all chunks' rows."""
        for name, score in self.scores.items():
            own = segment_sums((score.T * weights[self.rows]).T, codes[self.rows], count)
            sums[name] = sums.get(name, 0) + own


def predicted_means(
    model: Model, features: np.ndarray, options: Options, draws: int, seed: int
) -> np.ndarray:
    """(rows, targets). A stochastic solver's come from other draws than those that are scored."""
    if is_stochastic(model, options):
        return moments(model, features, draws, seed ^ 1, options)[0, ..., 0]
    return mean(model, features, options)[0]


def scored_chunks(
    model: Model,
    features: np.ndarray,
    y: np.ndarray,
    options: Options,
    levels: np.ndarray,
    count: int,
    seed: int,
) -> Iterator[Scored]:
    """`y` is (rows, targets), with none missing. `levels` are those of intervals, and `count` is of draws."""
    size = rows_per_chunk(model, 4 * count)
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        yield _scored(model, features[rows], y[rows], options, levels, count, seed, rows)


def _scored(
    model: Model,
    features: np.ndarray,
    y: np.ndarray,
    options: Options,
    levels: np.ndarray,
    count: int,
    seed: int,
    rows: slice,
) -> Scored:
    draws = sample(model, features, count, seed, options, first_row=rows.start)[0]
    draws = np.ascontiguousarray(draws.swapaxes(1, 2))
    scores = {"crps": crps(draws, y)}
    if model.targets > 1:
        scores["energy_score"] = energy_score(draws, y)

    wanted = np.concatenate([(1 - levels) / 2, (1 + levels) / 2, PINBALL_LEVELS])
    if stochastic := is_stochastic(model, options):
        found = order_statistics(draws, wanted)
        limits = shares(draws, y)
    else:
        found = quantiles(model, features, wanted, options)[0]
        limits = cdf_limits(model, features, y, options)[0]
        if model.targets == 1 or not lacks_density(model):
            scores["log_score"] = -log_prob(model, features, y, options)[0]
    low, high, inner = np.split(found, [len(levels), 2 * len(levels)], axis=1)
    scores["coverage"], scores["width"] = _covered(low, high, y[:, None])
    scores["pinball"] = pinball(inner, y, PINBALL_LEVELS)

    tied = np.asarray((limits[..., 0] < limits[..., 1]).any(axis=0))
    if stochastic:  # the outcome's rank among the draws is what is uniform
        limits = (count * limits + [0, 1]) / (count + 1)
    pit = randomised(limits, seed, rows.start)
    scores["pit_coverage"] = np.abs(2 * pit - 1)[:, None] <= levels[:, None]

    conformal = np.full((2, *low.shape), np.nan)
    for place, level in enumerate(levels):
        if conformal_supports(model, level) and not stochastic:
            ends = interval(model, features, level, "conformal", options)[0]
            conformal[:, :, place] = _covered(ends[:, 0], ends[:, 1], y)
    scores["conformal_coverage"], scores["conformal_width"] = conformal
    return Scored(rows, draws, pit, tied, scores)


def _covered(low: np.ndarray, high: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (low <= y) & (y <= high), high - low
