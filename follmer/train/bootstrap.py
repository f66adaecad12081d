"""The deep bootstrap: a fit, then its replicates a group at a time, in bounded memory and resumably."""

import operator
import os
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from follmer.engine.backends import get_sampler, or_on_cpu
from follmer.engine.debiasing import Debiasing
from follmer.engine.laws import states
from follmer.engine.limits import one_of, whole_number
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.cpu.threads import available_threads
from follmer.phrases import counted
from follmer.progress import Progress, silent
from follmer.tables.training import TrainingSet
from follmer.train.checkpoint import Checkpoint
from follmer.train.clusters import effective_groups, learn_random_effects
from follmer.train.debiasing import residual_regression
from follmer.train.fit import Fit, fit_stages
from follmer.train.loop import training_backend
from follmer.train.paper import paper_fit
from follmer.train.replicates import Retrained, retrain
from follmer.train.response import without_slips
from follmer.train.settings import Settings
from follmer.workers import IN_TURN, Workers

PROCEDURES = ("default", "paper")
MAX_REPLICATES = 100_000

_ATTEMPTS = 3  # a retry takes the replicate's number plus a multiple of MAX_REPLICATES
_PROBE_ROWS = 256
_PROBE_NOISE = np.array([-3.5, 0, 3.5], np.float32)
_OUTLIER = 10.0  # times the median replicate's distance; a Gaussian error never gets that far
_GROUP_VALUES = 1 << 24  # in the tables that one group trains on


@dataclass(frozen=True)
class Plan:
    replicates: int = 200
    procedure: str = "default"
    warm_start: bool = True  # continue from the fitted weights where a fresh start would take longer
    checkpoint: str | os.PathLike[str] | None = None  # a folder for finished replicates

    def __post_init__(self) -> None:
        whole_number("the number of replicates", self.replicates, 2, MAX_REPLICATES)
        one_of("procedure", self.procedure, PROCEDURES)


def bootstrap_model(
    data: TrainingSet,
    settings: Settings,
    plan: Plan,
    seed: int,
    progress: Progress = silent,
    workers: Workers = IN_TURN,
) -> Model:
    """`data` must be prepared without target means. Replicate 0 of the result is the fit to it."""

    def job(backend: str) -> Model:
        return _bootstrap(data, replace(settings, backend=backend), plan, seed, progress, workers)

    return or_on_cpu(settings.backend, job)


def _bootstrap(
    data: TrainingSet, settings: Settings, plan: Plan, seed: int, progress: Progress, workers: Workers
) -> Model:
    data = without_slips(data)
    paper = plan.procedure == "paper"
    if paper and data.groups is not None:
        raise FollmerError(
            "the paper's procedure draws every row's response independently, so with groups of related rows "
            "its intervals would be too narrow; use the default procedure"
        )
    first = paper_fit if paper else partial(fit_stages, for_bootstrap=True)
    if settings.backend == "triton" and workers is not IN_TURN:  # the client need not have a GPU
        ((_, fit),) = workers.map(operator.call, partial(first, data, settings), [seed])
    else:
        fit = first(data, settings, seed, progress)
    regression = random_effects = None
    if not paper:
        options = Options(backend="cpu", threads=settings.threads)
        regression = residual_regression(fit.model, data, options, seed)
        coefficients = regression.coefficients(data.features, data.targets[None])
        debiasing = Debiasing(regression.basis, coefficients, effective_groups(data))
        fit = replace(fit, model=replace(fit.model, debiasing=debiasing))
        if data.groups is not None:
            random_effects = learn_random_effects(fit, data, data.groups, options)
    warm_start = plan.warm_start and not paper
    settings = replace(settings, threads=workers.threads(settings.threads))
    # Back ends round differently, so one serves all groups, however few replicates the last one holds.
    folds = max((ensemble.folds for ensemble in fit.model.conditioner.ensembles), default=1)
    ((_, backend),) = workers.map(training_backend, settings, [plan.replicates * folds])
    settings = replace(settings, backend=backend)
    shared = fit, data, settings, seed, warm_start, regression, random_effects
    checkpoint = Checkpoint(plan.checkpoint, fit.model, f"{warm_start} {settings.backend}")
    # Each replicate goes straight to its place in the result, so that its weights are held once.
    model = Model.join([fit.model] * (1 + plan.replicates))
    finished: dict[int, Model] = {}
    for attempt in range(_ATTEMPTS):
        shift = attempt * MAX_REPLICATES
        wanted = [number + shift for number in range(1, plan.replicates + 1) if number not in finished]
        found = {n: model.put(n - shift, kept) for n in wanted if (kept := checkpoint.read(n))}
        waiting = [number for number in wanted if number not in found]
        size = max(1, min(_group_size(fit, data, settings), -(-len(waiting) // workers.slots)))
        groups = [waiting[start : start + size] for start in range(0, len(waiting), size)]
        progress("replicates", (len(finished) + len(found)) / plan.replicates)
        for group, retrained in workers.map(_retrain_group, shared, groups) if groups else ():
            for place in np.flatnonzero(~retrained.diverged).tolist():
                found[group[place]] = model.put(group[place] - shift, retrained.model.select(place))
                checkpoint.write(group[place], found[group[place]])
            progress("replicates", (len(finished) + len(found)) / plan.replicates)
        if found:
            finished = without_outliers(
                fit.model, finished | {n - shift: m for n, m in found.items()}, data.features
            )

    if lost := plan.replicates - len(finished):
        problem = f"{counted(lost, 'replicate')} of {plan.replicates} diverged {_ATTEMPTS} times"
        if len(finished) < max(2, 0.9 * plan.replicates):
            raise FollmerError(f"{problem}; try a lower learning_rate")
        warnings.warn(f"{problem}, and the result leaves them out", FollmerWarning, stacklevel=2)
        model = Model.join([fit.model, *(finished[number] for number in sorted(finished))])
    progress("replicates", 1.0)
    summary = {
        "procedure": plan.procedure,
        "warm_start": warm_start,
        "diverged": lost,
        "checkpoint": checkpoint.name,
    }
    return replace(model, record=model.record | {"bootstrap": summary})


def _retrain_group(shared: tuple[Any, ...], numbers: list[int]) -> Retrained:
    fit, data, settings, seed, *rest = shared
    return retrain(fit, data, settings, seed, numbers, *rest)


def without_outliers(fitted: Model, replicates: dict[int, Model], features: np.ndarray) -> dict[int, Model]:
    """Drop replicates whose middle or tails lie far further from the fit's than the others' do.

    One fold's scale can collapse on a few rows. The loss hardly shows it, but the tails explode.
    """
    rows = features[:: -(-len(features) // _PROBE_ROWS)]
    noise = np.tile(_PROBE_NOISE[:, None], (1, 1, 1, fitted.targets))

    targets = range(fitted.targets)
    own = fitted.conditioner(rows, fitted.response)

    def probe(model: Model) -> np.ndarray:
        # Packed weights live as long as the object that they came from, and `select` makes a short-lived one.
        model = model.select(0)
        conditioned = model.conditioner(rows, model.response)
        sampler = get_sampler(model, Options(backend="cpu", precision="float32"))[1]
        final = states(sampler, conditioned.conditions, noise, 1)[0]
        for target in targets:
            location, scale = (part[0, :, None] for part in conditioned.location_and_scale(target))
            latent = location + scale * model.residuals[0, target](final[..., target])
            location, scale = (part[0, :, None] for part in own.location_and_scale(target))
            # On a log scale far out, where a heavy tail is then not much noisier than the middle.
            final[..., target] = np.arcsinh((latent - location) / np.maximum(scale, 1e-300) / 3)
        return final

    centre = probe(fitted)
    distances = np.nan_to_num(
        [np.abs(probe(model) - centre).mean(axis=0) for model in replicates.values()], nan=np.inf
    )
    near = (distances <= _OUTLIER * np.median(distances, axis=0)).all(axis=(1, 2))
    return {number: model for (number, model), kept in zip(replicates.items(), near, strict=True) if kept}


def _group_size(fit: Fit, data: TrainingSet, settings: Settings) -> int:
    """A GPU wants hundreds of members. A CPU wants a few a thread, and small groups lose less to Ctrl-C."""
    affordable = _GROUP_VALUES // (len(data.features) * fit.model.field.inputs)
    if settings.backend == "cpu":
        return max(1, min(affordable, 2 * max(2, settings.threads or available_threads())))
    return max(1, min(8 * affordable, 256))
