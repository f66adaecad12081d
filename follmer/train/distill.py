"""Distilling a flow into a generator, which takes one network evaluation a draw (Föllmer paper, section 3).

The teacher's map from noise to its final state is deterministic, so the generator is a plain regression on
pairs that the fused sampler makes. It keeps the teacher's encoder, conditioner and response.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Real

import numpy as np

from follmer.engine.laws import states
from follmer.engine.limits import MAX_LAYERS, layer_widths
from follmer.engine.model import Model, Solver
from follmer.engine.options import Options
from follmer.engine.solvers import generator_table
from follmer.errors import FollmerError
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import TIME_INPUTS, Flow, Network, adds_noise
from follmer.kernels.training_spec import Member, TrainingProblem
from follmer.progress import Progress, silent
from follmer.train.loop import Schedule, fresh_network, train
from follmer.train.pairs import choose_conditions, teacher_pairs
from follmer.train.settings import Settings
from follmer.train.soap import enlarged

# The mean distance allowed, in conditional standard deviations. It costs about half a percent of CRPS.
TOLERANCE = 0.05
STRAY_DISTANCE = 0.25  # a draw this far from the teacher's has strayed, as one between two modes does

_FRESH_RATE = 1e-2
_INHERITED_RATE = 2e-3
_HOPELESS = 3.0  # a large generator this many tolerances away ends the search
_HELD_DRAWS = 128
_LEVEL_SCORES = np.linspace(-3.1, 3.1, 63, dtype=np.float32)  # noise for the levels from 0.1% to 99.9%


@dataclass(frozen=True)
class Fidelity:
    """How a generator compares with its teacher on held-out conditions, given the same noise.

    Distances are in the teacher's conditional standard deviations, and for the worst target.
    """

    distance: float  # the mean; it bounds the Wasserstein-1 distance from above
    strays: float  # the share of draws further than STRAY_DISTANCE
    reversal: float  # for one target, the furthest that a row's map runs backwards, on average; else 0

    @property
    def needs(self) -> float:
        """The least tolerance that admits it."""
        return float(np.nan_to_num(np.max([self.distance, 10 * self.strays, self.reversal]), nan=math.inf))


@dataclass(frozen=True)
class Attempt:
    hidden: tuple[int, ...]
    steps: int
    batch: int
    aim: float = 1.0  # the share of the tolerance that ends the search; less while growing is cheap


def distill(
    model: Model,
    features: np.ndarray | None,
    seed: int,
    *,
    hidden: tuple[int, ...] | None = None,
    tolerance: float = TOLERANCE,
    backend: str = "auto",
    threads: int | None = None,
    progress: Progress = silent,
) -> Model:
    """A small generator within `tolerance` of the model; its `record["distillation"]` says how near.

    `features` are encoded conditions, (rows, width). Without them, conditions are made up from the model's
    outline. `hidden` fixes the generator's layers, so that only its training grows.
    """
    teacher = _checked_teacher(model)
    settings = Settings(backend=backend, threads=threads)
    if not isinstance(tolerance, Real) or not 0 < float(tolerance) < math.inf:
        raise FollmerError(f"tolerance must be a positive number, not {tolerance!r}")
    attempts = _attempts(teacher.field.hidden)
    if hidden is not None:
        attempts = [replace(attempt, hidden=layer_widths("hidden", hidden)) for attempt in attempts]
    rng = np.random.default_rng([seed, Stream.DISTILLATION])
    progress("pairs", 0.0)
    conditions = choose_conditions(teacher, features, rng, threads)
    problem = teacher_pairs(teacher, conditions, rng, Options(backend=backend, threads=threads))
    judge = _Validation(teacher, conditions.held, rng, threads)
    progress("pairs", 1.0)

    tried: list[tuple[Fidelity, Attempt, Network]] = []
    keys = stream_keys(seed, Stream.DISTILLATION, range(len(attempts))).tolist()
    for attempt, key in zip(attempts, keys, strict=True):
        stage = partial(progress, f"generator {_spelt(attempt.hidden)}")
        field = _fit(problem, teacher.field, attempt, key, settings, stage)
        fidelity = judge.compare(field, half_precision=False)
        tried.append((fidelity, attempt, field))
        hopeless = attempt.aim == 1 and not fidelity.distance < _HOPELESS * tolerance
        if fidelity.needs <= attempt.aim * tolerance or hopeless:
            break
    fidelity, attempt, field = min(tried, key=lambda entry: entry[0].needs)
    if fidelity.needs > tolerance:
        raise _refusal(fidelity, tolerance, conditions.real)

    # Quantiles are always taken in float32, so only the draws must bear 16-bit products.
    rough = replace(judge.compare(field, half_precision=True), reversal=fidelity.reversal)
    half_precision = rough.needs <= tolerance and rough.distance <= fidelity.distance + 0.1 * tolerance
    fidelity = rough if half_precision else fidelity
    report = asdict(fidelity) | {
        "tolerance": float(tolerance),
        "hidden": list(attempt.hidden),
        "steps": attempt.steps,
        "teacher_evaluations": len(teacher.solver.table),
        "conditions": "real" if conditions.real else "made-up",
        "seed": seed,
    }
    solver = Solver("generator", 1, generator_table(), bool(half_precision), fidelity.distance)
    record = teacher.record | {"distillation": report}
    return replace(teacher, kind="generator", field=field, solver=solver, flow_map=None, record=record)


def describe(generator: Model) -> str:
    """Two sentences for the user about a generator that `distill` returned."""
    report = generator.record["distillation"]
    return (
        f"One evaluation of a {_spelt(report['hidden'])} generator replaces {report['teacher_evaluations']} "
        f"of the model's. On held-out {report['conditions']} conditions, its draws lie on average "
        f"{report['distance']:.3f} conditional standard deviations from the model's."
    )


def _spelt(hidden: tuple[int, ...]) -> str:
    return "×".join(map(str, hidden))


def _checked_teacher(model: Model) -> Model:
    if model.kind == "generator":
        raise FollmerError("this model is already a distilled generator")
    if adds_noise(model.solver.table):
        raise FollmerError("this model's solver is stochastic, so it has no map from noise to learn")
    return model.fitted()


def _refusal(best: Fidelity, tolerance: float, real: bool) -> FollmerError:
    advice = "Keep the model itself" if real else "Give real conditions, such as the training table"
    return FollmerError(
        f"no generator came close enough to the model: the best was {best.distance:.3f} conditional standard "
        f"deviations away, with {best.strays:.1%} of its draws astray and quantiles out of order by "
        f"{best.reversal:.3f}. {advice}; or, to accept a poorer generator, raise the tolerance from "
        f"{tolerance:g} to about {1.2 * best.needs:.2g}"
    )


def _attempts(field: tuple[int, ...]) -> list[Attempt]:
    """From small to large. Depth is what makes the jump between two modes sharp."""
    deeper, deepest = ((*field, *field[-1:] * extra)[:MAX_LAYERS] for extra in (1, 2))
    return [
        Attempt((16, 16), 6_000, 256, aim=0.2),
        Attempt((32, 32), 12_000, 256, aim=0.3),
        Attempt((32, 32, 32), 30_000, 256, aim=0.5),
        Attempt(deeper, 60_000, 512),
        Attempt(deepest, 60_000, 1024),
        Attempt((max(*field, 128),) * len(deepest), 60_000, 1024),
    ]


def _fit(
    problem: TrainingProblem,
    teacher: Network,
    attempt: Attempt,
    key: int,
    settings: Settings,
    progress: Callable[[float], None],
) -> Network:
    _, pairs, targets = problem.targets.shape
    held, rows = np.split(np.arange(pairs), [min(pairs // 16, 8192)])
    members = [Member(0, key, np.random.default_rng(key).permutation(rows), held)]
    fresh = fresh_network(members, problem.layer_sizes(attempt.hidden))
    fresh.weights[0][:, targets:] *= 0.3  # the noise matters more than any one feature
    inherited = _inherit(fresh, teacher)
    # The pairs are exact and plentiful, so the rate just tapers: there is no stall to wait for.
    rate = _INHERITED_RATE if inherited else _FRESH_RATE
    schedule = Schedule(rate, attempt.steps, round_steps=100, patience=attempt.steps)
    problem = replace(problem, batch=attempt.batch)
    network = train(problem, members, inherited or fresh, schedule, settings, progress).network
    # Every back end hands a field the time, which a generator ignores.
    first = np.insert(network.weights[0], [targets] * TIME_INPUTS, 0, axis=1)
    return replace(network, weights=(first, *network.weights[1:]))


def _inherit(start: Network, teacher: Network) -> Network | None:
    """`start`, holding the teacher's field at t = 0 in its first units, or `None` if that does not fit.

    There the field is the conditional mean, which can be the hardest part to learn.
    """
    extra = len(start.hidden) - len(teacher.hidden)
    needed = (*teacher.hidden, *teacher.hidden[-1:] * extra)
    if extra < 0 or any(have < need for have, need in zip(start.hidden, needed, strict=True)):
        return None
    targets = teacher.outputs
    weights = list(teacher.weights)
    biases = list(teacher.biases)
    biases[0] = biases[0] + weights[0][:, targets + 1]  # σ = 1
    weights[0] = np.delete(weights[0], range(targets, targets + TIME_INPUTS), axis=1)
    return enlarged(Network(tuple(weights), tuple(biases)), start)


class _Validation:
    """The teacher's draws on held-out conditions, before any point mass, rounding or bound."""

    def __init__(self, teacher: Model, features: np.ndarray, rng: np.random.Generator, threads: int | None):
        targets = teacher.targets
        noise = rng.standard_normal((len(features), _HELD_DRAWS, targets), np.float32)
        if targets == 1:
            noise = np.concatenate([noise, np.tile(_LEVEL_SCORES[:, None], (len(features), 1, 1))], axis=1)
        self.conditions = teacher.conditioner(features, teacher.response, threads).conditions
        self.noise = noise[None]
        self.residuals = teacher.residuals
        self.threads = threads
        self.truth = self._draw(teacher.field, teacher.solver.table, False)[:, :_HELD_DRAWS]
        self.spread = self.truth.std(axis=1, keepdims=True) + 1e-30

    def compare(self, field: Network, half_precision: bool) -> Fidelity:
        drawn, levels = np.split(self._draw(field, generator_table(), half_precision), [_HELD_DRAWS], axis=1)
        gaps = np.abs(drawn - self.truth) / self.spread
        falls = (np.maximum.accumulate(levels, axis=1) - levels) / self.spread
        return Fidelity(
            float(gaps.mean(axis=(0, 1)).max()),
            float((gaps > STRAY_DISTANCE).mean(axis=(0, 1)).max()),
            float(falls.max(axis=1, initial=0).mean()),
        )

    def _draw(self, field: Network, table: np.ndarray, half_precision: bool) -> np.ndarray:
        sampler = CpuSampler(Flow(field, table), half_precision, self.threads)
        final = states(sampler, self.conditions, self.noise, 1)[0]
        return np.stack([self.residuals[0, at](final[..., at]) for at in range(field.outputs)], axis=2)
