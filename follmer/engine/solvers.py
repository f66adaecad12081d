"""Solvers as tables: one row of coefficients for each network evaluation. See `kernels/sampling_spec.py`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from follmer.engine.limits import MAX_STEPS, one_of, whole_number
from follmer.engine.path import TRUNCATION
from follmer.kernels.sampling_spec import TABLE_COLUMNS

Row = dict[str, float]  # coefficients by name; the rest are 0


def _sigma(t: float) -> float:
    return math.sqrt(1 - t * t)


def _closing_row(t: float) -> Row:
    """One Euler step in the angle, to t = 1. Taking the denoised response instead would shrink the spread."""
    return {"t": t, "a": 1, "b": math.acos(t)}


def _euler(steps: int, closing: bool) -> Iterator[Row]:
    """Föllmer paper, Algorithm 1."""
    for t, later in pairwise(np.linspace(0, 1 - TRUNCATION, steps + 1)):
        yield {"t": t, "a": 1, "b": (later - t) / _sigma(t)}
    if closing:
        yield _closing_row(1 - TRUNCATION)


def _diffusion(variance: Callable[[float, float], float], steps: int, closing: bool) -> Iterator[Row]:
    # The smallest truncation at which no step more than doubles t, as the Deep Bootstrap requires.
    truncation = max(1 / (steps + 2), TRUNCATION)
    for t, later in pairwise(np.linspace(truncation, 1 - truncation, steps + 1)):
        h = later - t
        yield {"t": t, "a": 1 - h / t, "b": 2 * h / _sigma(t), "s": math.sqrt(variance(t, later))}
    if closing:
        yield _closing_row(1 - truncation)


def _multistep(grading: float, steps: int, closing: bool) -> Iterator[Row]:
    """Two-step Adams-Bashforth in the angle. It ends at t = 1, so there is nothing to close.

    A `grading` above 1 shortens the last steps, where separate modes and sharp edges take shape.
    """
    angles = math.pi / 2 * (1 - np.linspace(1, 0, steps + 1) ** grading)
    lengths = np.diff(angles)
    yield {"t": 0, "a": 1, "b": lengths[0], "q": 1}
    for angle, (before, h) in zip(angles[1:-1], pairwise(lengths), strict=True):
        lean = h * h / (2 * before)
        yield {"t": math.sin(angle), "a": 1, "b": h + lean, "c": -lean, "q": 1}


def _midpoint_rows(angles: np.ndarray) -> Iterator[Row]:
    for angle, later in pairwise(angles):
        h = later - angle
        yield {"t": math.sin(angle), "a": 1, "b": h / 2, "p": 1}
        yield {"t": math.sin(angle + h / 2), "b": h, "c": 1}


def _midpoint(steps: int, closing: bool) -> Iterator[Row]:
    return _midpoint_rows(np.linspace(0, math.pi / 2, steps + 1))


SOLVERS: dict[str, Callable[[int, bool], Iterator[Row]]] = {
    "multistep": partial(_multistep, 1.0),
    "graded": partial(_multistep, 1.5),
    "midpoint": _midpoint,
    "euler": _euler,
    # Deep Bootstrap, Algorithm 1.
    "exponential": partial(_diffusion, lambda t, later: 2 * math.log(later / t)),
    # The Föllmer paper's SDE.
    "euler-maruyama": partial(_diffusion, lambda t, later: 2 * (later - t) / t),
}


def solver_table(
    solver: str, steps: int, closing: bool = True, time_range: tuple[float, float] = (0.0, 1.0)
) -> np.ndarray:
    """(evaluations, TABLE_COLUMNS) in float64. Without `closing`, the papers' solvers run as printed.

    The time that the network reads is held within `time_range`, where it was trained.
    """
    one_of("solver", solver, SOLVERS)
    return _as_table(list(SOLVERS[solver](whole_number("steps", steps, 1, MAX_STEPS), closing)), time_range)


def second_order_solvers(evaluations: int) -> list[tuple[str, int]]:
    """The names and steps of those that take exactly this many."""
    return [("multistep", evaluations), ("graded", evaluations), ("midpoint", evaluations // 2)][
        : 3 - evaluations % 2
    ]


def midpoint_table(angles: np.ndarray, time_range: tuple[float, float]) -> np.ndarray:
    """A midpoint step between each two of these angles, which may fall."""
    return _as_table(list(_midpoint_rows(angles)), time_range)


def jump_table(angles: np.ndarray) -> np.ndarray:
    """For a flow map, which reads an angle and gives the mean of `u` from there to the next."""
    rows = [{"t": math.sin(angle), "a": 1, "b": later - angle} for angle, later in pairwise(angles)]
    return _as_table(rows, (0.0, 1.0))


def generator_table() -> np.ndarray:
    """A distilled generator's single evaluation: the response is the noise plus the network's output."""
    return _as_table([{"t": 0, "a": 1, "b": 1}], (0.0, 1.0))


def denoising_table(t: float) -> np.ndarray:
    """A single evaluation that reads the noise as the state at `t`, and gives the denoised response."""
    return _as_table([{"t": t, "a": t, "b": _sigma(t)}], (0.0, 1.0))


def _as_table(rows: list[Row], time_range: tuple[float, float]) -> np.ndarray:
    table = np.array([[row.get(name, 0) for name in TABLE_COLUMNS] for row in rows], np.float64)
    table[:, 0] = table[:, 0].clip(*time_range)
    table[:, 1] = np.sqrt(1 - table[:, 0] ** 2)
    return table
