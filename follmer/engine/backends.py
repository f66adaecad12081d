"""Each back end's samplers, kept for each model. Here `auto` is the CPU; see `placement.py`."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from follmer.engine.model import Model
from follmer.engine.options import Options, drawing_model, table_for
from follmer.engine.selfcheck import CheckedSampler, GpuFailure, gpu_failures
from follmer.errors import FollmerWarning
from follmer.kernels.cpu.chip import HAS_BF16_DOT
from follmer.kernels.cpu.law import CpuLawSampler
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.cpu.totals import CpuReducer
from follmer.kernels.law_spec import LawSampler
from follmer.kernels.sampling_spec import Flow, Sampler
from follmer.kernels.totals_spec import Reducer

if TYPE_CHECKING:
    from follmer.kernels.gpu.batches import GpuSampler
    from follmer.kernels.gpu.device import Device

Result = TypeVar("Result")

_KEPT_SAMPLERS = 8


def has_gpu_driver() -> bool:
    """A cheap first test, which spares a machine without a GPU the import of torch."""
    return _driver_is_loaded() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


@functools.cache
def _driver_is_loaded() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def required_device() -> "Device":
    with gpu_failures():
        from follmer.kernels.gpu.discovery import find_device

        return find_device()


def usable_device(backend: str) -> "Device | None":
    """The GPU that this back end takes, or None. `auto` warns of one that it cannot use; `triton` fails."""
    wanted = backend == "triton" or (backend == "auto" and has_gpu_driver())
    return or_on_cpu(backend, lambda name: None if name == "cpu" else required_device()) if wanted else None


def or_on_cpu(backend: str, job: Callable[[str], Result]) -> Result:
    """`job(backend)`. If that is `auto` and the GPU fails, a warning and then `job("cpu")`."""
    try:
        return job(backend)
    except GpuFailure as failure:
        if backend != "auto":
            raise
        warn_of_cpu(failure)
    return job("cpu")


def warn_of_cpu(failure: GpuFailure) -> None:
    warnings.warn(
        f"using the CPU, since the GPU cannot be used: {failure.args[0]}", FollmerWarning, stacklevel=3
    )


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def make_sampler(flow: Flow, options: Options, half_precision: bool) -> Sampler:
    if options.backend == "torch":
        from follmer.kernels.reference import ReferenceSampler

        return ReferenceSampler(flow, torch_device())
    if options.backend == "triton":
        return CheckedSampler(flow, half_precision)
    return CpuSampler(flow, half_precision and HAS_BF16_DOT, options.threads)


def get_sampler(model: Model, options: Options) -> tuple[Flow, Sampler]:
    """The model's flow, and a sampler that integrates it to its final states."""
    kept = _samplers.setdefault(model, {})
    # Finding the device also fails in a forked child, which must not use its parent's samplers.
    key = (options, required_device() if options.backend == "triton" else None)
    found = kept.get(key)
    if found is None:
        model = drawing_model(model, options)
        flow = Flow(model.field, table_for(model, options))
        half_precision = options.precision == "auto" and model.solver.reduced_precision
        found = flow, make_sampler(flow, options, half_precision)
        if len(kept) >= _KEPT_SAMPLERS:
            kept.clear()
        kept[key] = found
    return found


def get_gpu_sampler(model: Model, options: Options) -> "GpuSampler":
    """Unchecked, for a caller that checks its whole result."""
    sampler = get_sampler(model, options)[1]
    assert isinstance(sampler, CheckedSampler)
    return sampler.gpu


def get_law_sampler(options: Options) -> LawSampler:
    if options.backend == "torch":
        from follmer.kernels.law_reference import ReferenceLawSampler

        return ReferenceLawSampler(torch_device())
    return CpuLawSampler(options.threads)


def get_reducer(options: Options) -> Reducer:
    return CpuReducer(options.threads)


_samplers: "WeakKeyDictionary[Model, dict[Hashable, tuple[Flow, Sampler]]]" = WeakKeyDictionary()
