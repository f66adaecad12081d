"""Reading an answer from the rows' laws, a chunk of rows at a time."""

import math
from collections.abc import Callable

import numpy as np

from follmer.engine.laws import RowLaws, is_stochastic, rows_per_chunk
from follmer.engine.limits import require_memory
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError


def over_chunks(
    model: Model,
    features: np.ndarray,
    options: Options,
    draws: int,
    shape: tuple[int, ...],
    work: Callable[[RowLaws, slice], np.ndarray],
) -> np.ndarray:
    """(replicates, rows, *shape), from `work` on chunks small enough to hold `draws` values a row."""
    if is_stochastic(model, options):
        raise FollmerError(
            f"the {options.solver or model.solver.name} solver is stochastic, so it has no flow map to read "
            "this from; use another solver, or work from draws"
        )
    require_memory(model.replicates * len(features) * math.prod(shape))
    out, size = np.empty((model.replicates, len(features), *shape)), rows_per_chunk(model, draws, options)
    for start in range(0, len(features), size):
        rows = slice(start, start + size)
        out[:, rows] = work(RowLaws.of(model, features[rows], options), rows)
    return out
