"""A whole fitted model in torch, eager and compiled: the location-scale network, steps and transform."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config

from bench.matrix.cell import fastest
from bench.matrix.cells import SAMPLE_SIZES, stored
from bench.peers import linear
from follmer import load
from follmer.engine.model import Model
from follmer.kernels.reference import forward, integrate, to_response
from follmer.kernels.sampling_spec import TIME_INPUTS

_CHUNKS = {"torch in chunks": (2000, 10_000), "torch.compile": (10_000,)}  # trajectories
_LOCATION_ROWS = 500  # eight folds of them stay in cache
_MOST_ROWS = 20_000  # chunks are independent, so a longer table's time is scaled from this many


class Field(torch.nn.Module):
    """With the condition hoisted. For one target the outer layers are elementwise, so they fuse."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        weights, biases = ([part[0] for part in parts] for parts in (model.field.weights, model.field.biases))
        split = np.split(weights[0], [model.targets, model.targets + TIME_INPUTS])
        self.state, self.time, self.condition, self.bias, self.head, self.head_bias = (
            torch.nn.Parameter(torch.tensor(part)) for part in (*split, biases[0], weights[-1], biases[-1])
        )
        self.inner, self.dtype = (
            torch.nn.ModuleList(map(linear, weights[1:-1], biases[1:-1])).to(dtype),
            dtype,
        )

    def forward(self, z: torch.Tensor, conditioned: torch.Tensor) -> torch.Tensor:
        alone = z.shape[2] == 1
        hidden = (
            ((z * self.state if alone else z @ self.state) + conditioned).relu_().to(self.dtype).flatten(0, 1)
        )
        for layer in self.inner:
            hidden = layer(hidden).relu_()
        if alone and torch.compiler.is_compiling():
            return ((hidden * self.head.T).sum(1) + self.head_bias).view_as(z)
        return (hidden @ self.head.to(self.dtype) + self.head_bias).view_as(z)


def torch_sampler(model: Model, field: Field, step: Callable, chunk: int) -> Callable[..., np.ndarray]:
    stack, response = model.location_scale, model.response
    weights, biases = (
        [torch.tensor(a) for a in parts] for parts in (stack.network.weights, stack.network.biases)
    )
    columns, low, high, centre = map(torch.tensor, vars(stack.ramps).values())

    def summarise(x: torch.Tensor) -> torch.Tensor:
        x = torch.cat([x, ((x[:, columns] - low) / (high - low)).clamp_(0, 1) - centre], dim=1)
        return forward(weights, biases, x.expand(stack.folds, -1, -1), torch.nn.functional.silu).mean(0)

    def solve(conditions: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        hoisted = torch.addmm(field.bias, conditions, field.condition)[:, None]

        def u(z: torch.Tensor, t: float, sigma: float) -> torch.Tensor:
            return step(z, hoisted + (t * field.time[0] + sigma * field.time[1]))

        return integrate(u, model.solver.table, z, torch.zeros)

    @torch.no_grad()
    def sample(X: np.ndarray, draws: int, noise: np.ndarray | None = None) -> np.ndarray:
        features, size = model.encoder.encode(X), max(1, chunk // draws)
        summary = torch.cat([summarise(x) for x in torch.from_numpy(features).split(_LOCATION_ROWS)]).numpy()
        finished = stack.finish(features, summary[None], response)
        conditions, location, scale = (torch.from_numpy(part[0]) for part in finished)
        start = torch.randn(len(X), draws, model.targets) if noise is None else torch.from_numpy(noise)
        z = torch.cat(
            [solve(*parts) for parts in zip(conditions.split(size), start.split(size), strict=True)]
        )
        return to_response(z, location[:, None], scale[:, None], response.transform).numpy()

    return sample


def measure_peers(name: str, folder: Path) -> dict[str, dict[str, float]]:
    """Seconds by size, then by peer. Each must first agree with the engine on the same noise."""
    torch.set_num_threads(1)
    torch._inductor.config.freezing = True
    predictor, found = load(folder / f"{name}.follmer"), {}
    model = predictor.model_
    # A peer may use 16-bit products exactly where the engine may.
    field = Field(model, torch.bfloat16 if model.solver.reduced_precision else torch.float32).eval()
    steps = {"torch in chunks": field, "torch.compile": torch.compile(field, fullgraph=True, dynamic=False)}
    for rows, draws in SAMPLE_SIZES[1:]:
        X = np.array(np.load(stored(folder, name, rows, ".X.npy"), mmap_mode="r")[:_MOST_ROWS])
        noise = np.random.default_rng(0).standard_normal((len(X), draws, model.targets), np.float32)
        truth, times = predictor.sample(X, noise=noise, precision="float32"), {}
        for peer, chunks in _CHUNKS.items():
            samplers = [torch_sampler(model, field, steps[peer], chunk) for chunk in chunks]
            assert np.abs(samplers[0](X, draws, noise) - truth).mean() < 0.01 * truth.std()
            times[peer] = min(fastest(partial(sampler, X, draws)) for sampler in samplers) * rows / len(X)
        found[f"{rows} {draws}"] = times
    return found
