"""The deep bootstrap: a fit, then its replicates a group at a time, in bounded memory and resumably."""

import os
import warnings
from dataclasses import dataclass, replace

from follmer.engine.limits import whole_number
from follmer.engine.model import Model, Solver
from follmer.engine.solvers import solver_table
from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.cpu.threads import available_threads
from follmer.tables.notices import counted
from follmer.tables.training import TrainingSet
from follmer.train.checkpoint import Checkpoint
from follmer.train.fit import Fit, fit_stages
from follmer.train.loop import training_backend
from follmer.train.replicates import retrain
from follmer.train.settings import Progress, Settings, silent

PROCEDURES = ("default", "paper")
MAX_REPLICATES = 100_000
PAPER_STEPS = 48  # of the exponential integrator; its truncation is then 1/50

_ATTEMPTS = 3  # a retry takes the replicate's number plus a multiple of MAX_REPLICATES
_GROUP_VALUES = 1 << 24  # in the tables that one group trains on


@dataclass(frozen=True)
class Plan:
    replicates: int = 200
    procedure: str = "default"
    warm_start: bool = True  # continue from the fitted weights where a fresh start would take longer
    checkpoint: str | os.PathLike[str] | None = None  # a folder for finished replicates

    def __post_init__(self) -> None:
        whole_number("the number of replicates", self.replicates, 2, MAX_REPLICATES)
        if self.procedure not in PROCEDURES:
            raise FollmerError(f"unknown procedure {self.procedure!r}; choose from {', '.join(PROCEDURES)}")


def bootstrap_model(
    data: TrainingSet, settings: Settings, plan: Plan, seed: int, progress: Progress = silent
) -> Model:
    """`data` must be prepared without target means. Replicate 0 of the result is the fit to it."""
    if data.groups is not None:
        raise FollmerError(
            "the bootstrap draws every row's response independently, so with groups of related rows its "
            "intervals would be too narrow; reduce each group to one row first"
        )
    paper = plan.procedure == "paper"
    fit = _paper_fit(data, settings, seed, progress) if paper else fit_stages(data, settings, seed, progress)
    warm_start = plan.warm_start and not paper
    # Back ends round differently, so one serves all groups, however few replicates the last one holds.
    folds = fit.model.location_scale.folds if fit.model.location_scale else 1
    settings = replace(settings, backend=training_backend(settings, plan.replicates * folds))
    checkpoint = Checkpoint(plan.checkpoint, fit.model, f"{warm_start} {settings.backend}")
    numbers = range(1, plan.replicates + 1)
    finished = {number: model for number in numbers if (model := checkpoint.read(number))}

    for attempt in range(_ATTEMPTS):
        waiting = [number for number in numbers if number not in finished]
        size = _group_size(fit, data, settings)
        for start in range(0, len(waiting), size):
            group = waiting[start : start + size]
            keyed = [number + attempt * MAX_REPLICATES for number in group]
            progress("replicates", len(finished) / plan.replicates)
            retrained = retrain(fit, data, settings, seed, keyed, warm_start)
            for place, number in enumerate(group):
                if not retrained.diverged[place]:
                    finished[number] = retrained.model.select(place)
                    checkpoint.write(number, finished[number])

    if lost := plan.replicates - len(finished):
        problem = f"{counted(lost, 'replicate')} of {plan.replicates} diverged {_ATTEMPTS} times"
        if len(finished) < max(2, 0.9 * plan.replicates):
            raise FollmerError(f"{problem}; try a lower learning_rate")
        warnings.warn(f"{problem}, and the result leaves them out", FollmerWarning, stacklevel=2)
    progress("replicates", 1.0)
    model = Model.join([fit.model, *(finished[number] for number in sorted(finished))])
    summary = {
        "procedure": plan.procedure,
        "warm_start": warm_start,
        "diverged": lost,
        "checkpoint": checkpoint.name,
    }
    return replace(model, record=model.record | {"bootstrap": summary})


def _paper_fit(data: TrainingSet, settings: Settings, seed: int, progress: Progress) -> Fit:
    """Algorithm 1 as printed: a plain ReLU score network, and the exponential integrator with no closing."""
    plain = replace(settings, objective="score", location_scale=False, discrete=False, bounds=None)
    fit = fit_stages(data, plain, seed, progress)
    table = solver_table("exponential", PAPER_STEPS, False, fit.model.time_range)
    return replace(
        fit, model=replace(fit.model, solver=Solver("exponential", PAPER_STEPS, table, False, 0.0))
    )


def _group_size(fit: Fit, data: TrainingSet, settings: Settings) -> int:
    """A GPU wants hundreds of members. A CPU wants a few a thread, and small groups lose less to Ctrl-C."""
    affordable = _GROUP_VALUES // (len(data.features) * fit.model.field.inputs)
    if settings.backend == "cpu":
        return max(1, min(affordable, 2 * max(2, settings.threads or available_threads())))
    return max(1, min(8 * affordable, 256))
