"""A torch module as the field on a card: its forward pass and the fused update, replayed as one CUDA graph.

The buffers have a fixed size, so one graph serves every chunk.
"""

import math
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from follmer.kernels.gpu import update
from follmer.kernels.gpu.device import BufferLock, Device
from follmer.kernels.graphs import captured
from follmer.kernels.module import Chunk, chunk_capacity, sampling_precision
from follmer.kernels.sampling_spec import NOISE_COLUMN

_INTERPRETED_CAPACITY = 8  # the interpreter pays for each trajectory, used or not


class GpuModuleSampler:
    @torch.inference_mode(False)  # buffers made in that mode could not be written outside it
    def __init__(
        self,
        field: torch.nn.Module,
        table: np.ndarray,
        shape: tuple[int, ...],
        condition_shape: tuple[int, ...],
        half_precision: bool,
        card: Device,
    ) -> None:
        """`field` is already on the card."""
        self.field, self.shape, self.half_precision, self.card = field, shape, half_precision, card
        self.capacity = chunk_capacity(card.device, math.prod(shape)) if card.cuda else _INTERPRETED_CAPACITY
        self.noisy, self.table = (table[:, NOISE_COLUMN] != 0).tolist(), card.tensor(table, torch.float32)
        self.state = update.Trajectories.zeros(self.capacity, math.prod(shape), card.device)
        self.conditions = torch.zeros(self.capacity, *condition_shape, device=card.device)
        self.turns, self.graph = BufferLock(card), None
        if card.cuda:
            with card.current(), self.turns.take():
                # A capture that fails can leave CUDA's allocator broken, so one that would is not begun.
                with HostWatch() as watch:
                    self._forward(0)
                self.graph = None if watch.found else captured(lambda: self._steps({}))
        self.path = f"{card.name} stepped {'bfloat16' if half_precision else 'float32'}"
        self.path += ", without a graph" * (card.cuda and self.graph is None)

    def states(self, chunk: Chunk) -> torch.Tensor:
        state, count = self.state, len(chunk.conditions)
        place = torch.arange(self.capacity, device=self.card.device).clamp(max=count - 1)
        noise = {
            stage: self.card.tensor(values.reshape(count, -1), torch.float32)[place]
            for stage, values in chunk.noise.items()
        }
        with self.card.current(), self.turns.take():
            self.conditions.copy_(chunk.conditions.to(self.card.device)[place])
            state.key.copy_(torch.tensor(chunk.keys.view(np.int64)))
            torch.add(place // len(chunk.draws), chunk.rows.start, out=state.row)
            torch.add(place % len(chunk.draws), chunk.draws.start, out=state.draw)
            update.start(state, noise.pop(0, None)).run()
            if self.graph is None or noise:
                self._steps(noise)
            else:
                self.graph.replay()
            return state.z[:count].reshape(count, *self.shape).clone()

    def _steps(self, noise: dict[int, torch.Tensor]) -> None:
        for index, noisy in enumerate(self.noisy):
            u = self._forward(index).contiguous()
            update.step(self.state, u, self.table, index, noisy, noise.get(index + 1)).run()

    @torch.no_grad()
    def _forward(self, index: int) -> torch.Tensor:
        z = self.state.z.view(self.capacity, *self.shape)
        with sampling_precision(self.card.device, self.half_precision):
            return self.field(z, self.table[index, :1].repeat(self.capacity), self.conditions)


class HostWatch(TorchDispatchMode):
    """Notes whether this thread reads values on the host or moves them, which no graph can replay."""

    found = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if operation is torch.ops.aten.index.Tensor:  # its shape depends on values only under a mask
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
            )
        # A CPU scalar beside GPU tensors is passed by value, unless the operation is a copy.
        copies = operation.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        tensors = [value for value in tree_leaves((args, result)) if isinstance(value, torch.Tensor)]
        moves = len({tensor.device for tensor in tensors if copies or tensor.ndim}) > 1
        # `torch.tensor` copies before any operation is dispatched, and then announces its result.
        self.found |= reads or moves or (operation is torch.ops.aten.lift_fresh.default and not result.is_cpu)
        return result
