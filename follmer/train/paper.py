"""The first fit of the Deep Bootstrap paper's own procedure, with the settings that the paper leaves open."""

import math
from dataclasses import replace

import numpy as np

from follmer.engine.model import Solver
from follmer.engine.solvers import solver_table
from follmer.progress import Progress, silent
from follmer.tables.training import TrainingSet
from follmer.train.examples import Examples
from follmer.train.field import field_members, field_problem
from follmer.train.fit import Fit, fit_stages
from follmer.train.loop import Schedule, fresh_network, train
from follmer.train.policy import FIELDS, PAPER, Regularisation
from follmer.train.regularisation import Stage
from follmer.train.settings import Settings


def paper_fit(data: TrainingSet, settings: Settings, seed: int, progress: Progress = silent) -> Fit:
    """Algorithm 1 as printed: a plain ReLU score network, and the exponential integrator with no closing."""
    plain = replace(settings, objective="score", location_scale=False, discrete=False, bounds=None)
    fit = fit_stages(data, plain, seed, progress, for_bootstrap=True, train_field=_score_network)
    steps = max(PAPER.least_solver_steps, round(math.sqrt(len(data.features)) * PAPER.solver_steps))
    table = solver_table("exponential", steps, False, fit.model.time_range)
    return replace(fit, model=replace(fit.model, solver=Solver("exponential", steps, table, False, 0.0)))


def _score_network(
    examples: Examples, conditions: np.ndarray, settings: Settings, progress: Progress
) -> Stage:
    """Unpenalised, and run to the end of its schedule. Held-out rows only take it back from overfitting."""
    unpenalised = Regularisation("none", decay=0.0)
    problem = field_problem(examples, conditions, unpenalised, settings.objective)
    members = field_members(examples, validation_folds=1)
    steps = settings.max_steps or int(np.clip(PAPER.passes * examples.rows / problem.batch, *PAPER.steps))
    schedule = Schedule(settings.learning_rate, steps, PAPER.round_steps, steps, PAPER.slack, validators=1)
    start = fresh_network(members, problem.layer_sizes(settings.hidden or FIELDS.hidden))
    trained = train(problem, members, start, schedule, settings, lambda done: progress("field", done))
    return Stage(unpenalised, replace(trained, network=trained.network.select(slice(-1, None))))
