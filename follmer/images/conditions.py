"""What an image is drawn given: a class label, a vector, or the image's own observed pixels."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from follmer.errors import FollmerError, FollmerWarning
from follmer.images.arrays import Shape, as_images, blocks, spelt, with_mask
from follmer.images.pixels import Pixels
from follmer.phrases import listed, named_rows, quoted
from follmer.tables.encoder import Encoder
from follmer.tables.training import prepare

KINDS = ("label", "vector", "mask")
MAX_LABELS = 4096


@dataclass(frozen=True, eq=False)
class Conditioning:
    """`read` checks all rows and keeps them compact. `tensor` spreads a chunk of them out for a network."""

    kind: str
    shape: Shape  # of the images
    labels: dict[str, int] = field(default_factory=dict)  # each one's count of training rows
    encoder: Encoder | None = None  # of a vector, which is read as a table's features are

    @property
    def features(self) -> int:
        """The length of a network's condition, or 0 where that is an image."""
        return self.encoder.width if self.encoder else len(self.labels)

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return (*self.shape[:2], 2 * self.shape[2]) if self.kind == "mask" else (self.features,)

    def read(self, X: Any, mask: Any, pixels: Pixels) -> np.ndarray:
        """Label numbers, encoded vectors, or masked images."""
        if self.kind == "mask":
            return _partial_images(X, mask, self.shape, pixels)
        if mask is not None:
            raise FollmerError(f"this model is conditioned on a {self.kind}, so it takes no mask")
        if self.encoder:
            return self.encoder.encode(_as_table(X))
        texts, codes = _labels(X)
        numbers = {label: number for number, label in enumerate(self.labels)}
        if unknown := [at for at, text in enumerate(texts) if text not in numbers]:
            where = named_rows(np.flatnonzero(codes == unknown[0]))
            raise FollmerError(
                f"the label {quoted(texts[unknown[0]])}, in {where}, was not seen in training; "
                f"the labels are {listed(list(self.labels))}"
            )
        return np.array([numbers[text] for text in texts], np.int64)[codes]

    def tensor(self, given: np.ndarray, pixels: Pixels) -> torch.Tensor:
        if self.kind == "label":
            return torch.nn.functional.one_hot(torch.tensor(given), self.features).float()
        if self.kind == "vector":
            return torch.tensor(given)
        observed = ~np.ma.getmaskarray(given)
        values = np.where(
            observed, pixels.standardised(np.where(observed, np.ma.getdata(given), pixels.lower)), 0
        )
        return torch.from_numpy(np.concatenate([values, observed], axis=-1, dtype=np.float32))


def learn_conditioning(X: Any, mask: Any, images: np.ndarray, pixels: Pixels) -> tuple[Conditioning, Any]:
    """The kind of `X` follows from its shape. It is returned too, as `Conditioning.read` gives it."""
    shape: Any = images.shape[1:]
    if X is None and mask is None:
        raise FollmerError("give each image's label or vector as X, or a mask for inpainting")
    X = images if X is None else X if hasattr(X, "shape") else _as_array(X)
    if not X.shape or X.shape[0] != len(images):
        raise FollmerError(
            f"there are {len(images):,} images, but the conditions have shape {tuple(X.shape)}"
        )
    if len(X.shape) > 2:
        conditioning = Conditioning("mask", shape)
        given = conditioning.read(X, mask, pixels)
        for rows in blocks(images):
            if len(odd := np.flatnonzero(np.ma.filled(_differs(given[rows], images[rows], pixels), False))):
                raise FollmerError(
                    f"the observed pixels of {named_rows(odd[:1] + rows.start)} differ from its image's; "
                    "X must be the same images, in the same order and on the same scale, with pixels hidden"
                )
        return conditioning, given
    if mask is not None:
        raise FollmerError("a model is conditioned on labels, vectors or masked images, not on two of them")
    if _holds_labels(X):
        texts, codes = _labels(X)
        if len(texts) > MAX_LABELS:
            raise FollmerError(
                f"there are {len(texts):,} different labels, and the limit is {MAX_LABELS:,}; "
                "give a number as a column of floats, with shape (rows, 1)"
            )
        return Conditioning("label", shape, dict(zip(texts, np.bincount(codes).tolist(), strict=True))), codes
    table = prepare(_as_table(X), np.zeros(len(images)), target_means=False)
    if not table.encoder.width:
        raise FollmerError("the conditions have no column to learn from")
    for notice in table.notices:
        warnings.warn(notice, FollmerWarning, stacklevel=2)
    return Conditioning("vector", shape, encoder=table.encoder), table.features


def _differs(given: np.ndarray, images: np.ndarray, pixels: Pixels) -> Any:
    return (abs(given.astype(np.float64) - images) > 1e-2 * pixels.span).any(axis=(1, 2, 3))


def _as_array(X: Any) -> np.ndarray:
    try:
        return np.asarray(X)
    except ValueError:
        raise FollmerError("the conditions must all have one shape") from None


def _as_table(X: Any) -> Any:
    """A list of numbers is one number a row."""
    flat = len(X.shape if hasattr(X, "shape") else _as_array(X).shape) == 1
    return _as_array(X)[:, None] if flat else X


def _holds_labels(X: Any) -> bool:
    """One column, unless of floats. Those are labels only in a flat list of whole numbers."""
    if X.shape[1:] not in ((), (1,)):
        return False
    values = _as_array(X)
    return values.dtype.kind != "f" or (values.ndim == 1 and not (np.nan_to_num(values) % 1).any())


def _labels(X: Any) -> tuple[list[str], np.ndarray]:
    """The distinct labels as text, so that 3, 3.0 and "3" are one, and each row's place among them."""
    values = _as_array(X)
    if values.shape[1:] not in ((), (1,)) or not values.ndim:
        raise FollmerError(f"the labels must be a list with one for each row, not of shape {values.shape}")
    if values.dtype == object:
        values = np.array([_text(value) for value in values.ravel()], str)
    distinct, codes = np.unique(values.ravel(), return_inverse=True)
    spelling = [_text(value) for value in distinct.tolist()]
    if "" in spelling:
        raise FollmerError(f"there is no label in {named_rows(np.flatnonzero(codes == spelling.index('')))}")
    numbers = {text: number for number, text in enumerate(dict.fromkeys(spelling))}
    return list(numbers), np.array([numbers[text] for text in spelling], np.int64)[codes]


def _text(label: Any) -> str:
    if isinstance(label, float | np.floating):
        return "" if np.isnan(label) else str(label).removesuffix(".0")
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return "" if label is None or text == "<NA>" else re.sub(r"^(-?\d+)\.0$", r"\1", text.strip())


def _partial_images(X: Any, mask: Any, shape: Shape, pixels: Pixels) -> np.ndarray:
    images = as_images(X, "the masked images")
    if images.shape[1:] != shape:
        raise FollmerError(
            f"the masked images are {spelt(images.shape[1:])}, but the model's are {spelt(shape)}"
        )
    given = with_mask(images, mask)
    low, high = pixels.lower, pixels.upper
    for rows in blocks(given):
        wild = np.ma.filled((given[rows] < low - pixels.span) | (given[rows] > high + pixels.span), False)
        if len(odd := np.flatnonzero(wild.any(axis=(1, 2, 3)))):
            raise FollmerError(
                f"the observed pixels of {named_rows(odd[:1] + rows.start)} lie far outside the training "
                f"images' range, {low.min():g} to {high.max():g}; put them on that scale"
            )
    return given
