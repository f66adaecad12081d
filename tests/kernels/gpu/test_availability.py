import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from follmer.kernels.gpu import discovery, sampler, trainer
from follmer.kernels.gpu.sampler import gpu_sampler
from follmer.kernels.sampling_spec import BackendUnavailable
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import random_flow, random_problem

triton = pytest.importorskip("triton")


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BackendUnavailable, match="pip install triton"):
        gpu_sampler(random_flow(), half_precision=True)


@pytest.fixture
def machine(monkeypatch):
    """Two H100s, as far as discovery can tell. Tests change its attributes."""
    machine = SimpleNamespace(present=True, capability=(9, 0), current=lambda: 0, driver=lambda: None)
    properties = {"max_shared_mem": 227 * 1024, "multiprocessor_count": 132}

    def active(_):
        machine.driver()
        return SimpleNamespace(utils=SimpleNamespace(get_device_properties=lambda index: properties))

    monkeypatch.setattr(discovery, "interpreting", lambda: False)
    monkeypatch.setattr(discovery, "_describe", cache(discovery._describe.__wrapped__))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: machine.present)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: machine.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: machine.current())
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(active))
    return machine


def failing(message):
    return Mock(side_effect=RuntimeError(message))


def test_without_cuda_in_torch(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(BackendUnavailable, match="install a CUDA build"):
        discovery.find_device()


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ({"present": False}, "nvidia-smi"),
        ({"capability": (7, 5)}, "Tesla T4 is too old"),
        ({"driver": failing("Failed to find C compiler.")}, "install a C compiler"),
    ],
)
def test_each_missing_part_is_named(machine, fault, advice):
    vars(machine).update(fault)
    with pytest.raises(BackendUnavailable, match=advice):
        discovery.find_device()


def test_the_device_is_the_threads_own_and_a_forked_child_has_none(machine):
    first = discovery.find_device()
    machine.current = lambda: 1
    assert (first.device.index, discovery.find_device().device.index) == (0, 1)
    machine.current = failing("Cannot re-initialize CUDA in forked subprocess.")
    with pytest.raises(BackendUnavailable, match="forked"):
        discovery.find_device()


@pytest.mark.parametrize(("capability", "fused"), [((8, 6), True), ((9, 0), True), ((10, 0), False)])
def test_blackwell_runs_no_fused_product(machine, capability, fused, monkeypatch):
    machine.capability = capability
    card = replace(discovery.find_device(), device=torch.device("cpu"))
    for module in (sampler, trainer):
        monkeypatch.setattr(module, "find_device", lambda: card)
    paths = gpu_sampler(random_flow(), True).path, trainer.gpu_trainer(*random_problem(Loss.FIELD)).path
    assert ["fused" in path for path in paths] == [fused, fused]
