from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, ndtr

from follmer.kernels.cpu.stack import Stack
from follmer.kernels.cpu.trainer import CpuTrainer
from follmer.kernels.reference_trainer import ReferenceTrainer
from follmer.kernels.training_spec import BETA_1, Loss, TimeLaw
from tests.kernels.cases import random_problem

LESSONS = [
    (Loss.CRPS, {"ramps": True, "hidden": (70, 9, 33), "targets": 3}),
    (Loss.FIELD, {"batch": 64}),
    (Loss.FIELD, {"features": 0, "targets": 5, "time": TimeLaw(0.01, 1.5, times_t=True, over_sigma=True)}),
    (Loss.SQUARED, {"hidden": (5,), "targets": 1}),
    (Loss.CRPS, {"masked": True}),
    (Loss.FIELD, {"probit": True}),
    (Loss.EVENT, {"ramps": True, "targets": 3, "base": np.array([0, -9, 4])}),
    (Loss.MATCH, {"hidden": (24,), "targets": 17}),
]


def lesson(loss, masked=False, **shape):
    """Targets of the kind that the loss takes: some left out, probabilities, or events."""
    problem, members, start = random_problem(loss, **shape)
    targets, widths = problem.targets, problem.widths
    if masked:
        widths = np.where(widths < 0.5, np.float32(-1), widths)
    if problem.probit:
        targets = np.float32(ndtr(targets))
        widths = 2 * np.minimum(targets, 1 - targets) * np.minimum(widths, 0.9)
    if loss == Loss.EVENT:
        targets, widths = np.float32(targets > 0.5), widths * ((widths > 0.2) | (targets > 0.5))
    return replace(problem, targets=targets, widths=widths), members, start


def trained(trainer, active, steps=12):
    losses = trainer.advance(active, range(steps), 1e-3 * (1 + active), 0.3)
    trainer.keep(active)
    network = trainer.kept().select(active)
    return losses, *network.weights, *network.biases


@pytest.mark.parametrize("loss, shape", LESSONS)
def test_steps_match_autograd(loss, shape):
    case, both = lesson(loss, **shape), np.arange(2)
    for fused, plain in zip(
        trained(CpuTrainer(*case), both), trained(ReferenceTrainer(*case), both), strict=True
    ):
        np.testing.assert_allclose(fused, plain, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("loss, shape", LESSONS)
def test_gradients_match_autograd(loss, shape):
    """Adam hides a gradient's scale from the weights, but its first moment holds it."""
    case = lesson(loss, **shape)
    fused, plain = CpuTrainer(*case), ReferenceTrainer(*case)
    for trainer in (fused, plain):
        trainer.advance(np.arange(2), range(1), np.zeros(2), 0.0)
    moment = fused.layout.unpack(fused.state[:, 1])
    found = np.hstack([part.reshape(2, -1) for part in (*moment.weights, *moment.biases)]) / (1 - BETA_1)
    np.testing.assert_allclose(found, plain.first.numpy() / (1 - BETA_1), rtol=1e-4, atol=2e-6)
    assert np.abs(found).max() > 0.01


def held_loss(problem, members, start):
    return CpuTrainer(problem, members, start).advance(np.arange(1), range(1), np.zeros(1), 0.0)[0]


def test_the_event_loss_is_logistic_at_unit_exposure_and_poisson_at_any():
    problem, members, start = lesson(Loss.EVENT, members=1, base=-1.5)
    rows = members[0].held_rows
    logits = Stack(start, problem.ramps).average(problem.inputs[0], range(1)).astype(float) - 1.5
    for exposure, none in (
        (np.ones_like(problem.widths), expit(-logits)),
        (problem.widths, np.exp(-problem.widths[0] * np.logaddexp(0, logits))),
    ):
        losses = -np.log(np.where(problem.targets[0], 1 - none, none))[rows].sum(axis=1)
        found = held_loss(replace(problem, widths=exposure), members, start)
        assert found == pytest.approx(np.average(losses, weights=problem.weights[rows]), rel=1e-5)


def test_a_cell_left_out_teaches_nothing():
    problem, members, start = lesson(Loss.CRPS, masked=True)
    other = replace(problem, targets=np.where(problem.widths < 0, np.float32(1e6), problem.targets))
    one, two = (trained(CpuTrainer(each, members, start), np.arange(2)) for each in (problem, other))
    for found, wanted in zip(one, two, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_member_of_a_stack_equals_itself_alone_and_in_two_launches():
    problem, members, start = random_problem(Loss.CRPS, members=3, ramps=True)
    stacked = trained(CpuTrainer(problem, members, start, threads=2), np.arange(3))
    alone = CpuTrainer(problem, members[2:], start.select(slice(2, 3)))
    for steps in (range(5), range(5, 12)):
        loss = alone.advance(np.arange(1), steps, np.array([3e-3]), 0.3)
    alone.keep(np.arange(1))
    for own, shared in zip((loss, *alone.kept().weights, *alone.kept().biases), stacked, strict=True):
        np.testing.assert_array_equal(own[0], shared[2])


def test_a_stack_averages_silu_networks_with_ramps_whatever_the_chunk():
    problem, _, network = random_problem(Loss.CRPS, members=3, ramps=True, hidden=(70, 20))
    ramps, x = problem.ramps, problem.inputs[0]
    h = np.hstack(
        [x, ((x[:, ramps.columns] - ramps.low) / (ramps.high - ramps.low)).clip(0, 1) - ramps.centre]
    )
    for layer, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        h = (torch.nn.functional.silu(torch.tensor(h)).numpy() if layer else h) @ weight + bias[:, None]
    stack = Stack(network, ramps)
    whole = stack.average(x, range(1, 3))
    np.testing.assert_allclose(whole, h[1:].mean(axis=0), atol=1e-5)
    np.testing.assert_array_equal(
        np.vstack([stack.average(part, range(1, 3)) for part in np.split(x, [1, 70])]), whole
    )


def test_steps_far_into_a_long_run_match_autograd():
    case, both = random_problem(Loss.FIELD), np.arange(2)
    fused, plain = (
        trainer(*case).advance(both, range(3_000_000, 3_000_003), np.full(2, 1e-4), 0.5)
        for trainer in (CpuTrainer, ReferenceTrainer)
    )
    np.testing.assert_allclose(fused, plain, rtol=1e-4)
