"""Compiling the kernels for a GPU that need not be here, in a process where Triton is not interpreting.

Each case takes a `Device` and makes its launches as the product would. `resources` compiles them instead.
"""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch

from follmer.kernels.gpu.device import Device, Launch
from follmer.kernels.gpu.discovery import SHARED_LIMITS
from follmer.kernels.law_spec import Counters
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import random_batch, random_flow, random_network, random_problem
from tests.kernels.law_cases import SUPPORTS, random_laws


@dataclass(frozen=True)
class Resources:
    kernel: str
    hash: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_cores: bool


@dataclass(frozen=True)
class AbsentDriver:
    """As much of a driver as Triton's own launch path needs to specialise and compile a kernel."""

    capability: int

    def get_current_device(self):
        return self.capability  # Triton keeps one target and one cache for each device number

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def leave_the_interpreter():
    os.environ["TRITON_INTERPRET"] = "0"


def resources(capability, case, **shape):
    """What each launch would use. This replaces Triton's driver, so the process can then launch nothing."""
    import triton

    def measure(launch):
        kernel = launch.kernel.warmup(grid=(launch.programs,), **launch.keywords)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
        tensor_cores = ("wgmma.mma_async" if capability == 90 else "mma.sync") in kernel.asm["ptx"]
        found.append(
            Resources(kernel.name, kernel.hash, registers, stack, kernel.metadata.shared, tensor_cores)
        )

    found = []
    triton.runtime.driver.set_active(AbsentDriver(capability))
    with mock.patch.object(Launch, "run", measure):
        case(Device(torch.device("cpu"), SHARED_LIMITS.get(capability, 0), processors=1), **shape)
    return found


def field(card, half_precision=True, given_noise=False, rows=2, draws=3, first_row=0, **shape):
    from follmer.kernels.gpu.batches import GpuSampler
    from follmer.kernels.gpu.fused import FusedFlow
    from follmer.kernels.gpu.layout import Layout

    flow = random_flow(**shape)
    batch = random_batch(flow, rows, draws, first_row=first_row, first_draw=rows)
    if given_noise:
        noise = np.zeros((len(flow.table), 1, rows, draws, flow.targets), np.float32)
        batch = replace(batch, noise=noise[0], step_noise=noise)
    sampler = GpuSampler("", card, flow.targets, FusedFlow(flow, Layout.of(flow.field, half_precision), card))
    sampler.states(sampler.upload(batch))


def update(card, targets=3):
    from follmer.kernels.gpu import update

    state = update.Trajectories.zeros(4, targets, card.device)
    update.start(state).run()
    update.step(state, state.z.half(), torch.zeros(1, 8), 0, noisy=True).run()


def ensemble(card, features=40, sizes=(64, 64, 64, 64, 2), folds=8, rows=3):
    from follmer.kernels.gpu.laws.ensemble import FusedEnsemble

    network, ramps = random_network(folds, [features, *sizes]), random_problem(Loss.CRPS)[0].ramps
    assert FusedEnsemble.fits(network, card)
    FusedEnsemble(network, folds, ramps, card)(torch.zeros(rows, features), torch.zeros(1, rows, sizes[-1]))


def laws(card, support="zeros", rows=5, draws=1000, first=0):
    from follmer.kernels.gpu.laws.device_laws import rising_knots
    from follmer.kernels.gpu.laws.extrapolation import Ranges
    from follmer.kernels.gpu.laws.rows import TargetOutputs
    from tests.kernels.gpu.law_cases import laws_on, scores_on

    own, outputs = laws_on(card, random_laws(SUPPORTS[support], 1, rows)), torch.zeros(1, rows, 3)
    terms = Ranges(torch.zeros(3, 40), own.rules[None], own.rules[None], first)(torch.zeros(rows, 40))[1]
    TargetOutputs(own.rules, (0, 1), range(2, 2 + own.masses)).describe(outputs, terms[0], outputs[0, :, 0])
    rising_knots(torch.zeros(rows, 33), 4.0)
    own.residuals.of_target(torch.zeros(1, rows, draws, 2), first % 2)
    own.draw(scores_on(card, Counters(np.zeros(1, np.uint64), first, first)), torch.zeros(1, rows, draws))


def totals(card, rows=5, draws=1000, first=0):
    from follmer.kernels.gpu.laws.totals import DeviceShock, DeviceTerms
    from tests.kernels.gpu.law_cases import laws_on, random_terms, scores_on

    own, terms = (
        laws_on(card, random_laws(SUPPORTS["zeros"], 1, rows)),
        DeviceTerms(random_terms(rows), card.tensor),
    )
    counters = scores_on(card, Counters(np.zeros(1, np.uint64), first, first))
    shock = DeviceShock(
        counters.keys, counters.keys, torch.zeros(1, rows, 4), (True, not first, False, False)
    )
    drawn = torch.zeros(1, rows, draws, 2)[..., first % 2]
    shock.scores(first, drawn)
    terms.sum_draws(drawn.double())
    terms.add(terms.sum_laws(own, counters, shock, draws), torch.zeros(4, 1, 2, draws).double())


def trainer(card, loss=Loss.FIELD, steps=range(1), members=1, judge=False, **shape):
    from follmer.kernels.gpu.training.fused import FusedTrainer

    case = random_problem(loss, members, **{"targets": 1, "hidden": (64, 64)} | shape)
    FusedTrainer(*case, card).plan(np.arange(members), steps, np.ones(members), 0.1)[judge].run()
