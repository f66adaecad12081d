"""Cross-fitting an ensemble: the choice of its regularisation, its folds, and their out-of-fold outputs.

Errors on a network's own training rows are smaller than future ones, so later stages learn from out-of-fold
ones. The average of all folds, which predicts, errs less than any one fold. To measure by how much, each row
is held out of two folds: their disagreement is the part that averaging removes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.conditioner import Ensemble
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Loss, Member, PiecewiseLinearEncoding, TrainingProblem
from follmer.progress import Progress
from follmer.train.examples import Examples
from follmer.train.loop import NO_STEPS, Schedule, Trained, fresh_network, replay_schedule, train
from follmer.train.policy import CONDITIONER, Budget, Regularisation
from follmer.train.regularisation import Hopeless, Stage, best_regularisation, regularised
from follmer.train.settings import Settings

_PURPOSES = {Loss.CRPS: 1, Loss.EVENT: 3}


@dataclass(frozen=True, eq=False)
class CrossFit:
    ensemble: Ensemble
    outputs: np.ndarray  # (datasets, rows, outputs): the mean of the folds that held each row out
    apart: np.ndarray  # likewise: half their difference, or 0 where only one did


@dataclass(frozen=True, eq=False)
class Task:
    """What an ensemble is to learn."""

    examples: Examples
    loss: Loss
    constants: np.ndarray  # (targets,): the reach, or for events the base
    ignored: int | None = None  # a feature that it must not read
    kept_outputs: int | None = None  # the others only help it to learn

    @functools.cached_property
    def features(self) -> np.ndarray:
        if self.ignored is None:
            return self.examples.features
        return self.examples.features * (np.arange(self.examples.features.shape[1]) != self.ignored)

    @functools.cached_property
    def held(self) -> np.ndarray:
        """(folds, rows). Each group is held out of two folds, or of one where there are few groups."""
        cells = self.examples.cells(_PURPOSES[self.loss])
        folds = min(CONDITIONER.folds, cells.max() + 1)
        fold = np.arange(folds)[:, None]
        first = cells % folds
        second = (first + 1 + cells // folds % (folds - 1)) % folds if folds >= 6 else first
        return (fold == first) | (fold == second)

    @functools.cached_property
    def members(self) -> list[Member]:
        return self.examples.members(self.examples.splits(self.held), _PURPOSES[self.loss])

    @property
    def budget(self) -> Budget:
        return next(budget for budget in CONDITIONER.budgets if self.examples.rows < budget.rows)

    @property
    def hidden(self) -> tuple[int, ...]:
        return CONDITIONER.event_hidden if self.loss == Loss.EVENT else CONDITIONER.hidden

    def problem(self, regularisation: Regularisation, ramps: PiecewiseLinearEncoding) -> TrainingProblem:
        examples = self.examples
        limit = CONDITIONER.target_limit
        targets = examples.targets.clip(-limit, limit)
        problem = TrainingProblem(
            self.loss,
            self.features[None],
            targets,
            examples.widths,
            examples.weights,
            self.budget.batch,
            ramps=ramps,
        )
        if self.loss == Loss.EVENT:
            return regularised(replace(problem, base=self.constants), regularisation)
        return regularised(replace(problem, reach=self.constants), regularisation)

    def ensemble(self, network: Network, ramps: PiecewiseLinearEncoding) -> Ensemble:
        if (
            self.ignored is not None
        ):  # it was 0 in training, so its weights are still those that it started with
            network.weights[0][:, self.ignored] = 0
        weights, biases = (
            (*parts[:-1], parts[-1][..., : self.kept_outputs].copy())
            for parts in (network.weights, network.biases)
        )
        return Ensemble(Network(weights, biases), len(self.held), ramps)


def quantile_ramps(features: np.ndarray, bins: int) -> PiecewiseLinearEncoding:
    """Ramps between the quantiles of each column that has more than two values."""
    if not bins:
        return PiecewiseLinearEncoding()
    sample = features[:: max(1, len(features) // CONDITIONER.sample_rows)]
    varied = [column for column in range(sample.shape[1]) if len(np.unique(sample[:, column])) > 2]
    bins = min(bins, CONDITIONER.ramp_budget // max(len(varied), 1))
    parts = []
    for column in varied if bins >= CONDITIONER.least_bins else ():
        values = sample[:, column]
        knots = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))
        knots = knots[np.diff(knots, prepend=-np.inf) > 1e-4]
        low, high = knots[:-1], knots[1:]
        centre = ((values[:, None] - low) / (high - low)).clip(0, 1).mean(axis=0)
        parts.append((np.full(len(low), column, np.int64), low, high, centre))
    return PiecewiseLinearEncoding(*map(np.concatenate, zip(*parts, strict=True)))


def run_trial(
    task: Task, problem: TrainingProblem, settings: Settings, hopeless: Hopeless = lambda curve: False
) -> Trained:
    """A short run of a few folds."""
    steps = min(task.budget.trial_steps, settings.max_steps or task.budget.steps)
    return _run(task, problem, task.budget.trial_folds, steps, settings, hopeless, lambda done: None)


def fit_ensemble(
    task: Task,
    settings: Settings,
    progress: Progress,
    name: str,
    undersmooth: bool,
    tried: Stage | None = None,
) -> tuple[Stage, CrossFit]:
    """`tried` is a trial that has been run already."""
    ramps = functools.cache(functools.partial(quantile_ramps, task.features))
    candidates = [
        candidate
        for candidate in CONDITIONER.regularisations
        if task.examples.rows >= candidate.least_rows
        and task.features.shape[1] >= candidate.least_features
        and (not candidate.bins or len(ramps(candidate.bins)))
    ]
    finished: list[Regularisation] = []

    def trial(candidate: Regularisation, hopeless: Hopeless) -> Trained:
        progress(f"{name}: trials", len(finished) / len(candidates))
        finished.append(candidate)
        if tried is not None and candidate == tried.regularisation:
            return tried.trained
        return run_trial(task, task.problem(candidate, ramps(candidate.bins)), settings, hopeless)

    best = best_regularisation(candidates, trial, CONDITIONER.slack, CONDITIONER.favourites).regularisation
    progress(f"{name}: trials", 1.0)
    problem = task.problem(best, ramps(best.bins))
    steps = settings.max_steps or task.budget.steps
    show = functools.partial(progress, name)
    stage = Stage(best, _run(task, problem, len(task.held), steps, settings, lambda curve: False, show))
    if undersmooth:
        stage = _relaxed(stage, problem, task.members, settings)
    return stage, cross_fit(task, stage.trained.network, problem.ramps, settings.threads)


def _run(
    task: Task, problem: TrainingProblem, folds: int, steps: int, settings: Settings,
    hopeless: Hopeless, show: Callable[[float], None],
) -> Trained:  # fmt: skip
    members = task.members[:folds]
    start = fresh_network(members, problem.layer_sizes(task.hidden), len(problem.ramps))
    half_a_pass = int(np.clip(task.examples.rows // problem.batch // 2, *CONDITIONER.round_steps))
    patience = max(CONDITIONER.patience, 6 * half_a_pass)
    rate = settings.learning_rate * task.budget.rate
    schedule = Schedule(
        rate, steps, half_a_pass, patience, CONDITIONER.slack / 2, hopeless=hopeless, may_overfit=True
    )
    return train(problem, members, start, schedule, settings, show)


def steps_a_pass(problem: TrainingProblem) -> float:
    """A fold of an ensemble trains on three quarters of the rows."""
    return len(problem.weights) * (1 if problem.loss == Loss.FIELD else 0.75) / problem.batch


def unpenalised(problem: TrainingProblem) -> TrainingProblem:
    return replace(problem, decay=0.0, lasso=0.0)


def _relaxed(stage: Stage, problem: TrainingProblem, members: list[Member], settings: Settings) -> Stage:
    """A few more passes without penalties, kept unless the held-out loss rises.

    Penalties trade variance for bias. Replicates show all of the variance but only part of the bias, so
    between two fits that predict equally well, the less biased one gets the truer intervals.
    """
    least, most = CONDITIONER.relaxed_steps
    steps = min(int(CONDITIONER.relaxed_passes * steps_a_pass(problem)), most, settings.max_steps or most)
    if steps < least:
        return stage
    rounds = tuple(Schedule(settings.learning_rate, steps, steps // 10).rounds())
    before = replay_schedule(problem, members, stage.trained.network, [NO_STEPS], settings)[1].mean()
    network, losses = replay_schedule(unpenalised(problem), members, stage.trained.network, rounds, settings)
    if losses.mean() > before:
        return stage
    return Stage(stage.regularisation, replace(stage.trained, network=network), rounds)


def cross_fit(task: Task, network: Network, ramps: PiecewiseLinearEncoding, threads: int | None) -> CrossFit:
    ensemble = task.ensemble(network, ramps)
    folds, rows = task.held.shape
    network = ensemble.network
    stack = Stack(network, ramps)
    holders = task.held.sum(axis=0)[:, None].astype(np.float32)
    mean, apart = np.zeros((2, network.members // folds, rows, network.outputs), np.float32)
    sign = (holders > 1).astype(np.float32)
    for fold, flags in enumerate(task.held):
        own = np.flatnonzero(flags)
        features = task.examples.features[own]
        for dataset, member in enumerate(range(fold, network.members, folds)):
            outputs = stack.average(features, range(member, member + 1), threads)
            mean[dataset, own] += outputs / holders[own]
            apart[dataset, own] += sign[own] * outputs / 2
        sign[own] *= -1
    return CrossFit(ensemble, mean, apart)
