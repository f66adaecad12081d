from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

from follmer.kernels import noise, reference_trainer, torch_parts
from follmer.kernels.reference_trainer import ReferenceTrainer
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import random_problem


def test_the_noise_is_the_defined_one():
    rng = np.random.default_rng(0)
    keys, counter = rng.integers(0, 2**64, 1000, np.uint64), rng.integers(0, 2**32, (4, 1000))
    expected = noise.philox(keys, *counter)
    words = torch_parts.philox(torch.tensor(keys.view(np.int64)), *torch.tensor(counter))
    assert_array_equal(torch.stack(words), expected)
    assert_array_equal(torch_parts.uniform(words[2]), noise.uniform(expected[2]))
    assert_allclose(torch_parts.normal(*words[:2]), noise.box_muller(*expected[:2])[0], 0, 2e-6)


def test_the_roster_stores_shared_rows_once():
    rows, member = np.arange(10), random_problem(Loss.SQUARED)[1][0]
    splits = [(rows, rows[:5]), (rows[::2], rows[:5]), (rows, rows[5:])]
    members = [replace(member, key=2**64 - 1, train_rows=train, held_rows=held) for train, held in splits]
    table, order = torch_parts.roster(members)
    assert len(order) == 25
    for (key, _, *spans), split in zip(table, splits, strict=True):
        assert key == -1
        for (start, count), own in zip(np.reshape(spans, (2, 2)), split, strict=True):
            assert_array_equal(order[start : start + count], own)


def test_the_held_out_loss_does_not_depend_on_its_pieces(monkeypatch):
    trainer = ReferenceTrainer(*random_problem(Loss.FIELD, batch=64))
    whole = [trainer.advance(np.array([number]), range(0), np.zeros(1), 0.0)[0] for number in range(2)]
    monkeypatch.setattr(reference_trainer, "_HELD_EXAMPLES", 1)
    assert_allclose(trainer.advance(np.arange(2), range(0), np.zeros(2), 0.0), whole, 1e-6)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        numbers = [value for value in args if isinstance(value, int | float)]
        self.calls.append((operation.overloadpacket.__name__, numbers))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("loss", Loss)
def test_a_step_could_be_replayed_as_a_graph(loss, monkeypatch):
    """Each step makes the same calls with the same constants, and none moves data to or from the host."""
    steps = []

    def repeat(step, count, device):
        for _ in range(count):
            with Recording() as recording:
                step()
            steps.append(recording.calls)

    monkeypatch.setattr(reference_trainer, "repeat", repeat)
    ReferenceTrainer(*random_problem(loss, ramps=True)).advance(np.arange(2), range(2), np.full(2, 0.01), 0.5)
    assert steps[0] == steps[1]
    names = {name for name, _ in steps[0]}
    assert "bmm" in names
    assert not names & {"_local_scalar_dense", "item", "is_nonzero", "lift_fresh", "nonzero", "masked_select"}
