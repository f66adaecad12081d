"""What the compile tests run in their worker process, where Triton is not interpreting."""

import os
from dataclasses import replace

import numpy as np
import torch

from follmer.kernels.training_spec import Loss
from tests.kernels.cases import random_batch, random_flow, random_problem


def leave_the_interpreter():
    os.environ["TRITON_INTERPRET"] = "0"


def fused_resources(capability, half_precision=True, moments=False, given_noise=False, **shape):
    from bench.speed.gpu_resources import compile_launch, fused_launch, measure

    flow = random_flow(**shape)
    slots = np.ones((flow.targets, 2))
    flow = replace(flow, transform=replace(flow.transform, atoms=slots, gaps=slots))
    batch = random_batch(flow, 2, 3)
    if given_noise:
        noise = np.zeros((len(flow.table), 1, 2, 3, flow.targets), np.float32)
        batch = replace(batch, noise=noise[0], step_noise=noise)
    return measure(compile_launch(fused_launch(flow, batch, half_precision, moments, capability), capability))


def kernels_for_many_sizes():
    from bench.speed.gpu_resources import compile_launch, fused_launch

    kernels = set()
    for replicates, steps, rows, draws, first in [(1, 1, 1, 1, 0), (3, 16, 16, 64, 1), (2, 5, 999, 7, 2**40)]:
        flow = random_flow(replicates, steps=steps)
        batch = random_batch(
            flow, rows, draws, shared=rows == 16, seed=rows, first_row=first, first_draw=rows
        )
        kernels.add(compile_launch(fused_launch(flow, batch, True, False, 90), 90).hash)
    return kernels


def update_resources(capability, targets):
    from bench.speed.gpu_resources import compile_launch, measure
    from follmer.kernels.gpu import update

    state, table = update.Trajectories.zeros(4, targets, torch.device("cpu")), torch.zeros(1, 8)
    wide = state.z.double()
    launches = [
        update.start(state),
        update.start(state, state.z),
        update.step(state, state.z.half(), table, 0, noisy=True),
        update.step(state, state.z, table, 0, noisy=False),
        update.step(state, wide, table, 0, noisy=True, noise=state.z),
        update.finish(wide, state.z, wide, wide, torch.zeros(5, targets).double(), np.inf),
    ]
    return [measure(compile_launch(launch, capability)) for launch in launches]


def trainer_resources(capability, *shape):
    from bench.speed.gpu_resources import compile_launch, measure
    from bench.speed.gpu_training_resources import blank_launches

    return [measure(compile_launch(launch, capability)) for launch in blank_launches(*shape)]


def trainer_kernels_for_many_sizes():
    from bench.speed.gpu_resources import compile_launch
    from follmer.kernels.gpu.discovery import INTERPRETER
    from follmer.kernels.gpu.training.fused import FusedTrainer

    kernels = set()
    for members, features, batch, rows, steps in [(1, 1, 64, 160, range(1)), (3, 0, 512, 301, range(1, 17))]:
        case = random_problem(Loss.FIELD, members, (48, 56), 1, features, rows=rows, batch=batch)
        launches = FusedTrainer(*case, INTERPRETER).plan(np.arange(members), steps, np.ones(members), 1)
        kernels.add(compile_launch(launches[0], 90).hash)
    return kernels
