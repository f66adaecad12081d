"""Location and scale: the choice of each target's link, and how far to trust the out-of-fold residuals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.conditioner import Conditioned, Conditioner
from follmer.engine.response import Response
from follmer.kernels.cpu.law import CpuLawSampler
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.law_spec import Curve, Laws, Support
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import LOG_SCALE_LIMIT, Loss, PiecewiseLinearEncoding, mean_link
from follmer.progress import Progress
from follmer.statistics import normal
from follmer.train.crossfit import CrossFit, Task, run_trial
from follmer.train.examples import Examples
from follmer.train.policy import CONDITIONER, SUPPORT
from follmer.train.regularisation import Stage
from follmer.train.residuals import residual_law
from follmer.train.response import Outcomes, latent_examples, response_of
from follmer.train.settings import Settings

_QUANTILES = 48
_JUDGED_ROWS = 2000  # of each fold


@dataclass(frozen=True, eq=False)
class Link:
    response: Response
    task: Task
    trial: Stage | None = None


def choose_link(
    named: Response, candidates: list[list[Support]], examples: Examples, outcomes: Outcomes,
    ignored: int | None, settings: Settings, progress: Progress,
) -> Link:  # fmt: skip
    """Each target's link, by a short trial of each. `named` gives only the targets' names."""

    def linked(supports: Sequence[Support], bends: Sequence[bool]) -> Link:
        response = response_of(named.names, named.flat, supports, outcomes, examples.weights)
        latent = latent_examples(examples, response, outcomes)
        # With `mean_link`, μ may grow to about three times the largest value seen.
        largest = np.abs(latent.targets[0]).max(axis=0).clip(0, CONDITIONER.target_limit).astype(np.float64)
        reach = np.log1p(3 * largest) * (largest > CONDITIONER.heavy) * bends
        return Link(response, Task(latent, Loss.CRPS, reach, ignored))

    # A link to a bound already follows a heavy tail. A target without one may have its mean bent instead.
    free = [len(own) == 1 for own in candidates]
    first = linked([own[0] for own in candidates], free)
    choices = [
        [(support, False) for support in own] if not reach else [(own[0], True), (own[0], False)]
        for own, reach in zip(candidates, first.task.constants, strict=True)
    ]
    if (rungs := max(map(len, choices))) == 1:
        return first
    regularisation = next(
        each for each in CONDITIONER.regularisations if each.name == CONDITIONER.favourites[0]
    )
    tried = []
    losses = []
    for rung in range(rungs):
        progress("links", rung / rungs)
        link = linked(*zip(*(own[min(rung, len(own) - 1)] for own in choices), strict=True))
        trained = run_trial(link.task, link.task.problem(regularisation, PiecewiseLinearEncoding()), settings)
        tried.append(replace(link, trial=Stage(regularisation, trained)))
        losses.append(_held_out_losses(tried[-1], outcomes, settings.threads))
    progress("links", 1.0)
    near = (
        np.array(losses) <= np.min(losses, axis=0) + SUPPORT.link_slack + SUPPORT.link_doubt / examples.rows
    )
    best = [min(int(rung), len(own) - 1) for rung, own in zip(near.argmax(axis=0), choices, strict=True)]
    for rung, link in enumerate(tried):
        if best == [min(rung, len(own) - 1) for own in choices]:
            return link
    return linked(*zip(*(own[rung] for own, rung in zip(choices, best, strict=True)), strict=True))


def _held_out_losses(link: Link, outcomes: Outcomes, threads: int | None) -> np.ndarray:
    """For each target, a loss in the response's own units, which links can be compared by.

    It adds the log of the CRPS, the scaled CRPS (Bolin and Wallin, 2023), in which a small row counts as much
    as a large one, and the share of draws that lie nearer a bound than any value does.
    """
    assert link.trial is not None
    task = link.task
    response = link.response
    network = link.trial.trained.network
    stack = Stack(network, PiecewiseLinearEncoding())
    held = [member.held_rows[:_JUDGED_ROWS] for member in task.members[: network.members]]
    outputs = [stack.average(task.features[rows], range(at, at + 1), threads) for at, rows in enumerate(held)]
    rows = np.concatenate(held)
    summary = np.concatenate(outputs)[None]
    shell = Conditioner((), summary[:, 0], summary[:, 0], summary[:, 0], task.constants)
    conditioned = Conditioned(shell, response, task.features[rows], summary)
    latent = replace(
        task.examples, targets=task.examples.targets[:, rows], widths=task.examples.widths[:, rows]
    )
    latent = replace(latent, weights=latent.weights[rows])
    outcomes = outcomes.take(rows)

    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    scores = normal.quantile(levels).astype(np.float32)[None, None]
    losses = np.zeros(len(response.names))
    for target, support in enumerate(response.supports):
        body = latent.widths[0, :, target] >= 0
        if len(support.values) or not response.unit[target] or not body.any():
            continue
        curve = residual_law(conditioned, latent, outcomes, 1.0, 0, target).curve
        laws = Laws(
            replace(support, masses=np.zeros(0)), Curve(curve.values[None], curve.reach),
            Curve.identity(1, 1),
            *conditioned.location_and_scale(target), np.ascontiguousarray(outcomes.gain[..., target]), None,
        )  # fmt: skip
        CpuLawSampler(threads).draw(laws, scores, drawn := np.empty((1, len(rows), _QUANTILES)))
        drawn = drawn[0, body]
        y = outcomes.y[0, body, target]
        weights = latent.weights[body]
        error, between = np.abs(drawn - y[:, None]).mean(axis=1), (drawn * (4 * levels - 2)).mean(axis=1)
        blur = support.step / support.divisor / 3 + 1e-9 * np.median(between) + 1e-300
        scaled = (error + blur) / (between + blur) + np.log(between + blur) / 2
        piled = (drawn < y.min()) & (support.floor > -np.inf) | (drawn > y.max()) & (support.ceiling < np.inf)
        scaled = np.minimum(scaled, np.median(scaled) + CONDITIONER.heavy**2) + piled.mean(axis=1)
        crps = np.average(error - between / 2, weights=weights)
        losses[target] = np.log(max(crps, 1e-300)) + 2 * np.average(scaled, weights=weights)
    return losses


def future_size(task: Task, crossed: CrossFit) -> np.ndarray:
    """The size of future residuals, relative to the out-of-fold ones: (datasets, targets).

    Single folds err by `errors ± apart`. A squared error is linear in one over the number of folds, so it is
    extrapolated from one and two. It is measured at the quantiles that set the usual intervals.
    """
    examples = task.examples
    folds = crossed.ensemble.folds
    datasets, rows, targets = examples.targets.shape
    sizes = np.ones((datasets, targets))
    levels = np.linspace(*CONDITIONER.interval_levels, 9)

    def size(errors: list[np.ndarray], widths: np.ndarray) -> float:
        squares = np.concatenate([error**2 + widths**2 / 12 for error in errors])
        return float(np.exp(np.log(np.quantile(squares, levels) + 1e-30).mean()))

    for dataset, target in np.ndindex(datasets, targets):
        body = np.flatnonzero(examples.widths[dataset, :, target] >= 0)
        if not len(body):
            continue
        own = dataset, body[:: -(-len(body) // CONDITIONER.sample_rows)]
        outputs = crossed.outputs[own].astype(np.float64)
        apart = crossed.apart[own][:, target]
        scale = np.exp(outputs[:, targets + target].clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT))
        pair, first, second = (
            (
                examples.targets[own][:, target]
                - mean_link(outputs[:, target] + side * apart, task.constants[target])
            )
            / scale
            for side in (0, 1, -1)
        )
        widths = examples.widths[own][:, target] / scale
        excess = np.clip(size([first, second], widths) / size([pair, pair], widths) - 1, 0, 1)
        flattery = min(CONDITIONER.flattery_rows / rows, CONDITIONER.most_flattery)
        # The size of the residuals is itself estimated, as in Student's t.
        student = normal.student_widening(max(len(body) - 1, 1))
        sizes[dataset, target] = np.sqrt(1 - (1 - 2 / folds) * excess) * (1 + flattery) * student
    return sizes


def with_steady_scale(task: Task, crossed: CrossFit) -> CrossFit:
    """In a small table, log s drawn towards its mean, since the network also fits the luck of single rows.

    The share of its variation that is kept is the posterior mean, under a Laplace likelihood for the held-out
    residuals.
    """
    examples = task.examples
    ensemble = crossed.ensemble
    datasets, rows, targets = examples.targets.shape
    if rows >= CONDITIONER.small_rows:
        return crossed
    outputs = crossed.outputs.copy()
    weight, bias = ensemble.network.weights[-1].copy(), ensemble.network.biases[-1].copy()
    shares = np.linspace(0, 1, 41)
    for dataset, target in np.ndindex(datasets, targets):
        body = examples.widths[dataset, :, target] >= 0
        place = targets + target
        if not body.any():
            continue
        cell = (dataset, body, target)
        weights = examples.weights[body] / examples.weights[body].sum()
        errors = examples.targets[cell] - mean_link(outputs[cell].astype(np.float64), task.constants[target])
        errors = np.hypot(errors, examples.widths[cell] / 4) + 1e-12
        log_scale = outputs[dataset, body, place].clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)
        centre = weights @ log_scale
        count = 1 / (weights @ weights)
        cost = count * np.log(np.exp(-shares[:, None] * (log_scale - centre)) @ (weights * errors))
        cost += shares * CONDITIONER.steady_rows / count
        share = np.float32(np.average(shares, weights=np.exp(cost.min() - cost)))
        members = slice(dataset * ensemble.folds, (dataset + 1) * ensemble.folds)
        weight[members, :, place] *= share
        for values in (bias[members], outputs[dataset]):
            values[:, place] = centre + share * (values[:, place] - centre)
    network = Network((*ensemble.network.weights[:-1], weight), (*ensemble.network.biases[:-1], bias))
    return CrossFit(replace(ensemble, network=network), outputs, crossed.apart)
