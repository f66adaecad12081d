"""Simulated totals, and the measures of risk that are read from them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from follmer.phrases import aligned, counted, printable
from follmer.statistics.summaries import checked_levels

SCENARIOS = 10_000
LEVELS = (0.05, 0.5, 0.95, 0.99, 0.995)
SHORTFALLS = (0.99,)
WHOLE = "all"  # the one segment, if there is no `by`
_PRINTED_SEGMENTS = 20


@dataclass(frozen=True, eq=False)
class Totals:
    """The totals of some rows, by segment, in each of many scenarios.

    Shapes are given for a model fitted on a 1-D `y`. A 2-D `y` adds a last axis of targets.
    """

    segments: np.ndarray  # the values of `by`, sorted
    draws: np.ndarray  # (segments, scenarios)
    rows: np.ndarray  # (segments,): how many each holds
    names: tuple[str, ...]  # of the targets
    by: str | None
    shared: str | None  # what rows that share a shock have in common
    seed: int
    replicates: int = 0  # of a bootstrap: scenario `s` comes from replicate `1 + s % replicates`

    def mean(self) -> np.ndarray:
        """(segments,)."""
        return self.draws.mean(axis=1)

    def quantile(self, level: Any) -> np.ndarray:
        """The value at risk: (segments,), or (segments, levels) for a list of levels."""
        found = np.quantile(self.draws, checked_levels(level), axis=1)
        return found.swapaxes(0, 1) if np.ndim(level) else found[0]

    def expected_shortfall(self, level: Any) -> np.ndarray:
        """The mean of the largest `1 − level` of the scenarios, shaped as `quantile`."""
        found = np.stack([self._shortfall_terms(each).mean(axis=1) for each in checked_levels(level)], axis=1)
        return found if np.ndim(level) else found[:, 0]

    def combined(self) -> "Totals":
        """The total over all segments, whose quantiles are not the sums of theirs."""
        draws, rows = (part.sum(axis=0, keepdims=True) for part in (self.draws, self.rows))
        return replace(self, segments=np.array([WHOLE]), draws=draws, rows=rows, by=None)

    def summary(self, levels: Any = LEVELS, shortfalls: Any = SHORTFALLS) -> dict[str, np.ndarray]:
        """Columns, each (segments,): `segment`, `rows`, then each target's measures as `<target>_<measure>`.

        Those are `mean`, `std`, `q<level>` and `shortfall_<level>`. All but `std` are followed by their Monte
        Carlo standard error, under the same name and `_error`.
        """
        measures = self.measures(levels, shortfalls)
        return {"segment": self.segments, "rows": self.rows} | {
            f"{name}_{label}": values[:, target]
            for target, name in enumerate(self.names)
            for label, values in measures.items()
        }

    def measures(self, levels: Any = LEVELS, shortfalls: Any = SHORTFALLS) -> dict[str, np.ndarray]:
        """The measures of `summary`, each (segments, targets)."""
        found = {"mean": self.mean(), "mean_error": self._error(self.draws), "std": self.draws.std(axis=1)}
        for level in checked_levels(levels).tolist():
            found[f"q{level}"] = self.quantile(level)
            found[f"q{level}_error"] = self._quantile_error(level)
        for level in checked_levels(shortfalls).tolist():
            terms = self._shortfall_terms(level)
            found[f"shortfall_{level}"] = terms.mean(axis=1)
            found[f"shortfall_{level}_error"] = self._error(terms) * self._reaches(level)
        return {label: values.reshape(len(self.segments), len(self.names)) for label, values in found.items()}

    def __repr__(self) -> str:
        columns = {
            name: own for name, own in self.summary([0.5, 0.995]).items() if not name.endswith("_error")
        }
        cells = [
            [f"{value:,.6g}" if own.dtype.kind == "f" else value for value in own[:_PRINTED_SEGMENTS]]
            for own in columns.values()
        ]
        lines = aligned([list(columns), *zip(*cells, strict=True)], numeric=True)
        hidden = len(self.segments[_PRINTED_SEGMENTS:])
        return "\n".join([printable(self.outline()), *lines, *[f"and {hidden:,} more"] * bool(hidden)])

    def outline(self) -> str:
        words = f"{counted(self.draws.shape[1], 'scenario')} of {counted(int(self.rows.sum()), 'row')}"
        words += f", spread over {counted(self.replicates, 'replicate')}" * bool(self.replicates)
        return words + (
            f", with shocks shared by {self.shared}." if self.shared else ", drawn independently."
        )

    def _shortfall_terms(self, level: float) -> np.ndarray:
        """One for each scenario, whose mean is the shortfall (Rockafellar and Uryasev, 2000)."""
        start = np.quantile(self.draws, level, axis=1, keepdims=True, method="inverted_cdf")
        return start + np.maximum(self.draws - start, 0) / (1 - level)

    def _quantile_error(self, level: float) -> np.ndarray:
        """Woodruff's method: the error of the share under the quantile, times the quantiles' slope."""
        count = self.draws.shape[1]
        step = 2 * np.sqrt(level * (1 - level) / count)
        low, high = max(level - step, 0), min(level + step, 1)
        ends = np.quantile(self.draws, [low, level, high], axis=1)
        error = np.fmax(self._error(self.draws > ends[1][:, None]), step / 2 * (not self.replicates))
        return error * (ends[2] - ends[0]) / (high - low) * self._reaches(level)

    def _reaches(self, level: float) -> float:
        """NaN if too few scenarios lie past this level to tell a measure's error, and else 1."""
        return 1.0 if self.draws.shape[1] * min(level, 1 - level) >= 2 else np.nan

    def _error(self, terms: np.ndarray) -> np.ndarray:
        """The standard error of the mean over scenarios. Those of one replicate count as a cluster."""
        count = terms.shape[1]
        clusters = min(self.replicates or count, count)
        deviations = terms - terms.mean(axis=1, keepdims=True)
        sums = deviations[:, :clusters].copy()
        for start in range(clusters, count, clusters):
            sums[:, : count - start] += deviations[:, start : start + clusters]
        correction = clusters / (clusters - 1) if clusters > 1 else np.nan
        return np.sqrt(np.square(sums).sum(axis=1) * correction) / count
