"""Adding rows' draws to their segments' totals, a chunk of rows at a time."""

from dataclasses import replace

import numpy as np

from follmer.engine.backends import get_reducer
from follmer.engine.laws import reads_knots
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.placement import Work, run_on_best
from follmer.engine.sampling import chunks, job_counters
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
    draws = sums.shape[-1]

    def job(options: Options) -> None:
        if options.backend != "triton":
            return _add_chunks(model, features, terms, grouping, sums, seed, options, first_row)
        from follmer.engine.gpu_totals import GpuTotals

        present, segments = np.unique(terms.segments, return_inverse=True)
        counters = job_counters(model, seed, first_row)
        totals = GpuTotals(model, options, draws, counters, grouping=grouping, seed=seed)
        # Only a finished job touches `sums`, so one that fails can be done again.
        add_sums(sums, present, totals.sums(features, replace(terms, segments=segments), len(present)))

    run_on_best(options, lambda: Work.of(model, options, len(features), draws, 0), job)


def add_sums(sums: np.ndarray, places: np.ndarray, added: np.ndarray) -> None:
    """Add to some segments' sums, keeping what rounding leaves out."""
    before = sums[places]
    after = before + added
    taken = after - before
    after[..., 1, :] += ((before - (after - taken)) + (added - taken))[..., 0, :]
    sums[places] = after


def _add_chunks(
    model: Model,
    features: np.ndarray | LazyFeatures,
    terms: Terms,
    grouping: Grouping | None,
    sums: np.ndarray,
    seed: int,
    options: Options,
    first_row: int,
) -> None:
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
