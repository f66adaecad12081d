"""The scores of a backtest, by horizon, origin and segment."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.statistics.evaluation import DRAWS, Scores, plain_sums
from follmer.statistics.row_scores import predicted_means, scored_chunks
from follmer.statistics.scores import featureless_crps
from follmer.statistics.segments import Segments, date_text
from follmer.statistics.summaries import quantiles

LEVELS = (0.5, 0.9)
BAND = (0.05, 0.5, 0.95)  # the quantiles of the pictured forecasts
_HORIZON_BINS = 8
_PICTURED_ROWS = 600
_DAY = 86_400.0


@dataclass(frozen=True, eq=False)
class RollingOrigins:
    """The last `folds` runs of `horizon` distinct times, each forecast from all the times before it."""

    name: str
    dates: bool
    times: np.ndarray  # distinct and sorted
    steps: np.ndarray  # (rows,), into times; −1 for a row that is not used
    folds: int
    horizon: int

    def origin(self, fold: int) -> int:
        """The last step that this fold's fit sees."""
        return len(self.times) - 1 - (self.folds - fold) * self.horizon

    def is_past(self, fold: int) -> np.ndarray:
        return self.steps <= self.origin(fold)

    def text(self, time: float) -> str:
        return date_text(time) if self.dates else f"{time:.12g}"

    def since(self, times: np.ndarray, start: np.ndarray) -> np.ndarray:
        """In days for dates, and else in the column's own units."""
        return (times - start) / (_DAY if self.dates else 1)

    def elapsed(self, ahead: np.ndarray) -> np.ndarray:
        """The median time from an origin to so many steps ahead of it."""
        origins = np.array([[self.origin(fold)] for fold in range(self.folds)])
        return np.median(self.since(self.times[origins + ahead], self.times[origins]), axis=0)


@dataclass(frozen=True, eq=False)
class ForecastScores:
    names: tuple[str, ...]
    origins: RollingOrigins
    overall: Scores
    horizons: list[Scores]
    ahead: np.ndarray  # (horizons, 2): the first and last steps ahead in each
    folds: list[Scores]
    by: str | None
    segments: dict[str, Scores]
    discrete: np.ndarray  # (targets,), bool
    # A random few of the forecasts, in order of time: (rows,), (rows, targets) and (rows, BAND, targets).
    pictured: tuple[np.ndarray, np.ndarray, np.ndarray]

    def summary(self) -> dict[str, Any]:
        """Plain JSON values. A horizon runs `from` and `to` in `unit`, and over `steps` distinct times."""
        origins = self.origins
        spans = origins.elapsed(self.ahead.ravel()).reshape(-1, 2).tolist()
        parts: dict[str, list[tuple[dict[str, Any], Scores]]] = {
            "horizons": [
                ({"from": first, "to": last, "steps": steps}, scores)
                for (first, last), steps, scores in zip(
                    spans, self.ahead.tolist(), self.horizons, strict=True
                )
            ],
            "folds": [
                ({"origin": origins.text(origins.times[origins.origin(fold)])}, scores)
                for fold, scores in enumerate(self.folds)
            ],
            "segments": [({"segment": label}, scores) for label, scores in self.segments.items()],
        }

        def of_target(target: int) -> dict[str, Any]:
            discrete = self.discrete[target]
            return self.overall.of_target(target, discrete) | {
                key: [head | {"rows": own.rows} | own.of_target(target, discrete) for head, own in part]
                for key, part in parts.items()
                if part
            }

        return {
            "rows": self.overall.rows,
            "time": origins.name,
            "unit": "days" if origins.dates else origins.name,
            **({} if self.by is None else {"by": self.by}),
            "targets": {name: of_target(target) for target, name in enumerate(self.names)},
        }


class Forecasts:
    """Gathers each fold's scores, summed in cells of one fold, one bin of horizons and one segment."""

    def __init__(
        self,
        origins: RollingOrigins,
        y: np.ndarray,
        weights: np.ndarray,
        by: Segments | None,
        levels: np.ndarray,
        seed: int,
    ) -> None:
        self.origins = origins
        self.y = y
        self.weights = weights
        self.by = by
        self.levels = levels
        self.seed = seed
        bins = np.array_split(np.arange(1, origins.horizon + 1), min(origins.horizon, _HORIZON_BINS))
        self.ahead = np.array([(steps[0], steps[-1]) for steps in bins])
        self.shape = (len(bins), 1 if by is None else len(by.labels))
        self.discrete = np.zeros(y.shape[1], bool)
        self.sums: list[dict[str, np.ndarray]] = []
        self.pictured: list[tuple[np.ndarray, ...]] = []

    def add(self, fold: int, model: Model, features: np.ndarray, options: Options) -> None:
        """`features` are of every row of the table."""
        origins = self.origins
        ahead = origins.steps - origins.origin(fold)
        rows = np.flatnonzero((ahead > 0) & (ahead <= origins.horizon))
        features = features[rows]
        y = self.y[rows]
        weights = self.weights[rows]
        bins = np.searchsorted(self.ahead[:, 1], ahead[rows])
        codes = bins * self.shape[1] + (0 if self.by is None else self.by.codes[rows])
        count = self.shape[0] * self.shape[1]
        means = predicted_means(model, features, options, DRAWS, self.seed)
        sums = plain_sums(y, means, featureless_crps(y, weights), weights, codes, count)
        for chunk in scored_chunks(model, features, y, options, self.levels, DRAWS, self.seed ^ fold):
            chunk.add_to(sums, weights, codes, count)
            self.discrete |= chunk.tied
        self.sums.append(sums)

        few = np.random.default_rng(fold).permutation(len(rows))[: -(-_PICTURED_ROWS // origins.folds)]
        few = few[np.argsort(ahead[rows[few]])]
        band = quantiles(model, features[few], BAND, options)[0]
        self.pictured.append((origins.times[origins.steps[rows[few]]], y[few], band))

    def result(self, names: tuple[str, ...]) -> ForecastScores:
        sums = {name: np.concatenate([own[name] for own in self.sums]) for name in self.sums[0]}
        cells = np.arange(len(sums["rows"])).reshape(len(self.sums), *self.shape)

        def scores(some: np.ndarray) -> Scores:
            return Scores.of(sums, self.levels, some.ravel())

        by_label = zip(self.by.labels if self.by else (), cells.T, strict=False)
        times, y, bands = map(np.concatenate, zip(*self.pictured, strict=True))
        return ForecastScores(
            names=names,
            origins=self.origins,
            overall=scores(cells),
            horizons=list(map(scores, cells.swapaxes(0, 1))),
            ahead=self.ahead,
            folds=list(map(scores, cells)),
            by=None if self.by is None else self.by.name,
            segments={label: scores(own) for label, own in by_label if sums["rows"][own].any()},
            discrete=self.discrete,
            pictured=(times, y, bands),
        )
