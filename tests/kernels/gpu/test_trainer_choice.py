import sys
from dataclasses import replace

import pytest
import torch

from follmer.engine import selfcheck
from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.gpu import discovery, trainer
from follmer.kernels.gpu.device import Launch
from follmer.kernels.sampling_spec import BackendUnavailable
from follmer.kernels.training_spec import Loss
from follmer.train import loop
from follmer.train.settings import Settings
from tests.kernels.cases import random_problem

pytest.importorskip("triton")


def chosen(backend, members=2, threads=2):
    case = random_problem(Loss.SQUARED, members, hidden=(4, 4), batch=64)
    return loop.make_trainer(*case, Settings(backend=backend, threads=threads))


@pytest.mark.parametrize(
    ("backend", "members", "threads", "driver", "device", "on_card"),
    [
        ("triton", 2, 2, True, "cuda", True),
        ("triton", 2, 2, False, "cpu", False),  # the interpreter
        ("cpu", 200, 2, True, "cuda", False),
        ("auto", 200, 16, True, "cuda", True),
        ("auto", 200, 128, True, "cuda", False),
        ("auto", 8, 1, True, "cuda", False),
        ("auto", 200, 2, False, "cuda", False),
    ],
)
def test_where_training_runs(backend, members, threads, driver, device, on_card, monkeypatch):
    monkeypatch.setattr("follmer.engine.backends.has_gpu_driver", lambda: driver)
    monkeypatch.setattr(
        discovery, "find_device", lambda: replace(discovery.INTERPRETER, device=torch.device(device))
    )
    monkeypatch.setattr(loop, "checked_trainer", lambda *case: "the card's")
    found = chosen(backend, members, threads)
    assert found == "the card's" if on_card else found.path == "cpu fused"


def test_torch_is_the_reference():
    assert chosen("torch").path.startswith("torch")


def test_without_triton_only_auto_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr("follmer.engine.backends.has_gpu_driver", lambda: True)
    with pytest.raises(BackendUnavailable, match="pip install triton"):
        trainer.gpu_trainer(*random_problem(Loss.SQUARED))
    with pytest.raises(FollmerError, match="triton back end cannot run"):
        chosen("triton")
    with pytest.warns(FollmerWarning, match="using the CPU"):
        assert chosen("auto", members=200).path == "cpu fused"


def silent(monkeypatch):
    monkeypatch.setattr(Launch, "run", lambda launch: None)


def short_steps(monkeypatch):
    """The held-out losses stay within a rounding error."""
    from follmer.kernels.gpu.training.fused import FusedTrainer

    plan = FusedTrainer.plan
    monkeypatch.setattr(
        FusedTrainer, "plan", lambda self, *given: plan(self, *given[:2], given[2] / 2, given[3])
    )


@pytest.mark.parametrize("fault", [None, silent, short_steps])
def test_a_trainer_is_checked_before_its_first_use(fault, monkeypatch):
    monkeypatch.setattr(selfcheck, "_checked_trainers", set())
    monkeypatch.setattr(loop, "training_backend", lambda settings, members: "triton")
    if fault is None:
        assert chosen("auto").path.startswith("triton")
        silent(monkeypatch)
        assert chosen("triton", members=3).path.startswith("triton")  # it is not checked again
        return
    fault(monkeypatch)
    with pytest.raises(FollmerError, match="trainer differs from the CPU"):
        chosen("triton")
    with pytest.warns(FollmerWarning, match="using the CPU.*trainer differs"):
        assert chosen("auto").path == "cpu fused"
