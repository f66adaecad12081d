"""What is timed: a flow and a batch, the ways of sampling them, and the check that comes before the clock."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from follmer.engine.solvers import solver_table
from follmer.kernels.reference import ReferenceSampler
from follmer.kernels.sampling_spec import Batch, Flow
from tests.kernels.cases import random_batch, random_flow

FEATURES = 13
_CHECKED_ROWS = 8  # at each end of the batch, and in its middle
# In standard deviations of the draws: float32's largest error, and the mean error of 16-bit products.
_FLOAT32_ERROR, _REDUCED_ERROR = 1e-4, 0.01


@dataclass(frozen=True)
class Case:
    hidden: tuple[int, ...]
    rows: int
    draws: int
    evaluations: int = 16
    solver: str = "euler"
    replicates: int = 1
    threads: int = 1

    def facts(self) -> dict[str, Any]:
        """`flops` is what the products need: the condition once a row, and no time, bias or noise."""
        row_steps = self.replicates * self.rows * self.draws * self.evaluations
        step = sum(inputs * outputs for inputs, outputs in pairwise((1, *self.hidden, 1)))
        flops = 2 * (row_steps * step + self.replicates * self.rows * FEATURES * self.hidden[0])
        field = f"{self.hidden[0]}×{len(self.hidden)}"
        return asdict(self) | {"hidden": field, "row_steps": row_steps, "flops": flops}

    def build(self) -> tuple[Flow, Batch]:
        """Each replicate has its own weights and conditions."""
        table = solver_table(self.solver, self.evaluations, closing=False)
        flow = replace(random_flow(self.replicates, self.hidden, features=FEATURES), table=table)
        return flow, random_batch(flow, self.rows, self.draws)


@dataclass(frozen=True, eq=False)
class Contender:
    """`run` makes its noise and fills `out`. It returns only when the device has finished."""

    run: Callable[[], None]
    out: torch.Tensor  # (replicates, rows, draws, 1), float32
    half_precision: bool  # it multiplies in 16 bits
    noise: torch.Tensor | None = None  # as `out`: what the last run drew, unless that is the Philox stream
    settings: dict[str, Any] = field(default_factory=dict)


def rows_of(batch: Batch, rows: slice) -> Batch:
    """Some rows of a batch, with the noise that they had in it."""
    return replace(batch, conditions=batch.conditions[:, rows], first_row=batch.first_row + rows.start)


def check(contender: Contender, flow: Flow, batch: Batch) -> float:
    """Run once, and compare with the float32 reference on the same noise. Returns the mean error."""
    contender.out.fill_(torch.nan)
    contender.run()
    assert contender.out.isfinite().all()
    reference, errors = ReferenceSampler(flow), []
    for start in {0, batch.rows // 2, max(0, batch.rows - _CHECKED_ROWS)}:
        rows = slice(start, start + _CHECKED_ROWS)
        part = rows_of(batch, rows)
        if contender.noise is not None:
            part = replace(part, noise=contender.noise[:, rows].cpu().numpy())
        drawn = contender.out[:, rows].cpu().numpy()
        reference.draw(part, wanted := np.empty(drawn.shape))
        errors.append((np.abs(drawn - wanted) / wanted.std()).ravel())
    error = np.concatenate(errors)
    assert error.mean() < _REDUCED_ERROR if contender.half_precision else error.max() < _FLOAT32_ERROR
    return float(error.mean())
