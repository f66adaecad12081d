"""Choosing a back end, and keeping each model's weights laid out for it."""

import os
import warnings
from dataclasses import dataclass
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

import numpy as np

from follmer.engine.limits import MAX_THREADS, whole_number
from follmer.engine.model import AnyModel, Model
from follmer.engine.solvers import solver_table
from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.contract import BackendUnavailable, Flow, Sampler, Transform
from follmer.kernels.cpu.chip import HAS_BF16_DOT
from follmer.kernels.cpu.interpolation import InterpolatingSampler, nodes_for
from follmer.kernels.cpu.sampler import CpuSampler

BACKENDS = ("auto", "triton", "cpu", "torch")
PRECISIONS = ("auto", "float32")
PAPER_STEPS = 100  # the first-order solvers' default
_KEPT_SAMPLERS = 8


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
        for name, choices in (("backend", BACKENDS), ("precision", PRECISIONS)):
            if getattr(self, name) not in choices:
                raise FollmerError(
                    f"unknown {name} {getattr(self, name)!r}; choose from {', '.join(choices)}"
                )
        if self.threads is not None:
            whole_number("threads", self.threads, 1, MAX_THREADS)


class Running(TypedDict, total=False):
    """Keywords that every method takes. `None`, like leaving one out, takes the model's own."""

    solver: str | None
    steps: int | None
    closing_step: bool
    backend: str | None
    precision: str | None
    threads: int | None


def chosen_options(defaults: Options, running: Running) -> Options:
    if unknown := running.keys() - Running.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    chosen: dict[str, Any] = {name: value for name, value in running.items() if value is not None}
    return Options(**vars(defaults) | chosen) if chosen else defaults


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


def has_gpu_driver() -> bool:
    """A cheap first test, which spares a machine without a GPU the import of torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def wants_gpu(backend: str) -> bool:
    return backend == "triton" or (backend == "auto" and has_gpu_driver())


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def make_sampler(flow: Flow, options: Options, reduced: bool) -> Sampler:
    if options.backend == "torch":
        from follmer.kernels.reference import ReferenceSampler

        return ReferenceSampler(flow, torch_device())
    if wants_gpu(options.backend):
        from follmer.kernels.gpu.sampler import gpu_sampler

        try:
            return gpu_sampler(flow, reduced)
        except BackendUnavailable as error:
            fall_back(options.backend, error)
    return CpuSampler(flow, reduced and HAS_BF16_DOT, options.threads)


def fall_back(backend: str, reason: BackendUnavailable) -> None:
    """Let `auto` go on with the CPU, saying why. A back end asked for by name fails instead."""
    if backend != "auto":
        raise FollmerError(f"the {backend} back end cannot run: {reason}") from None
    warnings.warn(f"using the CPU, since the GPU cannot be used: {reason}", FollmerWarning, stacklevel=2)


def prepared(model: Model, options: Options, latent: bool = False, draws: int = 0) -> tuple[Flow, Sampler]:
    """The model's flow and its sampler. With `latent`, no point mass, rounding or bound is applied.

    `draws` is the count for each row, where the sampler makes their noise. With many it may interpolate.
    """
    kept, key = _prepared.setdefault(model, {}), (options, latent, nodes_for(draws))
    found = kept.get(key)
    if found is None:
        found = _interpolating(model, options, latent, key[2]) if key[2] else _plain(model, options, latent)
        if len(kept) >= _KEPT_SAMPLERS:
            kept.clear()
        kept[key] = found
    return found


def _plain(model: Model, options: Options, latent: bool) -> tuple[Flow, Sampler]:
    transform = model.response.transform
    if latent:
        transform = Transform.identity(model.targets, transform.tail)
    flow = Flow(model.field, table_for(model, options), transform)
    return flow, make_sampler(flow, options, options.precision == "auto" and model.solver.reduced_precision)


def _interpolating(model: Model, options: Options, latent: bool, nodes: int) -> tuple[Flow, Sampler]:
    flow, plain = prepared(model, options, latent)
    suits = options.precision == "auto" and flow.targets == 1 and not flow.stochastic
    return flow, InterpolatingSampler(flow, plain, nodes) if suits and isinstance(
        plain, CpuSampler
    ) else plain


_prepared: "WeakKeyDictionary[Model, dict[tuple[Any, ...], tuple[Flow, Sampler]]]" = WeakKeyDictionary()
