"""Small images with a known law, and a user's own module."""

import math

import numpy as np
import torch
from torch import nn

QUICK = {"width": 8, "max_steps": 20, "batch_size": 32, "random_state": 0}
NOISE = 0.1


def blobs(rows, seed):
    """5 × 7 colour images: red and green are the two features, and blue is one number for all pixels."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows, 2))
    colours = np.column_stack([X, rng.standard_normal(rows)])
    return X, colours[:, None, None] + NOISE * rng.standard_normal((rows, 5, 7, 3))


class Tiny(nn.Module):
    """It calls `view`, and has dropout and batch statistics, as users' modules do."""

    def __init__(self, features, shape):
        super().__init__()
        size = math.prod(shape)
        self.body = nn.Sequential(
            nn.Linear(size + 1 + features, 32),
            nn.BatchNorm1d(32),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Linear(32, size),
        )

    def forward(self, z, t, condition):
        return self.body(torch.cat([z.view(z.shape[0], -1), t[:, None], condition], dim=1)).view_as(z)


class ExactGaussian(nn.Module):
    """The true field of independent pixels with this standard deviation, whatever the condition."""

    def __init__(self, spread):
        super().__init__()
        self.spread, self.unused = spread, nn.Parameter(torch.zeros(1))

    def forward(self, z, t, condition):
        t, variance = t.view(-1, 1, 1, 1), self.spread**2
        return t * (1 - t * t).sqrt() * (variance - 1) / (t * t * variance + 1 - t * t) * z + 0 * self.unused
