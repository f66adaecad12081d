"""Euler's method on the same network without a fused kernel, for one replicate and one target.

Each peer is a `Solve`. `as_contender` adds what they share: noise, chunks and threads.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch
import torch._inductor.config

from bench.speed.kernels.workload import Contender
from follmer.kernels.cpu.threads import run_pieces
from follmer.kernels.sampling_spec import TABLE_COLUMNS, TIME_INPUTS, Batch, Flow

# From noise, (rows, draws, 1), and conditions, (rows, features), to the final state. All are float32.
Solve = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

STEP_SIZE = TABLE_COLUMNS.index("b")


@dataclass(frozen=True)
class Tuning:
    chunk: int  # rows at a time
    precision: str = "float32"
    hoisted: bool = False  # the condition's share of the first layer is computed once for all steps
    workers: int = 1  # Python threads that share the chunks; the other threads work inside each operation
    autotuned: bool = False  # torch.compile also times matrix kernels of its own


def first_layer(flow: Flow) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights of the state and of the condition, and each step's bias with the time's share added."""
    state, time, condition = np.split(flow.field.weights[0][0], [1, 1 + TIME_INPUTS])
    return state, condition, (flow.table[:, :TIME_INPUTS] @ time + flow.field.biases[0]).astype(np.float32)


def linear(weight: np.ndarray, bias: np.ndarray) -> torch.nn.Linear:
    layer = torch.nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
    return layer


def plain_loop(flow: Flow, device: str) -> Solve:
    """As the papers' code: concatenate, forward, update."""
    layers = [linear(w[0], b[0]) for w, b in zip(flow.field.weights, flow.field.biases, strict=True)]
    modules = [module for layer in layers for module in (layer, torch.nn.ReLU())]
    network = torch.nn.Sequential(*modules[:-1]).to(device)
    times = torch.tensor(flow.table[:, :TIME_INPUTS], dtype=torch.float32, device=device)

    def solve(noise: torch.Tensor, conditions: torch.Tensor) -> torch.Tensor:
        z, repeated = noise.reshape(-1, 1), conditions.repeat_interleave(noise.shape[1], dim=0)
        for time, size in zip(times, flow.table[:, STEP_SIZE].tolist(), strict=True):
            z = z + size * network(torch.cat([z, time.expand(len(z), -1), repeated], dim=1))
        return z.view_as(noise)

    return solve


class _Step(torch.nn.Module):
    """One step with the condition hoisted. The outer layers are elementwise, so a compiler can fuse them."""

    def __init__(self, flow: Flow, dtype: torch.dtype) -> None:
        super().__init__()
        weights, biases = ([part[0] for part in parts] for parts in (flow.field.weights, flow.field.biases))
        self.inner = torch.nn.ModuleList(map(linear, weights[1:-1], biases[1:-1])).to(dtype)
        self.state, self.head, self.head_bias = (
            torch.nn.Parameter(torch.tensor(part.ravel()))
            for part in (weights[0][0], weights[-1], biases[-1])
        )
        self.dtype = dtype

    def forward(
        self, z: torch.Tensor, conditioned: torch.Tensor, bias: torch.Tensor, size: torch.Tensor
    ) -> torch.Tensor:
        hidden = (z * self.state + (conditioned + bias)).relu().to(self.dtype).flatten(0, 1)
        for layer in self.inner:
            hidden = layer(hidden).relu()
        return z + size * ((hidden * self.head).sum(1) + self.head_bias).view_as(z)


def compiled_loop(flow: Flow, device: str, tuning: Tuning) -> Solve:
    """Shapes are static and weights are frozen, so that inductor can pack them and fuse each ReLU."""
    torch._inductor.config.freezing = True
    module = _Step(flow, getattr(torch, tuning.precision)).to(device).eval()
    step = torch.compile(module, fullgraph=True, dynamic=False, options={"max_autotune": tuning.autotuned})
    _, condition_weights, biases = (torch.tensor(part, device=device) for part in first_layer(flow))
    sizes = torch.tensor(flow.table[:, STEP_SIZE, None], dtype=torch.float32, device=device)
    steps = [(bias.clone(), size.clone()) for bias, size in zip(biases, sizes, strict=True)]

    def solve(noise: torch.Tensor, conditions: torch.Tensor) -> torch.Tensor:
        z, conditioned = noise.clone(), (conditions @ condition_weights)[:, None]
        for bias, size in steps:
            z = step(z, conditioned, bias, size)
        return z

    return solve


def chunk_loop(flow: Flow, device: str, tuning: Tuning) -> Solve:
    """Eager torch with the time folded into a bias, no concatenation a step, and in-place updates."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=getattr(torch, tuning.precision), device=device)

    state, condition, biases = map(tensor, first_layer(flow))
    joined = torch.cat([state, condition])
    later = zip(flow.field.weights[1:], flow.field.biases[1:], strict=True)
    *inner, (head, head_bias) = [(tensor(weight[0]), tensor(bias[0])) for weight, bias in later]
    steps = list(zip(biases, flow.table[:, STEP_SIZE].tolist(), strict=True))

    def solve(noise: torch.Tensor, conditions: torch.Tensor) -> torch.Tensor:
        z, conditions = noise.clone(), conditions.to(state.dtype)[:, None]
        flat = z.view(-1, 1)
        if tuning.hoisted:
            conditioned = conditions @ condition
        else:
            inputs = torch.cat([z.to(state.dtype), conditions.expand(-1, z.shape[1], -1)], 2).flatten(0, 1)
        for bias, size in steps:
            if tuning.hoisted:
                hidden = torch.addcmul(conditioned + bias, z.to(state.dtype), state).relu_().flatten(0, 1)
            else:
                inputs[:, :1] = flat
                hidden = torch.addmm(bias, inputs, joined).relu_()
            for weight, inner_bias in inner:
                hidden = torch.addmm(inner_bias, hidden, weight).relu_()
            flat.add_(torch.addmm(head_bias, hidden, head), alpha=size)
        return z

    return solve


def as_contender(
    solve: Solve, flow: Flow, batch: Batch, device: str, tuning: Tuning, threads: int
) -> Contender:
    """The data stay on the device."""
    conditions = torch.tensor(batch.conditions[0], device=device)
    noise = torch.zeros(batch.rows, batch.draws, 1, device=device)
    out = torch.empty_like(noise)

    @torch.no_grad()
    def run_chunk(start: int) -> None:
        rows = slice(start, start + tuning.chunk)
        out[rows] = solve(noise[rows], conditions[rows])

    def run() -> None:
        torch.set_num_threads(threads // tuning.workers)
        noise.normal_()
        run_pieces(run_chunk, range(0, batch.rows, tuning.chunk), tuning.workers)

    if tuning.workers > 1:  # inductor's settings belong to this thread, so compiling must happen here
        torch.set_num_threads(threads // tuning.workers)
        run_chunk(0)
    return Contender(run, out[None], tuning.precision != "float32", noise[None], asdict(tuning))
