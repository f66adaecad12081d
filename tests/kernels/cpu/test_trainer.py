import numpy as np
import pytest
import torch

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
]


def trained(trainer, active, steps=12):
    losses = trainer.advance(active, range(steps), 1e-3 * (1 + active), 0.3)
    trainer.keep(active)
    network = trainer.kept().select(active)
    return losses, *network.weights, *network.biases


@pytest.mark.parametrize("loss, shape", LESSONS)
def test_steps_match_autograd(loss, shape):
    case, both = random_problem(loss, **shape), np.arange(2)
    for fused, plain in zip(
        trained(CpuTrainer(*case), both), trained(ReferenceTrainer(*case), both), strict=True
    ):
        np.testing.assert_allclose(fused, plain, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("loss, shape", LESSONS)
def test_gradients_match_autograd(loss, shape):
    """Adam hides a gradient's scale from the weights, but its first moment holds it."""
    case = random_problem(loss, **shape)
    fused, plain = CpuTrainer(*case), ReferenceTrainer(*case)
    for trainer in (fused, plain):
        trainer.advance(np.arange(2), range(1), np.zeros(2), 0.0)
    moment = fused.layout.unpack(fused.state[:, 1])
    found = np.hstack([part.reshape(2, -1) for part in (*moment.weights, *moment.biases)]) / (1 - BETA_1)
    np.testing.assert_allclose(found, plain.first.numpy() / (1 - BETA_1), rtol=1e-4, atol=2e-6)
    assert np.abs(found).max() > 0.01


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
