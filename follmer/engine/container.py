"""What every model file is: safetensors, with a JSON description under the metadata key `follmer`.

A file is untrusted. Whoever builds a model from one checks every type, shape and value first.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialise

from follmer import __version__
from follmer.engine.limits import whole_number
from follmer.errors import FollmerError

FORMAT_VERSION = 2
IMAGE_KINDS = ("image flow", "image generator")

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]

_SIGNS_OF_DAMAGE = (
    SafetensorError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError
)  # fmt: skip


def packed(description: Description, arrays: Arrays) -> bytes:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps({"format": FORMAT_VERSION, "written_by": __version__} | description)
    # One metadata key, since safetensors orders several at random and equal models should be equal files.
    return serialise(arrays | {"sha256": checksum(text, arrays)}, {"follmer": text})


def checksum(text: str, arrays: Arrays) -> np.ndarray:
    """Catches damage that leaves a file well formed, which would otherwise give wrong draws silently."""
    digest = sha256(text.encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


@contextmanager
def unpacked(path: str | os.PathLike[str]) -> Iterator[tuple[Description, Arrays]]:
    """A file's contents. Whatever goes wrong in the block is reported as the file's fault."""
    with _opened(path) as (file, text, description):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stored = arrays.pop("sha256")
        require(np.array_equal(stored, checksum(text, arrays)), "it is damaged (wrong checksum)")
        yield description, arrays


def holds_images(path: str | os.PathLike[str]) -> bool:
    with _opened(path) as (_, _, description):
        return description["kind"] in IMAGE_KINDS


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, str, Description]]:
    if not os.path.isfile(path):
        raise FollmerError(f"there is no model file at {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            require("follmer" in metadata, "it was not written by follmer")
            description = json.loads(metadata["follmer"])
            version = whole_number("its format", description["format"], 1, 2**31)
            require(
                version <= FORMAT_VERSION,
                f"it has the newer format {version}, and this follmer reads up to {FORMAT_VERSION}; "
                "upgrade follmer",
            )
            yield file, metadata["follmer"], description
    except FollmerError as error:
        raise FollmerError(f"cannot load the model {path}: {error}") from None
    except _SIGNS_OF_DAMAGE as error:
        raise FollmerError(
            f"cannot load the model {path}: it is truncated, damaged or not a model file ({error!r})"
        ) from None


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The inverse of `prefixed`, leaving out the other arrays."""
    return {name[len(prefix) + 1 :]: a for name, a in arrays.items() if name.startswith(f"{prefix}.")}


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise FollmerError(problem)


def checked(arrays: Arrays, name: str, dtype: type, *shape: int | None, finite: bool = True) -> np.ndarray:
    """`None` in `shape` allows any length."""
    array = arrays[name]
    fits = array.ndim == len(shape) and all(
        want in (None, got) for want, got in zip(shape, array.shape, strict=True)
    )
    require(fits and array.dtype == dtype, f"{name} has the wrong shape or type")
    require(
        (np.isfinite(array) if finite else ~np.isnan(array)).all(),
        f"{name} holds values that are not numbers",
    )
    return array
