import sys

import pytest
import torch

from follmer.kernels.gpu.sampler import gpu_sampler
from follmer.kernels.sampling_spec import BackendUnavailable
from tests.kernels.cases import random_flow

triton = pytest.importorskip("triton")


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BackendUnavailable, match="pip install triton"):
        gpu_sampler(random_flow(), half_precision=True)


@pytest.mark.parametrize(
    ("build", "present", "capability", "advice"),
    [
        (None, False, None, "install a CUDA build"),
        ("13.0", False, None, "nvidia-smi"),
        ("13.0", True, (7, 5), "Tesla T4 is too old"),
        ("13.0", True, (9, 0), "install a C compiler"),
    ],
)
def test_each_missing_part_is_named(build, present, capability, advice, monkeypatch):
    def no_compiler(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(no_compiler))
    with pytest.raises(BackendUnavailable, match=advice):
        gpu_sampler(random_flow(), half_precision=True)
