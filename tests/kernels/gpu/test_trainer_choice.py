import sys
from dataclasses import replace

import pytest
import torch

from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.gpu import discovery, trainer
from follmer.kernels.sampling_spec import BackendUnavailable
from follmer.kernels.training_spec import Loss
from follmer.train import loop
from follmer.train.settings import Settings
from tests.kernels.cases import random_problem


def chosen(backend, members=2, threads=2):
    case = random_problem(Loss.SQUARED, members, hidden=(4, 4))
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
    monkeypatch.setattr(trainer, "gpu_trainer", lambda *case: "the card's")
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
