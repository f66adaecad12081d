"""What training needs to stay on a torch device: the members as arrays, the noise, and repeated steps."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from follmer.kernels.noise import KEY_STEPS, MULTIPLIERS, ROUNDS, WORD
from follmer.kernels.training_spec import Member, TimeLaw

ROSTER_COLUMNS = ("key", "dataset", "train start", "train count", "held start", "held count")


def roster(members: list[Member]) -> tuple[np.ndarray, np.ndarray]:
    """(members, ROSTER_COLUMNS), and the row numbers that its starts point into. Both are int64."""
    starts: dict[tuple, int] = {}
    parts, size, table = [], 0, []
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
    (c0, c1, c2, c3), k0, k1 = counter, key, key >> 32
    for _ in range(ROUNDS):
        left, right = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = ((right >> 32) ^ c1 ^ k0) & WORD, right, ((left >> 32) ^ c3 ^ k1) & WORD, left
        k0, k1 = k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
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


def repeat(step: Callable[[], None], count: int, device: torch.device) -> None:
    """Call `step` this often. On a GPU its launches are replayed, so all that it changes must be in place."""
    if device.type != "cuda" or count < 2:
        for _ in range(count):
            step()
        return
    with torch.cuda.device(device):
        graph = captured(step)
        for _ in range(count - 1):
            graph.replay()
        torch.cuda.current_stream().synchronize()  # the graph's memory is freed with it


@functools.cache
def _side_stream(device: int, thread: int) -> torch.cuda.Stream:
    """Kept, since cuBLAS holds on to a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def captured(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Do `work` once, and return a graph that does it again."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device(), threading.get_ident())
    stream.wait_stream(torch.cuda.current_stream())
    # A first run compiles kernels and sets cuBLAS up, neither of which can be captured.
    with torch.cuda.stream(stream):
        work()
    # This waits for the first run. In the default mode, another thread's allocation would break the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph
