"""A fitted image model."""

from dataclasses import dataclass

from follmer.engine.model import AnyModel
from follmer.images.arrays import Shape
from follmer.images.conditions import Conditioning
from follmer.images.field import Field
from follmer.images.pixels import Pixels

MAX_WIDTH = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageModel(AnyModel):
    """A field over whole images, with what it is conditioned on and the values that its pixels take."""

    response: Pixels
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
