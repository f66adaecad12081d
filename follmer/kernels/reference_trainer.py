"""The trainer in stacked torch autograd: the definition that the fused trainers are tested against.

A step reads nothing from the host, not even its own number, so on a GPU it is replayed as a CUDA graph.
"""

import math

import numpy as np
import torch

from follmer.kernels.graphs import repeat
from follmer.kernels.reference import forward
from follmer.kernels.sampling_spec import Network
from follmer.kernels.torch_parts import normal, on_path, philox, roster, uniform
from follmer.kernels.training_spec import (
    BEND,
    BETA_1,
    BETA_2,
    EPSILON,
    LEAST_RATE,
    LOG_SCALE_LIMIT,
    PROBIT_LIMIT,
    Loss,
    Member,
    TrainingProblem,
    held_weights,
)

_HELD_EXAMPLES = 1 << 15  # evaluated at once, to bound the activations; never under a batch a member


def gaussian_crps(y: torch.Tensor, mean: torch.Tensor, log_scale: torch.Tensor) -> torch.Tensor:
    scale = log_scale.clamp(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT).exp()
    x = (y - mean) / scale
    bell = math.sqrt(2 / math.pi) * torch.exp(-x * x / 2)
    return scale * (x * torch.erf(x / math.sqrt(2)) + bell - 1 / math.sqrt(math.pi))


class ReferenceTrainer:
    def __init__(
        self, problem: TrainingProblem, members: list[Member], start: Network, device: str = "cpu"
    ) -> None:
        self.problem = problem
        self.device = torch.device(device)
        self.path = "torch cuda graph" if self.device.type == "cuda" else f"torch {device}"
        self.roster, self.order = map(self._tensor, roster(members))
        self.held_weights = held_weights(problem, members)
        self.inputs, self.targets, self.widths, self.weights = map(
            self._tensor, (problem.inputs, problem.targets, problem.widths, problem.weights)
        )
        ramps = problem.ramps
        self.ramps = [self._tensor(part) for part in (ramps.columns, ramps.low, ramps.high, ramps.centre)]

        # One row of parameters a member, so that Adam is a few operations whatever the depth.
        parts = (*start.weights, *start.biases)
        self.shapes = [part.shape[1:] for part in parts]
        self.parameters = self._tensor(np.hstack([part.reshape(len(members), -1) for part in parts]))
        self.averaged, self.best = self.parameters.clone(), self.parameters.clone()
        self.first, self.second = torch.zeros_like(self.parameters), torch.zeros_like(self.parameters)
        self.lasso = torch.zeros_like(self.parameters[:1])
        self._layers(self.lasso)[0][0][:, start.inputs - len(ramps) - problem.inputs.shape[2] :] = (
            problem.lasso
        )
        self.reach = self._tensor(np.full(problem.targets.shape[2], problem.reach, np.float32))
        self.base = self._tensor(np.full(problem.targets.shape[2], problem.base, np.float32))

    def advance(self, active: np.ndarray, steps: range, rates: np.ndarray, ema_rate: float) -> np.ndarray:
        state = (self.parameters, self.first, self.second, self.averaged)
        chosen = self._tensor(active)
        parameters, first, second, averaged = updated = [part[chosen] for part in state]
        entries = self.roster[chosen]
        rate = self._tensor(rates.astype(np.float32))[:, None]
        step, betas = self._tensor(np.array([steps.start])), self._tensor(np.array([[BETA_1], [BETA_2]]))

        def take_step() -> None:
            gradient = self.gradient(parameters, entries, step)
            first.lerp_(gradient, 1 - BETA_1)
            second.lerp_(gradient * gradient, 1 - BETA_2)
            first_share, second_share = (1 - betas ** step.add_(1)).float()
            direction = first / first_share / ((second / second_share).sqrt() + EPSILON)
            parameters.sub_(rate * (direction + self.problem.decay * parameters))
            parameters.sub_(parameters.clamp(-rate * self.lasso, rate * self.lasso))
            averaged.lerp_(parameters, ema_rate)

        repeat(take_step, len(steps), self.device)
        for part, value in zip(state, updated, strict=True):
            part[chosen] = value
        return self._held_sums(averaged, entries).cpu().numpy() / self.held_weights[active]

    def keep(self, active: np.ndarray) -> None:
        chosen = self._tensor(active)
        self.best[chosen] = self.averaged[chosen]

    def kept(self) -> Network:
        weights, biases = self._layers(self.best.cpu())
        return Network(tuple(w.numpy().copy() for w in weights), tuple(b.numpy().copy() for b in biases))

    def gradient(self, parameters: torch.Tensor, entries: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        """`parameters` and `entries` of the roster have a row a member. `step` holds one integer."""
        _, _, start, count, _, _ = entries.split(1, dim=1)
        examples = torch.arange(self.problem.batch, device=self.device)
        rows = self.order[start + (step * self.problem.batch + examples) % count]
        with torch.enable_grad():
            leaf = parameters.detach().requires_grad_()
            losses = self._losses(leaf, entries, rows, examples, step, held=False)
            return torch.autograd.grad(losses.mean(1).sum(), leaf)[0]

    def _held_sums(self, parameters: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        *_, start, count = entries.split(1, dim=1)
        total = count[:, 0].double() * 0
        size = max(self.problem.batch, _HELD_EXAMPLES // len(entries))
        for examples in torch.arange(int(count.max()), device=self.device).split(size):
            losses = self._losses(
                parameters, entries, self.order[start + examples % count], examples, 0, True
            )
            total += losses.where(examples < count, 0).sum(1, dtype=torch.float64)
        return total

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def _layers(self, parameters: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        pieces = parameters.split([math.prod(shape) for shape in self.shapes], dim=1)
        parts = [piece.view(len(piece), *shape) for piece, shape in zip(pieces, self.shapes, strict=True)]
        return parts[: len(parts) // 2], parts[len(parts) // 2 :]

    def _losses(
        self,
        parameters: torch.Tensor,
        entries: torch.Tensor,
        row: torch.Tensor,
        examples: torch.Tensor,
        step: torch.Tensor | int,
        held: bool,
    ) -> torch.Tensor:
        """Each example's weighted loss, (members, examples) like its `row`."""
        key, dataset, *_ = entries.split(1, dim=1)
        slots = torch.arange(1 + self.targets.shape[2], device=self.device)
        words = philox(key[..., None], examples[:, None], step, slots, int(held))
        x = self.inputs[dataset % len(self.inputs), row]
        weight = self.weights[row, None]
        y = self.targets[dataset, row]
        width = self.widths[dataset, row]
        columns, low, high, centre = self.ramps
        x = torch.cat([x, ((x[..., columns] - low) / (high - low)).clamp(0, 1) - centre], dim=-1)

        if self.problem.loss in (Loss.EVENT, Loss.MATCH):
            output = forward(*self._layers(parameters), x, torch.nn.functional.silu)
            if self.problem.loss == Loss.MATCH:
                return (weight * width * (output - y) ** 2).sum(-1)
            rate = width * torch.nn.functional.softplus(output + self.base) + LEAST_RATE
            return (weight * torch.where(y > 0.5, -(-(-rate).expm1()).log(), rate)).sum(-1)
        y = y + width * (uniform(words[2][..., 1:]) - 0.5)
        if self.problem.loss == Loss.CRPS:
            output, log_scale = forward(*self._layers(parameters), x, torch.nn.functional.silu).chunk(
                2, dim=-1
            )
            excess = (output.abs() - BEND).relu().clamp(max=self.reach)
            mean = output + output.sign() * (excess.expm1() - excess)
            return (weight * (width >= 0) * gaussian_crps(y, mean, log_scale)).sum(-1)
        if self.problem.loss == Loss.FIELD:
            if self.problem.probit:
                y = math.sqrt(2) * (2 * y.clamp(PROBIT_LIMIT, 1 - PROBIT_LIMIT).double() - 1).erfinv().float()
            w = normal(words[0][..., 1:], words[1][..., 1:])
            z, t, sigma, y, timed = on_path(self.problem.time, uniform(words[0][..., :1]), y, w)
            x = torch.cat([z, t, sigma, x], dim=-1)
            weight = weight * timed
        return (weight * (forward(*self._layers(parameters), x) - y) ** 2).sum(-1)
