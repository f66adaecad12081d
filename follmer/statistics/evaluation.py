"""Judging a model on held-out rows: scores, predictive checks, and what drives its answers."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from follmer.engine.limits import whole_number
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import DEFAULTS, sample
from follmer.errors import FollmerError
from follmer.progress import Progress, silent
from follmer.statistics import normal
from follmer.statistics.chance import effective_rows
from follmer.statistics.checks import FALSE_ALARM, LEAST_DRAWS, Check, Checker
from follmer.statistics.drivers import ASPECTS, drivers
from follmer.statistics.row_scores import PINBALL_LEVELS, predicted_means, scored_chunks
from follmer.statistics.scores import featureless_crps
from follmer.statistics.segments import Segments, segment_sums
from follmer.statistics.summaries import checked_levels

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
DRAWS = 500
PIT_BINS = 200
SHOWN_ROWS = 200
_MAX_DRAWS = 1_000_000
_SAMPLED_ROWS = 1000  # on which point masses and drivers are looked for
_PILOT_DRAWS = 8000
_FINDINGS_A_KIND = 3
_INTERVAL_SCORES = ("coverage", "width", "pit_coverage", "conformal_coverage", "conformal_width")


@dataclass(frozen=True, eq=False)
class Scores:
    """Weighted means over some rows."""

    rows: int
    levels: np.ndarray
    crps: np.ndarray  # (targets,)
    rmse: np.ndarray  # (targets,)
    skill: np.ndarray  # (targets,): 1 − CRPS over that of a model with no features
    pinball: np.ndarray  # (PINBALL_LEVELS, targets)
    energy_score: float | None  # for several targets
    log_score: float | None  # the mean of −log_prob, where there is one; infinite if an outcome is impossible
    # By name, each (levels, targets): the quantile intervals' `coverage` and `width`; `pit_coverage`, which
    # a right model meets even where ties make intervals over-cover; and `conformal_coverage` and
    # `conformal_width`, which are NaN at a level that the model is not calibrated for.
    intervals: dict[str, np.ndarray]

    @staticmethod
    def of(sums: dict[str, np.ndarray], levels: np.ndarray, segments: Any = slice(None)) -> "Scores":
        """From weighted sums by segment, which include `rows` and `weight`. `segments` indexes them."""
        means = {
            name: each[segments].sum(axis=0) / sums["weight"][segments].sum() for name, each in sums.items()
        }
        reference = means["featureless_crps"]
        return Scores(
            rows=int(sums["rows"][segments].sum()),
            levels=levels,
            crps=means["crps"],
            rmse=np.sqrt(means["squared_error"]),
            skill=1 - means["crps"] / np.where(reference > 0, reference, np.nan),
            pinball=means["pinball"],
            energy_score=means.get("energy_score"),
            log_score=means.get("log_score"),
            intervals={name: means[name] for name in _INTERVAL_SCORES},
        )

    def of_target(self, target: int, discrete: bool) -> dict[str, Any]:
        """Plain JSON values. A score that is not finite is None."""
        names = [name for name in self.intervals if discrete or name != "pit_coverage"]
        intervals = [
            {"level": level}
            | {
                name: value
                for name in names
                if (value := plain(self.intervals[name][at, target])) is not None
            }
            for at, level in enumerate(self.levels.tolist())
        ]
        losses = zip(PINBALL_LEVELS.tolist(), self.pinball[:, target], strict=True)
        return {
            "crps": plain(self.crps[target]),
            "rmse": plain(self.rmse[target]),
            "skill": plain(self.skill[target]),
            "pinball": plain(self.pinball[:, target].mean()),
            "quantiles": [{"level": level, "pinball": plain(loss)} for level, loss in losses],
            "intervals": intervals,
        }


@dataclass(frozen=True, eq=False)
class Evaluation(Scores):
    """A model's record on the rows that have every target. `findings` says what is off; `summary` has all."""

    names: tuple[str, ...]
    rows_without_target: int
    effective_rows: float  # fewer than `rows` under unequal weights
    draws: int
    discrete: np.ndarray  # (targets,), bool: outcomes tie, on a grid or at point masses
    pit_counts: np.ndarray  # (PIT_BINS, targets), weighted, and summing to `rows`
    checks: list[list[Check]]  # by target
    worse_than_featureless: np.ndarray  # (targets,), bool: beyond chance
    drivers: dict[str, np.ndarray]  # by column, (ASPECTS, targets)
    by: str | None
    segments: dict[str, Scores]  # by label
    shown_features: np.ndarray  # a random few of the rows, for pictures
    shown_y: np.ndarray
    options: Options

    @property
    def findings(self) -> list[str]:
        """What is off beyond chance, and by enough to matter, in plain sentences."""
        return [
            f"{name}: {sentence}" if len(self.names) > 1 else sentence
            for target, name in enumerate(self.names)
            for sentence in self._findings(target)
        ]

    def summary(self) -> dict[str, Any]:
        """Plain JSON values. A score that is not finite is None."""
        joint = {"energy_score": self.energy_score, "log_score": self.log_score}
        return {
            "findings": self.findings,
            "rows": self.rows,
            "rows_without_target": self.rows_without_target,
            "draws": self.draws,
            **({} if self.by is None else {"by": self.by}),
            **{name: plain(score) for name, score in joint.items() if score is not None},
            "targets": {name: self._target_summary(target) for target, name in enumerate(self.names)},
        }

    def __repr__(self) -> str:
        return "\n".join([f"<Evaluation of {self.rows:,} rows>", *(self.findings or ["Nothing is off."])])

    def _findings(self, target: int) -> list[str]:
        found = []
        if self.worse_than_featureless[target]:
            found.append(
                f"The CRPS is {-self.skill[target]:.1%} worse than that of a model with no features."
            )
        by_kind = defaultdict(list)
        for check in self.checks[target]:
            if check.off:
                by_kind[check.kind].append(check)
        for kind, checks in by_kind.items():
            checks.sort(
                key=lambda check: -abs(check.observed - check.predicted) / (check.high - check.low or 1)
            )
            found += [check.sentence() for check in checks[:_FINDINGS_A_KIND]]
            if more := len(checks[_FINDINGS_A_KIND:]):
                found[-1] += f" {more} more of the {kind} checks {'is' if more == 1 else 'are'} off."
        return found

    def _target_summary(self, target: int) -> dict[str, Any]:
        discrete = self.discrete[target]
        found = self.of_target(target, discrete)
        found["checks"] = list(map(asdict, self.checks[target]))
        effects = {name: effect[:, target] for name, effect in self.drivers.items()}
        found["drivers"] = [
            {"column": name} | dict(zip(ASPECTS, map(plain, effects[name]), strict=True))
            for name in sorted(effects, key=lambda name: -effects[name][:2].sum())
        ]
        if self.by is not None:
            found["segments"] = [
                {"segment": label, "rows": scores.rows} | scores.of_target(target, discrete)
                for label, scores in self.segments.items()
            ]
        return found


def evaluate(
    model: Model,
    features: np.ndarray,
    y: np.ndarray,
    options: Options = DEFAULTS,
    *,
    weights: np.ndarray | None = None,
    by: Segments | None = None,
    levels: Any = LEVELS,
    draws: int = DRAWS,
    seed: int = 0,
    progress: Progress = silent,
) -> Evaluation:
    """`y` is (rows, targets), with NaN for missing. Draws are held a chunk at a time."""
    model = model.fitted()
    levels = checked_levels(levels)
    draws = max(whole_number("the number of draws", draws, 2, _MAX_DRAWS), LEAST_DRAWS)
    known = ~np.isnan(y).any(axis=1)
    weights = np.ones(len(y)) if weights is None else weights
    if not (used := known & (weights > 0)).any():
        raise FollmerError("no row has a value for every target, so there is nothing to evaluate")
    features = features[used]
    y = y[used]
    weights = weights[used]
    codes = np.zeros(len(y), np.int64)
    if by is not None:
        present, codes = np.unique(by.codes[used], return_inverse=True)
        by = replace(by, labels=tuple(by.labels[code] for code in present), codes=codes)
    count = codes.max() + 1

    # Weighted sampling without replacement (Efraimidis and Spirakis, 2006).
    sampled = np.argsort(np.random.default_rng(seed).exponential(size=len(y)) / weights)[:_SAMPLED_ROWS]
    pilot = sample(model, features[sampled], _PILOT_DRAWS // len(sampled), seed ^ 1, options)[0]
    means = predicted_means(model, features, options, draws, seed)
    alpha = FALSE_ALARM / model.targets
    checkers = [
        Checker(y[:, target], weights, means[:, target], pilot[..., target], by, alpha)
        for target in range(model.targets)
    ]
    reference = featureless_crps(y, weights)
    sums = plain_sums(y, means, reference, weights, codes, count)
    excess = -reference
    discrete = np.zeros(model.targets, bool)
    for chunk in scored_chunks(model, features, y, options, levels, draws, seed):
        chunk.add_to(sums, weights, codes, count)
        for target, checker in enumerate(checkers):
            checker.add(chunk.rows, chunk.draws[:, target], chunk.pit[:, target])
        excess[chunk.rows] += chunk.scores["crps"]
        discrete |= chunk.tied
        progress("scoring", min(chunk.rows.stop / len(y), 1.0))

    scores = Scores.of(sums, levels)
    unit_weights = weights / weights.mean()
    return Evaluation(
        **vars(scores),
        names=model.response.names,
        rows_without_target=int(np.count_nonzero(~known)),
        effective_rows=effective_rows(unit_weights),
        draws=draws,
        discrete=discrete | [len(np.unique(own)) < 0.9 * own.size for own in pilot.T],
        pit_counts=np.column_stack(
            [np.histogram(checker.pit, PIT_BINS, (0, 1), weights=unit_weights)[0] for checker in checkers]
        ),
        checks=[checker.checks() for checker in checkers],
        worse_than_featureless=_above_zero(excess, unit_weights, checkers[0].alpha) & (scores.skill < -0.02),
        drivers=drivers(model, features[sampled], options),
        by=None if by is None else by.name,
        segments={
            label: Scores.of(sums, levels, slice(at, at + 1))
            for at, label in enumerate(by.labels if by else ())
        },
        shown_features=features[sampled[:SHOWN_ROWS]],
        shown_y=y[sampled[:SHOWN_ROWS]],
        options=options,
    )


def plain_sums(
    y: np.ndarray,
    means: np.ndarray,
    reference: np.ndarray,
    weights: np.ndarray,
    codes: np.ndarray,
    count: int,
) -> dict[str, np.ndarray]:
    """The sums for `Scores.of` that need no draws. `reference` is each outcome's featureless CRPS."""
    by_row = {
        "rows": np.ones(len(y)),
        "weight": weights,
        "squared_error": weights[:, None] * np.square(means - y),
        "featureless_crps": weights[:, None] * reference,
    }
    return {name: segment_sums(values, codes, count) for name, values in by_row.items()}


def plain(score: float) -> float | None:
    return float(score) if np.isfinite(score) else None


def _above_zero(values: np.ndarray, weights: np.ndarray, alpha: float) -> np.ndarray:
    """A one-sided z-test of each column's weighted mean. It is not tried on a handful of rows."""
    centre = np.average(values, axis=0, weights=weights)
    error = np.sqrt(np.square(weights) @ np.square(values - centre)) / weights.sum()
    return (centre > normal.quantile(np.array(1 - alpha)) * error) & (effective_rows(weights) >= 30)
