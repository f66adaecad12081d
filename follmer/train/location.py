"""Cross-fitting the location-scale network.

Residuals on a network's own training rows are smaller than future ones, so the field learns from
out-of-fold ones. The average of all folds, which predicts, errs less than any one fold. To measure by how
much, each row is held out of two folds: their disagreement is the part that averaging removes.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.location import LocationScale, location_and_scale
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Loss, Member, PiecewiseLinearEncoding, TrainingProblem, mean_link
from follmer.progress import Progress
from follmer.train.examples import Examples
from follmer.train.loop import NO_STEPS, Schedule, Trained, fresh_network, replay_schedule, train
from follmer.train.regularisation import Regularisation, Stage, best_regularisation
from follmer.train.settings import Settings

HIDDEN, FOLDS = (64, 64, 64, 64), 8
REGULARISATIONS = (
    Regularisation("smooth", decay=1.5),
    Regularisation("sparse", decay=0.1, lasso=0.7),
    Regularisation("exact", decay=0.03),
    Regularisation(
        "coarse ramps", decay=0.1, lasso=1.3, bins=8, least_rows=20_000, warm_rate=1.5, warm_lasso=1.0
    ),
    Regularisation("sparse ramps", decay=0.1, lasso=0.5, bins=128),
    Regularisation("ramps", decay=0.15, bins=128),
)

_PURPOSE = 1
_SLACK = 2e-4
_FLATTERY_ROWS = 30
_SAMPLE_ROWS = 20_000
_INTERVAL_LEVELS = np.linspace(0.8, 0.96, 9)
_RAMP_BUDGET = 768
_RELAXED_PASSES, _RELAXED_STEPS = 8, (400, 3000)  # a small table cannot tell two such fits apart
_HEAVY = 6.0  # a target with a value this many units from its median is heavy-tailed
_TARGET_LIMIT = 1e3  # past this a value only drowns the held-out loss; the gradient is the same


@dataclass(frozen=True)
class Budget:
    rows: float  # it serves tables with fewer
    batch: int
    rate: float  # relative to the learning rate, which is the field's
    steps: int  # at most
    trial_folds: int
    trial_steps: int


_BUDGETS = (
    Budget(600, 128, 2.0, 8000, 8, 1500),
    Budget(2000, 128, 2.0, 8000, 4, 2000),
    Budget(20_000, 256, 2.0, 6000, 3, 1500),
    Budget(400_000, 256, 2.0, 14_000, 2, 5000),
    Budget(math.inf, 512, 3.0, 16_000, 2, 5000),
)


@dataclass(frozen=True, eq=False)
class CrossFit:
    stack: LocationScale
    summary: np.ndarray  # (datasets, rows, 2·targets), out of fold
    shrink: np.ndarray  # (datasets, 1, targets): the size of future residuals, relative to these


def quantile_ramps(features: np.ndarray, bins: int) -> PiecewiseLinearEncoding:
    """Ramps between the quantiles of each column that has more than two values."""
    sample = features[:: max(1, len(features) // _SAMPLE_ROWS)]
    varied = [column for column in range(sample.shape[1]) if len(np.unique(sample[:, column])) > 2]
    bins = min(bins, _RAMP_BUDGET // max(len(varied), 1))
    parts = []
    for column in varied if bins > 1 else ():
        values = sample[:, column]
        knots = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))
        knots = knots[np.diff(knots, prepend=-np.inf) > 1e-4]
        low, high = knots[:-1], knots[1:]
        centre = ((values[:, None] - low) / (high - low)).clip(0, 1).mean(axis=0)
        parts.append((np.full(len(low), column, np.int64), low, high, centre))
    return PiecewiseLinearEncoding(*map(np.concatenate, zip(*parts, strict=True)))


def held_out_flags(examples: Examples) -> np.ndarray:
    """(folds, rows). Each group is held out of two folds, or of one where there are few groups."""
    cells = examples.cells(_PURPOSE)
    folds = min(FOLDS, cells.max() + 1)
    fold, first = np.arange(folds)[:, None], cells % folds
    second = (first + 1 + cells // folds % (folds - 1)) % folds if folds >= 6 else first
    return (fold == first) | (fold == second)


def budget_for(rows: int) -> Budget:
    return next(budget for budget in _BUDGETS if rows < budget.rows)


def location_problem(
    examples: Examples, regularisation: Regularisation, ramps: PiecewiseLinearEncoding, reach: np.ndarray
) -> TrainingProblem:
    targets, batch = examples.targets.clip(-_TARGET_LIMIT, _TARGET_LIMIT), budget_for(examples.rows).batch
    problem = TrainingProblem(
        Loss.CRPS, examples.features[None], targets, examples.widths, examples.weights, batch
    )
    return regularisation.applied(replace(problem, ramps=ramps, reach=reach))


def fold_members(examples: Examples, held: np.ndarray) -> list[Member]:
    return examples.members(examples.splits(held), _PURPOSE)


def fit_location(
    examples: Examples, settings: Settings, progress: Progress, undersmooth: bool
) -> tuple[Stage, CrossFit]:
    held, budget = held_out_flags(examples), budget_for(examples.rows)
    members = fold_members(examples, held)
    ramps = functools.cache(functools.partial(quantile_ramps, examples.features))
    # A bent μ may grow to about three times the largest value seen.
    largest = np.abs(examples.targets[0]).max(axis=0).clip(0, _TARGET_LIMIT).astype(np.float64)
    reach = np.log1p(3 * largest) * (largest > _HEAVY)
    regularisations = [
        regularisation for regularisation in REGULARISATIONS if examples.rows >= regularisation.least_rows
    ]
    final_steps, trials = settings.max_steps or budget.steps, itertools.count()

    def run(problem: TrainingProblem, folds: int, steps: int, show: Callable[[float], None]) -> Trained:
        start = fresh_network(members[:folds], problem.layer_sizes(HIDDEN), len(problem.ramps))
        half_a_pass = int(np.clip(examples.rows // problem.batch // 2, 20, 500))
        schedule = Schedule(
            settings.learning_rate * budget.rate, steps, half_a_pass, max(300, 6 * half_a_pass), _SLACK / 2
        )
        return train(problem, members[:folds], start, schedule, settings, show)

    def trial(regularisation: Regularisation, reach: np.ndarray = reach) -> Trained:
        number, count = next(trials), len(regularisations) + reach.any()
        return run(
            location_problem(examples, regularisation, ramps(regularisation.bins), reach),
            budget.trial_folds,
            min(budget.trial_steps, final_steps),
            lambda done: progress("trying recipes", min(1.0, (number + done) / count)),
        )

    best = best_regularisation(regularisations, trial, _SLACK)
    # The bend pays off in rows too extreme for a small table to show, so a near tie goes its way.
    doubt = 0.02 * min(1.0, 5000 / examples.rows) ** 2
    if reach.any() and trial(best.regularisation, 0 * reach).loss < (1 - doubt) * best.trained.loss:
        reach = 0 * reach
    problem = location_problem(examples, best.regularisation, ramps(best.regularisation.bins), reach)
    trained = run(problem, len(held), final_steps, functools.partial(progress, "location and scale"))
    stage = Stage(best.regularisation, trained)
    if undersmooth:
        stage = _relaxed(stage, problem, members, settings)
    return stage, cross_fit(examples, stage.trained.network, held, problem, settings.threads)


def steps_a_pass(problem: TrainingProblem) -> float:
    """A location fold trains on three quarters of the rows."""
    return len(problem.weights) * (1 if problem.loss == Loss.FIELD else 0.75) / problem.batch


def unpenalised(problem: TrainingProblem) -> TrainingProblem:
    return replace(problem, decay=0.0, lasso=0.0)


def _relaxed(stage: Stage, problem: TrainingProblem, members: list[Member], settings: Settings) -> Stage:
    """A few more passes without penalties, kept unless the held-out loss rises.

    Penalties trade variance for bias. Replicates show all of the variance but only part of the bias, so
    between two fits that predict equally well, the less biased one gets the truer intervals.
    """
    least, most = _RELAXED_STEPS
    steps = min(int(_RELAXED_PASSES * steps_a_pass(problem)), most, settings.max_steps or most)
    if steps < least:
        return stage
    rounds = tuple(Schedule(settings.learning_rate, steps, steps // 10).rounds())
    before = replay_schedule(problem, members, stage.trained.network, [NO_STEPS], settings)[1].mean()
    network, losses = replay_schedule(unpenalised(problem), members, stage.trained.network, rounds, settings)
    return (
        Stage(stage.regularisation, replace(stage.trained, network=network), rounds)
        if losses.mean() <= before
        else stage
    )


def cross_fit(
    examples: Examples, network: Network, held: np.ndarray, problem: TrainingProblem, threads: int | None
) -> CrossFit:
    datasets, rows, targets = examples.targets.shape
    stack, reach = Stack(network, problem.ramps), np.asarray(problem.reach)
    folds, holders = len(held), held.sum(axis=0)[:, None].astype(np.float32)
    summary, apart = np.zeros((datasets, rows, 2 * targets), np.float32), np.zeros_like(examples.targets)
    sign = np.ones((rows, 1), np.float32)
    for fold, flags in enumerate(held):
        own = np.flatnonzero(flags)
        features = examples.features[own]
        for dataset, member in enumerate(range(fold, datasets * folds, folds)):
            outputs = stack.average(features, range(member, member + 1), threads)
            summary[dataset, own] += outputs / holders[own]
            apart[dataset, own] += sign[own] * mean_link(outputs[:, :targets], reach) / 2
        sign[own] *= -1

    sample = slice(None, None, -(-rows // _SAMPLE_ROWS))
    location, scale = location_and_scale(summary[:, sample], reach)
    errors, apart = (examples.targets[:, sample] - location) / scale, apart[:, sample] / scale
    shrink = _averaging_gain(errors, apart * (holders[sample] > 1), examples.widths[:, sample] / scale, folds)
    # The same rows chose the recipe and when to stop, which flatters their residuals in a small table.
    shrink *= min(1 + _FLATTERY_ROWS / rows, 1.06)
    centre, spread = summary.mean(axis=1), summary.std(axis=1) + np.float32(0.1)
    return CrossFit(LocationScale(network, folds, problem.ramps, reach, centre, spread), summary, shrink)


def _averaging_gain(errors: np.ndarray, apart: np.ndarray, widths: np.ndarray, folds: int) -> np.ndarray:
    """The errors of all folds' mean, relative to `errors`, those of a pair: (datasets, 1, targets).

    Single folds err by `errors ± apart`. A squared error is linear in one over the number of folds, so it is
    extrapolated from one and two. It is measured at the quantiles that set the usual intervals.
    """

    def size(*cases: np.ndarray) -> np.ndarray:
        squares = np.concatenate([case**2 + widths**2 / 12 for case in cases], axis=1)
        return np.exp(np.log(np.quantile(squares, _INTERVAL_LEVELS, axis=1) + 1e-30).mean(axis=0))

    excess = size(errors + apart, errors - apart) / size(errors, errors) - 1
    return np.sqrt(1 - (1 - 2 / folds) * excess.clip(0, 1))[:, None]
