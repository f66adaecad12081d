"""The last layer and the losses. Outputs are few, so each is a sum along a tile, not a matrix product."""

import math

import triton
import triton.language as tl

from follmer.kernels import training_spec
from follmer.kernels.gpu.functions import clip, event_chance, softplus
from follmer.kernels.gpu.training import layout
from follmer.kernels.gpu.training.examples import CRPS, EVENT, MATCH, TILE

LEAST_RATE = tl.constexpr(training_spec.LEAST_RATE)
WIDTH = tl.constexpr(layout.WIDTH)
BEND, LOG_SCALE_LIMIT = tl.constexpr(training_spec.BEND), tl.constexpr(training_spec.LOG_SCALE_LIMIT)
ROOT_HALF, ROOT_OVER_PI = tl.constexpr(math.sqrt(0.5)), tl.constexpr(math.sqrt(1 / math.pi))


@triton.jit
def gaussian_crps(y: tl.tensor, output: tl.tensor, log_scale: tl.tensor, reach: tl.tensor) -> tl.tuple:
    """The loss, and its slopes in `output` and in `log_scale`."""
    beyond = tl.abs(output) - BEND
    excess = clip(beyond, 0.0, reach)
    growth = tl.exp(excess)
    mean = output + tl.where(output < 0, -1.0, 1.0) * (growth - 1.0 - excess)
    scale = tl.exp(clip(log_scale, -LOG_SCALE_LIMIT, LOG_SCALE_LIMIT))
    error = y - mean
    x = error / scale * ROOT_HALF
    pull, spread = tl.erf(x), scale * (tl.exp(-x * x) / ROOT_HALF - 1.0) * ROOT_OVER_PI
    output_slope = -pull * tl.where(beyond <= reach, growth, 1.0)
    return error * pull + spread, output_slope, tl.where(tl.abs(log_scale) <= LOG_SCALE_LIMIT, spread, 0.0)


@triton.jit
def event_loss(y: tl.tensor, logit: tl.tensor, exposure: tl.tensor) -> tl.tuple:
    """The log loss, and its slope in `logit`."""
    rate = exposure * softplus(logit) + LEAST_RATE
    growth = exposure * tl.exp(-softplus(-logit))
    chance = event_chance(rate)
    return tl.where(y > 0.5, -tl.log(chance), rate), growth * tl.where(y > 0.5, -tl.exp(-rate) / chance, 1.0)


@triton.jit
def output_of(units: tl.tensor, head: tl.tensor, number: tl.tensor, HEAD_ROWS: tl.constexpr) -> tl.tuple:
    """One output of each example, and its weights."""
    weights = tl.load(head + number * WIDTH + tl.arange(0, WIDTH))[None, :]
    return tl.sum(units * weights, 1) + tl.load(head + HEAD_ROWS * WIDTH + number), weights


@triton.jit
def add_gradients(gradients: tl.tuple, units: tl.tensor, slope: tl.tensor, number: tl.tensor) -> tl.tuple:
    """Add one output's share to the gradients of the head's weights and biases."""
    weights, biases = gradients
    own_row = tl.arange(0, weights.shape[0])[:, None] == number
    weights += tl.where(own_row, tl.sum(units * slope[:, None], 0)[None, :], 0.0)
    biases += tl.where(tl.arange(0, WIDTH) == number, tl.sum(slope, 0), 0.0)
    return weights, biases


@triton.jit
def judge(
    units: tl.tensor,
    head: tl.tensor,
    gradients: tl.tuple,
    examples: tl.tensor,
    batch: tl.tensor,
    constants: tl.tensor,
    LOSS: tl.constexpr,
    TARGETS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
) -> tl.tuple:
    """Each example's weighted loss, the mean loss's slopes in `units`, and the head's new `gradients`."""
    losses, slopes = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for target in range(TARGETS):
        weight = tl.load(examples)
        y = tl.load(examples + (1 + target) * batch)
        widths = examples + (1 + TARGETS + target) * batch
        if LOSS == CRPS:
            weight = tl.where(tl.load(widths) >= 0, weight, 0.0)
        elif LOSS == MATCH:
            weight *= tl.load(widths)
        share = weight / batch
        output, weights = output_of(units, head, target, HEAD_ROWS)
        if LOSS == CRPS:
            log_scale, scale_weights = output_of(units, head, TARGETS + target, HEAD_ROWS)
            loss, slope, scale_slope = gaussian_crps(y, output, log_scale, tl.load(constants + target))
            slopes += (share * scale_slope)[:, None] * scale_weights
            gradients = add_gradients(gradients, units, share * scale_slope, TARGETS + target)
        elif LOSS == EVENT:
            loss, slope = event_loss(y, output + tl.load(constants + target), tl.load(widths))
        else:
            loss, slope = (output - y) * (output - y), 2.0 * (output - y)
        losses += weight * loss
        slopes += (share * slope)[:, None] * weights
        gradients = add_gradients(gradients, units, share * slope, target)
    return losses, slopes, gradients
