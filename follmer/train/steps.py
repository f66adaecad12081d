"""Choosing the default solver, its steps and its precision, by measuring each against a fine solve."""

import functools
import warnings
from dataclasses import replace

import numpy as np

from follmer.engine.model import Model, Solver
from follmer.engine.sampling import condition
from follmer.engine.solvers import second_order_solvers, solver_table
from follmer.errors import FollmerWarning
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.sampling_spec import Flow, Transform

ERROR_LIMIT = 0.01  # the mean error, in conditional standard deviations
# At a sharp edge, a small error moves much probability. So one target's quantiles must also be this near
# their levels, on average over rows.
LEVEL_LIMIT = 0.005
_MARGIN = 0.8  # rows that were not probed may err a little more
_PROBE_ROWS, _PROBE_DRAWS = 192, 32
_EVALUATIONS = (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256)
# The noise at which one target's quantiles are checked.
_SCORES = np.linspace(-3.5, 3.5, 29, dtype=np.float32)
_ROUNDING_SLACK = 1e-3


def choose_solver(model: Model, features: np.ndarray, seed: int, threads: int | None = None) -> Solver:
    """The cheapest solver that keeps within the limits on some of these rows."""
    rng = np.random.default_rng(seed)
    batch = condition(model, features[rng.integers(len(features), size=_PROBE_ROWS)], threads)
    noise = rng.standard_normal((1, _PROBE_ROWS, _PROBE_DRAWS, model.targets), np.float32)
    if model.targets == 1:
        noise = np.concatenate([noise, np.tile(_SCORES[:, None], (1, _PROBE_ROWS, 1, 1))], axis=2)
    # The state's own units serve every row alike, and a constant target too.
    batch = replace(batch.in_state_units(), draws=noise.shape[2], noise=noise)
    transform = Transform.identity(model.targets, model.response.transform.tail)

    @functools.cache
    def solve(name: str, steps: int, half_precision: bool) -> list[np.ndarray]:
        """Random draws, then quantiles: each (rows, ·, targets)."""
        flow, out = (
            Flow(model.field, solver_table(name, steps, True, model.time_range), transform),
            np.empty(noise.shape),
        )
        CpuSampler(flow, half_precision, threads).draw(batch, out)
        return np.split(out[0], [_PROBE_DRAWS], axis=1)

    def fine(evaluations: int) -> list[np.ndarray]:
        return solve("midpoint", 32 if evaluations <= 12 else 96 if evaluations <= 48 else 512, False)

    def measured(name: str, steps: int, half_precision: bool = False) -> Solver:
        table = solver_table(name, steps, True, model.time_range)
        draws, truth = solve(name, steps, half_precision)[0], fine(len(table))[0]
        errors = np.abs(draws - truth).mean(axis=1) / (truth.std(axis=1) + 1e-30)
        return Solver(name, steps, table, half_precision, float(errors.mean(axis=0).max()))

    def passes(solver: Solver) -> bool:
        quantiles, truth = solve(solver.name, solver.steps, False)[1], fine(len(solver.table))[1]
        near = solver.error < _MARGIN * ERROR_LIMIT
        return near and (model.targets > 1 or _sound_quantiles(quantiles[..., 0], truth[..., 0]))

    exact: Solver | None = None
    for evaluations in _EVALUATIONS:
        # 16-bit products run twice as fast, so they are worth up to twice the evaluations.
        if exact is not None and evaluations >= 2 * len(exact.table):
            break
        ranked = sorted(
            (measured(*choice) for choice in second_order_solvers(evaluations)), key=lambda s: s.error
        )
        if best := next(filter(passes, ranked), None):
            exact = exact or best
            if (half_precision := measured(best.name, best.steps, True)).error < _MARGIN * ERROR_LIMIT:
                return half_precision
    if exact is None:
        message = (
            f"even {evaluations} evaluations do not settle the solver, whose error is {ranked[0].error:.1%}"
        )
        warnings.warn(message, FollmerWarning, stacklevel=2)
    return exact or ranked[0]


def _sound_quantiles(quantiles: np.ndarray, truth: np.ndarray) -> bool:
    """Whether a solver's values at the scores, (rows, scores), rise and lie near their levels."""
    spread = truth.std(axis=1, keepdims=True)
    slope = np.maximum(np.gradient(truth, _SCORES, axis=1), _ROUNDING_SLACK * spread + 1e-30)
    level_errors = np.abs(quantiles - truth) / slope * np.exp(-(_SCORES**2) / 2) / np.sqrt(2 * np.pi)
    rising = (np.diff(quantiles, axis=1) >= -_ROUNDING_SLACK * spread).all()
    return bool(rising and level_errors.mean(axis=0).max() < LEVEL_LIMIT)
