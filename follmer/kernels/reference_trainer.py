"""The trainer in stacked torch autograd: the definition that the fused trainers are tested against."""

import math

import numpy as np
import torch

from follmer.kernels import noise
from follmer.kernels.contract import Network
from follmer.kernels.lesson import BEND, BETA_1, BETA_2, EPSILON, LOG_SCALE_LIMIT, Lesson, Loss, Member
from follmer.kernels.reference import forward

_HELD_ROWS = 4096  # evaluated at once, to bound the activations


def gaussian_crps(y: torch.Tensor, mean: torch.Tensor, log_scale: torch.Tensor) -> torch.Tensor:
    scale = log_scale.clamp(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT).exp()
    x = (y - mean) / scale
    bell = math.sqrt(2 / math.pi) * torch.exp(-x * x / 2)
    return scale * (x * torch.erf(x / math.sqrt(2)) + bell - 1 / math.sqrt(math.pi))


class ReferenceTrainer:
    def __init__(self, lesson: Lesson, members: list[Member], start: Network, device: str = "cpu") -> None:
        self.lesson, self.members, self.device, self.path = lesson, members, device, f"torch {device}"
        self.inputs, self.targets, self.widths, self.weights = map(
            self._tensor, (lesson.inputs, lesson.targets, lesson.widths, lesson.weights)
        )
        ramps = lesson.ramps
        self.ramps = [self._tensor(part) for part in (ramps.columns, ramps.low, ramps.high, ramps.centre)]

        # One row of parameters a member, so that Adam is a few operations whatever the depth.
        parts = (*start.weights, *start.biases)
        self.shapes = [part.shape[1:] for part in parts]
        self.parameters = self._tensor(np.hstack([part.reshape(len(members), -1) for part in parts]))
        self.averaged, self.best = self.parameters.clone(), self.parameters.clone()
        self.first, self.second = torch.zeros_like(self.parameters), torch.zeros_like(self.parameters)
        self.lasso = torch.zeros_like(self.parameters[:1])
        self._layers(self.lasso)[0][0][:, start.inputs - len(ramps) - lesson.inputs.shape[2] :] = lesson.lasso
        self.reach = self._tensor(np.asarray(lesson.reach, np.float32))

    def advance(self, active: np.ndarray, steps: range, rates: np.ndarray, blend: float) -> np.ndarray:
        state = (self.parameters, self.first, self.second, self.averaged)
        chosen, members = self._tensor(active), [self.members[number] for number in active]
        parameters, first, second, averaged = updated = [part[chosen] for part in state]
        rate = self._tensor(rates.astype(np.float32))[:, None]
        for step in steps:
            gradient = self.gradient(parameters, members, step)
            first.lerp_(gradient, 1 - BETA_1)
            second.lerp_(gradient * gradient, 1 - BETA_2)
            spread = (second / (1 - BETA_2 ** (step + 1))).sqrt() + EPSILON
            parameters -= rate * (
                first / (1 - BETA_1 ** (step + 1)) / spread + self.lesson.decay * parameters
            )
            parameters -= parameters.clamp(-rate * self.lasso, rate * self.lasso)
            averaged.lerp_(parameters, blend)
        for part, value in zip(state, updated, strict=True):
            part[chosen] = value
        return np.array([self._held_loss(number) for number in active])

    def keep(self, active: np.ndarray) -> None:
        chosen = self._tensor(active)
        self.best[chosen] = self.averaged[chosen]

    def kept(self) -> Network:
        weights, biases = self._layers(self.best.cpu())
        return Network(tuple(w.numpy().copy() for w in weights), tuple(b.numpy().copy() for b in biases))

    def gradient(self, parameters: torch.Tensor, members: list[Member], step: int) -> torch.Tensor:
        words = self._words(members, np.arange(self.lesson.batch), step, held=False)
        places = step * self.lesson.batch + np.arange(self.lesson.batch)
        rows = np.stack([member.train_rows[places % len(member.train_rows)] for member in members])
        with torch.enable_grad():
            leaf = parameters.detach().requires_grad_()
            return torch.autograd.grad(self._losses(leaf, members, rows, words).mean(1).sum(), leaf)[0]

    def _held_loss(self, number: int) -> float:
        member, total = self.members[number], 0.0
        for start in range(0, len(member.held_rows), _HELD_ROWS):
            rows = member.held_rows[start : start + _HELD_ROWS]
            words = self._words([member], start + np.arange(len(rows)), 0, held=True)
            total += (
                self._losses(self.averaged[number, None], [member], rows[None], words).double().sum().item()
            )
        return total / self.lesson.weights[member.held_rows].sum(dtype=np.float64)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def _layers(self, parameters: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        pieces = parameters.split([math.prod(shape) for shape in self.shapes], dim=1)
        parts = [piece.view(len(piece), *shape) for piece, shape in zip(pieces, self.shapes, strict=True)]
        return parts[: len(parts) // 2], parts[len(parts) // 2 :]

    def _words(
        self, members: list[Member], examples: np.ndarray, step: int, held: bool
    ) -> tuple[np.ndarray, ...]:
        """Four words, each (members, examples, 1 + targets)."""
        keys = np.array([member.key for member in members], np.uint64)[:, None, None]
        return noise.philox(keys, examples[:, None], step, np.arange(1 + self.targets.shape[2]), held)

    def _losses(
        self, parameters: torch.Tensor, members: list[Member], rows: np.ndarray, words: tuple[np.ndarray, ...]
    ) -> torch.Tensor:
        """Each example's weighted loss: (members, examples)."""
        dataset, row = self._tensor(np.array([[member.dataset] for member in members])), self._tensor(rows)
        x, weight = self.inputs[dataset % len(self.inputs), row], self.weights[row, None]
        jitter = self._tensor(noise.uniform(words[2][..., 1:])) - 0.5
        y = self.targets[dataset, row] + self.widths[dataset, row] * jitter
        columns, low, high, centre = self.ramps
        x = torch.cat([x, ((x[..., columns] - low) / (high - low)).clamp(0, 1) - centre], dim=-1)

        if self.lesson.loss == Loss.CRPS:
            output, log_scale = forward(*self._layers(parameters), x, torch.nn.functional.silu).chunk(
                2, dim=-1
            )
            excess = (output.abs() - BEND).relu().clamp(max=self.reach)
            mean = output + output.sign() * (excess.expm1() - excess)
            return (weight * gaussian_crps(y, mean, log_scale)).sum(-1)
        if self.lesson.loss == Loss.FIELD:
            law = self.lesson.time
            drawn = law.low + (law.high - law.low) * self._tensor(noise.uniform(words[0][..., :1]))
            t, sigma = (drawn.sin(), drawn.cos()) if law.angle else (drawn, (1 - drawn * drawn).sqrt())
            w = self._tensor(noise.box_muller(words[0][..., 1:], words[1][..., 1:])[0])
            x, y = torch.cat([t * y + sigma * w, t, sigma, x], dim=-1), sigma * y - t * w
            weight = weight * (t if law.times_t else 1) / (sigma * sigma if law.over_variance else 1)
        return (weight * (forward(*self._layers(parameters), x) - y) ** 2).sum(-1)
