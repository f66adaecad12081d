"""What the field learns: the normal scores of out-of-fold residuals, under their pooled law."""

from dataclasses import replace

import numpy as np

from follmer.engine.conditioner import Conditioned
from follmer.engine.response import latent_interval
from follmer.kernels.law_spec import Curve, Laws
from follmer.statistics.probabilities import law_limits
from follmer.train.examples import Examples
from follmer.train.policy import TAILS
from follmer.train.response import Outcomes
from follmer.train.tails import GAUSSIAN, ResidualLaw, fit_residual_law

_PURPOSE = 4


def residual_law(
    held_out: Conditioned, latent: Examples, outcomes: Outcomes, size: float, dataset: int, target: int
) -> ResidualLaw:
    """The pooled law of one target's residuals, each multiplied by `size`."""
    response = held_out.response
    body = np.flatnonzero(latent.widths[dataset, :, target] >= 0)
    if not response.unit[target] or not len(body):
        return GAUSSIAN
    rows = body[:: -(-len(body) // TAILS.sample_rows)]
    cell = (dataset, rows, target)
    rng = latent.generator(_PURPOSE)
    location, scale = (part[dataset, rows] for part in held_out.location_and_scale(target))
    guess = latent.targets[cell] + latent.widths[cell] * (rng.random(len(rows)) - 0.5)
    guess = response.offset[target] + response.unit[target] * guess
    low = high = guess
    if response.supports[target].step:
        low, high = latent_interval(response.supports[target], outcomes.y[cell], outcomes.gain[cell])
    guess, low, high = ((part - location) / scale * size for part in (guess, low, high))
    return fit_residual_law(guess, low, high, latent.weights[rows], rng)


def score_examples(
    held_out: Conditioned, latent: Examples, outcomes: Outcomes, sizes: np.ndarray, residuals: Curve
) -> Examples:
    """Each outcome as the range of probabilities that gives it, which training draws uniformly from.

    That is the randomised probability integral transform. One target's point masses are chosen before the
    flow, so its rows are those of the body. Several targets' are joined by the flow like any other values.
    """
    response = held_out.response
    middles, widths = np.empty((2, *outcomes.y.shape), np.float32)
    for target, support in enumerate(response.supports):
        chances = held_out.chances_and_gain(target)[0] if len(response.names) > 1 else None
        location, scale = held_out.location_and_scale(target)
        laws = Laws(
            support, residuals[:, target], Curve.identity(1, 1), location, scale / sizes[:, target, None],
            np.ascontiguousarray(outcomes.gain[..., target]), chances,
        )  # fmt: skip
        low, high = law_limits(laws, outcomes.y[..., target])
        middles[..., target], widths[..., target] = (low + high) / 2, high - low
    return replace(latent, targets=middles, widths=widths, probit=True)
