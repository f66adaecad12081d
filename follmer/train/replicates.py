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
from follmer.train.clusters import RandomEffects
from follmer.train.crossfit import CrossFit, Task, cross_fit, steps_a_pass, unpenalised
from follmer.train.debiasing import ResidualRegression
from follmer.train.examples import Examples
from follmer.train.extrapolation import tilted
from follmer.train.field import field_members, field_problem, with_inputs
from follmer.train.fit import EVENTS, FIELD, LOCATION, Fit
from follmer.train.loop import NO_STEPS, Round, Schedule, fresh_network, replay_schedule
from follmer.train.policy import REPLICATES
from follmer.train.regularisation import Stage
from follmer.train.relations import decoupled
from follmer.train.response import Outcomes, latent_examples
from follmer.train.settings import Settings
from follmer.train.stages import examples_of, learn_stages
from follmer.train.typical_totals import with_typical_totals

Phase = tuple[TrainingProblem, list[Round]]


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
    regression: ResidualRegression | None = None,
    random_effects: RandomEffects | None = None,
) -> Retrained:
    """The replicates with these numbers, which count from 1."""
    model = fit.model
    options = Options(backend=settings.backend, threads=settings.threads)
    if EVENTS in fit.stages and len(numbers) > 1:  # each has its own rows on the masses
        parts = [
            retrain(fit, data, settings, seed, [number], warm_start, regression, random_effects)
            for number in numbers
        ]
        return Retrained(
            Model.join([part.model for part in parts]), np.concatenate([part.diverged for part in parts])
        )
    laws = RowLaws.of(model, data.features, options)
    drawn = np.stack([_responses(laws, seed, number, random_effects) for number in numbers])
    examples = examples_of(data, seed, numbers)
    repeat = _Repeat(fit, settings, warm_start, np.zeros(len(numbers), bool))
    with np.errstate(all="ignore"):  # a diverged replicate's values are dropped later
        learnt = learn_stages(
            examples, drawn, model.response.supports, model.conditioner.exposure, repeat, settings.threads
        )
        conditioner = tilted(learnt.held_out.conditioner, model.conditioner.extrapolation, numbers)
        model = replace(
            model, kind="bootstrap", conditioner=conditioner, field=learnt.field, residuals=learnt.residuals
        )
        model = with_fitted_tails(model, learnt.laws, examples, settings.threads, REPLICATES.tail_draws)
        if not repeat.diverged.all():
            model = balanced(model, examples, drawn[0], settings.threads)
            kept = [[] if lost else own for lost, own in zip(repeat.diverged, learnt.laws, strict=False)]
            model = with_typical_totals(model, kept, examples, drawn, settings.threads)[0]
        if regression is not None and model.debiasing is not None:
            coefficients = regression.retrained(data.features, drawn, model, options)
            model = replace(model, debiasing=replace(model.debiasing, coefficients=coefficients))
            repeat.diverged[:] |= ~np.isfinite(coefficients).all(axis=(1, 2))
    return Retrained(model, repeat.diverged)


def _responses(laws: RowLaws, seed: int, number: int, random_effects: RandomEffects | None) -> np.ndarray:
    """Draw `number` at every training row: (rows, targets)."""
    if random_effects is not None:
        return laws.at(random_effects.noise(seed, number)[None, :, None])[0, :, 0]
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
        stage = self.fit.stages[FIELD]
        model = self.fit.model
        examples = decoupled(examples, model.relations)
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
    fitted = stage.trained.network
    members = [replace(member, held_rows=member.held_rows[: REPLICATES.checked_rows]) for member in members]
    # Drawing the fitted folds with replacement brings in the luck of their starting weights.
    start = fitted.select(np.array([member.key % fitted.members for member in members]))
    expected = replay_schedule(problem, members, start, [NO_STEPS], settings)[1]

    phases = [(problem, stage.trained.rounds)]
    if stage.relaxation:
        phases.append((unpenalised(problem), list(stage.relaxation)))
    if warm_start and (shortened := _warm_phase(phases)):
        phases = [shortened]
    else:
        start = fresh_network(members, problem.layer_sizes(fitted.hidden), len(problem.ramps))
    for taught, rounds in phases:
        start, losses = replay_schedule(taught, members, start, rounds, settings)
    found, usual = (loss.reshape(-1, fitted.members).mean(axis=1) for loss in (losses, expected))
    return start, ~(found <= REPLICATES.diverged * usual)


def _warm_phase(phases: list[Phase]) -> Phase | None:
    """A run from the fitted weights in place of these, unless it would be no shorter.

    It must move the weights as far as other data would have. So the shorter it is, the higher its rate, and
    the lighter its penalties: a short run cannot overfit, and they would pin the weights down. The lasso is
    eased only as far as the run has passes to spare: in the fewest, it is what keeps the batches' noise out.
    """
    problem = phases[-1][0]
    _, rate = phases[0][1][0]
    steps = max(REPLICATES.warm_steps, int(REPLICATES.warm_passes * steps_a_pass(problem)))
    if (saving := sum(rounds[-1][0].stop for _, rounds in phases) / steps) <= 1:
        return None
    kept = saving**-REPLICATES.penalty_power
    spare = max(0.0, 1 - REPLICATES.warm_passes * steps_a_pass(problem) / steps)
    eased = replace(problem, decay=problem.decay * kept, lasso=problem.lasso * kept**spare)
    return eased, list(Schedule(rate * saving**REPLICATES.rate_power, steps, steps // 10).rounds())
