"""Compile the kernels for a card that need not be here, and report what they would use on it.

`python -m bench speed gpu_resources` prints the table in docs/gpu.md. TRITON_INTERPRET must be unset.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from follmer.kernels.gpu.batches import GpuSampler
from follmer.kernels.gpu.device import Device, Launch
from follmer.kernels.gpu.discovery import SHARED_LIMITS
from follmer.kernels.gpu.fused import FusedFlow
from follmer.kernels.gpu.layout import Layout
from follmer.kernels.sampling_spec import TABLE_COLUMNS, TIME_INPUTS, Batch, Flow, Network, Transform

TENSOR_CORE = re.compile(r"\bHG?MMA\b")


@dataclass(frozen=True)
class Resources:
    registers: int
    spill_bytes: int
    shared_bytes: int
    step_loop: tuple[str, ...]  # the machine instructions of the loop that holds most tensor-core work


@dataclass(frozen=True)
class AbsentDriver:
    """As much of a driver as Triton's own launch path needs to specialise and compile a kernel."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps one target and one cache for each device number

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def compile_launch(launch: Launch, capability: int) -> Any:
    """The compiled kernel. This replaces Triton's driver, so the process can launch nothing afterwards."""
    triton.runtime.driver.set_active(AbsentDriver(capability))
    return launch.kernel.warmup(grid=(launch.programs,), **launch.keywords)


def fused_launch(flow: Flow, batch: Batch, half_precision: bool, moments: bool, capability: int) -> Launch:
    card = Device(torch.device("cpu"), SHARED_LIMITS[capability], processors=1)
    fused = FusedFlow(flow, Layout.of(flow.field, half_precision), card)
    sampler = GpuSampler("offline", card, fused)
    uploaded = sampler.upload(batch)
    return fused.plan(uploaded, sampler.allocate(uploaded, moments), moments)


def measure(kernel: Any) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tools = triton.knobs.nvidia
        usage = _output(tools.cuobjdump.path, "-res-usage", cubin.name)
        listing = _output(tools.nvdisasm.path, "-c", cubin.name)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return Resources(registers, stack, kernel.metadata.shared, _step_loop(listing))


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _step_loop(listing: str) -> tuple[str, ...]:
    """The shortest loop round the last tensor-core instruction, or nothing if there is none."""
    code: list[str] = []
    labels, loops, last = {}, [], -1
    for label, instruction in re.findall(r"^(\.L\w+):|\*/\s+(.*?) ?;", listing, re.MULTILINE):
        if label:
            labels[label] = len(code)
            continue
        last = len(code) if TENSOR_CORE.search(instruction) else last
        code.append(instruction)
        if (jump := re.search(r"BRA.*\((\.L\w+)\)", instruction)) and jump[1] in labels:
            loops.append(range(labels[jump[1]], len(code)))
    return tuple(code[i] for i in min((loop for loop in loops if last in loop), key=len, default=()))


def blank_case(hidden: tuple[int, ...], targets: int, features: int, stochastic: bool) -> tuple[Flow, Batch]:
    """Zeros of the right shapes, which is all that compiling needs."""
    sizes = [targets + TIME_INPUTS + features, *hidden, targets]
    weights = tuple(np.zeros((1, *shape), np.float32) for shape in pairwise(sizes))
    field = Network(weights, tuple(weight[:, 0] for weight in weights))
    flow = Flow(field, np.full((1, len(TABLE_COLUMNS)), float(stochastic)), Transform.identity(targets))
    units = np.zeros((1, 1, targets))
    return flow, Batch(np.zeros((1, 1, features), np.float32), units, units, 1, np.zeros(1, np.uint64))


def describe(
    hidden: tuple[int, ...],
    variant: str = "",
    capability: int = 90,
    targets: int = 1,
    features: int = 10,
) -> str:
    flow, batch = blank_case(hidden, targets, features, stochastic=variant == "stochastic")
    launch = fused_launch(flow, batch, variant != "float32", variant == "moments", capability)
    used = measure(compile_launch(launch, capability))
    products = sum(bool(TENSOR_CORE.search(instruction)) for instruction in used.step_loop)
    case = (f"sm_{capability}", ", ".join(map(str, hidden)), targets, features, variant)
    cells = (
        *case,
        used.registers,
        used.spill_bytes,
        round(used.shared_bytes / 1024),
        f"{len(used.step_loop)} ({products})",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    print(f"Triton {triton.__version__}\n")
    print(
        "| chip | hidden | targets | features | variant | registers | spill bytes | shared KiB | step loop |"
    )
    print("| --- " * 9 + "|")
    for variant in ("", "moments", "stochastic", "float32"):
        print(describe((64, 64), variant))
    for hidden in ((64, 64, 64), (96, 40), (128, 128, 128), (256, 256)):
        print(describe(hidden))
    for targets, features in ((1, 300), (3, 10), (17, 10), (65, 10)):
        print(describe((64, 64), targets=targets, features=features))
    for capability in (80, 89):
        print(describe((64, 64), capability=capability))


if __name__ == "__main__":
    main()
