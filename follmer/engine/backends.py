"""Choosing a back end, and keeping each model's weights laid out for it."""

import os
import warnings
from typing import Any
from weakref import WeakKeyDictionary

from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.errors import FollmerError, FollmerWarning
from follmer.kernels.cpu.chip import HAS_BF16_DOT
from follmer.kernels.cpu.interpolation import InterpolatingSampler, nodes_for
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.sampling_spec import BackendUnavailable, Flow, Sampler, Transform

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


def get_sampler(model: Model, options: Options, latent: bool = False, draws: int = 0) -> tuple[Flow, Sampler]:
    """The model's flow and its sampler. With `latent`, no point mass, rounding or bound is applied.

    `draws` is the count for each row, where the sampler makes their noise. With many it may interpolate.
    """
    kept, key = _samplers.setdefault(model, {}), (options, latent, nodes_for(draws))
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
    flow, plain = get_sampler(model, options, latent)
    suits = options.precision == "auto" and flow.targets == 1 and not flow.stochastic
    if suits and isinstance(plain, CpuSampler):
        return flow, InterpolatingSampler(flow, plain, nodes)
    return flow, plain


_samplers: "WeakKeyDictionary[Model, dict[tuple[Any, ...], tuple[Flow, Sampler]]]" = WeakKeyDictionary()
