"""Several targets have no monotone map, so each one's own law is read from a fixed set of draws."""

import functools

import numpy as np

from follmer.engine.laws import RowLaws
from follmer.kernels.noise import normals
from follmer.statistics import normal

MEAN_DRAWS, LAW_DRAWS = 511, 2047  # odd, so that the noise can be symmetric about one draw of 0
LEAST_LEVEL = 0.001  # a quantile further out would rest on a single draw


def fixed_draws(laws: RowLaws, draws: int) -> np.ndarray:
    """(replicates, rows, targets, draws). Every row gets the same noise, so its place does not matter."""
    return np.ascontiguousarray(laws.at(even_noise(draws, laws.model.targets)).swapaxes(-1, -2))


@functools.lru_cache(maxsize=8)
def even_noise(draws: int, targets: int) -> np.ndarray:
    """A Latin hypercube of opposite pairs: each target's noise is evenly spaced normal quantiles."""
    half = draws // 2
    random = normals(np.zeros(1, np.uint64), range(1), range(half), range(targets))[0, 0]
    sizes = normal.quantile((np.arange(half + 1, draws) + 0.5) / draws)
    noise = np.copysign(sizes[np.abs(random).argsort(axis=0, kind="stable").argsort(axis=0)], random)
    return np.concatenate([noise, np.zeros((1, targets)), -noise]).astype(np.float32)[None, None]


def ranks(levels: np.ndarray, draws: int) -> list[int]:
    return (levels * draws).astype(np.int64).tolist()


def order_statistics(draws: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """From (..., targets, draws) to (..., levels, targets). Each is a draw, so whole numbers stay whole."""
    return np.sort(draws)[..., ranks(levels, draws.shape[-1])].swapaxes(-1, -2)


def shares(draws: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The shares of (..., rows, targets, draws) under `y` and not over it: (..., rows, targets, 2)."""
    found = np.stack([(draws < y[..., None]).mean(axis=-1), (draws <= y[..., None]).mean(axis=-1)], axis=-1)
    return np.where(np.isnan(y)[..., None], np.nan, found)
