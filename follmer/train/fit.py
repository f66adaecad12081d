"""From a prepared table to a fitted model."""

from dataclasses import replace
from typing import Any

import numpy as np

from follmer.engine.location import location_and_scale
from follmer.engine.model import Model, Solver
from follmer.engine.path import time_law, trained_range
from follmer.engine.response import Response, compress_tails
from follmer.engine.solvers import generator_table
from follmer.tables.training import TrainingSet
from follmer.train.examples import Examples
from follmer.train.field import RECIPES, field_lesson, fit_field
from follmer.train.location import CrossFit, fit_location
from follmer.train.loop import Trained
from follmer.train.outline import outline_of
from follmer.train.recipes import Recipe, best_recipe
from follmer.train.response import learn_response, standard_intervals
from follmer.train.settings import Progress, Settings, silent
from follmer.train.steps import choose_solver


def fit_model(data: TrainingSet, settings: Settings, seed: int, progress: Progress = silent) -> Model:
    response = learn_response(data, settings)
    examples = examples_of(data, response, data.targets[None], seed)
    stages: dict[str, tuple[Recipe, Trained]] = {}
    stack, conditions = None, examples.features[None]
    if settings.location_scale:
        recipe, trained, crossed = fit_location(examples, settings, progress)
        stages["location and scale"], stack = (recipe, trained), crossed.stack
        conditions = stack.conditions(examples.features, crossed.summary)
        examples = residual_examples(examples, crossed, response.transform.tail)

    def field_trial(recipe: Recipe) -> Trained:
        lesson, number = field_lesson(examples, conditions, recipe, settings.objective), RECIPES.index(recipe)
        return fit_field(
            examples, lesson, settings, lambda done: progress("field", (number + done) / len(RECIPES))
        )

    stages["field"] = best_recipe(RECIPES, field_trial)

    record: dict[str, Any] = {
        "rows": examples.rows,
        "rows_without_target": data.rows_without_target,
        "seed": seed,
        "recipes": {stage: recipe.name for stage, (recipe, _) in stages.items()},
        "curves": {stage: trained.curve for stage, (_, trained) in stages.items()},
    }
    time_range = trained_range(time_law(settings.objective))
    unchosen = Solver("generator", 1, generator_table(), False, 0.0)
    field = stages["field"][1].network
    model = Model(
        "flow", data.encoder, response, stack, field, settings.objective, time_range, unchosen, record
    )
    model = replace(model, outline=outline_of(data.features))
    progress("solver", 0.0)
    model = replace(model, solver=choose_solver(model, data.features, seed, settings.threads))
    progress("solver", 1.0)
    return model


def examples_of(data: TrainingSet, response: Response, y: np.ndarray, seed: int) -> Examples:
    """`y` is (datasets, rows, targets), in the response's own units."""
    weights = np.ones(len(data.features)) if data.weights is None else data.weights / data.weights.mean()
    return Examples(
        data.features, *standard_intervals(response, y), weights.astype(np.float32), data.groups, seed
    )


def residual_examples(examples: Examples, crossed: CrossFit, tail: float) -> Examples:
    """The same rows, with the field's targets: out-of-fold residuals in units of the scale."""
    location, scale = location_and_scale(crossed.summary, crossed.stack.reach)
    low, high = (
        compress_tails((examples.targets + side * examples.widths - location) / scale * crossed.shrink, tail)
        for side in (-0.5, 0.5)
    )
    return replace(
        examples, targets=((low + high) / 2).astype(np.float32), widths=(high - low).astype(np.float32)
    )
