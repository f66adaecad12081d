"""Retraining the whole model on responses drawn from its own fit (Deep Bootstrap, Algorithm 2).

A replicate repeats the fit's recipe and steps, as the paper does, so nothing is tuned or stopped again. Its
data, starting weights and noise are keyed by its number, so it is the same in any stack.
"""

from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.laws import RowLaws
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.response import Response
from follmer.kernels.law_spec import Counters
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Loss, Member, TrainingProblem
from follmer.tables.training import TrainingSet
from follmer.train.calibration import balanced, with_fitted_tails
from follmer.train.crossfit import CrossFit, Task, cross_fit, steps_a_pass, unpenalised
from follmer.train.examples import Examples
from follmer.train.field import field_members, field_problem, with_inputs
from follmer.train.fit import EVENTS, FIELD, LOCATION, Fit
from follmer.train.loop import NO_STEPS, Round, Schedule, fresh_network, replay_schedule
from follmer.train.regularisation import Stage
from follmer.train.response import Outcomes, latent_examples
from follmer.train.settings import Settings
from follmer.train.stages import examples_of, learn_stages

_TAIL_DRAWS = 1 << 14  # a replicate's tails need not be measured as finely as the fit's
_CHECKED_ROWS = 256  # held out for each member, only to notice divergence
_DIVERGED = 10.0  # a replicate's loss on its own data, over the fit's loss on the same
_WARM_STEPS, _WARM_PASSES = 400, 2  # a warm start takes whichever is longer
_WARM_FIELD_RATE = 0.3  # relative to the fit's
_RELAXED_BOOST = 1.5  # a relaxed fit had no penalties, so the data moved more of its weights


@dataclass(frozen=True, eq=False)
class Retrained:
    model: Model  # one replicate for each number
    diverged: np.ndarray  # (replicates,), bool


def retrain(
    fit: Fit,
    data: TrainingSet,
    settings: Settings,
    seed: int,
    numbers: list[int],
    warm_start: bool,
) -> Retrained:
    """The replicates with these numbers, which count from 1."""
    model, options = fit.model, Options(backend=settings.backend, threads=settings.threads)
    if EVENTS in fit.stages and len(numbers) > 1:  # each has its own rows on the masses
        parts = [retrain(fit, data, settings, seed, [number], warm_start) for number in numbers]
        return Retrained(
            Model.join([part.model for part in parts]), np.concatenate([part.diverged for part in parts])
        )
    laws = RowLaws.of(model, data.features, options)
    drawn = np.stack([_responses(laws, seed, number) for number in numbers])
    examples, repeat = (
        examples_of(data, seed, numbers),
        _Repeat(fit, settings, warm_start, np.zeros(len(numbers), bool)),
    )
    with np.errstate(all="ignore"):  # a diverged replicate's values are dropped later
        learnt = learn_stages(
            examples, drawn, model.response.supports, model.conditioner.exposure, repeat, settings.threads
        )
        conditioner = learnt.held_out.conditioner
        model = replace(
            model, kind="bootstrap", conditioner=conditioner, field=learnt.field, residuals=learnt.residuals
        )
        model = with_fitted_tails(model, learnt.laws, examples, settings.threads, _TAIL_DRAWS)
        model = model if repeat.diverged.any() else balanced(model, examples, drawn[0], settings.threads)
    return Retrained(model, repeat.diverged)


def _responses(laws: RowLaws, seed: int, number: int) -> np.ndarray:
    """Draw `number` at every training row: (rows, targets)."""
    out = np.empty((1, len(laws.rows.features), 1, laws.model.targets))
    laws.draw(Counters(stream_keys(seed, Stream.BOOTSTRAP_DATA, 0), first_draw=number), out)
    return out[0, :, 0]


@dataclass(frozen=True, eq=False)
class _Repeat:
    """Trains each network as the fit did, and notes the data sets on which one diverged."""

    fit: Fit
    settings: Settings
    warm_start: bool
    diverged: np.ndarray

    def events(self, task: Task) -> CrossFit:
        return self._ensemble(task, self.fit.stages[EVENTS], -1)

    def location(
        self, examples: Examples, outcomes: Outcomes, ignored: int | None
    ) -> tuple[Response, tuple[Task, CrossFit] | None]:
        model = self.fit.model
        if LOCATION not in self.fit.stages:
            return model.response, None
        task = Task(
            latent_examples(examples, model.response, outcomes), Loss.CRPS, model.conditioner.reach, ignored
        )
        return model.response, (task, self._ensemble(task, self.fit.stages[LOCATION], 0))

    def field(self, examples: Examples, conditions: np.ndarray) -> Network:
        stage, model = self.fit.stages[FIELD], self.fit.model
        problem = field_problem(examples, conditions, stage.regularisation, model.objective)
        fitted = with_inputs(stage.trained.network, problem.layer_sizes(())[0])
        stage = replace(stage, trained=replace(stage.trained, network=fitted))
        return with_inputs(self._network(stage, problem, field_members(examples)), model.field.inputs)

    def _ensemble(self, task: Task, stage: Stage, place: int) -> CrossFit:
        ramps = self.fit.model.conditioner.ensembles[place].ramps
        network = self._network(stage, task.problem(stage.regularisation, ramps), task.members)
        return cross_fit(task, network, ramps, self.settings.threads)

    def _network(self, stage: Stage, problem: TrainingProblem, members: list[Member]) -> Network:
        network, diverged = _repeat(stage, problem, members, self.settings, self.warm_start)
        self.diverged[:] |= diverged
        for part in (*network.weights, *network.biases):  # so that later stages can run on to their end
            np.nan_to_num(part, copy=False, posinf=0, neginf=0)
        return network


def _repeat(
    stage: Stage, problem: TrainingProblem, members: list[Member], settings: Settings, warm_start: bool
) -> tuple[Network, np.ndarray]:
    """The stage's stack for each data set, and which of them diverged."""
    fitted, rounds = stage.trained.network, stage.trained.rounds
    members = [replace(member, held_rows=member.held_rows[:_CHECKED_ROWS]) for member in members]
    # Drawing the fitted folds with replacement brings in the luck of their starting weights.
    start = fitted.select(np.array([member.key % fitted.members for member in members]))
    expected = replay_schedule(problem, members, start, [NO_STEPS], settings)[1]

    a_pass = steps_a_pass(problem)
    warm_steps = max(_WARM_STEPS, int(_WARM_PASSES * a_pass))
    if warm_start and rounds[-1][0].stop > warm_steps:
        runs = [_warm_run(stage, problem, warm_steps, warm_steps / a_pass)]
    else:
        start = fresh_network(members, problem.layer_sizes(fitted.hidden), len(problem.ramps))
        runs = [(problem, rounds)] + [(unpenalised(problem), list(stage.relaxation))] * bool(stage.relaxation)
    for taught, own_rounds in runs:
        start, losses = replay_schedule(taught, members, start, own_rounds, settings)
    found, usual = (loss.reshape(-1, fitted.members).mean(axis=1) for loss in (losses, expected))
    return start, ~(found <= _DIVERGED * usual)


def _warm_run(
    stage: Stage, problem: TrainingProblem, steps: int, passes: float
) -> tuple[TrainingProblem, list[Round]]:
    """The location's rate is high enough to shake the weights loose from the real data."""
    regularisation, (_, rate) = stage.regularisation, stage.trained.rounds[0]
    if problem.loss == Loss.FIELD:
        rate *= _WARM_FIELD_RATE
    elif stage.relaxation:
        problem, rate = unpenalised(problem), rate * regularisation.warm_rate * _RELAXED_BOOST
    else:
        # A run of very few passes cannot overfit. There the full penalties would pin down weights that
        # other data would have moved, and the intervals would come out too narrow.
        kept = max(0.0, 1 - _WARM_PASSES / passes)
        lasso = problem.lasso * (regularisation.warm_lasso + (1 - regularisation.warm_lasso) * kept)
        problem, rate = (
            replace(problem, decay=problem.decay * kept, lasso=lasso),
            rate * regularisation.warm_rate,
        )
    return problem, list(Schedule(rate, steps, steps // 10).rounds())
