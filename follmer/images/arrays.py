"""Checking the caller's images and masks."""

import math
from typing import Any

import numpy as np

from follmer.errors import FollmerError

Shape = tuple[int, int, int]  # height, width, channels

MAX_SIDE = 1024
MAX_CHANNELS = 64
_COLOUR_CHANNELS = 4
_BLOCK_VALUES = 1 << 22


def as_images(given: Any, name: str) -> np.ndarray:
    """(rows, height, width, channels), in the caller's own type and memory."""
    try:
        images = np.asanyarray(given)
    except (TypeError, ValueError):
        raise FollmerError(f"{name} must be one array, so all images must have one size") from None
    if images.dtype.kind not in "buif":
        raise FollmerError(f"{name} must hold numbers, not {images.dtype}")
    if images.ndim not in (3, 4):
        raise FollmerError(
            f"{name} must have shape (rows, height, width) or (rows, height, width, channels), "
            f"not {images.shape}"
        )
    if images.ndim == 3:
        return images[..., None]
    if images.shape[1] <= _COLOUR_CHANNELS < images.shape[3]:
        raise FollmerError(
            f"{name} has shape {images.shape}, with its channels first; move them last with "
            "numpy.moveaxis(images, 1, -1)"
        )
    return images


def check_shape(shape: Shape) -> None:
    if not (min(shape) > 0 and max(shape[:2]) <= MAX_SIDE and shape[2] <= MAX_CHANNELS):
        raise FollmerError(
            f"an image has sides of 1 to {MAX_SIDE:,} and up to {MAX_CHANNELS} channels, not {spelt(shape)}"
        )


def spelt(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape))


def blocks(images: np.ndarray) -> list[slice]:
    """Runs of rows that are small enough to copy."""
    size = max(1, _BLOCK_VALUES // max(1, math.prod(images.shape[1:])))
    return [slice(start, start + size) for start in range(0, len(images), size)]


def with_mask(images: np.ndarray, mask: Any) -> np.ma.MaskedArray:
    """Hide the pixels that are NaN, masked already, or false in `mask`. The images are not copied."""
    hidden = np.ma.getmask(images)
    if images.dtype.kind == "f" and np.isnan(np.ma.getdata(images)).any():
        hidden = hidden | np.isnan(np.ma.getdata(images))
    if mask is not None:
        hidden = hidden | ~_observed(mask, images.shape)
    if len(images) and not np.any(hidden):
        raise FollmerError(
            "no pixel is hidden, so there is nothing to draw; give a mask that is false at the hidden "
            "pixels, or set them to NaN"
        )
    return np.ma.MaskedArray(np.ma.getdata(images), np.broadcast_to(hidden, images.shape))


def _observed(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        observed = np.asarray(mask)
    except ValueError:
        raise FollmerError("the masks must all have one shape") from None
    if observed.dtype.kind not in "buif" or not (observed.dtype == bool or np.isin(observed, (0, 1)).all()):
        raise FollmerError("a mask must hold only true or 1 (observed) and false or 0 (hidden)")
    observed = observed.astype(bool, copy=False)
    if observed.shape in (shape[1:3], shape[:3]):
        return observed[..., None]
    if observed.shape in (shape[1:], shape, (*shape[:3], 1)):
        return observed
    raise FollmerError(
        f"the mask has shape {observed.shape}, but the images need {shape[1:3]}, or {shape[:3]} for one each"
    )
