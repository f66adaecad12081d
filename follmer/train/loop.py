"""The one fitting loop: rounds of steps, cuts of the rate when the held-out loss stalls, and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from follmer.engine.backends import has_gpu_driver, torch_device
from follmer.errors import FollmerError
from follmer.kernels.contract import Network
from follmer.kernels.cpu.trainer import CpuTrainer
from follmer.kernels.lesson import Lesson, Member, Trainer
from follmer.train.settings import Settings

_CUT, _CUTS = 0.3, 2  # a stall multiplies the rate by _CUT; the one after _CUTS of them ends the training
_GAIN = 1e-4  # the least relative fall in the loss that counts as progress
_DIVERGED = 100.0  # a loss this many times the starting one


@dataclass(frozen=True)
class Schedule:
    rate: float
    max_steps: int
    round_steps: int = 50
    patience: int = 300  # steps without progress that make a stall; more late in a long run
    # Members come in teams that stop together, on the mean loss of each team's first `judges`.
    team: int = 1
    judges: int = 1


@dataclass(frozen=True, eq=False)
class Trained:
    network: Network  # each member's averaged weights at its team's best round
    losses: np.ndarray  # (teams,), at that round
    steps: np.ndarray  # (teams,), taken by then
    diverged: np.ndarray  # (teams,), bool
    curve: list[tuple[int, float]]  # the mean held-out loss after each round

    def checked(self) -> "Trained":
        if self.diverged.any():
            raise FollmerError("training diverged: the held-out loss blew up; try a lower learning_rate")
        return self


def fresh_network(members: list[Member], sizes: list[int], ramps: int = 0) -> Network:
    """Starting weights, set by each member's key alone. Ramps and the output layer start at zero."""
    generators = [np.random.default_rng(member.key) for member in members]
    weights, biases = [], []
    for layer, (inputs, outputs) in enumerate(pairwise(sizes)):
        drawn = 0 if layer == len(sizes) - 2 else inputs - (0 if layer else ramps)
        values = np.stack([rng.standard_normal((drawn + 1, outputs), np.float32) for rng in generators])
        weights.append(
            np.pad(values[:, 1:] / np.float32(max(drawn, 1) ** 0.5), [(0, 0), (0, inputs - drawn), (0, 0)])
        )
        biases.append(values[:, 0] * np.float32(0.1 * (drawn > 0 or layer == 0)))
    return Network(tuple(weights), tuple(biases))


def make_trainer(lesson: Lesson, members: list[Member], start: Network, settings: Settings) -> Trainer:
    if settings.backend in ("torch", "triton"):
        from follmer.kernels.reference_trainer import ReferenceTrainer

        return ReferenceTrainer(lesson, members, start, torch_device())
    return CpuTrainer(lesson, members, start, settings.threads)


def train(
    lesson: Lesson,
    members: list[Member],
    start: Network,
    schedule: Schedule,
    settings: Settings,
    progress: Callable[[float], None] = lambda done: None,
) -> Trained:
    """No team's result depends on the others in the stack."""
    trainer = make_trainer(lesson, members, start, settings)
    teams = np.arange(len(members)).reshape(-1, schedule.team)

    def advance(running: np.ndarray, steps: range, rates: np.ndarray) -> np.ndarray:
        # The average spans about the last tenth of the run.
        blend = 1 / (10 + steps.start / 10)
        losses = trainer.advance(teams[running].ravel(), steps, rates.repeat(schedule.team), blend)
        losses = losses.reshape(-1, schedule.team)
        return np.where(np.isfinite(losses).all(axis=1), losses[:, : schedule.judges].mean(axis=1), np.inf)

    running = np.arange(len(teams))
    initial = advance(running, range(0), np.zeros(len(teams)))
    best, latest = initial.copy(), initial.copy()
    best_step, changed, cuts = np.zeros((3, len(teams)), np.int64)
    step, curve = 0, [(0, float(initial.mean()))]
    while len(running) and step < schedule.max_steps:
        length = schedule.round_steps * min(1 + step // (20 * schedule.round_steps), 10)
        steps = range(step, min(step + length, schedule.max_steps))
        # A run that never stalls still ends on a low rate.
        taper = min(1.0, 1.5 * (1 - (steps.start + steps.stop) / 2 / schedule.max_steps))
        loss = latest[running] = advance(
            running, steps, schedule.rate * np.minimum(taper, _CUT ** cuts[running])
        )
        step = steps.stop
        curve.append((step, float(latest.mean())))

        changed[running[loss < best[running] * (1 - _GAIN)]] = step
        better = running[loss < best[running]]
        best[better], best_step[better] = latest[better], step
        trainer.keep(teams[better].ravel())
        stalled = running[step - changed[running] >= max(schedule.patience, 3 * length, step / 5)]
        changed[stalled], cuts[stalled] = step, cuts[stalled] + 1
        running = running[(cuts[running] <= _CUTS) & (loss < _DIVERGED * initial[running])]
        progress(max(step / schedule.max_steps, float(cuts.mean()) / (_CUTS + 1)))
    progress(1.0)
    return Trained(trainer.kept(), best, best_step, ~(latest < _DIVERGED * initial), curve)
