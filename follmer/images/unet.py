"""The default field for images: a compact U-Net.

Each pixel's channels are normalised on their own, which is cheap in channels-last memory, and each residual
branch starts at zero. Weights are stored as matrices, which Muon needs, and read as channels-last filters.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_FREQUENCIES = 8  # of the angle, for the time's features
_PATCHED_SIDE = 16  # from here on, 2 × 2 patches stand in for pixels, at a quarter of the cost
_COARSEST_SIDE = 4
_WIDEST = 4  # times the first level's width


class Dense(nn.Module):
    """A linear layer or, with a `side`, a convolution. Weights start at `gain` / √inputs."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rng: torch.Generator,
        side: int = 0,
        stride: int = 1,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.side = side
        self.stride = stride
        terms = inputs * max(side, 1) ** 2
        self.weight = nn.Parameter(torch.randn(outputs, terms, generator=rng) * gain / math.sqrt(terms))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        if not self.side:
            return functional.linear(x, self.weight, self.bias)
        filters = self.weight.view(len(self.weight), self.side, self.side, -1).permute(0, 3, 1, 2)
        margin = (self.side - 1) // 2
        if self.stride > 1 and min(x.shape[2:]) < self.side:
            # On so thin an image, oneDNN's own padding lets stale memory into the bfloat16 weight gradient.
            x = functional.pad(x, (margin,) * 4)
            margin = 0
        return functional.conv2d(x, filters, self.bias, self.stride, margin)


class Block(nn.Module):
    """Two convolutions beside a skip. The time and the condition scale and shift what lies between them."""

    def __init__(self, width: int, context: int, rng: torch.Generator) -> None:
        super().__init__()
        self.first, self.second = Dense(width, width, rng, 3, gain=1.4), Dense(width, width, rng, 3, gain=0)
        self.width = width
        self.modulation = Dense(context, 2 * width, rng, gain=0.3)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context)[..., None, None].chunk(2, dim=1)
        normed = functional.layer_norm(x.permute(0, 2, 3, 1), (self.width,)).permute(0, 3, 1, 2).to(x.dtype)
        inner = torch.addcmul(shift, self.first(functional.silu(normed)), 1 + scale)
        return x + self.second(functional.silu(inner))


class UNet(nn.Module):
    """`features` is the length of a vector condition, and 0 for a masked image. See `field.Field`."""

    def __init__(self, shape: tuple[int, int, int], features: int, width: int, seed: int = 0) -> None:
        super().__init__()
        rng = torch.Generator().manual_seed(seed)
        height, breadth, channels = shape
        self.patch = patch = 2 if min(height, breadth) >= _PATCHED_SIDE else 1
        self.padding = (0, -breadth % patch, 0, -height % patch)
        grid = math.ceil(height / patch), math.ceil(breadth / patch)
        levels = 1 + max(0, math.ceil(math.log2(max(grid) / _COARSEST_SIDE)))
        widths = [width * min(2**level, _WIDEST) for level in range(levels)]
        context = _WIDEST * width

        self.time = Dense(2 * _FREQUENCIES, context, rng)
        self.vector = Dense(features, context, rng, gain=min(2, math.sqrt(features))) if features else None
        self.mix = Dense(context, context, rng, gain=1.4)
        self.stem = Dense(channels * patch**2 * (1 if features else 3), width, rng, 3)
        self.place = nn.Parameter(torch.zeros(1, *grid, width))
        self.falling = nn.ModuleList(Block(each, context, rng) for each in widths)
        self.rising = nn.ModuleList(Block(each, context, rng) for each in widths)
        self.down = nn.ModuleList(Dense(fine, coarse, rng, 3, 2) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(
            Dense(coarse, 4 * fine, rng, 1, gain=0.5) for fine, coarse in pairwise(widths)
        )
        self.head = Dense(width, channels * patch**2, rng, 3, gain=0)
        # Near the data, u is mostly a large multiple of z, which this passes on in float32.
        self.passed = Dense(context, channels, rng, gain=0)

    def inner_matrices(self) -> list[nn.Parameter]:
        """The weights between hidden layers, which Muon trains."""
        inner = (self.mix, self.falling, self.rising, self.down, self.up)
        return [weight for part in inner for weight in part.parameters() if weight.ndim == 2]

    def forward(self, z: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        angles = t.asin()[:, None] * torch.arange(1, _FREQUENCIES + 1, device=t.device) ** 1.5
        context = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))
        if self.vector is not None:
            context = context + self.vector(condition)
        context = functional.silu(self.mix(functional.silu(context)))

        x = z if self.vector is not None else torch.cat([z, condition], dim=1)
        x = self.stem(_to_patches(functional.pad(x, self.padding) if any(self.padding) else x, self.patch))
        x = self.falling[0](x + self.place.permute(0, 3, 1, 2).to(x.dtype), context)
        skips = []
        for level, down in enumerate(self.down, 1):
            skips.append(x)
            x = self.falling[level](down(x), context)
        for level in reversed(range(len(skips))):
            x = _from_patches(self.up[level](self.rising[level + 1](x, context)), 2)
            x = skips[level] + x[:, :, : skips[level].shape[2], : skips[level].shape[3]]
        u = _from_patches(self.head(self.rising[0](x, context)), self.patch)
        return u[:, :, : z.shape[2], : z.shape[3]] + self.passed(context)[..., None, None] * z


def _to_patches(x: Tensor, side: int) -> Tensor:
    """Like `pixel_unshuffle`, in the order that moves whole runs of channels-last memory."""
    _, channels, height, breadth = x.shape
    x = x.permute(0, 2, 3, 1).reshape(-1, height // side, side, breadth // side, side * channels)
    return x.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)


def _from_patches(x: Tensor, side: int) -> Tensor:
    _, channels, height, breadth = x.shape
    x = x.permute(0, 2, 3, 1).reshape(-1, height, breadth, side, channels // side).transpose(2, 3)
    return x.reshape(-1, height * side, breadth * side, channels // side**2).permute(0, 3, 1, 2)
