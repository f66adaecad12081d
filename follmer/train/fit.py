"""From a prepared table to a fitted model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from follmer.engine.model import Model, Solver
from follmer.engine.path import time_law, trained_range
from follmer.engine.response import Response
from follmer.engine.sampling import condition
from follmer.engine.solvers import generator_table
from follmer.kernels.sampling_spec import Batch
from follmer.progress import Progress, silent
from follmer.tables.training import TrainingSet
from follmer.train.examples import Examples
from follmer.train.feature_summary import summarise_features
from follmer.train.field import fit_field
from follmer.train.location import fit_location
from follmer.train.regularisation import Stage
from follmer.train.residuals import residual_examples
from follmer.train.response import learn_response, standard_intervals
from follmer.train.settings import Settings
from follmer.train.steps import choose_solver


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model
    location: Stage | None
    field: Stage
    features: np.ndarray
    threads: int | None

    @cached_property
    def at_training_rows(self) -> Batch:
        """What every bootstrap data set is drawn from."""
        return condition(self.model, self.features, self.threads)


def fit_model(data: TrainingSet, settings: Settings, seed: int, progress: Progress = silent) -> Model:
    return fit_stages(data, settings, seed, progress).model


def fit_stages(
    data: TrainingSet, settings: Settings, seed: int, progress: Progress = silent, undersmooth: bool = False
) -> Fit:
    """`undersmooth` leans towards less bias, as confidence intervals need."""
    response = learn_response(data, settings)
    examples = examples_of(data, response, data.targets[None], seed)
    location, stack, conditions = None, None, examples.features[None]
    if settings.location_scale:
        location, crossed = fit_location(examples, settings, progress, undersmooth)
        stack, conditions = (
            crossed.stack,
            crossed.stack.finish(examples.features, crossed.summary, response)[0],
        )
        examples = residual_examples(examples, crossed, response)
    field = fit_field(examples, conditions, settings, progress)

    stages = {name: stage for name, stage in (("location and scale", location), ("field", field)) if stage}
    model = Model(
        kind="flow",
        encoder=data.encoder,
        response=response,
        location_scale=stack,
        field=field.trained.network,
        objective=settings.objective,
        time_range=trained_range(time_law(settings.objective)),
        solver=Solver("generator", 1, generator_table(), False, 0.0),  # until one is chosen below
        record={
            "rows": examples.rows,
            "rows_without_target": data.rows_without_target,
            "seed": seed,
            "recipes": {
                name: stage.regularisation.name + ", relaxed" * bool(stage.relaxation)
                for name, stage in stages.items()
            },
            "curves": {name: stage.trained.curve for name, stage in stages.items()},
        },
        feature_summary=summarise_features(data.features),
    )
    progress("solver", 0.0)
    model = replace(model, solver=choose_solver(model, data.features, seed, settings.threads))
    progress("solver", 1.0)
    return Fit(model, location, field, data.features, settings.threads)


def examples_of(data: TrainingSet, response: Response, y: np.ndarray, seed: int) -> Examples:
    """`y` is (datasets, rows, targets), in the response's own units."""
    weights = np.ones(len(data.features)) if data.weights is None else data.weights / data.weights.mean()
    weights = weights.clip(1e-12)  # a fold whose weights all underflowed would have no loss
    return Examples(
        data.features, *standard_intervals(response, y), weights.astype(np.float32), data.groups, seed
    )
