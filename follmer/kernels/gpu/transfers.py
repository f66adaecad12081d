"""Copies to and from the GPU that overlap its work.

A job is cut into pieces, and consecutive pieces take different *channels*. Each has its own stream and
pinned buffer, so the GPU computes one piece while the next crosses the bus and the host stores the last.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch

from follmer.kernels.gpu.device import Device

Piece = TypeVar("Piece")
Upload = Callable[[np.ndarray, torch.dtype], torch.Tensor]  # a channel's `upload`, or a device's `tensor`

PIECE_BYTES = 1 << 25  # a piece's inputs and results together, which bounds device and pinned memory
CHANNELS = 3
_BUFFER_BYTES = 2 * PIECE_BYTES  # with room for keys, padding and rounding
_ALIGNMENT = 256

_idle: dict[Device, deque["Channel"]] = {}


class Channel:
    def __init__(self, card: Device) -> None:
        self.card = card
        self.stream = torch.cuda.Stream(card.device) if card.cuda else None
        with torch.inference_mode(False):  # a buffer made in that mode could not be written outside it
            self.buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=card.cuda)
        self.used = 0
        self.arriving: list[tuple[torch.Tensor, np.ndarray]] = []

    def upload(self, array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        """Queue a contiguous copy to the GPU. `array` may change as soon as this returns."""
        staged = self._reserve(array.shape, dtype)
        if staged is None:
            return self.card.tensor(array, dtype)
        np.copyto(staged.numpy(), array, casting="unsafe")
        return staged.to(self.card.device, non_blocking=True, copy=True)

    def download(self, result: torch.Tensor, out: np.ndarray) -> None:
        """Queue a copy to the host. It is in `out` after `finish`."""
        staged = self._reserve(result.shape, result.dtype)
        self.arriving.append((result.cpu() if staged is None else staged.copy_(result, True), out))

    def finish(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()
        for staged, out in self.arriving:
            torch.from_numpy(out).copy_(staged)  # on all of torch's threads, unlike numpy's copy
        self.arriving.clear()
        self.used = 0

    def current(self) -> AbstractContextManager[Any]:
        """Make this the current stream, after the work that the caller's has queued."""
        if self.stream is None:
            return nullcontext()
        self.stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self.stream)

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """The next stretch of the buffer, or None if one row alone outgrows it."""
        size = dtype.itemsize * int(np.prod(shape))
        if self.used + size > len(self.buffer):
            return None
        staged = self.buffer[self.used : self.used + size].view(dtype).view(shape)
        self.used += size + -size % _ALIGNMENT
        return staged


def row_pieces(rows: int, row_bytes: int) -> list[slice]:
    size = max(1, PIECE_BYTES // max(row_bytes, 1))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def overlap(card: Device, pieces: Iterable[Piece], work: Callable[[Channel, Piece], None]) -> None:
    """Queue each piece's `work` on a channel, and return when all of it is done."""
    idle = _idle.setdefault(card, deque())
    busy: deque[Channel] = deque()
    with card.current():
        try:
            for piece in pieces:
                if len(busy) < CHANNELS:
                    busy.append(_take(idle, card))
                else:
                    busy.rotate(-1)
                    busy[-1].finish()
                with busy[-1].current():
                    work(busy[-1], piece)
        finally:
            # After an error too, since queued work may still read tensors that the caller is about to free.
            for channel in busy:
                channel.finish()
    idle.extend(busy)


def _take(idle: deque[Channel], card: Device) -> Channel:
    try:
        return idle.pop()
    except IndexError:
        return Channel(card)
