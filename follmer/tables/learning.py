"""Learning how to encode one column from its training rows."""

import re
from dataclasses import replace
from numbers import Integral

import numpy as np

from follmer.errors import FollmerError
from follmer.tables.encoder import CYCLES, Categorical, Encoder, Numeric, squash
from follmer.tables.frames import Kind, find_columns
from follmer.tables.limits import ABSURD, MAX_CATEGORIES

ONE_HOT_LEVELS = 32
ONE_HOT_LEVELS_ALONE = 256  # where no target means stand in for the rarer levels
_ENCODED_TARGETS = 8
_FOLDS = 10
_SAMPLE = 50_000
# A value is far outside once it passes the range by a share of it, and by a multiple of the room that the
# outermost values take up, so that a long tail's next record is not. A time may pass it by more.
_FAR_SHARE, _FAR_TIME_SHARE = 0.1, 0.4
_FAR_TAILS = 2.0
_TAIL_ROWS = 10
_FEW_ROWS = 20  # so few values can all differ by chance
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|index|idx|(row|record|serial)[\W_]?(id|no|num|number)?"
    r"|unnamed: \d+|#|)|.*[a-z]I[dD]"
)


def has_id_name(name: str) -> bool:
    return _ID_NAME.fullmatch(name) is not None


def is_nearly_unique(codes: np.ndarray, labels: list[str]) -> bool:
    counts = np.bincount(codes, minlength=len(labels))[np.array([label != "" for label in labels], bool)]
    return counts.sum() >= _FEW_ROWS and np.count_nonzero(counts) > 0.9 * counts.sum()


def centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation of all but wild outliers. The spread of a constant is infinite."""
    values = values[np.abs(values) < ABSURD]
    if not len(values) or np.ptp(values) <= max(1e-15 * abs(values[0]), 1e-300):
        return float(values[0]) if len(values) else 0.0, np.inf
    sample = values
    if len(values) > _SAMPLE:
        sample = values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)]
    ordered = np.sort(sample)
    tail = min(max(len(ordered) // 10, 5), len(ordered) // 4)
    median = ordered[len(ordered) // 2]
    scale = (ordered[-1 - tail] - ordered[tail]) / 2
    if scale <= 1e-15 * abs(median):  # sparse or binary: the typical departure from the usual value
        departures = np.sort(np.abs(values[values != median] - median))
        scale = departures[(len(departures) - 1) // 2]
    scaled = (sample - median) / scale
    inliers = scaled[np.abs(scaled) <= 10]
    # The floor keeps a rare 1 among zeros inside the range that is not squashed.
    return float(median + scale * inliers.mean()), float(scale * max(inliers.std(), 1 / 3))


def learn_numeric(name: str, kind: Kind, values: np.ndarray) -> Numeric:
    centre, spread = centre_and_spread(values)
    column = Numeric(name, kind, centre, spread, bool(np.isnan(values).any()))
    if spread == np.inf:
        return column
    values = values[np.abs(values) < ABSURD]
    return replace(column, periods=_periods(values) if kind == "date" else (), near=_near(values))


def _near(values: np.ndarray) -> tuple[float, float]:
    tail = min(_TAIL_ROWS, len(values) // 2)
    places = [0, tail, -1 - tail, -1]
    low, inner_low, inner_high, high = np.partition(values, places)[places].tolist()
    least = _FAR_SHARE * (high - low)
    low -= max(least, _FAR_TAILS * (inner_low - low))
    high += max(least, _FAR_TAILS * (high - inner_high))
    return max(low, -ABSURD), min(high, ABSURD)


def with_time(encoder: Encoder, time: str | int | None) -> Encoder:
    """The encoder with its time column: the one named or placed by `time`, or for "auto" a lone date."""
    varied = {column.name: column for column in encoder.numeric if column.spread < np.inf}
    if time is None:
        return encoder
    if isinstance(time, str) and time == "auto":
        dates = [name for name, column in varied.items() if column.kind == "date"]
        if len(dates) != 1:
            return encoder
        name = dates[0]
    elif isinstance(time, str):
        name = encoder.names[find_columns(encoder.names, [time])[0]]
    elif isinstance(time, Integral) and not isinstance(time, bool) and 0 <= time < len(encoder.names):
        name = encoder.names[time]
    else:
        raise FollmerError(f'time must be "auto", None, or the name or position of a column, not {time!r}.')
    if name not in varied:
        raise FollmerError(f"The time column {name!r} must hold dates or numbers that are not all the same.")
    low, high = varied[name].near
    margin = (_FAR_TIME_SHARE - _FAR_SHARE) * (high - low)
    timed = replace(varied[name], near=(max(low - margin, -ABSURD), min(high + margin, ABSURD)))
    numeric = tuple(timed if column.name == name else column for column in encoder.numeric)
    return replace(encoder, numeric=numeric, time=name)


def _periods(seconds: np.ndarray) -> tuple[float, ...]:
    """The cycles that the dates go round at least once, in steps of a third of a turn or less."""
    moments = np.unique(seconds)
    step = np.quantile(np.diff(moments), 0.25)
    span = moments[-1] - moments[0] + step
    return tuple(period for period in CYCLES.values() if span >= 0.99 * period and step <= period / 3)


def learn_categorical(
    name: str,
    codes: np.ndarray,
    labels: list[str],
    targets: np.ndarray,
    weights: np.ndarray | None,
    groups: np.ndarray | None,
    target_means: bool,
) -> tuple[Categorical, np.ndarray, np.ndarray]:
    """The column, each row's level, and (rows, m) out-of-fold values for the table's last m columns."""
    counts = np.bincount(codes, minlength=len(labels))
    if np.count_nonzero(counts) > MAX_CATEGORIES:
        raise FollmerError(
            f"Column {name!r} has {np.count_nonzero(counts):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Drop the column, or merge its rare values."
        )
    order = sorted(np.flatnonzero(counts).tolist(), key=lambda code: (-counts[code], labels[code]))
    rank = np.zeros(len(labels), np.int64)
    rank[order] = np.arange(len(order))
    levels = rank[codes]
    counts = counts[order]
    indicators = min(len(order), ONE_HOT_LEVELS if target_means else ONE_HOT_LEVELS_ALONE)
    table = np.eye(len(order) + 1, indicators, dtype=np.float32)
    held_out = np.empty((len(codes), 0), np.float32)
    if len(order) <= ONE_HOT_LEVELS or not target_means:
        table[-1] = counts[:indicators] / len(codes)  # all zeros would be a row unlike any in training
    else:
        # A shade rarer than the rarest, so that an unseen level can be told from its features.
        log_count = np.log(np.append(counts, 0.99 * counts.min()))
        log_count = squash((log_count - log_count[levels].mean()) / max(log_count[levels].std(), 1))
        units = np.arange(len(codes)) if groups is None else groups
        folds = np.random.default_rng(0).permutation(units.max() + 1)[units] % _FOLDS
        weights = np.ones(len(codes)) if weights is None else weights / weights.mean()
        means = [_target_means(levels, target, weights, folds) for target in targets.T[:_ENCODED_TARGETS]]
        table = np.column_stack([table, log_count, *(mean for mean, _ in means)]).astype(np.float32)
        held_out = np.column_stack([by_row for _, by_row in means])
    return Categorical(name, tuple(labels[code] for code in order), table), levels, held_out


def _target_means(
    levels: np.ndarray, target: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Shrunk means by level (levels + 1,), and by row (rows,) from the other folds only."""
    centre, spread = centre_and_spread(target)
    scaled = squash((target - centre) / spread)
    scaled -= np.average(scaled, weights=weights)
    count = levels.max() + 1
    mass, total = (
        np.bincount(folds * count + levels, part, _FOLDS * count).reshape(_FOLDS, count)
        for part in (weights, weights * scaled)
    )
    level_mass, level_total = mass.sum(axis=0), total.sum(axis=0)
    # Empirical Bayes: the prior counts for as many rows as the variance within levels is times that between.
    variance = np.average(scaled**2, weights=weights)
    explained = (level_total**2 / level_mass).sum() / len(levels)
    within = (variance - explained) * len(levels) / max(len(levels) - count, 1)
    prior = np.clip(within / max(variance - within, 1e-12), 1, 50)
    held_out = ((level_total - total) / (level_mass - mass + prior))[folds, levels]
    # Where each level lies in one fold, training sees only zeros, so prediction must see the same.
    by_level = level_total / (level_mass + prior) * held_out.any()
    return np.append(by_level, 0), held_out
