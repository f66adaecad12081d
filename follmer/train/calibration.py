"""Holding a trained model to what the data say of its edges: tails and the shares of point masses."""

from dataclasses import replace

import numpy as np

from follmer.engine.backends import get_sampler
from follmer.engine.laws import RowLaws, is_stochastic, states
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.response import latent_interval
from follmer.kernels.cpu.law import score_latents
from follmer.kernels.law_spec import Curve, extended
from follmer.statistics import normal
from follmer.train.events import balancing_bias
from follmer.train.examples import Examples
from follmer.train.policy import TAILS
from follmer.train.tails import SCORES, ResidualLaw, rising

_PURPOSE = 5
_ONE_REACH, _ONE_DRAWS = 7.0, 16  # one target's noise is an even grid this wide, with this many points a row
_JOINT_REACH = 3.75  # several targets' draws say little further out
_SPACING = 0.25


def with_fitted_tails(
    model: Model,
    laws: list[list[ResidualLaw]],
    examples: Examples,
    threads: int | None,
    draws: int = TAILS.flow_draws,
) -> Model:
    """The model whose residuals, pooled over the training rows, have the fitted tails.

    The flow sees few examples out there, and extrapolates. So its pooled states are measured, and turned back
    into normal scores before the residual curve reads them: in the tails only, but everywhere for one of
    several targets that has point masses, whose shares depend on it.
    """
    if not laws:
        return model
    rng = examples.generator(_PURPOSE)
    options = Options(backend="cpu", precision="float32", threads=threads)
    rows = rng.choice(examples.rows, TAILS.flow_rows, p=examples.weights / examples.weights.sum(dtype=float))
    if model.targets == 1:
        noise = rng.permutation(np.linspace(-_ONE_REACH, _ONE_REACH, len(rows) * _ONE_DRAWS))[:, None]
        weights = np.exp(-(noise[:, 0] ** 2) / 2)
        reach = _ONE_REACH - 1
    else:  # a Latin hypercube
        count = draws // len(rows) * len(rows)
        noise = rng.permuted(
            np.tile(normal.quantile((np.arange(count) + 0.5) / count), (model.targets, 1)), axis=1
        ).T
        weights = np.ones(count)
        reach = _JOINT_REACH
    conditions = model.conditioner(examples.features[rows], model.response, threads).conditions
    noise = noise.reshape(1, len(rows), -1, model.targets)
    final = states(get_sampler(model, options)[1], conditions, noise, model.replicates)

    residuals = model.residuals.values.copy()
    margins = np.tile(SCORES, (model.replicates, model.targets, 1))
    massed = [model.targets > 1 and len(support.masses) > 0 for support in model.response.supports]
    levels = np.arange(-reach, reach + _SPACING / 2, _SPACING)
    for replicate, target in np.ndindex(model.replicates, model.targets):
        law = laws[replicate][target]
        own = final[replicate, ..., target].ravel()
        if not np.isfinite(own).all():  # a replicate that diverged is dropped later
            continue
        order = np.argsort(own)
        under = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
        # The outermost pieces are four times as long, since their slopes go on for ever.
        kept = np.delete(levels, [1, 2, 3, -4, -3, -2])
        scores = extended(SCORES, rising(np.interp(normal.cdf(kept), under, own[order])), kept)
        if massed[target]:
            margins[replicate, target] = scores
            continue
        beyond = np.maximum(scores - law.upper.start, -law.lower.start - scores)
        share = (1 + beyond / TAILS.bandwidth).clip(0, 1)
        residuals[replicate, target] = rising(law.curve(SCORES + share * (scores - SCORES)))
    return replace(
        model,
        residuals=Curve(residuals, TAILS.reach),
        margins=Curve(margins[..., ::4].astype(np.float32), TAILS.reach) if any(massed) else None,
    )


def balanced(model: Model, examples: Examples, y: np.ndarray, threads: int | None) -> Model:
    """A model of one replicate, whose point masses have their shares of `y`, (rows, targets)."""
    conditioner = model.conditioner
    supports = model.response.supports
    if not any(len(support.masses) for support in supports):
        return model
    options = Options(backend="cpu", threads=threads)
    first = conditioner.summaries
    logits = conditioner.outputs(examples.features, threads)[0, :, first:] - conditioner.bias[0, first:]
    leaks = _leaks(model, examples, options)
    bias = balancing_bias(examples, supports, y, logits, conditioner.exposure, leaks)
    bias = np.concatenate([conditioner.bias[0, :first], bias], dtype=np.float32)[None]
    return replace(model, conditioner=replace(conditioner, bias=bias))


def _leaks(model: Model, examples: Examples, options: Options) -> np.ndarray | None:
    """The share of draws that one target's body, rounded to its grid, puts on each point mass."""
    support = model.response.supports[0]
    if model.targets > 1 or not support.step or is_stochastic(model, options):
        return None
    rows = slice(None, None, -(-examples.rows // TAILS.flow_rows))
    laws = RowLaws.of(model, examples.features[rows], options).marginal()
    leaks = []
    assert laws.chances is not None
    for mass in support.masses:
        ends = latent_interval(support, np.array([mass]))
        low, high = (normal.cdf(score_latents(laws, end)[0]) for end in ends)
        leaks.append(np.average(((high - low) * laws.chances[..., -1])[0], weights=examples.weights[rows]))
    # A mass that gives up some of its share gives it to the body, which then leaks a little more.
    return np.array(leaks) / max(1 - sum(leaks) / laws.chances[..., -1].mean(), 0.25)
