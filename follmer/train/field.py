"""Training the field.

Copies of it with a fold held out decide when to stop. The field that is kept follows them step for step
on all the rows, so no data is lost to early stopping.
"""

from dataclasses import replace

import numpy as np

from follmer.engine.path import time_law
from follmer.kernels.sampling_spec import TIME_INPUTS, Network
from follmer.kernels.training_spec import Loss, Member, TrainingProblem
from follmer.progress import Progress
from follmer.train.examples import Examples
from follmer.train.growth import grown_field
from follmer.train.loop import Schedule, Trained, fresh_network, train
from follmer.train.policy import CONDITIONER, FIELDS, Regularisation
from follmer.train.regularisation import Hopeless, Stage, best_regularisation, regularised
from follmer.train.settings import Settings

_PURPOSE = 2


def field_problem(
    examples: Examples, conditions: np.ndarray, regularisation: Regularisation, objective: str
) -> TrainingProblem:
    """`conditions` is (datasets|1, rows, ·)."""
    inputs = conditions
    if regularisation.inputs is not None:
        inputs = np.ascontiguousarray(conditions[..., conditions.shape[2] - regularisation.inputs :])
    problem = TrainingProblem(
        Loss.FIELD, inputs, examples.targets, examples.widths, examples.weights, FIELDS.batch
    )
    return regularised(replace(problem, time=time_law(objective), probit=examples.probit), regularisation)


def with_inputs(network: Network, inputs: int) -> Network:
    """A field that was trained on only the end of the condition gets weights of 0 for the rest."""
    state, condition = np.split(network.weights[0], [network.outputs + TIME_INPUTS], axis=1)
    condition = np.pad(condition, [(0, 0), (max(inputs - network.inputs, 0), 0), (0, 0)])
    first = np.concatenate([state, condition[:, max(network.inputs - inputs, 0) :]], axis=1)
    return replace(network, weights=(first, *network.weights[1:]))


def field_members(examples: Examples, validation_folds: int = 0) -> list[Member]:
    """The validation folds, then the field that is kept, whose held-out rows only show it stays finite."""
    cells = examples.cells(_PURPOSE)
    folds = min(FIELDS.folds, cells.max() + 1)
    held = np.vstack(
        [np.ones(examples.rows, bool), cells % folds == np.arange(min(validation_folds, folds))[:, None]]
    )
    (every_row, _), *judged = examples.splits(held)
    splits = [
        (rows, np.tile(out, -(-FIELDS.held_examples // (len(judged) * len(out))))) for rows, out in judged
    ]
    return examples.members([*splits, (every_row, every_row[:256])], _PURPOSE)


def fit_field(
    examples: Examples,
    conditions: np.ndarray,
    settings: Settings,
    progress: Progress,
    grow: bool = False,
    sharp: bool = False,
) -> Stage:
    """With `grow`, a larger field may take the network's place, which a replicate cannot repeat."""
    members = field_members(
        examples, validation_folds=-(-FIELDS.validation_rows * FIELDS.folds // examples.rows)
    )
    located = examples.targets.shape[2] == 1 and examples.probit
    share = min(1.0, FIELDS.cheap_inputs / conditions.shape[2]) if located else 1.0
    steps = settings.max_steps or int(FIELDS.steps * max(share, 0.1))
    schedule = Schedule(
        settings.learning_rate,
        steps,
        FIELDS.round_steps,
        FIELDS.patience,
        FIELDS.slack,
        validators=len(members) - 1,
        may_overfit=examples.probit,
    )

    # With so few rows, an out-of-fold location gives away the residual of the row that it left out.
    few = examples.rows < CONDITIONER.shape_rows
    candidates = FIELDS.regularisations[:1] if few and settings.location_scale else FIELDS.regularisations
    if not located:  # the condition then ends with something else
        candidates = tuple(candidate for candidate in candidates if not candidate.inputs)
    inputs = examples.targets.shape[2] + TIME_INPUTS + conditions.shape[2]

    def trial(regularisation: Regularisation, hopeless: Hopeless) -> Trained:
        problem = field_problem(examples, conditions, regularisation, settings.objective)
        number = FIELDS.regularisations.index(regularisation)
        start = fresh_network(members, problem.layer_sizes(settings.hidden or FIELDS.hidden))
        return train(
            problem,
            members,
            start,
            replace(schedule, hopeless=hopeless)
            if regularisation is FIELDS.regularisations[-1]
            else schedule,
            settings,
            lambda done: progress("field", (number + done) / len(FIELDS.regularisations)),
        )

    stage = best_regularisation(candidates, trial, FIELDS.slack + FIELDS.doubt_rows / examples.rows)
    stack = with_inputs(stage.trained.network, inputs)
    grown = None
    if grow:
        held = np.unique(members[0].held_rows)
        held = held[np.argsort(examples.cells(_PURPOSE)[held], kind="stable")]
        grown = grown_field(stack.select(slice(1)), held, examples, conditions[0], settings, progress, sharp)
    network, growth = grown or (stack.select(slice(-1, None)), None)
    return replace(stage, trained=replace(stage.trained, network=network), growth=growth)
