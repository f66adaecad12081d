"""Finding a card, and choosing between the fused kernel and the stepped path."""

import subprocess

import torch

from follmer.kernels.gpu.device import LAUNCHING, Device, GpuSampler
from follmer.kernels.gpu.layout import Layout
from follmer.kernels.sampling_spec import BackendUnavailable, Flow

OLDEST_CAPABILITY = (8, 0)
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
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    if torch.version.cuda is None:
        raise BackendUnavailable(
            "this torch was built without CUDA: with an NVIDIA GPU, install a CUDA build of torch"
        )
    if not torch.cuda.is_available():
        raise BackendUnavailable("there is no CUDA device: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    if torch.cuda.get_device_capability() < OLDEST_CAPABILITY:
        raise BackendUnavailable(
            f"the {torch.cuda.get_device_name()} is too old for Triton, which needs compute capability 8.0: "
            "use the cpu back end"
        )
    index = torch.cuda.current_device()
    try:
        with LAUNCHING:  # the driver's first use builds a C extension, as each kernel's launcher will
            properties = triton.runtime.driver.active.utils.get_device_properties(index)
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        raise BackendUnavailable(
            "Triton could not build its launcher: install a C compiler and Python's headers "
            f"(`apt install gcc python3-dev`), or set CC. It said: {error}"
        ) from error
    return Device(
        torch.device("cuda", index), properties["max_shared_mem"], properties["multiprocessor_count"]
    )


def gpu_sampler(flow: Flow, half_precision: bool) -> GpuSampler:
    """`half_precision` multiplies in float16 and adds in float32. Otherwise all is as exact as float32."""
    card = find_device()
    # These import Triton, which is only now known to be there.
    from follmer.kernels.gpu.fused import FusedFlow
    from follmer.kernels.gpu.stepped import SteppedFlow

    layout, precision = Layout.of(flow.field, half_precision), "float16" if half_precision else "float32"
    fused = layout.fits(card.shared_limit)
    run = FusedFlow(flow, layout, card) if fused else SteppedFlow(flow, half_precision, card)
    if card.cuda:  # callers on other streams must find the weights in place
        torch.cuda.current_stream().synchronize()
    return GpuSampler(f"{card.name} {'fused' if fused else 'stepped'} {precision}", card, run)
