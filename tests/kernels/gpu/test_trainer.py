"""These run on the card when there is one, and in Triton's interpreter otherwise."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from follmer.kernels.gpu.trainer import gpu_trainer
from follmer.kernels.gpu.training.layout import FIRST_MOMENT, MAX_TARGETS
from follmer.kernels.reference_trainer import ReferenceTrainer
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import BETA_1, Loss, PiecewiseLinearEncoding, TimeLaw
from tests.kernels.cases import random_problem

pytest.importorskip("triton")

ONE, RATE = np.array([1]), np.array([0.01])


@pytest.fixture(autouse=True)
def tensor_core_precision(monkeypatch):
    """A card cuts a product's operands to TF32. Left alone, the interpreter would keep all their bits."""
    if torch.cuda.is_available():
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    exact = InterpreterBuilder.create_dot

    def create_dot(builder, left, right, *rest):
        cut = [
            TensorHandle((x.data.view(np.int32) & -0x2000).view(np.float32), x.dtype) for x in (left, right)
        ]
        return exact(builder, *cut, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)


def fused_trainer(*case):
    trainer = gpu_trainer(*case)
    assert trainer.path.endswith("fused")
    return trainer


def flat(network):
    return np.hstack([part.reshape(network.members, -1) for part in network.weights + network.biases])


def trained(trainer, active, steps, rates):
    losses = trainer.advance(active, steps, rates, 0.5)
    trainer.keep(active)
    return losses, flat(trainer.kept())


def assert_same_training(trainer, reference, *arguments):
    (losses, weights), (true_losses, true_weights) = (trained(t, *arguments) for t in (trainer, reference))
    assert_allclose(losses, true_losses, 1e-4)
    # Adam makes a whole step of a gradient near zero, and so of its rounding error.
    assert np.mean(~(abs(weights - true_weights) < 1e-5)) < 0.002


def many_ramps(count):
    knots = np.linspace(-2, 2, count // 2 + 1, dtype=np.float32)
    centre = np.linspace(0, 1, count, dtype=np.float32)
    return PiecewiseLinearEncoding(
        np.repeat([1, 4], count // 2), np.tile(knots[:-1], 2), np.tile(knots[1:], 2), centre
    )


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (Loss.FIELD, {"hidden": (64, 64), "targets": 1, "features": 12, "batch": 256}),  # a full panel
        (Loss.FIELD, {"hidden": (48, 56), "targets": 1, "features": 61, "batch": 192}),  # a bias left over
        (Loss.FIELD, {"targets": 3, "features": 0, "time": TimeLaw(0.1, 0.9, times_t=True)}),
        (Loss.FIELD, {"ramps": True, "time": TimeLaw(0.1, 1.5, over_sigma=True), "batch": 64}),
        (Loss.CRPS, {"hidden": (64, 33, 7, 64), "targets": 1, "ramps": True, "reach": 3.0}),
        (Loss.CRPS, {"targets": MAX_TARGETS, "features": 17, "batch": 64}),
        (Loss.CRPS, {"targets": 3, "features": 0, "batch": 64}),
        (Loss.SQUARED, {"hidden": (20, 1, 30), "targets": 5, "ramps": True}),
        (Loss.EVENT, {"targets": 3, "batch": 64, "base": np.array([-12.0, 0, 6])}),
        (Loss.MATCH, {"targets": 3, "batch": 64}),
        (Loss.FIELD, {"batch": 64, "probit": True}),
    ],
    ids=str,
)
def test_gradients_and_steps_match_autograd(loss, shape):
    problem, members, start = random_problem(loss, **shape)
    if loss == Loss.CRPS:
        problem.widths[:, ::3, 0] = -1  # cells that are left out
    if problem.probit:  # some are jittered past 0 or 1
        problem = replace(problem, targets=problem.targets % 1, widths=problem.widths / 20)
    # Large outputs reach every part of the bend.
    start = replace(start, weights=(*start.weights[:-1], 4 * start.weights[-1]))
    trainer, reference = fused_trainer(problem, members, start), ReferenceTrainer(problem, members, start)
    expected = reference.gradient(reference.parameters, reference.roster, torch.tensor([0]))[1].numpy()
    assert_same_training(trainer, reference, ONE, range(1), RATE)
    # Adam would hide a gradient of the wrong size, but its first moment shows it.
    found = flat(trainer.layout.unpack(trainer.state[:, FIRST_MOMENT].cpu().numpy()))[1] / (1 - BETA_1)
    assert_allclose(found, expected, 0, 3e-5 * abs(expected).max())
    assert_same_training(trainer, reference, ONE, range(1, 3), RATE)  # the rows come round again


def test_ramps_over_several_panels_with_shared_inputs():
    problem, members, _ = random_problem(Loss.CRPS, targets=1)
    problem = replace(problem, ramps=many_ramps(150), inputs=problem.inputs[:1])
    start = random_problem(Loss.CRPS, targets=1, features=155)[2]
    case = (problem, members, start)
    assert_same_training(fused_trainer(*case), ReferenceTrainer(*case), ONE, range(2), RATE)


def test_late_steps_and_clamped_scales():
    problem, members, start = random_problem(Loss.CRPS, batch=64)
    start.biases[-1][:, 2:] = [-30, 0]
    case, steps = (problem, members, start), range(2**31 - 3, 2**31 - 1)
    assert_same_training(fused_trainer(*case), ReferenceTrainer(*case), ONE, steps, RATE)


@pytest.mark.parametrize("loss", [Loss.CRPS, Loss.FIELD])
def test_a_member_of_a_stack_equals_itself_alone_however_its_steps_are_cut(loss):
    problem, members, start = random_problem(loss, members=3, batch=64)
    stack, alone = (
        fused_trainer(problem, members, start),
        fused_trainer(problem, members[2:], start.select([2])),
    )
    losses, weights = trained(stack, np.array([2, 0]), range(2), np.array([0.01, 0.03]))
    alone.advance(ONE - 1, range(1), RATE, 0.5)
    own_loss, own_weights = trained(alone, ONE - 1, range(1, 2), RATE)
    assert losses[0] == own_loss[0]
    assert_array_equal(weights[2], own_weights[0])
    assert_array_equal(weights[1], flat(start)[1])


def test_no_steps_give_the_starting_loss_and_only_keep_remembers():
    case, both = random_problem(Loss.SQUARED, batch=64), np.arange(2)
    trainer = fused_trainer(*case)
    assert_same_training(trainer, ReferenceTrainer(*case), both, range(0), np.zeros(2))
    trainer.advance(ONE, range(1), RATE, 0.5)
    trainer.keep(both[:0])
    assert_array_equal(flat(trainer.kept()), flat(case[2]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("loss", [Loss.CRPS, Loss.FIELD])
def test_a_diverged_member_shows_and_spares_the_others(loss):
    problem, members, start = random_problem(loss, batch=64)
    start.weights[0][0, 0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)  # a card's own NaN
    losses = fused_trainer(problem, members, start).advance(np.arange(2), range(1), RATE.repeat(2), 0.5)
    assert np.isfinite(losses).tolist() == [False, True]


@pytest.mark.parametrize(
    "shape", [{"hidden": (65, 8)}, {"hidden": (8,)}, {"targets": MAX_TARGETS + 1}], ids=str
)
@pytest.mark.parametrize("loss", Loss)
def test_other_shapes_go_to_stacked_torch(loss, shape):
    case = random_problem(loss, ramps=True, **shape)
    trainer, reference = gpu_trainer(*case), ReferenceTrainer(*case)
    assert trainer.path == ("torch cuda graph" if torch.cuda.is_available() else "torch cpu")
    assert_same_training(trainer, reference, np.arange(2), range(4), RATE.repeat(2))
    assert_same_training(trainer, reference, ONE, range(4, 7), RATE)


@pytest.mark.gpu
@pytest.mark.parametrize(("loss", "hidden"), [(Loss.FIELD, (64, 64)), (Loss.CRPS, (64,) * 4)])
def test_a_crowded_card_trains_copies_alike(loss, hidden):
    """A race between threads would show as a difference."""
    problem, members, start = random_problem(loss, 1, hidden, targets=1, ramps=True, batch=256)
    trainer, everyone = fused_trainer(problem, members * 1600, Network.join([start] * 1600)), np.arange(1600)
    losses, weights = trained(trainer, everyone, range(100), np.full(1600, 1e-3))
    assert (weights == weights[0]).all()
    expected, _ = trained(ReferenceTrainer(problem, members, start), ONE - 1, range(100), np.full(1, 1e-3))
    assert_allclose(losses, expected[0], 0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter's loads and stores")
@pytest.mark.parametrize("loss", [Loss.CRPS, Loss.FIELD])
def test_memory_is_used_in_bounds_and_with_barriers_between(loss, monkeypatch):
    """The interpreter runs a program's threads as one, so a missing barrier changes none of its results."""
    from triton.runtime.interpreter import InterpreterBuilder

    trainer = fused_trainer(*random_problem(loss, hidden=(8, 8, 8), ramps=True, batch=192))
    launches = trainer.plan(ONE, range(2), RATE, 0.5)
    tensors = [value for value in launches[0].arguments.values() if isinstance(value, torch.Tensor)]
    edges = np.sort([edge for t in tensors for edge in (t.data_ptr(), t.data_ptr() + t.nbytes)])
    loaded, stored, barriers = set(), set(), []

    def watch(name, mask_place, own, conflicts):
        original = getattr(InterpreterBuilder, name)

        def watched(builder, *arguments):
            addresses = arguments[0].data[arguments[mask_place].data].astype(np.int64)
            assert (np.searchsorted(edges, addresses, "right") % 2 == 1).all(), "out of bounds"
            assert all(earlier.isdisjoint(addresses.tolist()) for earlier in conflicts), "a missing barrier"
            own.update(addresses.tolist())
            return original(builder, *arguments)

        monkeypatch.setattr(InterpreterBuilder, name, watched)

    def barrier(_):
        barriers.append(len(stored))
        loaded.clear()
        stored.clear()

    watch("create_masked_load", 1, loaded, [stored])
    watch("create_masked_store", 2, stored, [loaded, stored])
    monkeypatch.setattr(InterpreterBuilder, "create_barrier", barrier)
    for launch in launches:
        launch.run()
    assert sum(barriers) > trainer.state[0].numel()
