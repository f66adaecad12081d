"""What the fused and the stepped sampler share: batches on the GPU, and their way there and back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from follmer.kernels.gpu.device import Device
from follmer.kernels.gpu.transfers import Channel, overlap, row_pieces
from follmer.kernels.sampling_spec import Batch


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """A `Batch` on the card, with the same shapes. The keys' bits are held as int64."""

    conditions: torch.Tensor
    draws: int
    keys: torch.Tensor
    first_row: int = 0
    first_draw: int = 0
    noise: torch.Tensor | None = None
    step_noise: torch.Tensor | None = None

    @property
    def rows(self) -> int:
        return self.conditions.shape[1]


@dataclass(eq=False)
class GpuSampler:
    """A `Sampler`. `upload` and `states` are the same work with the data left on the GPU."""

    path: str
    card: Device
    targets: int
    run: Callable[[DeviceBatch, torch.Tensor], None]  # fills a contiguous tensor

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        def work(channel: Channel, rows: slice) -> None:
            channel.download(self.states(self.upload(batch, rows, channel)), out[:, rows])

        if out.size:
            parts = (out, batch.conditions, batch.noise, batch.step_noise)
            size = sum(part.nbytes for part in parts if part is not None)
            overlap(self.card, row_pieces(batch.rows, size // batch.rows), work)

    def upload(self, batch: Batch, rows: slice = slice(0, None), via: Channel | None = None) -> DeviceBatch:
        tensor = self.card.tensor if via is None else via.upload
        noise, step_noise = batch.noise, batch.step_noise
        if noise is not None and noise.shape[1] > 1:
            noise = noise[:, rows]
        return DeviceBatch(
            tensor(batch.conditions[:, rows], torch.float32),
            int(batch.draws),
            tensor(batch.keys.view(np.int64), torch.int64),
            int(batch.first_row) + rows.start,
            int(batch.first_draw),
            None if noise is None else tensor(noise, torch.float32),
            None if step_noise is None else tensor(step_noise[:, :, rows], torch.float32),
        )

    def states(self, batch: DeviceBatch) -> torch.Tensor:
        """Queue the work on the current stream, and return its result without waiting."""
        out = batch.conditions.new_empty(len(batch.keys), batch.rows, batch.draws, self.targets)
        self.run(batch, out)
        return out
