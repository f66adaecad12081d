"""Retraining the whole model on responses drawn from its own fit (Deep Bootstrap, Algorithm 2).

A replicate repeats the fit's recipe and steps, as the paper does, so nothing is tuned or stopped again. Its
data, starting weights and noise are keyed by its number, so it is the same in any stack.
"""

from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.backends import get_sampler
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Loss, Member, TrainingProblem
from follmer.tables.training import TrainingSet
from follmer.train.field import field_members, field_problem
from follmer.train.fit import Fit, examples_of
from follmer.train.location import (
    cross_fit,
    fold_members,
    held_out_flags,
    location_problem,
    steps_a_pass,
    unpenalised,
)
from follmer.train.loop import NO_STEPS, Round, Schedule, fresh_network, replay_schedule
from follmer.train.regularisation import Stage
from follmer.train.residuals import residual_examples
from follmer.train.settings import Settings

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
    drawn = np.concatenate([_responses(fit, seed, number, options) for number in numbers])
    examples = replace(examples_of(data, model.response, drawn, seed), numbers=tuple(numbers))
    stack, conditions, diverged = model.location_scale, examples.features[None], np.zeros(len(numbers), bool)
    if stack and fit.location:
        held = held_out_flags(examples)
        problem = location_problem(examples, fit.location.regularisation, stack.ramps, stack.reach)
        network, diverged = _repeat(fit.location, problem, fold_members(examples, held), settings, warm_start)
        with np.errstate(all="ignore"):  # a diverged replicate's values are dropped later
            crossed = cross_fit(examples, network, held, problem, settings.threads)
            stack = crossed.stack
            conditions = stack.finish(examples.features, crossed.summary, model.response)[0]
            examples = residual_examples(examples, crossed, model.response)
    problem = field_problem(examples, conditions, fit.field.regularisation, model.objective)
    field, failed = _repeat(fit.field, problem, field_members(examples), settings, warm_start)
    return Retrained(replace(model, kind="bootstrap", location_scale=stack, field=field), diverged | failed)


def _responses(fit: Fit, seed: int, number: int, options: Options) -> np.ndarray:
    """Draw `number` at every training row: (1, rows, targets)."""
    batch = replace(fit.at_training_rows, keys=stream_keys(seed, Stream.BOOTSTRAP_DATA, 0), first_draw=number)
    out = np.empty((1, batch.rows, 1, fit.model.targets))
    get_sampler(fit.model, options)[1].draw(batch, out)
    return out[:, :, 0]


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
    if problem.loss != Loss.CRPS:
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
