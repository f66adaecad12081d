"""Finding a GPU that Triton can use, or saying what is missing."""

import functools
import subprocess
from types import ModuleType

import torch

from follmer.kernels.gpu.device import Device
from follmer.kernels.graphs import LAUNCHING
from follmer.kernels.sampling_spec import BackendUnavailable

OLDEST_CAPABILITY = (8, 0)
# From Blackwell on, a product's sums lie in tensor memory, which the fused kernels would overfill.
NEWEST_FUSED_CAPABILITY = (9, 0)
# Bytes of shared memory for one program, by compute capability.
SHARED_LIMITS = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# The interpreter takes an H100's path. With one processor, small batches too are bundled into programs.
INTERPRETER = Device(torch.device("cpu"), SHARED_LIMITS[90], processors=1)


def find_device() -> Device:
    """The calling thread's CUDA device, or the interpreter under TRITON_INTERPRET=1."""
    try:
        import triton
    except ImportError as error:
        raise BackendUnavailable("Triton is not installed: run `pip install triton` (Linux only)") from error
    if interpreting():
        return INTERPRETER
    if torch.version.cuda is None:
        raise BackendUnavailable(
            "this torch was built without CUDA: with an NVIDIA GPU, install a CUDA build of torch"
        )
    if not torch.cuda.is_available():
        raise BackendUnavailable("there is no CUDA device: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    try:
        index = torch.cuda.current_device()  # never cached, since this is what fails in a forked process
    except RuntimeError as error:
        raise BackendUnavailable(f"CUDA could not start: {error}") from error
    return _describe(triton, index)


def interpreting() -> bool:
    try:
        import triton
    except ImportError:
        return False
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def _describe(triton: ModuleType, index: int) -> Device:
    capability = torch.cuda.get_device_capability(index)
    if capability < OLDEST_CAPABILITY:
        raise BackendUnavailable(
            f"the {torch.cuda.get_device_name(index)} is too old for Triton, which needs compute capability "
            "8.0: use the cpu back end"
        )
    try:
        with LAUNCHING:  # the driver's first use builds a C extension, as each kernel's launcher will
            properties = triton.runtime.driver.active.utils.get_device_properties(index)
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        raise BackendUnavailable(
            "Triton could not build its launcher: install a C compiler and Python's headers "
            f"(`apt install gcc python3-dev`), or set CC. It said: {error}"
        ) from error
    return Device(
        torch.device("cuda", index),
        properties["max_shared_mem"],
        properties["multiprocessor_count"],
        fused_products=capability <= NEWEST_FUSED_CAPABILITY,
    )
