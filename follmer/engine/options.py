"""How the caller wants a model run, and the solver table that follows from it."""

from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from follmer.engine.limits import MAX_THREADS, one_of, whole_number
from follmer.engine.model import AnyModel, Model
from follmer.engine.solvers import solver_table
from follmer.errors import FollmerError

BACKENDS = ("auto", "triton", "cpu", "torch")
PRECISIONS = ("auto", "float32")
PAPER_STEPS = 100  # the first-order solvers' default


@dataclass(frozen=True)
class Options:
    """How to run a model. `None` takes the model's own solver or steps, and every core."""

    solver: str | None = None
    steps: int | None = None
    closing_step: bool = True
    backend: str = "auto"
    precision: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        one_of("backend", self.backend, BACKENDS)
        one_of("precision", self.precision, PRECISIONS)
        if self.threads is not None:
            whole_number("threads", self.threads, 1, MAX_THREADS)


class RunOptions(TypedDict, total=False):
    """Keywords that every method takes. `None`, like leaving one out, takes the model's own."""

    solver: str | None
    steps: int | None
    closing_step: bool
    backend: str | None
    precision: str | None
    threads: int | None


def chosen_options(defaults: Options, run_options: RunOptions) -> Options:
    if unknown := run_options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    chosen: dict[str, Any] = {name: value for name, value in run_options.items() if value is not None}
    return Options(**vars(defaults) | chosen) if chosen else defaults


def asks_for_flow(options: Options) -> bool:
    """Whether the caller chose a solver or a precision, so that no network may stand in for the flow."""
    own_solver = options.solver is None and options.steps is None and options.closing_step
    return options.precision != "auto" or not own_solver


def drawing_model(model: Model, options: Options) -> Model:
    """The model whose field and solver make the draws: its `few_step` form, unless the flow is asked for."""
    return model if model.flow_map is None or asks_for_flow(options) else model.few_step


def table_for(model: AnyModel, options: Options) -> np.ndarray:
    default = model.solver
    if options.solver is None and options.steps is None and options.closing_step:
        return default.table
    if default.name == "generator":
        raise FollmerError("a distilled generator takes one step, so it has no solver or steps to choose")
    name, steps = options.solver or default.name, options.steps
    if steps is None:
        # Another second-order solver gets twice the evaluations, since its error was not measured.
        unmeasured = dict.fromkeys(("multistep", "graded"), 2 * len(default.table)) | {
            "midpoint": len(default.table)
        }
        steps = default.steps if name == default.name else unmeasured.get(name, PAPER_STEPS)
    return solver_table(name, steps, options.closing_step, model.time_range)
