"""Reading an answer from the rows' laws, a chunk of rows at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from follmer.engine.laws import RowLaws, is_stochastic, knot_count, rows_per_chunk
from follmer.engine.limits import MAX_DRAWS, require_memory
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.placement import Work, run_on_best
from follmer.errors import FollmerError
from follmer.kernels.law_spec import Counters


class GpuReading(NamedTuple):
    """The same answer wholly on a GPU, from the responses to noise that all rows share."""

    noise: np.ndarray  # (1, draws, targets)
    reduce: Callable[[Any], Any]  # from a (replicates, rows, draws, targets) tensor


def over_chunks(
    model: Model,
    features: np.ndarray,
    options: Options,
    draws: int,
    shape: tuple[int, ...],
    work: Callable[[RowLaws, slice], np.ndarray],
    on_gpu: GpuReading | None = None,
) -> np.ndarray:
    """(replicates, rows, *shape), from `work` on chunks small enough to hold `draws` values a row.

    Without `on_gpu`, a GPU only integrates the flow.
    """
    if is_stochastic(model, options):
        raise FollmerError(
            f"the {options.solver or model.solver.name} solver is stochastic, so it has no flow map to read "
            "this from; use another solver, or work from draws"
        )
    require_memory(model.replicates * len(features) * math.prod(shape))
    out = np.empty((model.replicates, len(features), *shape))

    def estimate() -> Work:
        if on_gpu is not None:
            return Work.of(model, options, len(features), on_gpu.noise.shape[1], 8 * math.prod(shape))
        count = draws if model.targets > 1 else knot_count(model, options)
        return Work.of_flow(model, options, len(features), count)

    def job(options: Options) -> np.ndarray:
        if options.backend == "triton" and on_gpu is not None:
            from follmer.engine.gpu_jobs import GpuDraws

            noise = on_gpu.noise
            counters = Counters(np.zeros(model.replicates, np.uint64))
            drawn = GpuDraws(model, options, noise.shape[1], counters, noise, method_draws=MAX_DRAWS)
            drawn.reduce(features, out, on_gpu.reduce)
            return out
        size = rows_per_chunk(model, draws, options)
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            out[:, rows] = work(RowLaws.of(model, features[rows], options), rows)
        return out

    return run_on_best(options, estimate, job)
