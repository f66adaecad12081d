"""The same kernels on other processors. Each needs its own process, since the target is fixed at import."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from follmer.kernels.cpu import law, sampler, stack, trainer
from follmer.kernels.cpu.compiled import target_machine

ROOT = Path(__file__).parents[3]
SCRIPT = """
import sys
import numpy as np
from follmer.kernels.cpu import law, sampler, trainer
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import *
from tests.kernels.law_cases import *

flow = random_flow(2, (40, 24, 9), 3, stochastic=True)
batch = random_batch(flow, 50, 7)
found = {f"draws {r}": draws_of(sampler.CpuSampler(flow, r), flow, batch) for r in (False, True)}
for loss in (Loss.CRPS, Loss.FIELD):
    training = trainer.CpuTrainer(*random_problem(loss, ramps=True))
    found[loss.name] = training.advance(np.arange(2), range(10), np.full(2, 1e-3), 0.5)
for name in ("both ends", "inner masses"):
    laws = random_laws(SUPPORTS[name])
    found[name] = drawn(law.CpuLawSampler(), laws, counters_for(laws, first_draw=3), 600)
np.savez(sys.argv[1], **found)
if len(sys.argv) > 2:
    for kernel in (sampler.KERNEL, law.DRAW):
        open(f"{sys.argv[2]}/{kernel.name}.ll", "w").write(kernel.intermediate_code())
"""
LOWER_LAWS = """
import sys
from follmer.kernels.cpu import law

for kernel in (law.DRAW, law.SCORE, law.AVERAGE, law.NORMAL_CDF, law.RISE):
    open(f"{sys.argv[1]}/{kernel.name}.ll", "w").write(kernel.intermediate_code())
"""
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")


def run_on(folder, name, *more):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ""} if name else {}
    command = [sys.executable, "-c", SCRIPT, folder / f"on-{name}.npz", *more]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | target)
    return np.load(folder / f"on-{name}.npz")


def assembly(file, triple, name):
    module, machine = llvm.parse_assembly(file.read_text()), target_machine(triple, name, "")
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


def outside_calls(code):
    module = llvm.parse_assembly(code)
    outside = [part.name for part in (*module.functions, *module.global_variables) if part.is_declaration]
    return {name for name in outside if not name.startswith("llvm.")}


@on_x86
def test_avx2_gives_the_host_results_and_its_code_compiles_for_arm(tmp_path):
    host, avx2 = run_on(tmp_path, ""), run_on(tmp_path, "haswell", tmp_path)
    for name in host:
        np.testing.assert_allclose(avx2[name], host[name], atol=2e-3 if name == "draws True" else 2e-5)
    for kernel in (sampler.KERNEL, law.DRAW):
        x86 = assembly(file := tmp_path / f"{kernel.name}.ll", X86, "haswell")
        assert "vfmadd231ps" in x86 and "%ymm" in x86 and "%zmm" not in x86
        assert assembly(file, ARM, "neoverse-n1").count("fmla\tv") >= 32


@on_x86
def test_the_law_kernels_compile_for_avx512_and_call_only_the_c_library(tmp_path):
    target = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bw"}
    subprocess.run(
        [sys.executable, "-c", LOWER_LAWS, tmp_path], check=True, cwd=ROOT, env=os.environ | target
    )
    assert set().union(*(outside_calls(file.read_text()) for file in tmp_path.iterdir())) == {"erfc"}
    assert "%zmm" in assembly(tmp_path / f"{law.DRAW.name}.ll", X86, "skylake-avx512")


@pytest.mark.parametrize(
    "kernel", [sampler.KERNEL, stack.PREPARE, stack.EVALUATE, trainer.KERNEL], ids=lambda k: k.name
)
def test_kernels_call_nothing_of_numba(kernel):
    """Cached machine code runs without numba, so such a call would crash the process."""
    assert not outside_calls(kernel.intermediate_code())
