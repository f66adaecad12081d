"""The one fitting loop: rounds of steps, a lower rate when the held-out loss stalls, and early stopping."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from follmer.engine.backends import or_on_cpu, torch_device, usable_device
from follmer.engine.selfcheck import checked_trainer
from follmer.errors import FollmerError
from follmer.kernels.cpu.threads import available_threads
from follmer.kernels.cpu.trainer import CpuTrainer
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Member, StackTrainer, Trainer, TrainingProblem
from follmer.train.policy import STOPPING
from follmer.train.settings import Settings

Round = tuple[range, float]  # some steps, and their rate
LossCurve = list[tuple[int, float]]  # the steps taken and the held-out loss, after each round
NO_STEPS: Round = (range(0), 0.0)  # only measures the loss


@dataclass(frozen=True)
class Schedule:
    rate: float
    max_steps: int
    round_steps: int = 50  # rounds lengthen as a run goes on
    patience: int = 300  # steps without progress that make a stall; more late in a long run
    slack: float = 0.0  # a later round, being better averaged, is kept if its loss is this near the best
    validators: int | None = None  # the members, from the first, whose mean loss decides; all by default
    hopeless: Callable[[LossCurve], bool] = lambda curve: False  # ends a run that cannot reach its aim
    may_overfit: bool = False  # a rising loss then shortens the patience
    may_diverge: bool = False  # a run that does then has an infinite loss, and is no error

    def rounds(self) -> Iterator[Round]:
        """The whole run, if it never stalls. The rate tapers, so that such a run still ends on a low one."""
        step = 0
        while step < self.max_steps:
            length = self.round_steps * min(1 + step // (20 * self.round_steps), 10)
            steps = range(step, step := min(step + length, self.max_steps))
            yield steps, self.rate * min(1.0, 1.5 * (1 - (steps.start + step) / 2 / self.max_steps))


@dataclass(frozen=True, eq=False)
class Trained:
    network: Network  # the averaged weights at the best round
    loss: float  # the lowest held-out loss
    rounds: list[Round]  # those taken by then
    curve: LossCurve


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


def training_backend(settings: Settings, members: int) -> str:
    """Which of "torch", "triton" and "cpu" trains a stack of this many."""
    if settings.backend == "torch":
        return "torch"
    # A member has one of the card's processors, worth about a CPU core, so only a crowd repays starting it.
    threads = settings.threads or available_threads()
    crowd = members >= max(STOPPING.gpu_members, STOPPING.gpu_members_a_thread * threads)
    card = usable_device(settings.backend) if settings.backend == "triton" or crowd else None
    return "triton" if card and card.cuda else "cpu"  # a fit in Triton's interpreter would take hours


def make_trainer(
    problem: TrainingProblem, members: list[Member], start: Network, settings: Settings
) -> StackTrainer:
    backend = training_backend(settings, len(members))
    if backend == "torch":
        from follmer.kernels.reference_trainer import ReferenceTrainer

        return ReferenceTrainer(problem, members, start, torch_device())

    def made(name: str) -> StackTrainer:
        if "cpu" in (backend, name):
            return CpuTrainer(problem, members, start, settings.threads)
        return checked_trainer(problem, members, start)

    return or_on_cpu(settings.backend, made)


def take_round(trainer: Trainer, members: int, steps: range, rate: float) -> np.ndarray:
    """Each member's held-out loss afterwards. The averaged weights span about the last tenth of the run."""
    return trainer.advance(np.arange(members), steps, np.full(members, rate), 1 / (10 + steps.start / 10))


def replay_schedule(
    problem: TrainingProblem,
    members: list[Member],
    start: Network,
    rounds: Iterable[Round],
    settings: Settings,
) -> tuple[Network, np.ndarray]:
    """The averaged weights and each member's held-out loss after these rounds, with nothing to decide."""
    trainer = make_trainer(problem, members, start, settings)
    for steps, rate in rounds:
        losses = take_round(trainer, len(members), steps, rate)
    trainer.keep(np.arange(len(members)))
    return trainer.kept(), losses


def train(
    problem: TrainingProblem,
    members: list[Member],
    start: Network,
    schedule: Schedule,
    settings: Settings,
    progress: Callable[[float], None] = lambda done: None,
) -> Trained:
    trainer = make_trainer(problem, members, start, settings)
    outcome = run_schedule(schedule, trainer, len(members), progress)
    return Trained(trainer.kept(), *outcome)


def run_schedule(
    schedule: Schedule, trainer: Trainer, members: int, progress: Callable[[float], None]
) -> tuple[float, list[Round], LossCurve]:
    """The loss, rounds and curve of `Trained`. Members stop together, since one's loss is too noisy."""
    initial = float(take_round(trainer, members, *NO_STEPS)[: schedule.validators].mean())
    taken: list[Round] = []
    # The untrained network is never kept: it knows nothing, and a bootstrap of it would show no error.
    curve = [(0, initial)]
    best = np.inf
    kept = changed = gained = cuts = 0
    for steps, rate in schedule.rounds():
        taken.append((steps, min(rate, schedule.rate * STOPPING.cut**cuts)))
        losses = take_round(trainer, members, *taken[-1])
        loss = float(losses[: schedule.validators].mean())
        if not (np.isfinite(losses).all() and loss <= STOPPING.diverged * initial):
            break
        curve.append((steps.stop, loss))
        if loss < best * (1 - STOPPING.gain):
            changed = gained = steps.stop
        if loss < best * (1 + schedule.slack):
            best = min(best, loss)
            kept = len(taken)
            trainer.keep(np.arange(members))
        # A plateau may yet end in a fall, but a loss that is rising after an early best is overfitting.
        rising = schedule.may_overfit and loss > best * (1 + STOPPING.rise)
        patience = min(schedule.patience, gained) if rising else schedule.patience
        if steps.stop - changed >= max(patience, 3 * len(steps), steps.stop / 5):
            changed = steps.stop
            cuts = cuts + 1
        if cuts > STOPPING.cuts or (kept and schedule.hopeless(curve)):
            break
        progress(max(steps.stop / schedule.max_steps, cuts / (STOPPING.cuts + 1)))
    if not (kept or schedule.may_diverge):
        raise FollmerError("training diverged: the held-out loss blew up; try a lower learning_rate")
    progress(1.0)
    return best, taken[:kept], curve
