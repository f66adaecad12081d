"""The card, and what the two samplers share: batches on it, kernel launches and copies to the host."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from follmer.kernels.sampling_spec import Batch

# Inputs and results move in pieces of about this size, which bounds device and pinned memory.
PIECE_BYTES = 1 << 26
# Neither Triton's first compilation nor its interpreter is safe for threads. A launch only queues work.
LAUNCHING = threading.RLock()


@dataclass(frozen=True)
class Device:
    device: torch.device
    shared_limit: int  # bytes of shared memory that one program may have
    processors: int

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return "triton" if self.cuda else "triton interpreter"

    def tensor(self, array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        """A contiguous copy on the card."""
        return torch.tensor(array, dtype=dtype, device=self.device).contiguous()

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

    def upload(self, batch: Batch, rows: slice = slice(0, None)) -> DeviceBatch:
        tensor, noise, step_noise = self.card.tensor, batch.noise, batch.step_noise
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
        """The card works on each piece while the host copies the one before out of pinned memory."""
        if not out.size:
            return
        parts = (out, batch.conditions, batch.location, batch.scale, batch.noise, batch.step_noise)
        piece = max(1, PIECE_BYTES * batch.rows // sum(part.nbytes for part in parts if part is not None))
        collect = None
        with self.card.current():
            for start in range(0, batch.rows, piece):
                rows = slice(start, start + piece)
                uploaded = self.upload(batch, rows)
                result = self.allocate(uploaded, moments)
                self.launch(uploaded, result, moments)
                earlier, collect = collect, _start_download(result, out[:, rows])
                if earlier:
                    earlier()
        if collect:
            collect()


def _start_download(result: torch.Tensor, out: np.ndarray) -> Callable[[], None]:
    """Queue a copy to the host. The function returned waits for it and fills `out`."""
    staged = result.to("cpu", non_blocking=True)  # torch pins the destination of such a copy
    arrived = torch.cuda.current_stream().record_event() if result.is_cuda else None

    def collect() -> None:
        if arrived is not None:
            arrived.synchronize()
        torch.from_numpy(out).copy_(staged)

    return collect
