"""Images side by side in one picture."""

import os

import numpy as np
from PIL import Image

from follmer.atomic import atomic_write
from follmer.errors import FollmerError
from follmer.images.arrays import Shape

_GAP = 1
_GAP_SHADE = 96
_LEAST_SIDE = 48  # a smaller image is enlarged, by a whole factor
_MOST_PIXELS = 1 << 26


def check_grid(rows: int, columns: int, shape: Shape) -> None:
    height, width, channels = shape
    if channels > 4:
        raise FollmerError(f"a PNG file has up to 4 channels, and these images have {channels}; write .npy")
    if not 0 < rows * columns * height * width * _zoom(shape) ** 2 <= _MOST_PIXELS:
        raise FollmerError(
            f"a grid of {rows:,} by {columns:,} images is too {'large' if rows else 'small'} for a picture; "
            "give fewer rows or draws, or write .npy"
        )


def shades(images: np.ndarray, low: float, high: float) -> np.ndarray:
    """uint8, with `low` black and `high` white."""
    return np.rint((images - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8)


def write_grid(images: np.ndarray, path: str | os.PathLike[str], zoom: int | None = None) -> None:
    """From (rows, columns, height, width, channels) in uint8 to a PNG file."""
    zoom = zoom or _zoom(images.shape[2:])
    channels = images.shape[4]
    cells = images.repeat(zoom, axis=2).repeat(zoom, axis=3)
    cells = np.pad(cells, [(0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)], constant_values=_GAP_SHADE)
    rows, columns, height, width, _ = cells.shape
    sheet = cells.swapaxes(1, 2).reshape(rows * height, columns * width, channels)[:-_GAP, :-_GAP]
    with atomic_write(path) as file:
        Image.fromarray(sheet[..., 0] if channels == 1 else sheet).save(file, "PNG", optimize=True)


def _zoom(shape: tuple[int, ...]) -> int:
    return -(-_LEAST_SIDE // max(shape[:2]))
