"""Forward validation: how the error grows with the distance past the last training time.

Extra location networks are each trained on the rows up to an *origin*, and scored on the rows after it
(rolling-origin evaluation). Their errors choose how much of the past trend goes on, and give the variance
that a forecast gains: a jump, a random walk and a wrong trend. The model's own folds stay random, so a row
inside the training period pays nothing.
"""

from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.conditioner import Ensemble
from follmer.engine.extrapolation import Extrapolation, distances, unsquashed
from follmer.train.crossfit import Task, quantile_ramps
from follmer.train.examples import Examples
from follmer.train.extrapolation import Locate, located_along, locator
from follmer.train.loop import Schedule, fresh_network, replay_schedule
from follmer.train.policy import FORECAST
from follmer.train.regularisation import Stage
from follmer.train.settings import Settings

_PURPOSE = 18
_UPDATES = 60


@dataclass(frozen=True)
class _Errors:
    """Forecasts from all origins. Arrays are (rows, targets) unless noted."""

    error: np.ndarray  # with no trend
    scale: np.ndarray
    trends: np.ndarray  # (2, rows, targets): the shifts that the two trends would give
    ahead: np.ndarray  # (rows,)
    weight: np.ndarray  # 0 where a target has no value to score


def with_forecasts(
    found: Extrapolation,
    time: int,
    locate: Locate,
    size: np.ndarray,
    task: Task,
    stage: Stage,
    settings: Settings,
) -> Extrapolation:
    """`found`, with the feature `time` extrapolated as forward validation says. See `fit_extrapolation`.

    `task` and `stage` are what the location network learnt, and how.
    """
    examples = task.examples
    features = examples.features
    rng = examples.generator(_PURPOSE)
    times = np.unique(features[:, time])
    if len(times) < FORECAST.least_times:
        return found
    shares = np.array(FORECAST.origins[1::2] if examples.rows >= FORECAST.many_rows else FORECAST.origins)
    origins = np.unique(times[(shares * (len(times) - 1)).astype(int)])
    pasts = [np.flatnonzero(features[:, time] <= origin) for origin in origins]
    refitted = refit(task, stage, [rng.permutation(past) for past in pasts], settings)
    networks = [locator(single, task.constants, settings.threads) for single in refitted]
    parts = [
        _forecast_errors(examples, len(found.low), time, past, earlier, locate, rng)
        for past, earlier in zip(pasts, networks, strict=True)
    ]
    errors = _Errors(
        *(np.concatenate(arrays, axis=-min(arrays[0].ndim, 2)) for arrays in zip(*parts, strict=True))
    )
    period = float(distances(times[-1:], times[:1])[0])

    rows = _recent_rows(features, time, rng)
    trends = _trends(rows, time, times[0], times[-1], locate)
    location = locate(rows)[0]
    slope, slope_variance = found.slope.copy(), found.slope_variance.copy()
    drift, compounding, growth = (np.zeros_like(a) for a in (found.drift, found.compounding, found.growth))
    for target in np.flatnonzero(errors.weight.any(axis=0)).tolist():
        blend, terms = _best_blend(errors, target, size[target])
        trend = np.tensordot(blend, trends[..., target], 1)
        slope[:, time, target], drift[:, target], compounding[target], unexplained = _linear_trend(
            trend, rows, location[:, target], time
        )
        terms[:, 2] += terms[:, 1] / period  # a random walk blurs any trend that is measured through it
        growth[..., target] = terms
        unsure = unexplained + FORECAST.doubt**2 * np.mean(trend**2)
        sampling = np.mean(errors.scale[:, target] ** 2) / examples.rows
        slope_variance[:, time, target] = unsure / size[target] ** 2 + sampling
    return replace(
        found,
        slope=slope,
        slope_variance=slope_variance,
        time=time,
        drift=drift,
        compounding=compounding,
        growth=growth,
    )


def refit(task: Task, stage: Stage, pasts: list[np.ndarray], settings: Settings) -> list[Ensemble]:
    """One location network for each set of rows, under the regularisation that the fit chose."""
    problem = task.problem(stage.regularisation, quantile_ramps(task.features, stage.regularisation.bins))
    members = task.examples.members([(past, past[:1]) for past in pasts], _PURPOSE)
    start = fresh_network(members, problem.layer_sizes(task.hidden), len(problem.ramps))
    steps = min(stage.trained.rounds[-1][0].stop, FORECAST.steps)
    schedule = Schedule(settings.learning_rate * task.budget.rate, steps, max(steps // 10, 1))
    trained = replay_schedule(problem, members, start, schedule.rounds(), settings)[0]
    network = task.ensemble(trained, problem.ramps).network
    return [Ensemble(network.select(slice(at, at + 1)), 1, problem.ramps) for at in range(len(pasts))]


def _forecast_errors(
    examples: Examples,
    numeric: int,
    time: int,
    past: np.ndarray,
    earlier: Locate,
    locate: Locate,
    rng: np.random.Generator,
) -> tuple[np.ndarray, ...]:
    """The fields of `_Errors`, for the network `earlier`, which knew the rows `past`."""
    features = examples.features
    known = features[past, :numeric]
    low, high = known.min(axis=0), known.max(axis=0)
    future = np.flatnonzero(features[:, time] > high[time])
    ahead = distances(features[future, time], high[time : time + 1])
    weight = examples.weights[future] / (
        ahead + FORECAST.near_horizon * np.ptp(unsquashed(features[:, time]))
    )
    weight /= weight.sum()
    if len(future) > FORECAST.scored_rows:
        chosen = rng.choice(len(future), FORECAST.scored_rows, p=weight)
        future = future[chosen]
        ahead = ahead[chosen]
        weight = np.full(len(chosen), 1 / len(chosen))
    # Only time is held for the scale, which is the model's own since that is what will be widened.
    at_origin = features[future]
    at_origin[:, time] = high[time]
    held = at_origin.copy()
    held[:, :numeric] = held[:, :numeric].clip(low, high)
    widths = examples.widths[0, future]
    latent = examples.targets[0, future] + widths * rng.uniform(-0.5, 0.5, widths.shape)
    return (
        latent - earlier(held)[0],
        locate(at_origin)[1],
        _trends(held, time, low[time], high[time], earlier) * ahead[:, None],
        ahead,
        weight[:, None] * (widths >= 0) * (len(past) / examples.rows) ** FORECAST.recency,
    )


def _recent_rows(features: np.ndarray, time: int, rng: np.random.Generator) -> np.ndarray:
    """Rows of the later half, moved to the last time. Each series' trend is fitted from its own."""
    later = np.flatnonzero(features[:, time] >= np.median(features[:, time]))
    rows = features[rng.choice(later, max(FORECAST.trend_rows, 8 * min(features.shape[1], 512)))]
    rows[:, time] = features[:, time].max()
    return rows


def _trends(rows: np.ndarray, time: int, first: float, last: float, locate: Locate) -> np.ndarray:
    """(2, rows, targets): μ's least-squares slope in time over the whole period, then its recent part."""
    times = np.linspace(first, last, FORECAST.trend_times)
    location = located_along(rows, time, times, locate)[0]
    slopes = []
    for count in (len(times), 1 + round(FORECAST.recent * (len(times) - 1))):
        centred = unsquashed(times[-count:])
        centred -= centred.mean()
        slopes.append(np.tensordot(centred, location[-count:], 1) / max(centred @ centred, 1e-30))
    return np.stack(slopes)


def _best_blend(errors: _Errors, target: int, size: float) -> tuple[tuple[float, float], np.ndarray]:
    """The blend of trends to go on with, and the variance terms of its errors: (2, 3), as `growth`."""
    fits = [
        _variance_terms(
            (errors.error[:, target] - np.tensordot(blend, errors.trends[..., target], 1)) / size,
            errors.scale[:, target],
            errors.ahead,
            errors.weight[:, target] / errors.weight[:, target].sum(),
        )
        for blend in FORECAST.blends
    ]
    least = min(loss for loss, _ in fits)
    best = next(at for at, (loss, _) in enumerate(fits) if loss <= least + FORECAST.slack)
    return FORECAST.blends[best], fits[best][1]


def _variance_terms(
    error: np.ndarray, scale: np.ndarray, ahead: np.ndarray, weight: np.ndarray
) -> tuple[float, np.ndarray]:
    """The Gaussian loss and the variance components that minimise it, by multiplicative updates."""
    powers = ahead[:, None] ** np.arange(3)
    parts = np.hstack([powers, powers * scale[:, None] ** 2])
    terms = (weight @ error**2) / (weight @ parts) / parts.shape[1]
    for _ in range(_UPDATES):
        variance = scale**2 + parts @ terms
        squares = np.minimum(error**2 / variance, FORECAST.outlier**2)
        terms *= ((weight * squares / variance) @ parts) / ((weight / variance) @ parts)
    return float(weight @ (np.log(variance) + squares)) / 2, terms.reshape(2, 3)


def _linear_trend(
    trend: np.ndarray, rows: np.ndarray, location: np.ndarray, time: int
) -> tuple[float, np.ndarray, float, float]:
    """A ridge regression of rows' trends: the intercept, the features' weights, μ's, and what is left."""
    design = np.column_stack([rows, location])
    design[:, time] = 0
    centre = design.mean(axis=0)
    spread = np.maximum(design.std(axis=0), 0.1)
    standard = (design - centre) / spread
    gram = standard.T @ standard / len(rows) + FORECAST.ridge * np.eye(len(centre))
    weights = np.linalg.solve(gram, standard.T @ (trend - trend.mean()) / len(rows))
    left = float(np.var(trend - standard @ weights))
    weights /= spread
    return float(trend.mean() - centre @ weights), weights[:-1], float(weights[-1]), left
