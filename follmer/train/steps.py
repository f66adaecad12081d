"""Choosing the default solver, its steps and its precision, by measuring each against a fine solve."""

import functools
import warnings

import numpy as np

from follmer.engine.laws import states
from follmer.engine.model import Solver
from follmer.engine.solvers import solver_table
from follmer.errors import FollmerWarning
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.law_spec import Curve
from follmer.kernels.sampling_spec import Flow, Network
from follmer.train.policy import SOLVER
from follmer.train.solver_search import cheapest_solver

# The noise at which one target's quantiles are checked.
_SCORES = np.linspace(-3.5, 3.5, 29, dtype=np.float32)


def choose_solver(
    field: Network, conditions: np.ndarray, residuals: Curve, time_range: tuple[float, float],
    seed: int, threads: int | None = None,
) -> Solver:  # fmt: skip
    """The cheapest solver that keeps within the limits at some of these conditions, (rows, ·)."""
    rng = np.random.default_rng(seed)
    targets = field.outputs
    conditions = conditions[None, rng.integers(len(conditions), size=SOLVER.rows)]
    noise = rng.standard_normal((1, SOLVER.rows, SOLVER.draws, targets), np.float32)
    if targets == 1:
        noise = np.concatenate([noise, np.tile(_SCORES[:, None], (1, SOLVER.rows, 1, 1))], axis=2)

    @functools.cache
    def solve(name: str, steps: int, half_precision: bool) -> list[np.ndarray]:
        """Random draws, then quantiles: each (rows, ·, targets). As residuals, they serve every row alike."""
        flow = Flow(field, solver_table(name, steps, True, time_range))
        final = states(CpuSampler(flow, half_precision, threads), conditions, noise, 1)[0]
        return np.split(as_residuals(residuals, final), [SOLVER.draws], axis=1)

    def fine(evaluations: int) -> list[np.ndarray]:
        return solve("midpoint", 32 if evaluations <= 12 else 96 if evaluations <= 48 else 512, False)

    def measured(name: str, steps: int, half_precision: bool = False) -> Solver:
        table = solver_table(name, steps, True, time_range)
        draws = solve(name, steps, half_precision)[0]
        truth = fine(len(table))[0]
        return Solver(name, steps, table, half_precision, mean_error(draws, truth))

    def passes(solver: Solver) -> bool:
        quantiles = solve(solver.name, solver.steps, False)[1]
        truth = fine(len(solver.table))[1]
        near = solver.error < SOLVER.margin * SOLVER.error
        return near and (targets > 1 or _sound_quantiles(quantiles[..., 0], truth[..., 0]))

    solver = cheapest_solver(SOLVER.evaluations, measured, passes)
    if not passes(solver):
        most = SOLVER.evaluations[-1]
        message = f"even {most} evaluations do not settle the solver, whose error is {solver.error:.1%}"
        warnings.warn(message, FollmerWarning, stacklevel=2)
    return solver


def as_residuals(residuals: Curve, final: np.ndarray) -> np.ndarray:
    """From the first replicate's final states, (rows, draws, targets)."""
    return np.stack(
        [residuals[0, target](own) for target, own in enumerate(np.moveaxis(final, 2, 0))], axis=2
    )


def mean_error(draws: np.ndarray, truth: np.ndarray) -> float:
    """In conditional standard deviations, for the worst target. Both are (rows, draws, targets)."""
    errors = np.abs(draws - truth).mean(axis=1) / (truth.std(axis=1) + 1e-30)
    return float(errors.mean(axis=0).max())


def _sound_quantiles(quantiles: np.ndarray, truth: np.ndarray) -> bool:
    """Whether a solver's values at the scores, (rows, scores), rise and lie near their levels."""
    spread = truth.std(axis=1, keepdims=True)
    slope = np.maximum(np.gradient(truth, _SCORES, axis=1), SOLVER.rounding * spread + 1e-30)
    level_errors = np.abs(quantiles - truth) / slope * np.exp(-(_SCORES**2) / 2) / np.sqrt(2 * np.pi)
    rising = (np.diff(quantiles, axis=1) >= -SOLVER.rounding * spread).all()
    return bool(rising and level_errors.mean(axis=0).max() < SOLVER.level_error)
