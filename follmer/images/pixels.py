"""The map between an image's pixel values and the standardised ones that a network sees."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from follmer.errors import FollmerError
from follmer.images.arrays import blocks
from follmer.phrases import named_rows

MAX_LEVELS = 64
# Neighbouring pixels repeat each other, so a large image shows through more noise than a small one. Scaling
# it down as its side grows keeps the times at which its outline forms in the middle of the path.
_PLAIN_SIDE = 7


@dataclass(frozen=True, eq=False)
class Pixels:
    """Each channel's values. Arrays are float64, with one entry a channel.

    A network sees `(value − offset) / unit`. A channel that takes only a few values, its *levels*, is seen
    as each level's rank instead, so that all levels lie equally far apart and a draw is always one of them.
    """

    flat: bool  # the images have no axis of channels
    offset: np.ndarray
    unit: np.ndarray
    lower: np.ndarray  # the training range, which draws keep within
    upper: np.ndarray
    whole: np.ndarray  # 1 for whole numbers too many to be levels: they are dequantised, and rounded back
    levels: tuple[np.ndarray, ...]  # rising; empty for a channel of many values

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"channel {number}" for number in range(len(self.levels)))

    @property
    def span(self) -> np.ndarray:
        """The width of each channel's range, or 1 for a constant channel."""
        return np.where(self.upper > self.lower, self.upper - self.lower, 1)

    def thresholds(self, channel: int) -> np.ndarray:
        """The midpoints between a channel's levels. A value's rank is the number of them below it."""
        levels = self.levels[channel]
        return levels[:-1] + np.diff(levels) / 2

    def standardised(self, images: np.ndarray) -> np.ndarray:
        """(..., channels) on the caller's scale, as float32 on the network's."""
        values = images.astype(np.float64)
        for channel, levels in enumerate(self.levels):
            if len(levels):
                values[..., channel] = np.searchsorted(self.thresholds(channel), values[..., channel])
        return ((values - self.offset) / self.unit).astype(np.float32)

    def restored(self, z: torch.Tensor) -> torch.Tensor:
        """The inverse of `standardised`, to the nearest value that the channel takes, in float64."""
        offset, unit, lower, upper, whole = (
            torch.tensor(part, device=z.device)
            for part in (self.offset, self.unit, self.lower, self.upper, self.whole)
        )
        values = offset + unit * z.double()
        rounded = (values + 0.5).floor()
        images = torch.where(whole > 0, rounded, values).clamp(lower, upper)
        for channel, levels in enumerate(self.levels):
            if len(levels):
                ranks = rounded[..., channel].clamp(0, len(levels) - 1).long()
                images[..., channel] = torch.tensor(levels, device=z.device)[ranks]
        return images


def learn_pixels(images: np.ndarray, flat: bool) -> Pixels:
    """Find each channel's range, levels, mean and spread in (rows, height, width, channels)."""
    if np.ma.is_masked(images):
        raise FollmerError("the images to learn must be whole; give the masked ones as X")
    images = np.ma.getdata(images)
    channels = images.shape[3]
    low, high = (end(images, axis=(0, 1, 2)).astype(np.float64) for end in (np.min, np.max))
    if not np.isfinite(high - low).all():
        odd = np.flatnonzero(~np.isfinite(images).all(axis=(1, 2, 3)))
        raise FollmerError(f"the images to learn hold NaN or infinity, in {named_rows(odd)}")
    levels, mean, spread, whole = zip(*(_channel(images[..., at]) for at in range(channels)), strict=True)
    unit = np.where(high > low, spread, 1) * max(1, math.sqrt(images[0, ..., 0].size) / _PLAIN_SIDE)
    return Pixels(flat, np.array(mean), unit, low, high, np.array(whole, np.float64), levels)


def _channel(images: np.ndarray) -> tuple[np.ndarray, float, float, bool]:
    """One channel's levels, the mean and spread of what a network sees, and whether that is dequantised."""
    levels = np.empty(0)
    counts: np.ndarray = np.empty(0)
    for rows in blocks(images):
        found, times = np.unique(images[rows], return_counts=True)
        levels, places = np.unique(np.concatenate([levels, found]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([counts, times]))
        if len(levels) > MAX_LEVELS:
            break
    else:
        ranks = np.arange(len(levels))
        mean = np.average(ranks, weights=counts)
        return levels, mean, math.sqrt(np.average((ranks - mean) ** 2, weights=counts)), False
    mean = images.mean(dtype=np.float64)
    squares = 0.0
    whole = True
    for rows in blocks(images):
        values = images[rows].astype(np.float64)
        squares += ((values - mean) ** 2).sum()
        whole &= bool((values == np.rint(values)).all())
    return np.empty(0), mean, math.sqrt(squares / images.size + whole / 12), whole
