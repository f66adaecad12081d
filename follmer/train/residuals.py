"""What the field learns in a location-scale model: out-of-fold residuals, in units of the scale."""

from dataclasses import replace

import numpy as np

from follmer.engine.location import location_and_scale
from follmer.engine.response import Response, compress_tails
from follmer.train.examples import Examples
from follmer.train.location import CrossFit

_LEAST_SPREAD = 0.3  # in whole steps; a narrower law would pile its outliers on the edges of their steps
_POINTS = np.linspace(-0.5, 0.5, 17)[1::2]


def residual_examples(examples: Examples, crossed: CrossFit, response: Response) -> Examples:
    location, scale = location_and_scale(crossed.summary, crossed.stack.reach)
    middle, width = examples.targets - location, examples.widths.astype(np.float64)
    for target in np.flatnonzero(response.unit):
        place = (..., target)
        if not (step := width[place].min()):  # only whole numbers and pure point masses come in steps
            continue
        plain = width[place] < 1.001 * step  # a point mass among whole numbers keeps its whole gap
        shift, share = _likely_part(middle[place] / step, scale[place] / step)
        middle[place] += plain * shift * step
        width[place] *= np.where(plain, share, 1)
    low, high = (
        compress_tails((middle + side * width) / scale * crossed.shrink, response.transform.tail)
        for side in (-0.5, 0.5)
    )
    return replace(
        examples, targets=((low + high) / 2).astype(np.float32), widths=(high - low).astype(np.float32)
    )


def _likely_part(distance: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where in its step a whole number's latent value probably lay: a shift from the middle, and a width.

    Any point of the step rounds back correctly. Spread evenly, though, the steps make a staircase that the
    field must learn for every row, and short of that its draws come out too wide. Spread as a Gaussian
    would be, they join up smoothly. The scale was learnt with rounding and jitter, which add 1/12 each.
    """
    # It was also learnt in sample, so it is first brought up to the size of these held-out errors.
    excess = np.minimum((distance**2 + 1 / 12) / scale**2, 16).mean(axis=1, keepdims=True)
    variance = np.maximum(excess * scale**2 - 1 / 6, _LEAST_SPREAD**2)
    slope = (distance / variance).clip(-8, 8)
    total, first, second = np.zeros((3, *distance.shape))
    for point in _POINTS:
        mass = np.exp(-point * slope - point**2 / (2 * variance))
        total, first, second = total + mass, first + point * mass, second + point**2 * mass
    shift = first / total
    width = np.sqrt(12 * (second / total - shift**2) + 1 / len(_POINTS) ** 2)
    return shift, np.minimum(width, 1 - 2 * np.abs(shift))
