"""Adding rows' draws to their segments' totals, a chunk of rows at a time."""

import numpy as np

from follmer.engine.backends import get_reducer
from follmer.engine.laws import reads_knots
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import chunks
from follmer.engine.shocks import Grouping, shared_noise, shock
from follmer.kernels.totals_spec import Terms
from follmer.tables.encoder import LazyFeatures


def add_totals(
    model: Model,
    features: np.ndarray | LazyFeatures,
    terms: Terms,
    grouping: Grouping | None,
    sums: np.ndarray,
    seed: int,
    options: Options,
    first_row: int = 0,
) -> None:
    """Add `sample`'s draws for this seed to `sums`: (segments, targets, replicates, 2, scenarios).

    Draws that are read from knots are never stored. Trajectories are, a chunk at a time.
    """
    reducer = get_reducer(options)
    draws = sums.shape[-1]
    fused = reads_knots(model, options, draws)
    for (rows, part), laws, counters in chunks(model, features, draws, seed, options, first_row, not fused):
        if fused:
            shared = None if grouping is None else shock(laws, grouping[rows], counters, seed, 0)
            reducer.add_laws(laws.marginal(), counters, shared, terms[rows], sums[:, 0, ..., part])
            continue
        drawn = np.empty((model.replicates, len(terms[rows].weights), part.stop - part.start, model.targets))
        noise = counters if grouping is None else shared_noise(laws, grouping[rows], counters, seed, part)
        laws.draw(noise, drawn, draws)
        for target in range(model.targets):
            reducer.add_draws(drawn[..., target], terms[rows], sums[:, target, ..., part])
