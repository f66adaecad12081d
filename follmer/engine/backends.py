"""Choosing a back end, and keeping each model's weights laid out for it."""

import os
import warnings
from typing import Any
from weakref import WeakKeyDictionary

from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.cpu.chip import HAS_BF16_DOT
from follmer.kernels.cpu.law import CpuLawSampler
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.cpu.totals import CpuReducer
from follmer.kernels.law_spec import LawSampler
from follmer.kernels.sampling_spec import BackendUnavailable, Flow, Sampler, Transform
from follmer.kernels.totals_spec import Reducer

_KEPT_SAMPLERS = 8


def has_gpu_driver() -> bool:
    """A cheap first test, which spares a machine without a GPU the import of torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def usable_device(backend: str) -> Any:
    """The card that this back end takes, or None. `auto` warns of one that it cannot use; `triton` fails."""
    if backend != "triton" and not (backend == "auto" and has_gpu_driver()):
        return None
    from follmer.kernels.gpu.discovery import find_device

    try:
        return find_device()
    except BackendUnavailable as reason:
        if backend != "auto":
            raise FollmerError(f"the {backend} back end cannot run: {reason}") from None
        warnings.warn(f"using the CPU, since the GPU cannot be used: {reason}", FollmerWarning, stacklevel=2)
    return None


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def make_sampler(flow: Flow, options: Options, half_precision: bool) -> Sampler:
    if options.backend == "torch":
        from follmer.kernels.reference import ReferenceSampler

        return ReferenceSampler(flow, torch_device())
    if usable_device(options.backend):
        from follmer.kernels.gpu.sampler import gpu_sampler

        return gpu_sampler(flow, half_precision)
    return CpuSampler(flow, half_precision and HAS_BF16_DOT, options.threads)


def get_sampler(model: Model, options: Options) -> tuple[Flow, Sampler]:
    """The model's flow, and a sampler that integrates it to its final states."""
    kept = _samplers.setdefault(model, {})
    found = kept.get(options)
    if found is None:
        flow = Flow(model.field, table_for(model, options), Transform.identity(model.targets))
        half_precision = options.precision == "auto" and model.solver.reduced_precision
        found = flow, make_sampler(flow, options, half_precision)
        if len(kept) >= _KEPT_SAMPLERS:
            kept.clear()
        kept[options] = found
    return found


def get_law_sampler(options: Options) -> LawSampler:
    if options.backend == "torch":
        from follmer.kernels.law_reference import ReferenceLawSampler

        return ReferenceLawSampler(torch_device())
    return CpuLawSampler(options.threads)


def get_reducer(options: Options) -> Reducer:
    return CpuReducer(options.threads)


_samplers: "WeakKeyDictionary[Model, dict[Options, tuple[Flow, Sampler]]]" = WeakKeyDictionary()
