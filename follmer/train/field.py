"""Training the field.

Scouts, each with a fold held out, decide when to stop. The field that is kept follows them step for step
on all the rows, so no data is lost to early stopping.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from follmer.engine.path import time_law
from follmer.kernels.lesson import Lesson, Loss
from follmer.train.examples import Examples
from follmer.train.loop import Schedule, Trained, fresh_network, train
from follmer.train.recipes import Recipe
from follmer.train.settings import Settings

RECIPES = (Recipe("sparse", decay=0.05, lasso=1.0), Recipe("exact", decay=0.05))

_PURPOSE = 2
_FOLDS = 5
_JUDGED_ROWS = 1000  # scouts are added until they hold out this many rows between them
_HELD_EXAMPLES = 8192  # held-out rows repeat, with new times and noise, to at least this many in all
_BATCH, _STEPS, _ROUND_STEPS, _PATIENCE = 256, 30_000, 100, 400


def field_lesson(examples: Examples, conditions: np.ndarray, recipe: Recipe, objective: str) -> Lesson:
    """`conditions` is (datasets|1, rows, ·)."""
    lesson = Lesson(Loss.FIELD, conditions, examples.targets, examples.widths, examples.weights, _BATCH)
    return recipe.applied(replace(lesson, time=time_law(objective)))


def fit_field(
    examples: Examples, lesson: Lesson, settings: Settings, progress: Callable[[float], None]
) -> Trained:
    cells = examples.cells(_PURPOSE)
    folds = min(_FOLDS, cells.max() + 1)
    scouts = min(folds, -(-_JUDGED_ROWS * folds // examples.rows))
    held = np.vstack([cells % folds == np.arange(scouts)[:, None], np.ones(examples.rows, bool)])
    *judged, (every_row, _) = examples.splits(held)
    splits = [(rows, np.tile(out, -(-_HELD_EXAMPLES // (scouts * len(out))))) for rows, out in judged]
    members = examples.members([*splits, (every_row, every_row[:64])], _PURPOSE)
    steps = settings.max_steps or _STEPS
    schedule = Schedule(
        settings.learning_rate, steps, _ROUND_STEPS, _PATIENCE, team=scouts + 1, judges=scouts
    )
    start = fresh_network(members, lesson.layer_sizes(settings.hidden))
    trained = train(lesson, members, start, schedule, settings, progress)
    return replace(trained, network=trained.network.select(np.arange(scouts, len(members), scouts + 1)))
