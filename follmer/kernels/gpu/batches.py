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
    location: torch.Tensor
    scale: torch.Tensor
    draws: int
    keys: torch.Tensor
    first_row: int
    first_draw: int
    noise: torch.Tensor | None
    step_noise: torch.Tensor | None

    @property
    def rows(self) -> int:
        return self.conditions.shape[1]

    def result_shape(self, moments: bool) -> tuple[int, ...]:
        targets = self.location.shape[2]
        return (len(self.keys), self.rows, *((targets, 2) if moments else (self.draws, targets)))


@dataclass(eq=False)
class GpuSampler:
    """The contract's `Sampler`. `upload` and `launch` are the same work with the data left on the card."""

    path: str
    card: Device
    run: Callable[[DeviceBatch, torch.Tensor, bool], None]

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        self._fill(batch, out, moments=False)

    def moments(self, batch: Batch, out: np.ndarray) -> None:
        self._fill(batch, out, moments=True)

    def upload(self, batch: Batch, rows: slice = slice(0, None), via: Channel | None = None) -> DeviceBatch:
        tensor = self.card.tensor if via is None else via.upload
        noise, step_noise = batch.noise, batch.step_noise
        if noise is not None and noise.shape[1] > 1:
            noise = noise[:, rows]
        return DeviceBatch(
            tensor(batch.conditions[:, rows], torch.float32),
            tensor(batch.location[:, rows], torch.float64),
            tensor(batch.scale[:, rows], torch.float64),
            int(batch.draws),
            tensor(batch.keys.view(np.int64), torch.int64),
            int(batch.first_row) + rows.start,
            int(batch.first_draw),
            None if noise is None else tensor(noise, torch.float32),
            None if step_noise is None else tensor(step_noise[:, :, rows], torch.float32),
        )

    def allocate(self, batch: DeviceBatch, moments: bool = False) -> torch.Tensor:
        return torch.empty(batch.result_shape(moments), dtype=torch.float64, device=self.card.device)

    def launch(self, batch: DeviceBatch, out: torch.Tensor, moments: bool = False) -> None:
        """Queue the work on the current stream and return. `out` is as `allocate` makes it."""
        wanted = (batch.result_shape(moments), torch.float64, self.card.device)
        if (out.shape, out.dtype, out.device) != wanted or not out.is_contiguous():
            raise ValueError(f"out must be contiguous, with this shape, type and device: {wanted}")
        if out.numel():
            with self.card.current():
                self.run(batch, out, moments)

    def _fill(self, batch: Batch, out: np.ndarray, moments: bool) -> None:
        if not out.size:
            return

        def work(channel: Channel, rows: slice) -> None:
            uploaded = self.upload(batch, rows, channel)
            result = self.allocate(uploaded, moments)
            self.launch(uploaded, result, moments)
            channel.download(result, out[:, rows])

        parts = (out, batch.conditions, batch.location, batch.scale, batch.noise, batch.step_noise)
        size = sum(part.nbytes for part in parts if part is not None)
        overlap(self.card, row_pieces(batch.rows, size // batch.rows), work)
