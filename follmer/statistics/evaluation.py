"""Scoring a model on held-out rows, in memory that does not grow with their number."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from follmer.engine.limits import whole_number
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import DEFAULTS, rows_per_chunk, sample
from follmer.errors import FollmerError
from follmer.statistics.flowmap import is_stochastic
from follmer.statistics.intervals import conformal_supports, interval
from follmer.statistics.marginals import order_statistics, shares
from follmer.statistics.probabilities import cdf_limits, log_prob, randomised
from follmer.statistics.scores import crps, energy_score
from follmer.statistics.summaries import checked_levels, mean, quantiles

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
DRAWS = 500
PIT_BINS = 200
SHOWN_ROWS = 200
_MAX_DRAWS = 1_000_000


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Means over the rows that have every target."""

    names: tuple[str, ...]
    rows: int
    rows_without_target: int
    draws: int
    levels: np.ndarray
    crps: np.ndarray  # (targets,)
    rmse: np.ndarray  # (targets,)
    energy_score: float | None  # for several targets
    log_score: float | None  # the mean of −log_prob, for one target; infinite if an outcome is impossible
    # By name, each (levels, targets): the quantile intervals' `coverage` and `width`; `pit_coverage`, which
    # a right model meets even where ties make intervals over-cover; and `conformal_coverage` and
    # `conformal_width`, which are NaN at a level that the model is not calibrated for.
    intervals: dict[str, np.ndarray]
    discrete: np.ndarray  # (targets,), bool: whole numbers or point masses
    pit_counts: np.ndarray  # (PIT_BINS, targets)
    shown_features: np.ndarray  # a random few of the rows, for pictures
    shown_y: np.ndarray
    options: Options

    def summary(self) -> dict[str, Any]:
        """Plain JSON values. A score that is not finite is None."""

        def by_level(target: int) -> Iterator[dict[str, float]]:
            for place, level in enumerate(self.levels.tolist()):
                found = {name: float(table[place, target]) for name, table in self.intervals.items()}
                if not self.discrete[target]:
                    del found["pit_coverage"]
                yield {"level": level} | {name: value for name, value in found.items() if np.isfinite(value)}

        joint = {"energy_score": self.energy_score, "log_score": self.log_score}
        return {
            "rows": self.rows,
            "rows_without_target": self.rows_without_target,
            "draws": self.draws,
            **{name: _plain(score) for name, score in joint.items() if score is not None},
            "targets": {
                name: {
                    "crps": _plain(self.crps[target]),
                    "rmse": _plain(self.rmse[target]),
                    "intervals": list(by_level(target)),
                }
                for target, name in enumerate(self.names)
            },
        }


def evaluate(
    model: Model,
    features: np.ndarray,
    y: np.ndarray,
    options: Options = DEFAULTS,
    *,
    levels: Any = LEVELS,
    draws: int = DRAWS,
    seed: int = 0,
) -> Evaluation:
    """`y` is (rows, targets), with NaN for missing."""
    return evaluate_batches(model, [(features, y)], options, levels=levels, draws=draws, seed=seed)


def evaluate_batches(
    model: Model,
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    options: Options = DEFAULTS,
    *,
    levels: Any = LEVELS,
    draws: int = DRAWS,
    seed: int = 0,
) -> Evaluation:
    """`evaluate` on a stream of (features, y). How the rows are split changes nothing but rounding."""
    model = model.fitted()
    levels, draws = checked_levels(levels), whole_number("the number of draws", draws, 2, _MAX_DRAWS)
    totals: dict[str, Any] = defaultdict(float)
    rows = missing = 0
    generator = np.random.default_rng(seed)
    # The rows shown are those with the lowest random tickets so far: tickets, features and y.
    shown: list[np.ndarray] = [
        np.empty(0),
        np.empty((0, model.encoder.width), np.float32),
        np.empty((0, model.targets)),
    ]
    for features, y in _pieces(batches, rows_per_chunk(model, 2 * draws)):
        known = ~np.isnan(y).any(axis=1)
        missing += int(np.count_nonzero(~known))
        features, y = features[known], y[known]
        for name, total in _sums(model, features, y, options, levels, draws, seed, rows).items():
            totals[name] += total
        rows += len(y)
        shown = [
            np.concatenate(pair) for pair in zip(shown, (generator.random(len(y)), features, y), strict=True)
        ]
        shown = [array[np.argsort(shown[0])[:SHOWN_ROWS]] for array in shown]
    if not rows:
        raise FollmerError("no row has a value for every target, so there is nothing to evaluate")

    counts, transform = totals.pop("pit_counts").astype(np.int64), model.response.transform
    means = {name: total / rows for name, total in totals.items()}
    return Evaluation(
        names=model.response.names,
        rows=rows,
        rows_without_target=missing,
        draws=draws,
        levels=levels,
        crps=means.pop("crps"),
        rmse=np.sqrt(means.pop("squared_error")),
        energy_score=means.pop("energy_score", None),
        log_score=means.pop("log_score", None),
        intervals=means,
        discrete=(transform.whole > 0) | (transform.gaps > 0).any(axis=1),
        pit_counts=counts,
        shown_features=shown[1],
        shown_y=shown[2],
        options=options,
    )


def _plain(score: float) -> float | None:
    return float(score) if np.isfinite(score) else None


def _pieces(batches: Iterable[tuple[np.ndarray, np.ndarray]], size: int) -> Iterator[tuple[np.ndarray, ...]]:
    for features, y in batches:
        for start in range(0, len(y), size):
            yield features[start : start + size], y[start : start + size]


def _sums(
    model: Model,
    features: np.ndarray,
    y: np.ndarray,
    options: Options,
    levels: np.ndarray,
    count: int,
    seed: int,
    first_row: int,
) -> dict[str, Any]:
    """Every score, summed over these rows."""
    draws = sample(model, features, count, seed, options, first_row=first_row)[0]
    draws = np.ascontiguousarray(draws.swapaxes(1, 2))
    sums = {"crps": crps(draws, y).sum(axis=0)}
    if model.targets > 1:
        sums["energy_score"] = energy_score(draws, y).sum()

    tails = np.concatenate([(1 - levels) / 2, (1 + levels) / 2])
    stochastic = is_stochastic(model, options)
    if stochastic:
        centre, ends, limits = draws.mean(axis=-1), order_statistics(draws, tails), shares(draws, y)
    else:
        centre, ends = mean(model, features, options)[0], quantiles(model, features, tails, options)[0]
        limits = cdf_limits(model, features, y, options)[0]
        if model.targets == 1:
            sums["log_score"] = -log_prob(model, features, y, options).sum()
    sums["squared_error"] = np.square(centre - y).sum(axis=0)
    sums["coverage"], sums["width"] = _covered(ends[:, : len(levels)], ends[:, len(levels) :], y[:, None])

    pit = randomised(limits, seed, first_row)
    sums["pit_coverage"] = (np.abs(2 * pit - 1)[:, None] <= levels[:, None]).sum(axis=0)
    sums["pit_counts"] = np.column_stack([np.histogram(column, PIT_BINS, (0, 1))[0] for column in pit.T])

    conformal = np.full((2, len(levels), model.targets), np.nan)
    for place, level in enumerate(levels):
        if conformal_supports(model, level) and not stochastic:
            low, high = interval(model, features, level, "conformal", options)[0].swapaxes(0, 1)
            conformal[:, place] = _covered(low, high, y)
    sums["conformal_coverage"], sums["conformal_width"] = conformal
    return sums


def _covered(low: np.ndarray, high: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ((low <= y) & (y <= high)).sum(axis=0), (high - low).sum(axis=0)
