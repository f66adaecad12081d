"""The stages that a fit and a bootstrap replicate share: masses, location and scale, residuals, field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from follmer.engine.conditioner import Conditioned, Conditioner, exposures, softplus
from follmer.engine.response import Response
from follmer.kernels.law_spec import Curve, Support
from follmer.kernels.sampling_spec import Network
from follmer.tables.training import TrainingSet
from follmer.train.crossfit import CrossFit, Task
from follmer.train.events import balancing_bias, event_task, gains
from follmer.train.examples import Examples
from follmer.train.location import future_size, with_steady_scale
from follmer.train.policy import CONDITIONER, TAILS
from follmer.train.residuals import residual_law, score_examples
from follmer.train.response import Outcomes, in_body, latent_examples
from follmer.train.tails import ResidualLaw

_LEAST_SPREAD = 0.1  # of μ or log s over the rows, so that a constant one is not magnified for the field


class Networks(Protocol):
    """Where the trained networks come from: a search, or a repeat of one."""

    def events(self, task: Task) -> CrossFit: ...

    def location(
        self, examples: Examples, outcomes: Outcomes, ignored: int | None
    ) -> tuple[Response, tuple[Task, CrossFit] | None]:
        """The response, and its cross-fit unless the model has no location network."""

    def field(self, examples: Examples, conditions: np.ndarray) -> Network: ...


@dataclass(frozen=True, eq=False)
class Learnt:
    held_out: Conditioned  # every training row, from the folds that did not see it
    residuals: Curve
    laws: list[
        list[ResidualLaw]
    ]  # by data set and target; empty where the field learnt the values themselves
    field: Network
    location: Task | None  # what the location network learnt, if there is one
    located: np.ndarray  # (rows,), bool: the rows of that task


def examples_of(data: TrainingSet, seed: int, numbers: Sequence[int] = (0,)) -> Examples:
    """The rows, still without targets."""
    weights = np.ones(len(data.features)) if data.weights is None else data.weights / data.weights.mean()
    weights = weights.clip(1e-12).astype(
        np.float32
    )  # a fold whose weights all underflowed would have no loss
    nothing = np.zeros((len(numbers), len(weights), 0), np.float32)
    return Examples(data.features, nothing, nothing, weights, data.groups, seed, tuple(numbers))


def learn_stages(
    examples: Examples, y: np.ndarray, supports: Sequence[Support], exposure: int | None,
    networks: Networks, threads: int | None,
) -> Learnt:  # fmt: skip
    """`y` is (datasets, rows, targets). With point masses there is one data set, since its rows are split."""
    datasets, rows, targets = y.shape
    conditioner = replace(Conditioner.plain(targets, datasets), exposure=exposure)
    held_out = conditioner.outputs(examples.features)
    outcomes = Outcomes(y, np.ones(y.shape))
    ignored = None
    if any(len(support.masses) for support in supports):
        crossed = networks.events(event_task(examples, supports, y, exposure))
        logits = crossed.ensemble(examples.features, threads)
        bias = balancing_bias(examples, supports, y[0], logits[0], exposure).astype(np.float32)[None]
        conditioner = replace(conditioner, ensembles=(crossed.ensemble,), bias=bias)
        held_out = crossed.outputs + bias
        outcomes = Outcomes(y, gains(supports, logits + bias, examples.features, exposure))
        if exposure is not None:
            # Where events are rare, a row has one at most, whose size cannot depend on the exposure.
            rates = softplus(logits[0] + bias) * exposures(examples.features, exposure)[:, None]
            ignored = exposure if rates[:, 0].mean() < CONDITIONER.common_events else None

    body = np.asarray(in_body(supports, y).any(axis=(0, 2)))
    groups = np.arange(rows) if examples.groups is None else examples.groups
    used = body if len(np.unique(groups[body])) >= CONDITIONER.folds else np.ones(rows, bool)
    response, located = networks.location(examples.take(used), outcomes.take(used), ignored)
    sizes = np.ones((datasets, targets))
    if located is not None:
        task = located[0]
        crossed = with_steady_scale(*located)
        summary = np.empty((datasets, rows, 2 * targets), np.float32)
        summary[:, used] = crossed.outputs
        summary[:, ~used] = crossed.ensemble(examples.features[~used], threads)
        conditioner = replace(
            conditioner,
            ensembles=(crossed.ensemble, *conditioner.ensembles),
            bias=np.concatenate([np.zeros_like(summary[:, 0]), conditioner.bias], axis=1),
            centre=crossed.outputs.mean(axis=1),
            spread=crossed.outputs.std(axis=1) + np.float32(_LEAST_SPREAD),
            reach=task.constants,
        )
        held_out = np.concatenate([summary, held_out], axis=2)
        sizes = future_size(task, crossed)

    conditioned = Conditioned(conditioner, response, examples.features, held_out)
    latent = latent_examples(examples, response, outcomes)
    residuals = Curve.identity(datasets, targets)
    laws: list[list[ResidualLaw]] = []
    # The papers' plain field learns the values themselves, unless it must join several targets' point masses.
    if located is not None or (targets > 1 and conditioner.ensembles):
        laws = [
            [
                residual_law(conditioned, latent, outcomes, size, dataset, target)
                for target, size in enumerate(own)
            ]
            for dataset, own in enumerate(sizes)
        ]
        residuals = Curve(np.array([[law.values for law in own] for own in laws]), TAILS.reach)
        latent = score_examples(conditioned, latent, outcomes, sizes, residuals)
    taught = body if targets == 1 and body.any() else np.ones(rows, bool)
    conditions = conditioned.conditions if taught.all() else conditioned.conditions[:, taught]
    if ignored is not None:
        conditions = conditions * (np.arange(conditions.shape[2]) != ignored)
    field = networks.field(latent.take(taught), np.ascontiguousarray(conditions))
    if ignored is not None:
        field.weights[0][:, ignored - conditions.shape[2]] = 0
    return Learnt(conditioned, residuals, laws, field, located[0] if located else None, used)
