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
from follmer.train.field import fit_field
from follmer.train.location import CrossFit, Recipe, cross_fit
from follmer.train.loop import Trained
from follmer.train.outline import outline_of
from follmer.train.response import learn_response, standard_intervals
from follmer.train.settings import Progress, Settings, silent
from follmer.train.steps import choose_solver


def fit_model(
    data: TrainingSet, settings: Settings, seed: int, progress: Progress = silent, recipe=Recipe()
) -> Model:
    response = learn_response(data, settings)
    examples = examples_of(data, response, data.targets[None], seed)
    stages: dict[str, Trained] = {}
    stack, conditions = None, examples.features[None]
    if settings.location_scale:
        crossed = cross_fit(examples, recipe, settings, progress)
        stages["location and scale"], stack = crossed.trained.checked(), crossed.stack
        conditions = stack.conditions(examples.features, crossed.summary)
        examples = residual_examples(examples, crossed, response.transform.tail)
    stages["field"] = fit_field(examples, conditions, settings, progress).checked()

    record: dict[str, Any] = {
        "rows": examples.rows,
        "rows_without_target": data.rows_without_target,
        "seed": seed,
        "curves": {stage: trained.curve for stage, trained in stages.items()},
    }
    time_range = trained_range(time_law(settings.objective))
    unchosen = Solver("generator", 1, generator_table(), False, 0.0)
    field = stages["field"].network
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
    location, scale = location_and_scale(crossed.summary)
    low, high = (
        compress_tails((examples.targets + side * examples.widths - location) / scale * crossed.shrink, tail)
        for side in (-0.5, 0.5)
    )
    return replace(
        examples, targets=((low + high) / 2).astype(np.float32), widths=(high - low).astype(np.float32)
    )
