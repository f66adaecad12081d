"""A torch module as the field on a card: its forward pass and the fused update, replayed as one CUDA graph.

The buffers have a fixed size, so one graph serves every chunk.
"""

import math
from contextlib import suppress

import numpy as np
import torch

from follmer.kernels.gpu import update
from follmer.kernels.gpu.device import LAUNCHING, BufferLock, Device
from follmer.kernels.module import Chunk, chunk_capacity, mixed_precision
from follmer.kernels.sampling_spec import NOISE_COLUMN
from follmer.kernels.torch_parts import captured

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
            # A module that copies from the host cannot be captured. Its steps are then launched one by one.
            with card.current(), self.turns.take(), LAUNCHING, suppress(RuntimeError):
                self.graph = captured(lambda: self._steps({}))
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

    @torch.no_grad()
    def _steps(self, noise: dict[int, torch.Tensor]) -> None:
        z = self.state.z.view(self.capacity, *self.shape)
        for index, noisy in enumerate(self.noisy):
            with mixed_precision(self.card.device, self.half_precision):
                u = self.field(z, self.table[index, :1].repeat(self.capacity), self.conditions)
            update.step(self.state, u.contiguous(), self.table, index, noisy, noise.get(index + 1)).run()
