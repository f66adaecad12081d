"""An image model's file."""

import copy
import os
from typing import Any

import numpy as np
import torch

from follmer.atomic import atomic_write
from follmer.engine.container import (
    IMAGE_KINDS,
    Arrays,
    Description,
    checked,
    packed,
    prefixed,
    require,
    under,
    unpacked,
)
from follmer.engine.limits import whole_number
from follmer.engine.modelfile import read_shared_parts, shared_description
from follmer.errors import FollmerError
from follmer.images.arrays import check_shape
from follmer.images.conditions import KINDS, MAX_LABELS, Conditioning
from follmer.images.field import Field
from follmer.images.model import MAX_WIDTH, ImageModel
from follmer.images.pixels import MAX_LEVELS, Pixels
from follmer.images.unet import UNet
from follmer.tables.state import from_state, to_state

_PIXEL_ARRAYS = {
    "offset": "response.offset",
    "unit": "response.unit",
    "lower": "transform.lower",
    "upper": "transform.upper",
    "whole": "transform.whole",
}


def weights_of(network: torch.nn.Module) -> Arrays:
    state = network.state_dict()
    if odd := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise FollmerError(f"a model file holds only tensors, and the field's {odd[0]!r} is not one")
    return {
        name: (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
        for name, value in state.items()
    }


def save_image_model(model: ImageModel, path: str | os.PathLike[str]) -> None:
    conditioning = model.conditioning
    pixels = model.response
    encoder, encoder_arrays = to_state(conditioning.encoder) if conditioning.encoder else (None, {})
    description = shared_description(model) | {
        "flat": pixels.flat,
        "shape": model.shape,
        "width": model.width,
        "condition": conditioning.kind,
        "labels": conditioning.labels,
        "encoder": encoder,
    }
    arrays = {key: getattr(pixels, name) for name, key in _PIXEL_ARRAYS.items()}
    arrays["solver.table"] = model.solver.table
    arrays |= {f"levels.{channel}": levels for channel, levels in enumerate(pixels.levels) if len(levels)}
    arrays |= prefixed("encoder", encoder_arrays) | prefixed("field", weights_of(model.field.network))
    with atomic_write(path) as file:
        file.write(packed(description, arrays))


def load_image_model(path: str | os.PathLike[str], field: torch.nn.Module | None = None) -> ImageModel:
    """A file holds no code, so a model of the user's own module needs one like it as `field`."""
    with unpacked(path) as (description, arrays):
        shared, conditioning = read_parts(description, arrays)
        width = description["width"]
        network = _network(description["width"], conditioning, field)
        weights = under("field", arrays)
        # An infinity can be meant, as in an attention mask.
        require(not any(np.isnan(array).any() for array in weights.values()), "its weights hold NaN")
        require(
            not width or all(a.dtype == np.float32 for a in weights.values()), "its weights are not float32"
        )
        try:
            network.load_state_dict(
                {name: torch.tensor(a) for name, a in weights.items()}, assign=bool(width)
            )
        except RuntimeError as error:
            raise FollmerError(f"its weights do not fit the field: {' '.join(str(error).split())}") from None
        return ImageModel(conditioning=conditioning, field=Field(network).eval(), width=width, **shared)


def read_parts(description: Description, arrays: Arrays) -> tuple[dict[str, Any], Conditioning]:
    """All of a model but its network."""
    shared = read_shared_parts(description, arrays, IMAGE_KINDS)
    kind = description["condition"]
    labels = description["labels"]
    height, breadth, channels = (whole_number("a side", side, 1, 2**31) for side in description["shape"])
    check_shape(shape := (height, breadth, channels))
    shared["response"] = _pixels(bool(description["flat"]), arrays, channels)
    require(
        kind in KINDS and (kind == "label") == (0 < len(labels) <= MAX_LABELS), "its condition is unknown"
    )
    counts = {label: whole_number("a label's count", count, 1, 2**53) for label, count in labels.items()}
    encoder = from_state(description["encoder"], under("encoder", arrays)) if kind == "vector" else None
    conditioning = Conditioning(kind, shape, counts, encoder)
    require((kind == "mask") == (conditioning.features == 0), "its condition is unknown")
    return shared, conditioning


def _pixels(flat: bool, arrays: Arrays, channels: int) -> Pixels:
    parts = {name: checked(arrays, key, np.float64, channels) for name, key in _PIXEL_ARRAYS.items()}
    keys = (f"levels.{channel}" for channel in range(channels))
    levels = tuple(checked(arrays, key, np.float64, None) if key in arrays else np.empty(0) for key in keys)
    pixels = Pixels(flat=flat and channels == 1, levels=levels, **parts)
    require(
        (pixels.unit > 0).all()
        and (pixels.lower <= pixels.upper).all()
        and np.isin(pixels.whole, (0, 1)).all()
        and all(len(own) <= MAX_LEVELS and (np.diff(own) > 0).all() for own in levels),
        "its channels are out of range",
    )
    return pixels


def _network(width: Any, conditioning: Conditioning, field: torch.nn.Module | None) -> torch.nn.Module:
    if width is None:
        require(
            isinstance(field, torch.nn.Module),
            "its field is your own torch module; in Python, pass one like it as load(path, field=module)",
        )
        assert field is not None
        return copy.deepcopy(field).cpu()
    require(field is None, "its field is follmer's own U-Net, so it takes no other")
    with torch.device("meta"):  # nothing is allocated until the stored weights are known to fit
        return UNet(conditioning.shape, conditioning.features, whole_number("its width", width, 1, MAX_WIDTH))
