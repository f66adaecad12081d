"""Conditional means and quantiles."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from follmer.engine.laws import RowLaws, wants_flow
from follmer.engine.limits import MAX_DRAWS
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import DEFAULTS
from follmer.errors import FollmerError
from follmer.kernels.cpu.law import body_means, score_latents
from follmer.statistics import normal
from follmer.statistics.chunks import GpuReading, over_chunks
from follmer.statistics.marginals import (
    LAW_DRAWS,
    LEAST_LEVEL,
    MEAN_DRAWS,
    even_noise,
    fixed_draws,
    order_statistics,
    ranks,
)


def checked_levels(levels: Any) -> np.ndarray:
    """One level or a list of them, as a 1-D array."""
    try:
        array = np.atleast_1d(np.asarray(levels, np.float64))
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.ndim != 1 or not len(array):
        raise FollmerError(f"levels must be a list of numbers, such as [0.05, 0.5, 0.95], not {levels!r}")
    for level in array[~((array > 0) & (array < 1))]:
        hint = f"; for {level:g}%, give {level / 100:g}" if 1 < level < 100 else ""
        raise FollmerError(f"a level must lie strictly between 0 and 1, not {level:g}{hint}")
    return array


def mean(model: Model, features: np.ndarray, options: Options = DEFAULTS) -> np.ndarray:
    """(replicates, rows, targets)."""

    if model.targets == 1:
        return over_chunks(model, features, options, 8, (1,), lambda laws, rows: law_means(laws)[..., None])

    def work(laws: RowLaws, rows: slice) -> np.ndarray:
        draws = fixed_draws(laws, MEAN_DRAWS)
        return draws.mean(axis=-1).clip(draws.min(axis=-1), draws.max(axis=-1))  # a constant stays exact

    noise = even_noise(MEAN_DRAWS, model.targets)[0]
    on_gpu = GpuReading(noise, lambda draws: draws.mean(2).clip(draws.amin(2), draws.amax(2)))
    return over_chunks(model, features, options, MEAN_DRAWS, (model.targets,), work, on_gpu)


def law_means(row_laws: RowLaws, over: np.ndarray | None = None) -> np.ndarray:
    """Of one target: (replicates, rows). With `over`, one value a row, it is the mean excess over that."""
    laws = row_laws.marginal()
    threads = row_laws.options.threads
    response = row_laws.model.response

    def counted(value: float) -> np.ndarray | float:
        return value if over is None else np.maximum(value - over, 0)

    if len(values := laws.support.values):
        body = np.zeros(laws.shape) + counted(values[0])
        for place, (lower, upper) in enumerate(pairwise(values)):
            passed = normal.cdf(-score_latents(laws, np.array(place + 0.5), threads)[0])
            body += (counted(upper) - counted(lower)) * passed
    else:
        body = body_means(laws, threads, over)
    if laws.chances is None:
        return body
    total = laws.chances[..., -1] * body
    for place, mass in enumerate(laws.support.masses):
        total += laws.chances[..., place] * counted(mass)
    return total.clip(response.lower[0], response.upper[0]) if over is None else total


def check_reach(levels: np.ndarray) -> None:
    if np.abs(levels - 0.5).max() > 0.5 - LEAST_LEVEL + 1e-12:
        raise FollmerError(
            f"with several targets, quantiles come from {LAW_DRAWS:,} draws and reach from "
            f"{LEAST_LEVEL} to {1 - LEAST_LEVEL}; beyond that, sample more draws or fit the target alone"
        )


def quantiles(model: Model, features: np.ndarray, levels: Any, options: Options = DEFAULTS) -> np.ndarray:
    """(replicates, rows, levels, targets), with the levels in the order given."""
    levels = checked_levels(levels)
    shape = (len(levels), model.targets)
    if model.targets > 1:
        check_reach(levels)

        def from_draws(laws: RowLaws, rows: slice) -> np.ndarray:
            return order_statistics(fixed_draws(laws, LAW_DRAWS), levels)

        noise = even_noise(LAW_DRAWS, model.targets)[0]
        places = ranks(levels, LAW_DRAWS)
        on_gpu = GpuReading(noise, lambda draws: draws.sort(2).values[:, :, places])
        return over_chunks(model, features, options, LAW_DRAWS + len(levels), shape, from_draws, on_gpu)

    scores = normal.quantile(levels)
    order = np.argsort(levels)
    middle = int(np.abs(scores[order]).argmin())
    if model.knots is None or wants_flow(options):
        options = replace(options, precision="float32")  # 16-bit rounding would let close quantiles cross

    def from_map(laws: RowLaws, rows: slice) -> np.ndarray:
        # Reading the knots, as many draws do, makes quantiles the exact inverse of the CDF.
        return laws.at(scores[None, None, :, None], MAX_DRAWS)

    on_gpu = GpuReading(scores[None, :, None], lambda draws: draws)
    values = over_chunks(model, features, options, len(levels), shape, from_map, on_gpu)
    # Outwards from the median, since it is the far tails of a learnt map that can turn back.
    for keep, outwards in ((np.maximum, order[middle:]), (np.minimum, order[middle::-1])):
        for inner, outer in pairwise(outwards):
            keep(values[:, :, inner], values[:, :, outer], out=values[:, :, outer])
    return values
