"""Training the field.

Scouts, each with a fold held out, decide when to stop. The field that is kept follows them step for step
on all the rows, so no data is lost to early stopping.
"""

from dataclasses import replace

import numpy as np

from follmer.engine.path import time_law
from follmer.kernels.lesson import Lesson, Loss, Member
from follmer.progress import Progress
from follmer.train.examples import Examples
from follmer.train.loop import Schedule, Trained, fresh_network, train
from follmer.train.recipes import Recipe, Stage, best_recipe
from follmer.train.settings import Settings

RECIPES = (
    Recipe("one shape", decay=0.05, lasso=1e6),  # no weight on the condition survives a step
    Recipe("sparse", decay=0.05, lasso=0.7),
    Recipe("exact", decay=0.05),
)

_PURPOSE = 2
_FOLDS = 5
_JUDGED_ROWS = 1000  # scouts are added until they hold out this many rows between them
_HELD_EXAMPLES = 8192  # held-out rows repeat, with new times and noise, to at least this many in all
_SLACK = 5e-4
_BATCH, _STEPS, _ROUND_STEPS, _PATIENCE = 256, 20_000, 100, 300


def field_lesson(examples: Examples, conditions: np.ndarray, recipe: Recipe, objective: str) -> Lesson:
    """`conditions` is (datasets|1, rows, ·)."""
    lesson = Lesson(Loss.FIELD, conditions, examples.targets, examples.widths, examples.weights, _BATCH)
    return recipe.applied(replace(lesson, time=time_law(objective)))


def field_members(examples: Examples, scouts: int = 0) -> list[Member]:
    """The scouts, then the field that is kept, whose few held-out rows only show that it stays finite."""
    cells = examples.cells(_PURPOSE)
    folds = min(_FOLDS, cells.max() + 1)
    held = np.vstack([np.ones(examples.rows, bool), cells % folds == np.arange(min(scouts, folds))[:, None]])
    (every_row, _), *judged = examples.splits(held)
    splits = [(rows, np.tile(out, -(-_HELD_EXAMPLES // (len(judged) * len(out))))) for rows, out in judged]
    return examples.members([*splits, (every_row, every_row[:256])], _PURPOSE)


def fit_field(examples: Examples, conditions: np.ndarray, settings: Settings, progress: Progress) -> Stage:
    members = field_members(examples, scouts=-(-_JUDGED_ROWS * _FOLDS // examples.rows))
    steps = settings.max_steps or _STEPS
    schedule = Schedule(
        settings.learning_rate, steps, _ROUND_STEPS, _PATIENCE, _SLACK, judges=len(members) - 1
    )

    def trial(recipe: Recipe) -> Trained:
        lesson, number = field_lesson(examples, conditions, recipe, settings.objective), RECIPES.index(recipe)
        start = fresh_network(members, lesson.layer_sizes(settings.hidden))
        trained = train(
            lesson,
            members,
            start,
            schedule,
            settings,
            lambda done: progress("field", (number + done) / len(RECIPES)),
        )
        return replace(trained, network=trained.network.select(slice(-1, None)))

    return best_recipe(RECIPES, trial, _SLACK)
