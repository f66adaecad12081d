"""What the user may choose about a fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from follmer.engine.limits import layer_widths, whole_number
from follmer.engine.options import Options
from follmer.engine.path import time_law
from follmer.errors import FollmerError

Limits = tuple[float | None, float | None]


@dataclass(frozen=True)
class Settings:
    hidden: tuple[int, ...] | None = None  # the field's layers; `None` lets held-out rows choose
    objective: str = "angle"
    location_scale: bool = True
    # "auto" learns them. (lower, upper) sets them for every target, and a mapping for the targets it names.
    # A `None`, in the pair or for all of it, lifts a bound.
    bounds: str | Limits | Mapping[Any, Limits | None] | None = "auto"
    discrete: bool = True  # keep whole numbers whole, and keep point masses
    learning_rate: float = 3e-3
    max_steps: int | None = None  # for each network; `None` sets it from the table's size
    backend: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.hidden is not None:
            object.__setattr__(self, "hidden", layer_widths("hidden", self.hidden))
        time_law(self.objective)
        Options(backend=self.backend, threads=self.threads)
        if not isinstance(self.learning_rate, Real) or not 0 < float(self.learning_rate) < math.inf:
            raise FollmerError(f"learning_rate must be a positive number, not {self.learning_rate!r}")
        if self.max_steps is not None:
            whole_number("max_steps", self.max_steps, 1, 2**31 - 1)
