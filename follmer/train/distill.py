"""Distilling a flow into a generator, which takes one network evaluation a draw (Föllmer paper, section 3).

The teacher's map from noise to its final state is deterministic, so the generator is a plain regression on
pairs that the fused sampler makes. It keeps the teacher's encoder, location-scale network and transform.
"""

import math
from dataclasses import asdict, dataclass, replace
from numbers import Real

import numpy as np

from follmer.engine.backends import Options, make_sampler
from follmer.engine.limits import layer_widths
from follmer.engine.model import Model, Solver
from follmer.engine.sampling import condition
from follmer.engine.solvers import generator_table
from follmer.errors import FollmerError
from follmer.kernels.contract import NOISE_COLUMN, TIME_INPUTS, Batch, Flow, Network, Transform
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.lesson import Lesson, Loss, Member
from follmer.kernels.noise import Stream, stream_keys
from follmer.train.loop import Schedule, fresh_network, train
from follmer.train.outline import made_up_features, outline_of
from follmer.train.settings import Progress, Settings, silent

TOLERANCE = 0.02  # the mean distance from the teacher, in conditional standard deviations
STRAY_DISTANCE = 0.25  # a draw this far from the teacher's has strayed, as one between two modes does

# Hidden layers and training steps, tried in turn. Depth makes the jump between two modes sharp.
LADDER: tuple[tuple[tuple[int, ...], int], ...] = (
    ((32, 32), 12_000),
    ((48, 48, 48), 40_000),
    ((64, 64, 64, 64), 120_000),
    ((128, 128, 128, 128), 150_000),
)
_BATCH, _RATE = 256, 6e-3
_PAIRS, _PAIR_VALUES, _PAIR_DRAWS = 1 << 20, 1 << 26, 8
_HELD_ROWS, _HELD_DRAWS = 512, 128
_REAL_ROWS = 50  # fewer are too few to hold any out
_LEVEL_SCORES = np.linspace(-3.5, 3.5, 57, dtype=np.float32)  # the noise values at which monotony is checked
TUNE = dict(zscale=3.0)


@dataclass(frozen=True)
class Fidelity:
    """How a generator compares with its teacher on held-out conditions, given the same noise.

    Distances are in the teacher's conditional standard deviations, and for the worst target.
    """

    distance: float  # the mean; it bounds the Wasserstein-1 distance from above
    strays: float  # the share of draws further than STRAY_DISTANCE
    reversal: float  # for one target, the furthest that 99% of the rows' maps run backwards; else 0

    def excess(self, tolerance: float) -> float:
        """At most 1 for a generator that is good enough."""
        return float(np.max([self.distance, 2 * self.strays, self.reversal])) / tolerance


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
    """The smallest generator within `tolerance` of the model; its `record["distillation"]` says how near.

    `features` are encoded conditions, (rows, width). Without them, conditions are made up from the model's
    outline. `hidden` fixes the generator's layers, so that only its training grows.
    """
    teacher, settings = _checked_teacher(model), Settings(backend=backend, threads=threads)
    if not isinstance(tolerance, Real) or not 0 < float(tolerance) < math.inf:
        raise FollmerError(f"tolerance must be a positive number, not {tolerance!r}")
    fixed = None if hidden is None else layer_widths("hidden", hidden)
    rng = np.random.default_rng([seed, Stream.DISTILLATION])
    keys = stream_keys(seed, Stream.DISTILLATION, range(len(LADDER))).tolist()
    progress("pairs", 0.0)
    training, held, source = _conditions(teacher, features, rng)
    lesson = _pairs(teacher, training, rng, Options(backend=backend, threads=threads))
    judge = _Judge(teacher, held, rng, threads)
    progress("pairs", 1.0)

    tried: list[Fidelity] = []
    for (widths, steps), key in zip(LADDER, keys, strict=True):
        widths = fixed or widths
        stage = f"generator {'×'.join(map(str, widths))}"
        field = _fit(lesson, widths, steps, key, settings, stage, progress)
        tried.append(fidelity := judge.compare(field, reduced=False))
        if fidelity.excess(tolerance) > 1:
            continue
        # Rounding is a noise of its own, which may reverse close quantiles: the same limits decide.
        rough = judge.compare(field, reduced=True)
        reduced = rough.excess(tolerance) <= 1
        fidelity = rough if reduced else fidelity
        report = asdict(fidelity) | {
            "tolerance": float(tolerance),
            "hidden": list(widths),
            "steps": steps,
            "teacher_evaluations": len(teacher.solver.table),
            "conditions": source,
            "seed": seed,
        }
        return replace(
            teacher,
            kind="generator",
            field=field,
            solver=Solver("generator", 1, generator_table(), reduced, fidelity.distance),
            record=teacher.record | {"distillation": report},
        )
    best = min(tried, key=lambda fidelity: fidelity.excess(tolerance))
    raise FollmerError(
        f"no generator came close enough to the model: the best was {best.distance:.1%} of a conditional "
        f"standard deviation away, with {best.strays:.1%} of its draws astray and quantiles out of order by "
        f"{best.reversal:.1%}. Keep the model itself, or accept such a generator with a tolerance of "
        f"{math.ceil(1000 * best.excess(1.0)) / 1000:g} in place of {tolerance:g}"
    )


def describe(generator: Model) -> str:
    """One sentence for the user about a generator that `distill` returned."""
    report = generator.record["distillation"]
    return (
        f"A {'×'.join(map(str, report['hidden']))} generator replaces {report['teacher_evaluations']} "
        f"evaluations. On held-out {report['conditions']} conditions its draws lie {report['distance']:.1%} "
        "of a conditional standard deviation from the model's."
    )


def _checked_teacher(model: Model) -> Model:
    if model.kind == "generator":
        raise FollmerError("this model is already a distilled generator")
    if model.solver.table[:, NOISE_COLUMN].any():
        raise FollmerError("this model's solver is stochastic, so it has no map from noise to learn")
    return model.fitted()


def _conditions(
    teacher: Model, features: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, str]:
    """Encoded rows to learn on, rows to judge on, and where the latter came from."""
    encoder, outlines = teacher.encoder, [teacher.outline] if teacher.outline else []
    rows = max(min(_PAIRS, _PAIR_VALUES // (teacher.field.inputs + teacher.targets)) // _PAIR_DRAWS, 128)
    real = np.zeros((0, encoder.width), np.float32) if features is None else np.asarray(features, np.float32)
    if real.shape[1:] != (encoder.width,) or not np.isfinite(real).all():
        raise FollmerError(f"features must be finite and encoded, (rows, {encoder.width}), not {real.shape}")
    real = real[rng.permutation(len(real))[: rows + _HELD_ROWS]]
    held, real = np.split(real, [min(len(real) // 5, _HELD_ROWS) if len(real) >= _REAL_ROWS else 0])
    if len(held):
        outlines.append(outline_of(real))
    if not outlines:
        raise FollmerError(
            f"this model has no outline of its features; give at least {_REAL_ROWS} conditions"
        )
    # Real rows are few, and alone they could be learnt by heart. They may also cover less than the model does.
    parts = [real[rng.integers(len(real), size=min(rows // 3, 100 * len(real)))]] if len(real) else []
    share = (rows - sum(map(len, parts))) // len(outlines)
    parts += [made_up_features(outline, encoder, share, rng) for outline in outlines]
    training = rng.permutation(np.concatenate(parts))
    if len(held):
        return training, held, "real"
    return training, made_up_features(outlines[0], encoder, _HELD_ROWS, rng), "made-up"


def _in_state_units(teacher: Model, features: np.ndarray, noise: np.ndarray, threads: int | None) -> Batch:
    batch = condition(teacher, features, threads)
    location, scale = np.zeros_like(batch.location), np.ones_like(batch.scale)
    return replace(batch, location=location, scale=scale, draws=noise.shape[1], noise=noise[None])


def _pairs(teacher: Model, features: np.ndarray, rng: np.random.Generator, options: Options) -> Lesson:
    """Inputs are the noise, then the condition. A target is the teacher's final state less the noise."""
    targets = teacher.targets
    noise = rng.standard_normal((len(features), _PAIR_DRAWS, targets), np.float32)
    noise[:, 0] *= 2  # far quantiles need more pairs than chance would give them
    batch, states = _in_state_units(teacher, features, noise, options.threads), np.empty((1, *noise.shape))
    flow = Flow(teacher.field, teacher.solver.table, Transform.identity(targets))
    make_sampler(flow, options, False).draw(batch, states)

    inputs = np.empty((*noise.shape[:2], targets + batch.conditions.shape[2]), np.float32)
    inputs[..., :targets], inputs[..., targets:] = noise, batch.conditions[0, :, None]
    jumps = (states - noise).astype(np.float32).reshape(1, -1, targets)
    # An error counts in proportion to its condition's spread.
    variance = states[0].var(axis=1).mean(axis=1)
    weights = np.repeat(1 / (variance + 0.25 * np.median(variance) + 1e-30), _PAIR_DRAWS)
    weights = (weights / weights.mean()).astype(np.float32)
    return Lesson(
        Loss.SQUARED, inputs.reshape(1, len(weights), -1), jumps, np.zeros_like(jumps), weights, _BATCH
    )


def _fit(
    lesson: Lesson,
    hidden: tuple[int, ...],
    steps: int,
    key: int,
    settings: Settings,
    stage: str,
    progress: Progress,
) -> Network:
    _, pairs, targets = lesson.targets.shape
    held, rows = np.split(np.arange(pairs), [min(pairs // 16, 8192)])
    members = [Member(0, key, rows, held)]
    start = fresh_network(members, lesson.layer_sizes(hidden))
    start.weights[0][:, :targets] = (
        TUNE["zscale"] * np.random.default_rng(key).standard_normal((targets, hidden[0])) / targets**0.5
    )
    start.weights[0][:, targets:] *= TUNE.get("cscale", 1)
    # The pairs are exact and plentiful, so the rate just tapers: there is no stall to wait for.
    schedule = Schedule(TUNE.get("rate", _RATE), steps, round_steps=100, patience=steps)
    trained = train(lesson, members, start, schedule, settings, lambda done: progress(stage, done))
    first, *rest = trained.network.weights
    return replace(trained.network, weights=(np.insert(first, [targets] * TIME_INPUTS, 0, axis=1), *rest))


class _Judge:
    """The teacher's draws on held-out conditions, before any point mass, rounding or bound."""

    def __init__(self, teacher: Model, features: np.ndarray, rng: np.random.Generator, threads: int | None):
        targets = teacher.targets
        noise = rng.standard_normal((len(features), _HELD_DRAWS, targets), np.float32)
        if targets == 1:
            noise = np.concatenate([noise, np.tile(_LEVEL_SCORES[:, None], (len(features), 1, 1))], axis=1)
        self.batch, self.threads = _in_state_units(teacher, features, noise, threads), threads
        self.transform = Transform.identity(targets, teacher.response.transform.tail)
        self.truth = self._draw(teacher.field, teacher.solver.table, False)[:, :_HELD_DRAWS]
        self.spread = self.truth.std(axis=1, keepdims=True) + 1e-30

    def compare(self, field: Network, reduced: bool) -> Fidelity:
        drawn, levels = np.split(self._draw(field, generator_table(), reduced), [_HELD_DRAWS], axis=1)
        gaps = np.abs(drawn - self.truth) / self.spread
        falls = (np.maximum.accumulate(levels, axis=1) - levels) / self.spread
        return Fidelity(
            float(gaps.mean(axis=(0, 1)).max()),
            float((gaps > STRAY_DISTANCE).mean(axis=(0, 1)).max()),
            float(np.quantile(falls.max(axis=1, initial=0), 0.99)),
        )

    def _draw(self, field: Network, table: np.ndarray, reduced: bool) -> np.ndarray:
        out = np.empty((1, self.batch.rows, self.batch.draws, field.outputs))
        CpuSampler(Flow(field, table, self.transform), reduced, self.threads).draw(self.batch, out)
        return out[0]
