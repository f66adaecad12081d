"""Few-step draws for several targets: a network that jumps along the flow between fixed times.

The Föllmer paper's discussion proposes learning the flow map between two times. This network has the field's
inputs, and gives the mean of `u` over the step that starts at its time, so every back end runs it as a field
with a table of Euler steps. It is kept only if it passes the check that the solver passed.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from follmer.engine.laws import states
from follmer.engine.model import FlowMap, Model, Solver
from follmer.engine.solvers import jump_table, midpoint_table, solver_table
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.noise import Stream
from follmer.kernels.sampling_spec import TIME_INPUTS, Flow, Network
from follmer.kernels.training_spec import Member
from follmer.progress import Progress
from follmer.train.loop import fresh_network
from follmer.train.policy import FLOW_MAP, GROWTH, SOLVER
from follmer.train.settings import Settings
from follmer.train.shortcuts import Rows
from follmer.train.soap import minimise, too_wide
from follmer.train.steps import as_residuals, mean_error

_LONGEST = 4  # evaluations; the shorter maps use every second or fourth of its angles
_ANGLES = math.pi / 2 * (1 - np.linspace(1, 0, _LONGEST + 1) ** 1.5)


def fit_flow_map(
    model: Model, rows: Rows, grown: bool, seed: int, settings: Settings, progress: Progress
) -> FlowMap | None:
    """The cheapest map within the solver's error, of a series in which each costs about half of the last."""
    if model.targets == 1 or settings.max_steps is not None or model.record["rows"] < GROWTH.least_rows:
        return None
    if too_wide(model.field):
        return None
    rng = np.random.default_rng([seed, Stream.DISTILLATION])
    teacher = _Teacher(model, rows, FLOW_MAP.grown_paths if grown else FLOW_MAP.paths, rng, settings.threads)
    steps = FLOW_MAP.grown_steps if grown else FLOW_MAP.steps
    limit = SOLVER.margin * SOLVER.error
    counts = [count for count in (_LONGEST, 2, 1) if FLOW_MAP.saving * count <= len(model.solver.table)]
    narrow = [model.field.inputs, *(width // 2 for width in model.field.hidden), model.targets]
    # Each entry gives the evaluations, and the starting weights unless they are the last map's.
    series: list[tuple[int, Network | None]] = [(count, None) for count in counts]
    if min(narrow[1:-1]) >= max(FLOW_MAP.least_width, 2 * model.targets):
        series.append(
            (1, fresh_network([Member(0, int(rng.integers(2**63)), np.zeros(0), np.zeros(0))], narrow))
        )

    network = model.field
    best = None
    for count, fresh in series:
        network = fresh or network
        table = jump_table(_ANGLES[:: _LONGEST // count])
        for _ in range(FLOW_MAP.cycles):
            network = teacher.teach(network, count, steps, progress)
            error = teacher.error(network, table, False)
            if not limit <= error < FLOW_MAP.within_reach * limit:
                break
        if not error < limit:
            break
        rough = teacher.error(network, table, True)
        best = FlowMap(
            network, Solver("flow map", count, table, rough < limit, rough if rough < limit else error)
        )
    return best


@dataclass(frozen=True, eq=False)
class _Teacher:
    """The flow, finely solved."""

    model: Model
    rows: Rows
    count: int  # of trajectories to learn from
    rng: np.random.Generator
    threads: int | None

    def teach(self, start: Network, evaluations: int, steps: int, progress: Progress) -> Network:
        conditions, paths = self._paths
        angles = _ANGLES[:: _LONGEST // evaluations, None].astype(np.float32)
        paths = paths[:: _LONGEST // evaluations]
        stage = np.arange(FLOW_MAP.batch) % evaluations
        times = np.hstack([np.sin(angles), np.cos(angles)])[stage]
        lengths = np.diff(angles, axis=0)[stage]

        def batch(step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            own = self.rng.integers(paths.shape[1], size=len(stage))
            z, later = paths[stage, own], paths[stage + 1, own]
            inputs = np.hstack([z, times, conditions.take(own * len(conditions) // paths.shape[1], axis=0)])
            return inputs, (later - z) / lengths, lengths

        def show(done: float) -> None:
            progress("flow map", done)

        network = minimise(start, batch, steps, FLOW_MAP.rate, 0.0, show, FLOW_MAP.bend)
        network.weights[0][:, self.model.targets + TIME_INPUTS :][:, ~self._read] = 0
        return network

    def error(self, network: Network, table: np.ndarray, half_precision: bool) -> float:
        """As `Solver.error`, on rows that were not learnt from."""
        conditions, noise, truth = self._held
        drawn = self._run(network, table, conditions, noise, half_precision)
        return mean_error(as_residuals(self.model.residuals, drawn), truth)

    @cached_property
    def _read(self) -> np.ndarray:
        """The inputs of the condition that the field reads. The map ignores the others too."""
        return np.asarray(self.model.field.weights[0][0, self.model.targets + TIME_INPUTS :].any(axis=1))

    def _conditions(self, features: np.ndarray) -> np.ndarray:
        return self.model.conditioner(features, self.model.response, self.threads).conditions[0] * self._read

    @cached_property
    def _paths(self) -> tuple[np.ndarray, np.ndarray]:
        """Conditions, and the state at each angle: (angles, trajectories, targets), a row's together."""
        model = self.model
        conditions = self._conditions(self.rows.training[: self.count // 2])
        noise = self.rng.standard_normal(
            (len(conditions), self.count // len(conditions), model.targets), np.float32
        )
        noise[::4, 0] *= 1 + 1.5 / model.targets**0.5  # the tails need more than chance would give them
        paths = [noise]
        steps = 2 + len(model.solver.table) // _LONGEST
        for angle, later in pairwise(_ANGLES):
            table = midpoint_table(np.linspace(angle, later, steps + 1), model.time_range)
            paths.append(self._run(model.field, table, conditions, paths[-1]))
        return conditions, np.reshape(paths, (len(paths), -1, model.targets))

    @cached_property
    def _held(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        model = self.model
        conditions = self._conditions(self.rows.held)
        noise = self.rng.standard_normal((len(conditions), SOLVER.draws, model.targets), np.float32)
        table = solver_table("midpoint", max(16, 3 * len(model.solver.table)), True, model.time_range)
        return (
            conditions,
            noise,
            as_residuals(model.residuals, self._run(model.field, table, conditions, noise)),
        )

    def _run(
        self,
        network: Network,
        table: np.ndarray,
        conditions: np.ndarray,
        z: np.ndarray,
        half_precision: bool = False,
    ) -> np.ndarray:
        sampler = CpuSampler(Flow(network, table), half_precision, self.threads)
        return states(sampler, conditions[None], z[None], 1)[0]
