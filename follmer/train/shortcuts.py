"""Small networks that stand in for costly ones, each kept only if it passes a held-out check.

One replaces the conditioner's folds. The other gives a row's knots without integrating the flow: it is the
Föllmer paper's end-to-end generator (section 3), with an output for each knot.
"""

from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.backends import get_sampler
from follmer.engine.conditioner import Conditioned, Ensemble, softplus
from follmer.engine.laws import FINE_KNOTS, RowLaws, flow_knots
from follmer.engine.model import KNOT_REACH, Knots, Model
from follmer.engine.options import Options
from follmer.kernels.cpu.law import CpuLawSampler, rising_knots
from follmer.kernels.law_spec import Curve
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import (
    BEND,
    LOG_SCALE_LIMIT,
    Loss,
    Member,
    PiecewiseLinearEncoding,
    TrainingProblem,
)
from follmer.statistics import normal
from follmer.tables.encoder import Encoder
from follmer.train.examples import Examples
from follmer.train.loop import LossCurve, Schedule, fresh_network, train
from follmer.train.policy import SHORTCUTS, Student
from follmer.train.settings import Settings

_PURPOSE = 6
_BODY_SCORES = normal.quantile((np.arange(127) + 0.5) / 127)
_TAIL_SCORES = normal.quantile([0.001, 0.999])
_CHECKED_SHARE = 0.25  # of the steps, after which a hopeless run is ended


@dataclass(frozen=True, eq=False)
class Rows:
    """Encoded features."""

    training: np.ndarray  # real rows and mixtures of them, shuffled
    held: np.ndarray  # real rows that no training row starts from


def rows_to_imitate(examples: Examples, encoder: Encoder, count: int = SHORTCUTS.student.rows) -> Rows:
    """A network could learn the real rows by heart, so most are mixed with another row."""
    rng = examples.generator(_PURPOSE)
    order = rng.permutation(examples.rows)
    held = order[: max(1, min(SHORTCUTS.held_rows, examples.rows // 5))]
    rest = order[len(held) :] if len(order) > len(held) else order
    first, second = (examples.features[rows] for rows in (np.resize(rest, count), rng.choice(order, count)))
    # A swapped category moves whole. A number moves part of the way, unless it has only two values.
    sample = examples.features[order[:1000]]
    between = ((sample > sample.min(axis=0)) & (sample < sample.max(axis=0))).any(axis=0)
    chances = rng.random(first.shape, np.float32)
    for _, place in encoder.category_places():
        chances[:, place], between[place] = chances[:, place.start, None], False
    moved = (chances < SHORTCUTS.swapped) * np.where(between, chances / np.float32(SHORTCUTS.swapped), 1)
    moved[: min(len(rest), count // 2)] = 0
    return Rows(rng.permutation(first + moved * (second - first)), examples.features[held])


def with_student(model: Model, rows: Rows, examples: Examples, settings: Settings) -> tuple[Model, float]:
    """The model with one network for its conditioner, if that is close enough, and how close it came."""
    found, divergence = _taught(model, rows, SHORTCUTS.student, examples.seed, settings)
    worthwhile = model.targets == 1 and examples.rows >= SHORTCUTS.second_rows and settings.max_steps is None
    if found is model and worthwhile and 0 < divergence < SHORTCUTS.second_reach:
        rows = rows_to_imitate(examples, model.encoder, SHORTCUTS.second_student.rows)
        return _taught(model, rows, SHORTCUTS.second_student, examples.seed, settings)
    return found, divergence


def _taught(model: Model, rows: Rows, student: Student, seed: int, settings: Settings) -> tuple[Model, float]:
    conditioner = model.conditioner
    if sum(ensemble.folds for ensemble in conditioner.ensembles) < 2:
        return model, 0.0
    features = np.concatenate([rows.held, rows.training])
    if (exposure := conditioner.exposure) is not None:
        # The exposure must not move a rate, so one network can serve only if nothing else reads it.
        if conditioner.ensembles[0].network.weights[0][:, exposure].any():
            return model, np.inf
        features[:, exposure] = 1
    teacher = conditioner(features, model.response, settings.threads)
    first = conditioner.ensembles[0]
    ramps = first.ramps if len(first.ramps) else conditioner.ensembles[-1].ramps
    # It starts as the first fold, with nothing yet for the other ensemble's ramps and outputs.
    weights, biases = map(list, vars(first.network.select(np.arange(1))).values())
    extra = teacher.outputs.shape[2] - first.network.outputs
    weights[0] = np.pad(weights[0], [(0, 0), (0, len(ramps) - len(first.ramps)), (0, 0)])
    weights[-1], biases[-1] = (
        np.pad(weights[-1], [(0, 0), (0, 0), (0, extra)]),
        np.pad(biases[-1], [(0, 0), (0, extra)]),
    )
    wanted = teacher.outputs - conditioner.bias[:, None]
    problem = _problem(features, wanted, _information(teacher), ramps)
    steps = min(student.steps, settings.max_steps or student.steps)
    start = Network(tuple(weights), tuple(biases))
    network, divergence = _imitate(
        problem, len(rows.held), start, steps, student.rate, student.divergence, seed, settings
    )
    if not divergence <= student.divergence:
        return model, divergence
    if exposure is not None:
        network.biases[0][:] += network.weights[0][:, exposure]
        network.weights[0][:, exposure] = 0
    return replace(
        model, conditioner=replace(conditioner, ensembles=(Ensemble(network, 1, ramps),))
    ), divergence


def _information(teacher: Conditioned) -> np.ndarray:
    """Each output's Fisher information, so that weighted squared errors add up to twice a divergence."""
    outputs = teacher.outputs[0].astype(np.float64)
    conditioner = teacher.conditioner
    first = conditioner.summaries
    targets = len(teacher.response.names)
    information = np.zeros(outputs.shape)
    # A rare event's logit counts as a common one's, since it is the relative error of its chance that
    # matters.
    variance = np.exp(-softplus(outputs[:, first:]) - softplus(-outputs[:, first:]))
    information[:, first:] = np.minimum(variance / (variance.mean(axis=0) + 1e-12), 1) / 4 + 1e-3
    for target in range(targets if first else 0):
        chances = teacher.chances_and_gain(target)[0]
        body = 1.0 if chances is None else np.minimum(chances[0, :, -1] / chances[0, :, -1].mean(), 1) + 1e-3
        slope = (np.abs(outputs[:, target]) - BEND).clip(0, conditioner.reach[target])
        log_scale = outputs[:, targets + target].clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)
        information[:, target], information[:, targets + target] = (
            body * np.exp(2 * (slope - log_scale)),
            2 * body,
        )
    return information[None] / targets


def choose_knots(model: Model, rows: Rows, seed: int, settings: Settings, generate: bool) -> Knots:
    """The fewest knots that follow the flow, and with `generate` the smallest generator that follows them."""
    options = Options(backend="cpu", precision="float32", threads=settings.threads)
    sampler = get_sampler(model, options)[1]
    held = RowLaws.of(model, rows.held[: SHORTCUTS.held_rows // 2], options)
    fine = held.knots
    check = _Check(held)
    for count in SHORTCUTS.knot_counts:
        spaced = Curve(np.ascontiguousarray(fine.values[..., :: (FINE_KNOTS - 1) // (count - 1)]), KNOT_REACH)
        error, tail_error = check(spaced)
        # Shared knots cost a row nothing, so they may as well be close.
        if (
            error <= SHORTCUTS.spacing_error / (1 + 2 * model.unconditional)
            and tail_error <= SHORTCUTS.tail_error / 2
        ):
            break
    if model.unconditional or not generate or count > SHORTCUTS.most_generated:
        return Knots(count, None, error)

    features = np.concatenate([held.rows.features, rows.training[: SHORTCUTS.generator_rows]])
    conditions = model.conditioner(features, model.response, settings.threads).conditions
    knots = flow_knots(sampler, conditions, count, 1)
    # A knot counts by how often a draw lands near it, but a tail's for no less than a tenth of the middle's.
    density = np.exp(-(knots.knots**2) / 2) + 0.1
    weights = np.broadcast_to(density / density.sum(), knots.values.shape)
    problem = _problem(conditions[0], knots.values - knots.knots, weights, PiecewiseLinearEncoding())
    for hidden, steps in SHORTCUTS.generators:
        start = fresh_network(
            [Member(0, seed, np.zeros(0), np.zeros(0))], [conditions.shape[2], *hidden, count]
        )
        start.biases[-1][:] = problem.targets.mean(axis=1)
        start.weights[0][:] *= _read_by_field(model)
        steps = min(steps, settings.max_steps or steps)
        network = _imitate(
            problem, len(held.rows.features), start, steps, SHORTCUTS.rate, np.inf, seed, settings
        )[0]
        generator = Ensemble(network, 1, problem.ramps)
        found = check(rising_knots(generator(held.rows.conditions[0], settings.threads), KNOT_REACH))
        excess = max(found[0] / SHORTCUTS.error, found[1] / SHORTCUTS.tail_error)
        if excess <= 1:
            return Knots(count, generator, found[0])
        if not excess <= SHORTCUTS.hopeless:
            break
    return Knots(count, None, error)


def _read_by_field(model: Model) -> np.ndarray:
    """How much of each input of the condition the field reads, from 0 to 1: (inputs, 1)."""
    sizes = np.linalg.norm(model.field.weights[0][0, -model.condition_width :], axis=1, keepdims=True)
    return sizes / sizes.max()


class _Check:
    """Compares other knots with the flow's own, in the response's units but before any rounding or mass."""

    def __init__(self, held: RowLaws) -> None:
        laws = held.marginal(knots=held.knots)
        support = replace(
            laws.support, step=0.0, least=-np.inf, greatest=np.inf, masses=np.zeros(0), values=np.zeros(0)
        )
        self.laws = replace(laws, support=support, chances=None)
        self.truth = self._draw(laws.knots)
        self.step = laws.support.step / laws.support.divisor

    def __call__(self, knots: Curve) -> tuple[float, float]:
        """The mean error in standard deviations, and the worse of the two tails' relative errors."""
        errors = np.abs(self._draw(knots) - self.truth)
        body = self.truth[:, :-2]
        spread = np.hypot(body.std(axis=1, keepdims=True), self.step / 12**0.5) + 1e-300
        reach = np.maximum(np.abs(self.truth[:, -2:] - np.median(body, axis=1, keepdims=True)), spread)
        return float((errors[:, :-2] / spread).mean()), float((errors[:, -2:] / reach).mean(axis=0).max())

    def _draw(self, knots: Curve) -> np.ndarray:
        scores = np.concatenate([_BODY_SCORES, _TAIL_SCORES], dtype=np.float32)[None, None]
        out = np.empty((*self.laws.shape, scores.size))
        CpuLawSampler(1).draw(replace(self.laws, knots=knots), scores, out)
        return out[0]


def _problem(
    inputs: np.ndarray, wanted: np.ndarray, weights: np.ndarray, ramps: PiecewiseLinearEncoding
) -> TrainingProblem:
    inputs, wanted, weights = (
        np.ascontiguousarray(part, np.float32) for part in (inputs[None], wanted, weights)
    )
    ones = np.ones(inputs.shape[1], np.float32)
    return TrainingProblem(Loss.MATCH, inputs, wanted, weights, ones, SHORTCUTS.batch, ramps=ramps)


def _imitate(
    problem: TrainingProblem,
    held: int,
    start: Network,
    steps: int,
    rate: float,
    aim: float,
    seed: int,
    settings: Settings,
) -> tuple[Network, float]:
    """The trained network, and its loss on the first `held` rows."""

    def settled(curve: LossCurve) -> bool:
        """Far off after a fair share of the steps, or already far closer than it need be."""
        best = min(loss for _, loss in curve)
        return (
            curve[-1][0] >= _CHECKED_SHARE * steps
            and not 1 / SHORTCUTS.ample < best / aim < SHORTCUTS.hopeless
        )

    members = [Member(0, seed, np.arange(held, len(problem.weights)), np.arange(held))]
    # The examples are exact and plentiful, so the rate just tapers: there is no stall to wait for.
    schedule = Schedule(
        rate,
        steps,
        round_steps=100,
        patience=steps,
        hopeless=settled if aim < np.inf else Schedule.hopeless,
        may_diverge=True,
    )
    trained = train(problem, members, start, schedule, replace(settings, backend="cpu"))
    return trained.network, trained.loss
