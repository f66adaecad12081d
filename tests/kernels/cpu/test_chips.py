"""The same kernels on other processors. Each needs its own process, since the target is fixed at import."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from follmer.kernels.cpu import sampler, stack, trainer
from follmer.kernels.cpu.compiled import target_machine

ROOT = Path(__file__).parents[3]
SCRIPT = """
import sys
import numpy as np
from follmer.kernels.cpu import sampler, trainer
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import *

flow = random_flow(2, (40, 24, 9), 3, stochastic=True)
batch = random_batch(flow, 50, 7)
found = {f"draws {r}": draws_of(sampler.CpuSampler(flow, r), flow, batch) for r in (False, True)}
for loss in (Loss.CRPS, Loss.FIELD):
    training = trainer.CpuTrainer(*random_lesson(loss, ramps=True))
    found[loss.name] = training.advance(np.arange(2), range(10), np.full(2, 1e-3), 0.5)
np.savez(sys.argv[1], **found)
if len(sys.argv) > 2:
    open(sys.argv[2], "w").write(sampler.KERNEL.intermediate_code())
"""


def run_on(folder, name, *more):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ""} if name else {}
    command = [sys.executable, "-c", SCRIPT, folder / f"on-{name}.npz", *more]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | target)
    return np.load(folder / f"on-{name}.npz")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_avx2_gives_the_host_results_and_its_code_compiles_for_arm(tmp_path):
    host, avx2 = run_on(tmp_path, ""), run_on(tmp_path, "haswell", tmp_path / "kernel.ll")
    for name in host:
        np.testing.assert_allclose(avx2[name], host[name], atol=2e-3 if name == "draws True" else 2e-5)

    def assembly(triple, name):
        module, machine = (
            llvm.parse_assembly((tmp_path / "kernel.ll").read_text()),
            target_machine(triple, name, ""),
        )
        module.triple, module.data_layout = triple, str(machine.target_data)
        return machine.emit_assembly(module)

    x86 = assembly("x86_64-unknown-linux-gnu", "haswell")
    assert "vfmadd231ps" in x86 and "%ymm" in x86 and "%zmm" not in x86
    assert assembly("aarch64-unknown-linux-gnu", "neoverse-n1").count("fmla\tv") >= 32


@pytest.mark.parametrize(
    "kernel", [sampler.KERNEL, stack.PREPARE, stack.EVALUATE, trainer.KERNEL], ids=lambda k: k.name
)
def test_kernels_call_nothing_of_numba(kernel):
    """Cached machine code runs without numba, so such a call would crash the process."""
    module = llvm.parse_assembly(kernel.intermediate_code())
    outside = [part.name for part in (*module.functions, *module.global_variables) if part.is_declaration]
    assert [name for name in outside if not name.startswith("llvm.")] == []
