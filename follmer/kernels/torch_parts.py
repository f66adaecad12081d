"""What training needs to stay on a torch device: the members as arrays, and the noise."""

import math
from typing import Any

import numpy as np
import torch

from follmer.kernels.noise import KEY_STEPS, MULTIPLIERS, ROUNDS, WORD
from follmer.kernels.training_spec import Member, TimeLaw

ROSTER_COLUMNS = ("key", "dataset", "train start", "train count", "held start", "held count")


def roster(members: list[Member]) -> tuple[np.ndarray, np.ndarray]:
    """(members, ROSTER_COLUMNS), and the row numbers that its starts point into. Both are int64."""
    starts: dict[tuple, int] = {}
    parts = []
    size = 0
    table = []
    for member in members:
        table.append([member.key, member.dataset])
        for rows in (member.train_rows, member.held_rows):
            # A bootstrap's replicates share their folds' arrays, which are then stored once.
            memory = (rows.ctypes.data, len(rows), rows.strides)
            if memory not in starts:
                starts[memory], size = size, size + len(rows)
                parts.append(rows)
            table[-1] += [starts[memory], len(rows)]
    return np.array(table, np.uint64).view(np.int64), np.concatenate(parts)


def philox(key: torch.Tensor, *counter: Any) -> tuple[torch.Tensor, ...]:
    """`noise.philox` in int64, since torch has no unsigned arithmetic. Products wrap to the same bits."""
    c0, c1, c2, c3 = counter
    k0 = key
    k1 = key >> 32
    for _ in range(ROUNDS):
        left, right = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0 = ((right >> 32) ^ c1 ^ k0) & WORD
        c1 = right
        c2 = ((left >> 32) ^ c3 ^ k1) & WORD
        c3 = left
        k0 = k0 + KEY_STEPS[0]
        k1 = k1 + KEY_STEPS[1]
    return c0, c1 & WORD, c2, c3 & WORD


def uniform(word: torch.Tensor) -> torch.Tensor:
    return (word >> 1).float() * 2.0**-31 + 2.0**-32


def normal(radial: torch.Tensor, angular: torch.Tensor) -> torch.Tensor:
    """The first of `noise.box_muller`'s pair."""
    return (-2 * uniform(radial).log()).sqrt() * (angular.int().float() * (math.pi * 2.0**-31)).cos()


def on_path(
    law: TimeLaw, share: torch.Tensor, y: torch.Tensor, w: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | float]:
    """A field's example, `share` of the way through the law's angles: z, t, σ, then u and its weight."""
    angle = law.low + (law.high - law.low) * share
    t, sigma = angle.sin(), angle.cos()
    weight = (t if law.times_t else 1.0) / (sigma if law.over_sigma else 1.0)
    return t * y + sigma * w, t, sigma, sigma * y - t * w, weight
