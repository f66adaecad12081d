"""Backtests: refitting at rolling origins, and scoring the forecasts that each fit would have made."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone

from follmer.engine.limits import whole_number
from follmer.engine.options import Options
from follmer.engine.sampling import resolve_seed
from follmer.errors import FollmerError
from follmer.estimator import FollmerRegressor
from follmer.phrases import counted, named_rows
from follmer.progress import progress_bar
from follmer.reports.backtest import backtest_text, write_backtest_report
from follmer.statistics.forecasts import LEVELS, Forecasts, ForecastScores, RollingOrigins
from follmer.statistics.outcomes import outcome_weights
from follmer.statistics.segments import segments_of
from follmer.statistics.summaries import checked_levels
from follmer.tables import cells
from follmer.tables.by_row import read_targets, row_column, target_frame
from follmer.tables.notices import Notices

MAX_FOLDS = 1000


class Backtest(ForecastScores):
    """A backtest's result. It prints as tables by horizon and origin, and `summary()` has every score."""

    def __repr__(self) -> str:
        return backtest_text(self)


def backtest(
    X: Any,
    y: Any,
    time: str | int,
    *,
    folds: int = 5,
    horizon: int | None = None,
    estimator: FollmerRegressor | None = None,
    by: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    levels: Sequence[float] = LEVELS,
    random_state: Any = 0,
    report: str | os.PathLike[str] | None = None,
) -> Backtest:
    """Rolling-origin evaluation: fit on all rows up to an origin, score those after it, and move on.

    Parameters
    ----------
    X, y : as for `FollmerRegressor.fit`, in any order. Rows of several series may share a time.
    time : the column of `X`, by name or position, that holds dates or numbers
    folds : the number of origins
    horizon : how many distinct times each fit forecasts. By default the folds share the last half of them.
    estimator : the unfitted model to copy for each fit
    by : a column's name or one value a row, such as the series, whose values are also scored apart
    sample_weight, groups : as for `fit`. The weights also count in the scores.
    levels : the intervals to score
    random_state : seeds the draws, and the fits unless `estimator` has a seed of its own
    report : an HTML page to write

    Examples
    --------
    >>> import numpy as np
    >>> day = np.arange(200.0)
    >>> sales = np.random.default_rng(0).normal(size=200)
    >>> result = backtest({"day": day}, sales, "day", folds=2, estimator=FollmerRegressor(max_steps=50))
    >>> result.summary()["rows"]
    100
    """
    estimator = FollmerRegressor() if estimator is None else estimator
    if not isinstance(estimator, FollmerRegressor):
        raise FollmerError(f"estimator must be a FollmerRegressor, not a {type(estimator).__name__}")
    seed = resolve_seed(random_state)
    targets = read_targets(target_frame(X, y))
    weights = outcome_weights(X, 1.0 if sample_weight is None else sample_weight, targets)
    if weights is None:
        raise FollmerError("no row has a value for every target, so there is nothing to backtest")
    origins = _origins(X, time, weights > 0, folds, horizon)
    forecasts = Forecasts(origins, targets, weights, segments_of(X, by), checked_levels(levels), seed)

    fresh = clone(estimator).set_params(time=time, verbose=False)
    if fresh.random_state is None:
        fresh.set_params(random_state=seed)
    options = Options(backend=fresh.backend, threads=fresh.threads)
    with progress_bar(bool(estimator.verbose)) as progress:
        for fold in range(origins.folds):
            progress("backtest", fold / origins.folds)
            # A fit learns nothing from rows of no weight, so the table need not be cut.
            model = fresh.fit(X, y, weights * origins.is_past(fold), groups).model_
            forecasts.add(fold, model, model.encoder.encode(X, Notices()), options)
        progress("backtest", 1.0)
    result = Backtest(**vars(forecasts.result(model.response.names)))
    if report is not None:
        write_backtest_report(result, report)
    return result


def _origins(X: Any, time: str | int, used: np.ndarray, folds: int, horizon: int | None) -> RollingOrigins:
    if not isinstance(time, str | int):
        raise FollmerError("time must be a column of X, by name or position")
    column = row_column(X, time, "time")
    kind = cells.kind_of(column)
    if kind is None:
        raise FollmerError(f"The time column {column.name!r} must hold dates or numbers.")
    values = cells.numbers(column, kind)
    if len(bad := np.flatnonzero(used & ~np.isfinite(values))):
        raise FollmerError(f"The time column {column.name!r} is missing or infinite in {named_rows(bad)}.")
    times = np.unique(values[used])
    folds = whole_number("folds", folds, 1, MAX_FOLDS)
    horizon = (
        max(len(times) // (2 * folds), 1) if horizon is None else whole_number("horizon", horizon, 1, 2**62)
    )
    if folds * horizon >= len(times):
        raise FollmerError(
            f"Column {column.name!r} has {counted(len(times), 'distinct time')}, which leaves none to fit on "
            f"before {counted(folds, 'fold')} of {horizon:,}. Ask for fewer folds or a shorter horizon."
        )
    steps = np.where(used, np.searchsorted(times, values), -1)
    return RollingOrigins(column.name, kind == "date", times, steps, folds, horizon)
