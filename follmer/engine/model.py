"""A fitted model: plain data, the same in memory and in its file."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from follmer.engine.location import LocationScale
from follmer.engine.response import Response
from follmer.kernels.contract import Network
from follmer.tables.encoder import Encoder

KINDS = ("flow", "generator", "bootstrap")


@dataclass(frozen=True, eq=False)
class Solver:
    """The model's default way of sampling, chosen against a fine solve."""

    name: str  # one of `solvers.SOLVERS`, or "generator"
    steps: int
    table: np.ndarray  # (evaluations, TABLE_COLUMNS), float64
    reduced_precision: bool  # 16-bit products also stay within the error allowed
    error: float  # the mean error at the lowest precision allowed, in conditional standard deviations


@dataclass(frozen=True, eq=False)
class Model:
    kind: str  # in a "bootstrap", replicate 0 is the fit to the real data; the others have one replicate
    encoder: Encoder
    response: Response
    location_scale: LocationScale | None  # None for the papers' plain field
    field: Network  # one member a replicate
    objective: str
    time_range: tuple[float, float]  # the t that the field was trained on
    solver: Solver
    # JSON values that describe the fit. They are shown to the user, and no result depends on them.
    record: dict[str, Any]
    conformal_scores: np.ndarray | None = None  # (rows, targets), float64, from calibration on held-out rows

    @property
    def replicates(self) -> int:
        return self.field.members

    @property
    def targets(self) -> int:
        return self.field.outputs
