"""A GPU, and launching kernels on it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from follmer.kernels.graphs import LAUNCHING


@dataclass(frozen=True)
class Device:
    device: torch.device
    shared_limit: int  # bytes of shared memory that one program may have
    processors: int
    fused_products: bool = True  # kernels with matrix products may run; otherwise cuBLAS does those

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return "triton" if self.cuda else "triton interpreter"

    def tensor(self, array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        """A contiguous copy on the card."""
        return torch.tensor(array, dtype=dtype, device=self.device).contiguous()

    def synchronize(self) -> None:
        """Wait for the work that the current stream has queued."""
        if self.cuda:
            torch.cuda.current_stream(self.device).synchronize()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Triton launches on the calling thread's device, whichever one the tensors are on."""
        with torch.cuda.device(self.device) if self.cuda else nullcontext():
            yield


class BufferLock:
    """Sole use of some buffers, on the host and in the order of the card's streams."""

    def __init__(self, card: Device) -> None:
        self.card, self.lock = card, threading.Lock()
        self.released = torch.cuda.Event() if card.cuda else None

    @contextmanager
    def take(self) -> Iterator[None]:
        with self.lock, torch.autocast(self.card.device.type, enabled=False):
            if self.released is not None:
                self.released.wait()
            try:
                yield
            finally:
                if self.released is not None:
                    self.released.record()


@dataclass(frozen=True, eq=False)
class Launch:
    """One call of a kernel, as data, so that the offline compiler sees just what a card would."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]

    @property
    def keywords(self) -> dict[str, Any]:
        return {"enable_fp_fusion": False, "num_stages": 1, **self.arguments}

    def run(self) -> None:
        with LAUNCHING:
            self.kernel[(self.programs,)](**self.keywords)


def strides(name: str, tensor: torch.Tensor | None, axes: tuple[str, ...]) -> dict[str, int]:
    """Kernel arguments such as `knot_row`. An axis of length 1 is shared."""
    return {
        f"{name}_{axis}": 0 if tensor is None or tensor.shape[at] == 1 else tensor.stride(at)
        for at, axis in enumerate(axes)
    }
