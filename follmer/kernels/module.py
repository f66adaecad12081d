"""The recurrence around a torch module, for a field that no fused kernel holds.

The module takes `z`, (trajectories, *shape), then `t`, (trajectories,), then a condition for each
trajectory, and returns `u`. An element's noise slot is its place in the flattened shape.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from follmer.kernels.graphs import LAUNCHING
from follmer.kernels.noise import normals
from follmer.kernels.reference import integrate


@dataclass(frozen=True, eq=False)
class Chunk:
    """The trajectories of one call: every draw of every row, in that order."""

    conditions: torch.Tensor  # (trajectories, ...), float32
    keys: np.ndarray  # (1,), uint64
    rows: range  # global numbers
    draws: range
    noise: dict[int, np.ndarray]  # any that is given, by stage: 0 is the start, and k + 1 is table row k


class ModuleSampler(Protocol):
    path: str
    capacity: int  # the most trajectories in a chunk

    def states(self, chunk: Chunk) -> torch.Tensor:
        """The final `z`, in float32."""


def mixed_precision(device: torch.device, half_precision: bool) -> torch.autocast:
    """bfloat16 products. Cached casts would go stale in training, and outlive a CUDA graph's capture."""
    cached = device.type == "cpu" and not torch.is_grad_enabled()
    return torch.autocast(device.type, torch.bfloat16, enabled=half_precision, cache_enabled=cached)


@contextmanager
def sampling_precision(device: torch.device, half_precision: bool) -> Iterator[None]:
    """bfloat16 products, or true float32 ones: left alone, cuDNN would round their operands to TF32."""
    with ExitStack() as stack:
        stack.enter_context(mixed_precision(device, half_precision))
        if device.type == "cuda" and not half_precision:
            stack.enter_context(LAUNCHING)  # the settings are the whole process's
            convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
            for library in (convolutions, torch.backends.cuda.matmul):
                stack.callback(setattr, library, "fp32_precision", library.fp32_precision)
                library.fp32_precision = "ieee"
        yield


class TorchModuleSampler:
    def __init__(
        self,
        field: torch.nn.Module,
        table: np.ndarray,
        shape: tuple[int, ...],
        half_precision: bool,
        device: str,
    ) -> None:
        """`field` is already on the device."""
        self.field, self.table, self.shape, self.half_precision = field, table, shape, half_precision
        self.device = torch.device(device)
        self.size = math.prod(shape)
        self.path = f"torch {device} {'bfloat16' if half_precision else 'float32'}"
        self.capacity = chunk_capacity(self.device, self.size)

    def states(self, chunk: Chunk) -> torch.Tensor:
        conditions = chunk.conditions.to(self.device)

        def noise(stage: int) -> torch.Tensor:
            values = chunk.noise.get(stage)
            if values is None:
                slots = range(stage * self.size, (stage + 1) * self.size)
                values = normals(chunk.keys, chunk.rows, chunk.draws, slots)
            return torch.tensor(values, device=self.device).reshape(-1, *self.shape)

        def field(z: torch.Tensor, t: float, sigma: float) -> torch.Tensor:
            return self.field(z, z.new_full((len(z),), t), conditions).float()

        with torch.no_grad(), sampling_precision(self.device, self.half_precision):
            return integrate(field, self.table, noise(0), lambda step: noise(step + 1))


def chunk_capacity(device: torch.device, size: int) -> int:
    """A CPU's activations should stay in its caches, and a GPU should be kept busy."""
    values = 1 << 18 if device.type == "cuda" else torch.get_num_threads() << 17
    return max(1, min(values // size, 1024))
