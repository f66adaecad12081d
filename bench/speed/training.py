"""The fused CPU trainer against single torch fits and stacked torch.

Each step of each does the same work: gather a batch, jitter it, draw its noise, forward, loss, backward,
AdamW and the running average of the weights.
"""

import itertools
import math
import timeit
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from bench.common.problems import simulate
from bench.common.report import Record, Row, judged, markdown, publish
from bench.speed.kernels.peers import linear
from bench.speed.kernels.workload import FEATURES
from follmer.kernels.cpu.trainer import CpuTrainer
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.reference import forward
from follmer.kernels.reference_trainer import ReferenceTrainer, gaussian_crps
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import BETA_1, BETA_2, EPSILON, Loss, Member, TrainingProblem
from follmer.train.loop import fresh_network

NETWORKS = {"field": (Loss.FIELD, (64, 64)), "location-scale": (Loss.CRPS, (64, 64, 64))}
# Batch, members and threads.
SHAPES = [*itertools.product((128, 256), (8, 32), (1,)), (256, 32, 2)]
ROWS, HELD_ROWS, STEPS, ROUNDS = 5000, 256, 40, 3
RATE, EMA_RATE = 3e-3, 0.1

Forward = Callable[[torch.Tensor], torch.Tensor]
TorchFit = tuple[Callable[[], None], Callable[[], Network]]  # take a step; read the averaged weights
Fit = Callable[[TrainingProblem, list[Member], Network, int], Network]  # the last argument is the threads


def fused(problem: TrainingProblem, members: list[Member], start: Network, threads: int) -> Network:
    """Unlike its peers it also pays for the held-out loss, which it cannot skip."""
    trainer, everyone = CpuTrainer(problem, members, start, threads), np.arange(len(members))
    trainer.advance(everyone, range(STEPS), np.full(len(members), RATE), EMA_RATE)
    trainer.keep(everyone)
    return trainer.kept()


def single_fits(problem: TrainingProblem, members: list[Member], start: Network, threads: int) -> Network:
    torch.set_num_threads(threads)
    fits = (single_fit(problem, member, start.select(slice(n, n + 1))) for n, member in enumerate(members))
    return Network.join([_finish(fit) for fit in fits])


def stacked(problem: TrainingProblem, members: list[Member], start: Network, threads: int) -> Network:
    torch.set_num_threads(threads)
    return _finish(stacked_fit(problem, members, start))


def _finish(fit: TorchFit) -> Network:
    step, result = fit
    for _ in range(STEPS):
        step()
    return result()


def single_fit(problem: TrainingProblem, member: Member, start: Network, device: str = "cpu") -> TorchFit:
    layers = [linear(w[0], b[0]) for w, b in zip(start.weights, start.biases, strict=True)]
    network = nn.Sequential(*[part for layer in layers for part in (layer, _activation(problem))][:-1])
    step, averaged = _torch_step(
        problem, network, list(network.to(device).parameters()), member.train_rows, ()
    )
    return step, lambda: Network(
        _arrays(w.T[None] for w in averaged[::2]), _arrays(b[None] for b in averaged[1::2])
    )


def stacked_fit(
    problem: TrainingProblem, members: list[Member], start: Network, device: str = "cpu"
) -> TorchFit:
    weights, biases = (
        [nn.Parameter(torch.tensor(p, device=device)) for p in parts]
        for parts in (start.weights, start.biases)
    )
    network = partial(forward, weights, biases, activation=_activation(problem))
    step, averaged = _torch_step(problem, network, weights + biases, members[0].train_rows, (len(members),))
    return step, lambda: Network(_arrays(averaged[: len(weights)]), _arrays(averaged[len(weights) :]))


def _arrays(tensors: Iterable[torch.Tensor]) -> tuple[np.ndarray, ...]:
    return tuple(tensor.cpu().numpy() for tensor in tensors)


def _activation(problem: TrainingProblem) -> nn.Module:
    return nn.SiLU() if problem.loss == Loss.CRPS else nn.ReLU(inplace=True)


def _torch_step(
    problem: TrainingProblem,
    network: Forward,
    parameters: list[Any],
    pool: np.ndarray,
    stack: tuple[int, ...],
) -> tuple[Callable[[], None], list[torch.Tensor]]:
    """A step on the rows in `pool`, with a batch for each member of `stack`, and the averages it moves."""
    device, graphed = parameters[0].device, bool(stack) and parameters[0].is_cuda
    columns = (problem.inputs[0], problem.targets[0], problem.widths[0], problem.weights[:, None])
    table, sizes = torch.from_numpy(np.hstack(columns)[pool]).to(device), [part.shape[1] for part in columns]
    optimiser = torch.optim.AdamW(
        parameters, RATE, (BETA_1, BETA_2), EPSILON, problem.decay, fused=True, capturable=graphed
    )
    averaged = [part.detach().clone() for part in parameters]

    def step() -> None:
        rows = torch.randint(len(table), (*stack, problem.batch), device=device)
        x, target, width, weight = nn.functional.embedding(rows, table).split(sizes, dim=-1)
        y = torch.addcmul(target, width, torch.empty_like(target).uniform_(-0.5, 0.5))
        if problem.loss == Loss.CRPS:
            losses = gaussian_crps(y, *network(x).chunk(2, dim=-1))
        else:
            angle, w = torch.empty_like(y).uniform_(0, math.pi / 2), torch.randn_like(y)
            t, sigma = angle.sin(), angle.cos()
            u = network(torch.cat([t * y + sigma * w, t, sigma, x], dim=-1))
            losses = (u - (sigma * y - t * w)).square()
        optimiser.zero_grad()
        ((weight * losses).sum() / problem.batch).backward()
        optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_(averaged, parameters, EMA_RATE)

    return step, averaged


FITS: dict[str, Fit] = {"fused": fused, "single fits": single_fits, "stacked torch": stacked}


def make_problem(network: str, batch: int, count: int) -> tuple[TrainingProblem, list[Member], Network]:
    rng, (loss, hidden) = np.random.default_rng(0), NETWORKS[network]
    data = simulate("M1", ROWS, rng)
    x = np.hstack([data.X, rng.normal(size=(ROWS, FEATURES - data.X.shape[1]))]).astype(np.float32)
    y = ((data.y - data.y.mean()) / data.y.std()).astype(np.float32)[None, :, None]
    problem = TrainingProblem(
        loss, x[None], y, np.full_like(y, 0.01), np.ones(ROWS, np.float32), batch, decay=0.01
    )
    held, train = np.split(np.arange(ROWS), [HELD_ROWS])
    members = [Member(0, key, train, held) for key in stream_keys(0, Stream.TRAINING, range(count)).tolist()]
    return problem, members, fresh_network(members, problem.layer_sizes(hidden))


def held_out_loss(problem: TrainingProblem, members: list[Member], network: Network, steps: int = 0) -> float:
    """By the reference trainer, after it takes `steps` from `network`."""
    trainer, count = ReferenceTrainer(problem, members, network), len(members)
    return float(trainer.advance(np.arange(count), range(steps), np.full(count, RATE), EMA_RATE).mean())


def measure(network: str, batch: int, count: int, threads: int) -> Record:
    problem, members, start = make_problem(network, batch, count)
    initial, wanted = (held_out_loss(problem, members, start, steps) for steps in (0, STEPS))
    for name, fit in FITS.items():
        # The fused trainer sees the reference's batches. Torch draws its own, and must learn as much.
        reached = held_out_loss(problem, members, fit(problem, members, start, threads))
        assert abs(reached - wanted) < (0.01 if fit is fused else 0.2) * (initial - wanted), name

    seconds = dict.fromkeys(FITS, math.inf)
    for name in list(FITS) * ROUNDS:  # interleaved, so that a slow spell falls on all alike
        took = timeit.timeit(partial(FITS[name], problem, members, start, threads), number=1)
        seconds[name] = min(seconds[name], took)
    shape = {"network": network, "batch": batch, "members": count, "threads": threads}
    return shape | {"steps": STEPS, "seconds": seconds}


def table_rows(records: list[Record]) -> Iterator[Row]:
    for record in records:
        seconds = record["seconds"]
        row = {key: record[key] for key in ("network", "batch", "members", "threads")}
        row |= {name: f"{1e6 * took / STEPS / record['members']:.0f}" for name, took in seconds.items()}
        for name, target in (("single fits", 10), ("stacked torch", 3)):
            row[f"gain on {name}"] = judged(seconds[name] / seconds["fused"], "{:.1f}×", least=target)
        yield row


def main() -> None:
    torch.manual_seed(0)
    records = [measure(network, *shape) for network in NETWORKS for shape in SHAPES]
    table = markdown("Microseconds for one step of one member:", table_rows(records))
    publish("speed-training", records, table)


if __name__ == "__main__":
    main()
