"""Retraining the whole model on responses drawn from its own fit (Deep Bootstrap, Algorithm 2).

A replicate repeats the fit's recipe and steps, as the paper does, so nothing is tuned or stopped again. Its
data, starting weights and noise are keyed by its number, so it is the same in any stack.
"""

from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.backends import prepared
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.kernels.contract import Network
from follmer.kernels.lesson import Lesson, Loss, Member
from follmer.kernels.noise import Stream, stream_keys
from follmer.tables.training import TrainingSet
from follmer.train.field import field_lesson, field_members
from follmer.train.fit import Fit, examples_of
from follmer.train.location import (
    cross_fit,
    fold_members,
    held_out_flags,
    location_lesson,
    steps_a_pass,
    unpenalised,
)
from follmer.train.loop import NO_STEPS, Round, Schedule, fresh_network, repeated
from follmer.train.recipes import Stage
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
        lesson = location_lesson(examples, fit.location.recipe, stack.ramps, stack.reach)
        network, diverged = _repeat(fit.location, lesson, fold_members(examples, held), settings, warm_start)
        with np.errstate(all="ignore"):  # a diverged replicate's values are dropped later
            crossed = cross_fit(examples, network, held, lesson, settings.threads)
            stack = crossed.stack
            conditions = stack.finish(examples.features, crossed.summary, model.response)[0]
            examples = residual_examples(examples, crossed, model.response)
    lesson = field_lesson(examples, conditions, fit.field.recipe, model.objective)
    field, failed = _repeat(fit.field, lesson, field_members(examples), settings, warm_start)
    return Retrained(replace(model, kind="bootstrap", location_scale=stack, field=field), diverged | failed)


def _responses(fit: Fit, seed: int, number: int, options: Options) -> np.ndarray:
    """Draw `number` at every training row: (1, rows, targets)."""
    batch = replace(fit.at_training_rows, keys=stream_keys(seed, Stream.BOOTSTRAP_DATA, 0), first_draw=number)
    out = np.empty((1, batch.rows, 1, fit.model.targets))
    prepared(fit.model, options)[1].draw(batch, out)
    return out[:, :, 0]


def _repeat(
    stage: Stage, lesson: Lesson, members: list[Member], settings: Settings, warm_start: bool
) -> tuple[Network, np.ndarray]:
    """The stage's stack for each data set, and which of them diverged."""
    fitted, rounds = stage.trained.network, stage.trained.rounds
    members = [replace(member, held_rows=member.held_rows[:_CHECKED_ROWS]) for member in members]
    # Drawing the fitted folds with replacement brings in the luck of their starting weights.
    start = fitted.select(np.array([member.key % fitted.members for member in members]))
    expected = repeated(lesson, members, start, [NO_STEPS], settings)[1]

    a_pass = steps_a_pass(lesson)
    warm_steps = max(_WARM_STEPS, int(_WARM_PASSES * a_pass))
    if warm_start and rounds[-1][0].stop > warm_steps:
        runs = [_warm_run(stage, lesson, warm_steps, warm_steps / a_pass)]
    else:
        start = fresh_network(members, lesson.layer_sizes(fitted.hidden), len(lesson.ramps))
        runs = [(lesson, rounds)] + [(unpenalised(lesson), list(stage.relaxation))] * bool(stage.relaxation)
    for taught, own_rounds in runs:
        start, losses = repeated(taught, members, start, own_rounds, settings)
    found, usual = (loss.reshape(-1, fitted.members).mean(axis=1) for loss in (losses, expected))
    return start, ~(found <= _DIVERGED * usual)


def _warm_run(stage: Stage, lesson: Lesson, steps: int, passes: float) -> tuple[Lesson, list[Round]]:
    """The location's rate is high enough to shake the weights loose from the real data."""
    recipe, (_, rate) = stage.recipe, stage.trained.rounds[0]
    if lesson.loss != Loss.CRPS:
        rate *= _WARM_FIELD_RATE
    elif stage.relaxation:
        lesson, rate = unpenalised(lesson), rate * recipe.warm_rate * _RELAXED_BOOST
    else:
        # A run of very few passes cannot overfit. There the full penalties would pin down weights that
        # other data would have moved, and the intervals would come out too narrow.
        kept = max(0.0, 1 - _WARM_PASSES / passes)
        lasso = lesson.lasso * (recipe.warm_lasso + (1 - recipe.warm_lasso) * kept)
        lesson, rate = replace(lesson, decay=lesson.decay * kept, lasso=lasso), rate * recipe.warm_rate
    return lesson, list(Schedule(rate, steps, steps // 10).rounds())
