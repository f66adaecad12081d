"""Choosing the default solver, its steps and its precision, by measuring each against a fine solve."""

import functools
import warnings
from dataclasses import replace

import numpy as np

from follmer.engine.model import Model, Solver
from follmer.engine.sampling import condition
from follmer.engine.solvers import solver_table
from follmer.errors import FollmerWarning
from follmer.kernels.contract import Batch, Flow, Transform
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.noise import Stream, stream_keys

ERROR_LIMIT = 0.01  # the mean error, in conditional standard deviations
_MARGIN = 0.8  # rows that were not probed may err a little more
_PROBE_ROWS, _PROBE_DRAWS = 256, 48
_EVALUATIONS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256)
_LEVEL_SCORES = np.linspace(-3.5, 3.5, 29, dtype=np.float32)  # the noise values at which monotony is checked
_ROUNDING_SLACK = 1e-3


def choose_solver(model: Model, features: np.ndarray, seed: int, threads: int | None = None) -> Solver:
    """The cheapest solver within the limit on some of these rows, whose map is monotone for one target."""
    rows = np.random.default_rng(seed).integers(len(features), size=_PROBE_ROWS)
    batch = condition(model, features[rows], threads)
    keys = stream_keys(seed, Stream.TRAINING, range(model.replicates))
    # The state's own units serve every row alike, and a constant target too.
    batch = replace(
        batch, location=batch.location * 0, scale=batch.scale * 0 + 1, draws=_PROBE_DRAWS, keys=keys
    )
    grid = replace(batch, draws=len(_LEVEL_SCORES), noise=_LEVEL_SCORES[None, None, :, None])
    transform = Transform.identity(model.targets, model.response.transform.tail)

    def solve(table: np.ndarray, reduced: bool, given: Batch = batch) -> np.ndarray:
        out = np.empty((model.replicates, given.rows, given.draws, model.targets))
        CpuSampler(Flow(model.field, table, transform), reduced, threads).draw(given, out)
        return out

    @functools.cache
    def fine(steps: int) -> np.ndarray:
        return solve(solver_table("midpoint", steps, time_range=model.time_range), False)

    def measure(name: str, steps: int, reduced: bool) -> Solver:
        table = solver_table(name, steps, time_range=model.time_range)
        truth = fine(32 if len(table) <= 12 else 96 if len(table) <= 48 else 512)
        errors = np.abs(solve(table, reduced) - truth).mean(axis=2) / (truth.std(axis=2) + 1e-30)
        return Solver(name, steps, table, reduced, float(errors.mean(axis=(0, 1)).max()))

    def passes(solver: Solver) -> bool:
        if not solver.error < _MARGIN * ERROR_LIMIT:
            return False
        if model.targets > 1:
            return True
        mapped = solve(solver.table, False, grid)
        return bool((np.diff(mapped, axis=2) >= -_ROUNDING_SLACK * mapped.std(axis=2, keepdims=True)).all())

    exact: Solver | None = None
    for evaluations in _EVALUATIONS:
        # 16-bit products run twice as fast, so they are worth up to twice the evaluations.
        if exact is not None and evaluations >= 2 * len(exact.table):
            break
        choices = [("multistep", evaluations), ("midpoint", evaluations // 2)][: 2 - evaluations % 2]
        best = min((measure(name, steps, False) for name, steps in choices), key=lambda solver: solver.error)
        if passes(best):
            exact = exact or best
            if (reduced := measure(best.name, best.steps, True)).error < _MARGIN * ERROR_LIMIT:
                return reduced
    if exact is None:
        message = f"even {evaluations} evaluations leave a solver error of {best.error:.1%}, or a map that is not monotone"
        warnings.warn(message, FollmerWarning, stacklevel=2)
    return exact or best
