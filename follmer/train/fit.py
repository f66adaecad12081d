"""From a prepared table to a fitted model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from follmer.engine.conditioner import Conditioned
from follmer.engine.model import Model
from follmer.engine.path import time_law, trained_range
from follmer.engine.relations import Relations
from follmer.engine.response import Response
from follmer.kernels.law_spec import Support
from follmer.kernels.sampling_spec import Network
from follmer.progress import Progress, silent
from follmer.tables.training import TrainingSet
from follmer.train.calibration import balanced, with_fitted_tails
from follmer.train.crossfit import CrossFit, Task, fit_ensemble
from follmer.train.examples import Examples
from follmer.train.extrapolation import fit_extrapolation, locator, residual_size
from follmer.train.feature_summary import summarise_features
from follmer.train.field import fit_field
from follmer.train.flow_map import fit_flow_map
from follmer.train.forecasting import with_forecasts
from follmer.train.location import choose_link
from follmer.train.policy import GROWTH
from follmer.train.pooling import held_out_score, pooled, shape_dominates
from follmer.train.regularisation import Stage
from follmer.train.relations import decoupled, learn_relations
from follmer.train.response import Outcomes, learn_supports, response_of, without_slips
from follmer.train.settings import Settings
from follmer.train.shocks import with_shocks
from follmer.train.shortcuts import choose_knots, rows_to_imitate, with_student
from follmer.train.stages import examples_of, learn_stages
from follmer.train.steps import choose_solver
from follmer.train.typical_totals import with_typical_totals

EVENTS = "point masses"
LOCATION = "location and scale"
FIELD = "field"
FieldTrainer = Callable[[Examples, np.ndarray, Settings, Progress], Stage]


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model
    stages: dict[str, Stage]  # of EVENTS, LOCATION and FIELD, those that the model has
    held_out: Conditioned  # every training row, from the folds that did not see it


@dataclass(frozen=True, eq=False)
class _Search:
    """Trains each network under the regularisation that suits it, and remembers how."""

    data: TrainingSet
    candidates: list[list[Support]]
    settings: Settings
    progress: Progress
    undersmooth: bool
    train_field: FieldTrainer
    relations: Relations | None
    stages: dict[str, Stage] = field(default_factory=dict)
    located: list[tuple[Response, tuple[Task, CrossFit]]] = field(default_factory=list)  # once it is trained

    def events(self, task: Task) -> CrossFit:
        self.stages[EVENTS], crossed = fit_ensemble(
            task, self.settings, self.progress, EVENTS, self.undersmooth
        )
        return crossed

    def location(
        self, examples: Examples, outcomes: Outcomes, ignored: int | None
    ) -> tuple[Response, tuple[Task, CrossFit] | None]:
        if self.located:
            return self.located[0]
        narrowest = [min(own, key=lambda support: support.softness) for own in self.candidates]
        plain = response_of(self.data.target_names, self.data.flat, narrowest, outcomes, examples.weights)
        if not self.settings.location_scale or not plain.unit.any():
            return plain, None
        link = choose_link(plain, self.candidates, examples, outcomes, ignored, self.settings, self.progress)
        self.stages[LOCATION], crossed = fit_ensemble(
            link.task, self.settings, self.progress, LOCATION, self.undersmooth, link.trial
        )
        self.located.append((link.response, (link.task, crossed)))
        return self.located[0]

    def field(self, examples: Examples, conditions: np.ndarray) -> Network:
        examples = decoupled(examples, self.relations)
        self.stages[FIELD] = self.train_field(examples, conditions, self.settings, self.progress)
        return self.stages[FIELD].trained.network


def fit_model(data: TrainingSet, settings: Settings, seed: int, progress: Progress = silent) -> Model:
    return fit_stages(data, settings, seed, progress).model


def fit_stages(
    data: TrainingSet,
    settings: Settings,
    seed: int,
    progress: Progress = silent,
    for_bootstrap: bool = False,
    train_field: FieldTrainer | None = None,
) -> Fit:
    """A fit `for_bootstrap` leans towards less bias, and takes no shortcut that its replicates could not."""
    data = without_slips(data)
    examples = examples_of(data, seed)
    candidates = learn_supports(data, settings)
    supports = [own[0] for own in candidates]
    threads = settings.threads
    relations, in_words = learn_relations(data, supports) if settings.bounds is not None else (None, [])
    train_field = train_field or partial(fit_field, grow=not for_bootstrap)
    search = _Search(data, candidates, settings, progress, for_bootstrap, train_field, relations)
    learn = partial(
        learn_stages, examples, data.targets[None], supports, data.encoder.exposure, threads=threads
    )
    learnt = learn(search)
    if shape_dominates(learnt, search.stages[FIELD], data):
        response, (task, crossed) = search.located[0]
        rival = replace(
            search,
            train_field=partial(fit_field, grow=True, sharp=True),
            stages=dict(search.stages),
            located=[(response, (task, pooled(crossed)))],
        )
        other = learn(rival)
        scores = [
            held_out_score(own, by.stages[FIELD], data) for own, by in ((learnt, search), (other, rival))
        ]
        if scores[1] > scores[0] + GROWTH.pooling:
            learnt, search = other, rival

    progress("solver", 0.0)
    time_range = trained_range(time_law(settings.objective))
    model = Model(
        kind="flow",
        encoder=data.encoder,
        response=learnt.held_out.response,
        conditioner=learnt.held_out.conditioner,
        field=learnt.field,
        residuals=learnt.residuals,
        objective=settings.objective,
        time_range=time_range,
        solver=choose_solver(
            learnt.field, learnt.held_out.conditions[0], learnt.residuals, time_range, seed, threads
        ),
        relations=relations,
        record={
            "rows": examples.rows,
            "rows_without_target": data.rows_without_target,
            "seed": seed,
            "relations": in_words,
            "recipes": {
                name: stage.regularisation.name
                + ", relaxed" * bool(stage.relaxation)
                + ", grown" * stage.grown
                for name, stage in search.stages.items()
            },
            "curves": {name: stage.trained.curve for name, stage in search.stages.items()},
        },
        feature_summary=summarise_features(data.features),
    )
    progress("solver", 1.0)
    progress("generator", 0.0)
    rows = rows_to_imitate(examples, data.encoder)
    if not for_bootstrap:
        model, divergence = with_student(model, rows, examples, settings)
        if 0 < divergence < np.inf:
            model.record["student_divergence"] = divergence
    model = with_fitted_tails(model, learnt.laws, examples, threads)
    if model.targets == 1:
        model = replace(model, knots=choose_knots(model, rows, seed, settings, generate=not for_bootstrap))
    if not for_bootstrap:
        flow_map = fit_flow_map(model, rows, search.stages[FIELD].grown, seed, settings, progress)
        model = replace(model, flow_map=flow_map)
    model = balanced(model, examples, data.targets, threads)
    model, laws = with_typical_totals(model, learnt.laws, examples, data.targets[None], threads)
    model.record["tails"] = [law.described() for own in laws for law in own]
    model = with_shocks(model, learnt, data, search.stages.get(LOCATION), settings)
    progress("generator", 1.0)
    if learnt.location is not None:
        model = _extrapolating(model, examples, learnt.location, search.stages[LOCATION], settings)
    return Fit(model, search.stages, learnt.held_out)


def _extrapolating(model: Model, examples: Examples, task: Task, stage: Stage, settings: Settings) -> Model:
    encoder = model.encoder
    conditioner = model.conditioner
    size = residual_size(model.residuals)
    locate = locator(conditioner.ensembles[0], conditioner.reach, settings.threads)
    found = fit_extrapolation(encoder, examples, locate, size)
    if encoder.time is not None and (time := encoder.used.index(encoder.time)) != encoder.exposure:
        found = with_forecasts(found, time, locate, size, task, stage, settings)
    return replace(model, conditioner=replace(conditioner, extrapolation=found))
