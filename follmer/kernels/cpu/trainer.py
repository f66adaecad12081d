"""Launching the fused CPU trainer, one member a thread."""

import numpy as np

from follmer.kernels.cpu.chip import CHUNK, TILE
from follmer.kernels.cpu.compiled import Kernel, aligned_zeros, scratch
from follmer.kernels.cpu.layout import Layout
from follmer.kernels.cpu.threads import run_pieces
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Loss, Member, TrainingProblem, held_weights

KERNEL = Kernel("training", "train_member")

_PARAMETERS = 0
_AVERAGED = 3
_LAUNCH_WORK = 1 << 34  # weights times examples: about half a second


class CpuTrainer:
    path = "cpu fused"

    def __init__(
        self, problem: TrainingProblem, members: list[Member], start: Network, threads: int | None = None
    ) -> None:
        self.problem, self.members, self.threads = problem, members, threads
        self.layout = layout = Layout(start, problem.ramps)
        self.best = layout.pack(start)
        self.state = aligned_zeros(4 * self.best.size).reshape(len(members), 4, layout.size)
        self.state[:, _PARAMETERS] = self.state[:, _AVERAGED] = self.best
        time = problem.time
        self.law = np.array([time.low, time.high, time.times_t, time.over_sigma, problem.probit], np.float64)
        constant = problem.base if problem.loss == Loss.EVENT else problem.reach
        self.constants = np.full(problem.targets.shape[2], constant, np.float32)
        self.held_weights = held_weights(problem, members)
        rows = 4 + 2 * problem.targets.shape[2] + layout.outputs + TILE + int(layout.spans[0])
        self.scratch_size = 3 * layout.size + rows * CHUNK + 2 * layout.activations

    def advance(self, active: np.ndarray, steps: range, rates: np.ndarray, ema_rate: float) -> np.ndarray:
        # Ctrl-C is heard only between launches, so a large network's round takes several.
        length = max(1, _LAUNCH_WORK // (self.layout.size * self.problem.batch))
        for start in range(0, max(len(steps), 1), length):
            losses = self._launch(active, steps[start : start + length], rates, ema_rate)
        return losses

    def _launch(self, active: np.ndarray, steps: range, rates: np.ndarray, ema_rate: float) -> np.ndarray:
        problem = self.problem
        layout = self.layout
        sums = np.empty(len(active))

        def launch(place: int) -> None:
            member = self.members[active[place]]
            KERNEL(
                self.state[active[place]], layout.size, layout.shape, layout.layers, layout.outputs,
                layout.spans, layout.ramps, int(problem.loss), self.law, self.constants,
                problem.inputs[member.dataset % len(problem.inputs)], problem.inputs.shape[2],
                problem.targets[member.dataset], problem.widths[member.dataset], problem.targets.shape[2],
                problem.weights, member.train_rows, len(member.train_rows),
                member.held_rows, len(member.held_rows),
                member.key, problem.batch, steps.start, steps.stop,
                float(rates[place]), float(problem.decay), float(problem.lasso), float(ema_rate),
                sums[place:], scratch(self.scratch_size),
            )  # fmt: skip

        run_pieces(launch, range(len(active)), self.threads)
        return sums / self.held_weights[active]

    def keep(self, active: np.ndarray) -> None:
        self.best[active] = self.state[active, _AVERAGED]

    def kept(self) -> Network:
        return self.layout.unpack(self.best)
