"""The field of an image model: a network in torch's layout, behind the engine's channels-last one."""

import torch
from torch import Tensor, nn

from follmer.errors import FollmerError
from follmer.images.unet import UNet


class Field(nn.Module):
    """Calls `network(z, t, condition)`, which returns `u` shaped as `z`: (batch, channels, height, width).

    The condition is (batch, features), or (batch, 2·channels, height, width) for inpainting: the observed
    values, then 1 where they are observed. Only the hidden pixels flow, so `z` is 0 at the others.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, z: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        """Images here are (batch, height, width, channels)."""
        if condition.ndim > 2:
            z = z * hidden_pixels(condition)
            condition = self._channels_first(condition)
        z = self._channels_first(z)
        u = self.network(z, t, condition)
        if not isinstance(u, Tensor) or u.shape != z.shape:
            found = tuple(u.shape) if isinstance(u, Tensor) else type(u).__name__
            raise FollmerError(f"the field must return a tensor shaped as z, {tuple(z.shape)}, not {found}")
        return u.permute(0, 2, 3, 1)

    def _channels_first(self, images: Tensor) -> Tensor:
        images = images.permute(0, 3, 1, 2)
        # Channels-last memory is faster, but breaks a module that calls `view`.
        return (
            images if isinstance(self.network, UNet) else images.clone(memory_format=torch.contiguous_format)
        )


def hidden_pixels(condition: Tensor) -> Tensor | float:
    """1 at each pixel that is to be drawn, and 0 at each observed one."""
    return 1 - condition.chunk(2, dim=-1)[1] if condition.ndim > 2 else 1.0
