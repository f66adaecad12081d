"""One torch module under the fitting loop, with mixed precision, weight averaging and checkpoints."""

import contextlib
import copy
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from follmer.atomic import atomic_write
from follmer.images.field import Field
from follmer.images.muon import Muon
from follmer.images.unet import UNet
from follmer.kernels.module import mixed_precision
from follmer.kernels.training_spec import BETA_1, BETA_2, Member

# The mean loss of a field on some rows, with any noise drawn from the generator.
Objective = Callable[[Field, np.ndarray, torch.Generator], torch.Tensor]

_DECAY = 0.1
_WARM_UP_STEPS = 50
_GRADIENT_LIMIT = 1.0


class ModuleTrainer:
    """A `Trainer` of one member. Each step's noise is keyed by its number, so a resumed run repeats it.

    The loop's decisions follow from the held-out losses alone. So a checkpoint stores those beside the
    weights, and a resumed trainer answers the rounds that it has already taken from memory.
    """

    def __init__(
        self,
        start: Field,
        objective: Objective,
        member: Member,
        batch: int,
        device: torch.device,
        half_precision: bool,
        checkpoint: Path | None = None,
    ) -> None:
        self.objective, self.member, self.batch = objective, member, batch
        self.device, self.half_precision, self.checkpoint = device, half_precision, checkpoint
        self.field = copy.deepcopy(start).to(device).train()
        self.averaged, self.best = (copy.deepcopy(self.field).eval() for _ in range(2))
        self.optimisers = _optimisers(self.field.network, half_precision)
        self.losses: list[float] = []
        self.rounds = 0
        self.remembered = 0
        self._resume()

    def advance(self, active: np.ndarray, steps: range, rates: np.ndarray, ema_rate: float) -> np.ndarray:
        self.rounds += 1
        if self.rounds > self.remembered:
            self._save()  # here, since the loop has by now said whether to keep the round before
            cards = [self.device] if self.device.type == "cuda" else []
            with torch.random.fork_rng(cards), torch.inference_mode(False), torch.enable_grad():
                for step in steps:
                    self._step(step, float(rates[0]), ema_rate)
                self.losses.append(self._held_loss())
        return np.array([self.losses[self.rounds - 1]])

    def keep(self, active: np.ndarray) -> None:
        if self.rounds > self.remembered:
            self.best.load_state_dict(self.averaged.state_dict())

    def kept(self) -> Field:
        return self.best.cpu()

    def _seeded(self, step: int) -> torch.Generator:
        seed = int(np.random.SeedSequence([self.member.key, step]).generate_state(1, np.uint64)[0])
        # A module's dropout draws from the device's own generator, which `advance` puts back.
        cuda = self.device.type == "cuda"
        own = torch.cuda.default_generators[torch.cuda.current_device()] if cuda else torch.default_generator
        own.manual_seed(seed ^ 1)
        return torch.Generator(self.device).manual_seed(seed)

    def _step(self, step: int, rate: float, ema_rate: float) -> None:
        rows = self.member.train_rows.take(np.arange(step * self.batch, (step + 1) * self.batch), mode="wrap")
        with mixed_precision(self.device, self.half_precision):
            loss = self.objective(self.field, rows, self._seeded(1 + step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.field.parameters(), _GRADIENT_LIMIT)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = rate * min(1.0, (step + 1) / _WARM_UP_STEPS)
            optimiser.step()
            optimiser.zero_grad()
        with torch.no_grad():
            for average, value in zip(self.averaged.parameters(), self.field.parameters(), strict=True):
                average.lerp_(value, ema_rate)
            for follower, buffer in zip(self.averaged.buffers(), self.field.buffers(), strict=True):
                follower.copy_(buffer)

    def _held_loss(self) -> float:
        held = self.member.held_rows
        rng = self._seeded(0)
        parts = np.split(held, range(self.batch, len(held), self.batch))
        with torch.no_grad(), mixed_precision(self.device, self.half_precision):
            return float(sum(self.objective(self.averaged, rows, rng) * len(rows) for rows in parts)) / len(
                held
            )

    def _parts(self) -> list[Any]:
        return [self.field, self.averaged, self.best, *self.optimisers]

    def _save(self) -> None:
        if self.checkpoint and self.rounds > self.remembered + 1:
            with atomic_write(self.checkpoint) as file:
                torch.save((self.losses, [part.state_dict() for part in self._parts()]), file)

    def _resume(self) -> None:
        stored = None
        # A missing or damaged checkpoint costs only time.
        with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            stored = self.checkpoint and torch.load(self.checkpoint, self.device, weights_only=True)
        if stored:
            self.losses, states = stored
            self.remembered = len(self.losses)
            for part, state in zip(self._parts(), states, strict=True):
                part.load_state_dict(state)


def _optimisers(network: torch.nn.Module, half_precision: bool) -> list[torch.optim.Optimizer]:
    """Muon for the U-Net's inner layers, and AdamW for all else."""
    inner = network.inner_matrices() if isinstance(network, UNet) else []
    rest = [part for part in network.parameters() if not any(part is matrix for matrix in inner)]
    adam = torch.optim.AdamW(rest, betas=(BETA_1, BETA_2), weight_decay=_DECAY)
    if not inner:
        return [adam]
    return [adam, Muon(inner, _DECAY, torch.bfloat16 if half_precision else torch.float32)]
