"""Fields too large for the fused kernel: a torch forward pass and the update kernel at each step.

Work goes through buffers of one fixed size, one replicate at a time. That bounds the memory, lets one
CUDA graph serve every batch, and gives cuBLAS the same shapes, and so the same rounding, in any chunk.
"""

import torch

from follmer.kernels.gpu import update
from follmer.kernels.gpu.batches import DeviceBatch
from follmer.kernels.gpu.device import BufferLock, Device
from follmer.kernels.gpu.layout import balance
from follmer.kernels.graphs import captured
from follmer.kernels.reference import forward
from follmer.kernels.sampling_spec import NOISE_COLUMN, TIME_INPUTS, Flow

# Trajectories in the buffers, by the kind of device. The interpreter pays for each one, used or not.
CAPACITY = {"cuda": 1 << 14, "cpu": 1 << 7}


class SteppedFlow:
    @torch.inference_mode(False)  # buffers made in that mode could not be written outside it
    def __init__(self, flow: Flow, half_precision: bool, card: Device) -> None:
        self.flow, self.card, self.capacity = flow, card, CAPACITY[card.device.type]
        # The process may have allowed TF32 for float32 products. That setting is not ours to change.
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        dtype = torch.float16 if half_precision else torch.float64 if tf32 else torch.float32
        field = balance(flow.field)
        self.stack = [card.tensor(part, dtype) for part in (*field.weights, *field.biases)]
        self.table = card.tensor(flow.table, torch.float32)
        self.member = [part[:1].clone() for part in self.stack]
        self.state = update.Trajectories.zeros(self.capacity, flow.targets, card.device)
        self.inputs = torch.zeros(self.capacity, field.inputs, dtype=dtype, device=card.device)
        self.turns = BufferLock(card)
        self.graph = self._capture() if card.cuda else None

    def __call__(self, batch: DeviceBatch, out: torch.Tensor) -> None:
        span = min(batch.draws, self.capacity)
        height = self.capacity // span
        for replicate in range(len(batch.keys)):
            for top in range(0, batch.rows, height):
                rows = slice(top, min(top + height, batch.rows))
                for first in range(0, batch.draws, span):
                    draws = slice(first, min(first + span, batch.draws))
                    with self.turns.take():
                        out[replicate, rows, draws] = self._states(batch, replicate, rows, draws)

    def _states(self, batch: DeviceBatch, replicate: int, rows: slice, draws: slice) -> torch.Tensor:
        """(rows, draws, targets), in the buffers. Their spare places repeat the last row."""
        span, targets = draws.stop - draws.start, self.flow.targets
        place = torch.arange(self.capacity, device=self.card.device)
        row, draw = (rows.start + place // span).clamp(max=rows.stop - 1), draws.start + place % span

        def of_rows(part: torch.Tensor, *draw: torch.Tensor) -> torch.Tensor:
            full = part.expand(len(batch.keys), batch.rows, *part.shape[2:])
            return full[replicate][row, *draw].contiguous()

        for buffer, part in zip(self.member, self.stack, strict=True):
            buffer[0] = part[replicate]
        self.inputs[:, targets + TIME_INPUTS :] = of_rows(batch.conditions)
        self.state.key[0] = batch.keys[replicate]
        torch.add(row, batch.first_row, out=self.state.row)
        torch.add(draw, batch.first_draw, out=self.state.draw)
        update.start(self.state, None if batch.noise is None else of_rows(batch.noise, draw)).run()
        if batch.step_noise is not None:
            self._steps([of_rows(noise, draw) for noise in batch.step_noise])
        elif self.graph is not None:
            self.graph.replay()
        else:
            self._steps()
        return self.state.z[: (rows.stop - rows.start) * span].view(-1, span, targets)

    def _steps(self, step_noise: list[torch.Tensor] | None = None) -> None:
        targets, layers = self.flow.targets, len(self.member) // 2
        for index, noisy in enumerate((self.flow.table[:, NOISE_COLUMN] != 0).tolist()):
            self.inputs[:, :targets] = self.state.z
            self.inputs[:, targets : targets + TIME_INPUTS] = self.table[index, :TIME_INPUTS]
            u = forward(self.member[:layers], self.member[layers:], self.inputs[None])[0].contiguous()
            noise = step_noise[index] if step_noise and noisy else None
            update.step(self.state, u, self.table, index, noisy, noise).run()

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        with self.turns.take():
            return captured(self._steps)
