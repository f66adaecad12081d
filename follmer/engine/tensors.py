"""Results that stay on a GPU, as torch tensors."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from follmer.engine.limits import require_memory
from follmer.engine.options import Options
from follmer.engine.placement import gpu_or_cpu, on_named
from follmer.errors import FollmerError
from follmer.kernels.gpu.discovery import interpreting


def filled_tensor(
    shape: tuple[int, ...],
    dtype: np.dtype,
    device: Any,
    options: Options,
    fill: Callable[[Any, Options], Any],
) -> torch.Tensor:
    """Under the triton back end `fill` writes straight into it, and otherwise into an array."""
    place = _named_device(device)
    try:
        out = torch.empty(shape, dtype=getattr(torch, dtype.name), device=place)
    except RuntimeError as error:  # out of memory, or a forked process
        size = math.prod(shape) * dtype.itemsize / 1e9
        raise FollmerError(f"cannot put a result of {size:,.1f} GB on {place}: {error}") from None

    def job(options: Options) -> torch.Tensor:
        if options.backend == "triton":
            return fill(out, options)
        require_memory(math.prod(shape) * dtype.itemsize // 8)
        return out.copy_(torch.from_numpy(fill(np.empty(shape, dtype), options)))

    with torch.cuda.device(place) if place.type == "cuda" else nullcontext():
        return gpu_or_cpu(options, job) if options.backend == "auto" else on_named(options, job)


def _named_device(device: Any) -> torch.device:
    """Under Triton's interpreter, the CPU stands for the GPU."""
    kind, _, index = str(device).partition(":")
    if kind != "cuda" or not (index.isdecimal() or str(device) == kind):
        raise FollmerError(f'device must be "cpu", "cuda" or such as "cuda:1", not {device!r}')
    if interpreting():
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) <= int(index or 0):
        raise FollmerError(
            f'device="{device}" was asked for, but torch finds {count} CUDA devices; '
            "it needs an NVIDIA GPU and a CUDA build of torch"
        )
    return torch.device(str(device))
