"""The shocks that rows share, so that a total over related rows is as uncertain as it should be.

They are the factors of a Gaussian copula on the rows' normal scores, which leaves each row's own law exact.
Rows share one shock with their group, and one with their *period*: the day, or the value of a time column
that holds no dates. What a forecast gains in variance past the training period, all rows share. What a
row gains in another way, as by an unseen category, its group shares.
"""

from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from follmer.engine.backends import get_reducer
from follmer.engine.conditioner import Conditioned
from follmer.engine.laws import RowLaws, is_stochastic
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.kernels.law_spec import Counters
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.totals_spec import Shock
from follmer.tables import cells
from follmer.tables.by_row import row_column
from follmer.tables.encoder import CYCLES, Encoder
from follmer.tables.frames import Column, as_frame, folded

ALONE = np.iinfo(np.int64).min  # the group or period of a row that has none
_FACTORS = 4  # the row's own, its group's, its period's, and the one that all share


@dataclass(frozen=True, eq=False)
class Grouping:
    """Each row's group and period, as numbers that depend on their values alone: (rows,), int64."""

    groups: np.ndarray
    periods: np.ndarray

    def __getitem__(self, rows: slice) -> "Grouping":
        return Grouping(self.groups[rows], self.periods[rows])


def default_groups(model: Model, X: Any) -> str | None:
    """The column by which totals share shocks unless told otherwise: the fit's groups, or else its time."""
    encoder = model.encoder
    frame = as_frame(X)
    if model.group_correlation is not None and encoder.group is not None:
        among_features = encoder.group in encoder.used
        if among_features or (frame.named and folded(encoder.group) in map(folded, frame.names)):
            return encoder.group
    return None if model.period_correlation is None else encoder.time


def grouping(model: Model, X: Any, groups: Any, options: Options) -> Grouping | None:
    """`groups` is a column's name or one value a row; None and False keep the rows independent."""
    if groups is None or groups is False:
        return None
    if model.group_correlation is None and model.period_correlation is None:
        raise FollmerError(
            "this model has learnt no shock for rows to share; fit it with groups, or with a time column"
        )
    if is_stochastic(model, options):
        raise FollmerError(
            "rows cannot share a shock under a stochastic solver; use another, or keep the rows independent "
            "with groups=False (--group none)"
        )
    encoder = model.encoder
    column = row_column(X, _by_position(encoder, X, groups), "groups")
    nothing = np.full(as_frame(X).rows, ALONE)
    periods = nothing if (times := encoder.times(X)) is None else period_numbers(encoder, times)
    name = folded(column.name) if isinstance(groups, str | int) else None
    if encoder.time is not None and name == folded(encoder.time) and encoder.time != encoder.group:
        return Grouping(nothing, periods)
    given = _label_numbers(column)
    return Grouping(nothing, given) if model.group_correlation is None else Grouping(given, periods)


def period_numbers(encoder: Encoder, times: np.ndarray) -> np.ndarray:
    """From the time column's values, which are epoch seconds for dates."""
    dates = any(column.name == encoder.time and column.kind == "date" for column in encoder.numeric)
    periods = np.floor(times / CYCLES["day"]) if dates else times
    return np.where(np.isfinite(times), (periods + 0.0).view(np.int64), ALONE)


def shock(laws: RowLaws, rows: Grouping, counters: Counters, seed: int, target: int, first: int = 0) -> Shock:
    """One target's shock at a chunk of rows. `first` is the number of the laws' first replicate."""
    model = laws.model
    group, period = shared_variances(model, rows, target)
    variances = np.zeros((model.replicates, len(group), _FACTORS))
    variances[..., :3] = np.column_stack([1 - group - period, group, period])
    if (found := _extrapolated(laws.rows, target)) is not None:
        added, forecast = found
        variances *= 1 - added[..., None]
        factor = np.where(forecast, _FACTORS - 1, rows.groups != ALONE)
        variances[:, np.arange(len(factor)), factor] += added

    keys, groups = factor_counters(model, rows, counters, seed, target, first)
    return Shock(keys, groups, np.sqrt(variances).astype(np.float32))


def shared_variances(model: Model, rows: Grouping, target: int) -> list[np.ndarray]:
    """The share of each row's score that is its group's, and the share that is its period's."""
    return [
        (0.0 if correlation is None else correlation[target]) * (numbers != ALONE)
        for correlation, numbers in (
            (model.group_correlation, rows.groups),
            (model.period_correlation, rows.periods),
        )
    ]


def factor_counters(
    model: Model, rows: Grouping, counters: Counters, seed: int, target: int, first: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """A `Shock`'s keys and groups."""
    own = counters.first_row + np.arange(len(rows.groups))
    groups = np.column_stack([own, rows.groups, rows.periods, np.zeros_like(own)])
    replicates = first + np.arange(model.replicates)[:, None]
    numbers = (replicates * model.targets + target) * _FACTORS + np.arange(_FACTORS)
    keys = stream_keys(seed, Stream.SHOCKS, numbers).reshape(numbers.shape)
    if not target:  # so that a row which shares nothing draws as it would alone
        keys[:, 0] = counters.keys
    return keys, groups


def shared_noise(
    laws: RowLaws, rows: Grouping, counters: Counters, seed: int, draws: slice, first: int = 0
) -> np.ndarray:
    """The starting noise of a chunk: (replicates, rows, draws, targets). A row's is still standard normal."""
    model = laws.model
    noise = np.empty(
        (model.replicates, len(rows.groups), draws.stop - draws.start, model.targets), np.float32
    )
    for target in range(model.targets):
        own = shock(laws, rows, counters, seed, target, first)
        get_reducer(laws.options).scores(own, draws.start, noise[..., target])
    return noise


def _extrapolated(rows: Conditioned, target: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The share of each row's variance that comes from lying outside the training rows, (replicates, rows),
    and which rows lie outside their period. None if all are inside."""
    extrapolation = rows.conditioner.extrapolation
    if rows.terms is None or extrapolation is None or not rows.response.unit[target]:
        return None
    inside, widened = (each.location_and_scale(target)[1] for each in (replace(rows, terms=None), rows))
    forecast = np.zeros(len(rows.features), bool)
    if (time := extrapolation.time) is not None:
        forecast = np.isin(rows.features[:, time], [extrapolation.low[time], extrapolation.high[time]])
    return (1 - np.square(inside / widened)).clip(0), forecast


def _by_position(encoder: Encoder, X: Any, given: Any) -> Any:
    """In an array, a training column is found by its place."""
    known = isinstance(given, str) and given in encoder.names
    return encoder.names.index(given) if known and not as_frame(X).named else given


def _label_numbers(column: Column) -> np.ndarray:
    codes, labels = cells.labels(column)
    digests = (blake2b(cells.label_key(label).encode(errors="replace"), digest_size=8) for label in labels)
    numbers = np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8")
    return np.where([bool(label) for label in labels], numbers, ALONE)[codes]
