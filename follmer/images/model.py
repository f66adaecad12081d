"""A fitted image model."""

from dataclasses import dataclass

from follmer.engine.model import AnyModel
from follmer.images.arrays import Shape
from follmer.images.conditions import Conditioning
from follmer.images.field import Field

MAX_WIDTH = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageModel(AnyModel):
    """The response's targets are the channels."""

    conditioning: Conditioning
    field: Field  # on the CPU, in evaluation mode
    width: int | None  # of the U-Net; None for the user's own module

    @property
    def shape(self) -> Shape:
        return self.conditioning.shape

    @property
    def outer_shape(self) -> tuple[int, ...]:
        """An image as the caller gave it, and gets it back."""
        return self.shape[:2] if self.response.flat else self.shape
