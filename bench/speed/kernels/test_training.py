"""The fused GPU trainer against single torch fits, and against stacked torch under a CUDA graph."""

import numpy as np
import pytest
import torch

from bench.speed.kernels.suite import SUITE
from bench.speed.training import (
    EMA_RATE,
    NETWORKS,
    RATE,
    held_out_loss,
    make_problem,
    single_fit,
    stacked_fit,
)
from follmer.kernels.gpu.trainer import gpu_trainer
from follmer.kernels.graphs import captured

pytestmark = pytest.mark.skipif(SUITE.backend == "cpu", reason="bench.speed.training measures the CPU")

BATCH, STEPS, CHECKED = 256, SUITE.round_steps, 4
ON_CARD = SUITE.device == "cuda"


def fused(problem, members, start):
    """Each contender gives a round of steps that waits for the card, and a way to read its weights."""
    trainer, everyone = gpu_trainer(problem, members, start), np.arange(len(members))
    assert trainer.path.endswith("fused")

    def result():
        trainer.keep(everyone)
        return trainer.kept()

    return lambda: trainer.advance(everyone, range(STEPS), np.full(len(members), RATE), EMA_RATE), result


def single(problem, members, start):
    step, result = single_fit(problem, members[0], start, SUITE.device)
    return round_of(step), result


def stacked(problem, members, start):
    step, result = stacked_fit(problem, members, start, SUITE.device)
    # The closure also keeps the step's tensors alive, which a graph does not.
    graph = captured(step) if ON_CARD else None
    return round_of(lambda: graph.replay() if graph else step()), result


def round_of(step):
    def run():
        for _ in range(STEPS):
            step()
        if ON_CARD:
            torch.cuda.synchronize()

    return run


CONTENDERS = {"fused": fused, "single fits": single, "stacked torch": stacked}


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize("count", SUITE.stacks)
@pytest.mark.parametrize("network", NETWORKS)
def test_training(measure, network, count, name):
    torch.manual_seed(0)
    # In a loop, every fit costs the same, so one is timed.
    problem, members, start = make_problem(network, BATCH, 1 if name == "single fits" else count)
    run, result = CONTENDERS[name](problem, members, start)
    run()
    few = slice(-CHECKED, None)
    initial, wanted = (held_out_loss(problem, members[few], start.select(few), steps) for steps in (0, STEPS))
    reached = held_out_loss(problem, members[few], result().select(few))
    gain = initial - wanted if ON_CARD else initial / 20  # a dry run is too short to learn anything
    # The fused trainer sees the reference's batches. Torch draws its own, and must learn about as much.
    assert abs(reached - wanted) < (0.02 if name == "fused" else 0.3) * gain
    measure(run, table="training", name=name, network=network, members=count, steps=STEPS * len(members))
