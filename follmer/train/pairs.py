"""What a generator learns from: conditions, and the teacher's pairs of noise and final state at them."""

from dataclasses import dataclass

import numpy as np

from follmer.engine.backends import make_sampler
from follmer.engine.conditioner import Ensemble
from follmer.engine.laws import states
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.sampling_spec import Flow
from follmer.kernels.training_spec import BATCH_MULTIPLE, Loss, TrainingProblem
from follmer.train.feature_summary import summarise_features
from follmer.train.synthetic import cluster_rows, copula_rows

_PAIRS = 1 << 20
_PAIR_VALUES = 1 << 26
_DRAWS = 8
_HELD_ROWS = 512
_REAL_ROWS = 50  # fewer are too few to hold any out


@dataclass(frozen=True, eq=False)
class Conditions:
    """Encoded rows."""

    training: np.ndarray  # (rows, width)
    trust: np.ndarray  # (rows,), each one's weight
    held: np.ndarray  # never trained on
    real: bool  # the held-out rows are the user's, and not made up


def choose_conditions(
    teacher: Model, features: np.ndarray | None, rng: np.random.Generator, threads: int | None
) -> Conditions:
    encoder = teacher.encoder
    feature_summaries = [teacher.feature_summary] if teacher.feature_summary else []
    rows = max(min(_PAIRS, _PAIR_VALUES // teacher.field.inputs) // _DRAWS, 128)
    real = np.zeros((0, encoder.width), np.float32) if features is None else np.asarray(features, np.float32)
    if real.shape[1:] != (encoder.width,) or not np.isfinite(real).all():
        raise FollmerError(f"features must be finite and encoded, (rows, {encoder.width}), not {real.shape}")
    real = real[rng.permutation(len(real))[: rows + _HELD_ROWS]]
    held, real = np.split(real, [min(len(real) // 5, _HELD_ROWS) if len(real) >= _REAL_ROWS else 0])
    if len(held):
        feature_summaries.append(summarise_features(real))
    if not feature_summaries:
        raise FollmerError(f"this model has no outline of its features; give {_REAL_ROWS} conditions or more")

    # Real rows alone could be learnt by heart, and may cover less than the model does.
    near = [real[rng.integers(len(real), size=min(rows // 4, 100 * len(real)))] if len(real) else real]
    near += [
        cluster_rows(feature_summary, encoder, rows // 2 // len(feature_summaries), rng)
        for feature_summary in feature_summaries
    ]
    share = (rows - sum(map(len, near))) // len(feature_summaries)
    broad = [copula_rows(feature_summary, encoder, share, rng) for feature_summary in feature_summaries]
    training = rng.permutation(np.concatenate(near + broad))
    judged_on_real = len(held) > 0
    if not judged_on_real:
        source = cluster_rows if len(feature_summaries[0].cluster_shares) else copula_rows
        held = source(feature_summaries[0], encoder, _HELD_ROWS, rng)

    trust = np.ones(len(training))
    typical = rng.permutation(np.concatenate(near))[:_HELD_ROWS]
    if teacher.conditioner.summaries and len(typical) >= _REAL_ROWS:
        stack = teacher.conditioner.ensembles[0]
        # Where the real rows lie on a thin surface, the copula's miss it, and the folds disagree on them.
        usual = np.quantile(_disagreement(stack, teacher.targets, typical, threads), 0.95)
        trust = (
            np.minimum(1, (usual + 0.1) / (_disagreement(stack, teacher.targets, training, threads) + 0.1))
            ** 2
        )
    return Conditions(training, trust, held, judged_on_real)


def _disagreement(stack: Ensemble, targets: int, features: np.ndarray, threads: int | None) -> np.ndarray:
    """The spread of the folds' locations, in scales: (rows,)."""
    folds = Stack(stack.network, stack.ramps)
    outputs = [folds.average(features, range(fold, fold + 1), threads) for fold in range(stack.folds)]
    location = np.stack(outputs)[..., :targets]
    scale = np.exp(np.stack(outputs)[..., targets : 2 * targets])
    return (location.std(axis=0) / np.median(scale, axis=0)).max(axis=1)


def teacher_pairs(
    teacher: Model, conditions: Conditions, rng: np.random.Generator, options: Options
) -> TrainingProblem:
    """Inputs are the noise, then the condition. A target is the teacher's final state less the noise."""
    targets = teacher.targets
    noise = rng.standard_normal((len(conditions.training), _DRAWS, targets), np.float32)
    noise[:, 0] *= 1 + 1 / targets  # far quantiles need more pairs than chance would give them
    given = teacher.conditioner(conditions.training, teacher.response, options.threads).conditions
    flow = Flow(teacher.field, teacher.solver.table)
    final = states(make_sampler(flow, options, False), given, noise[None], 1)

    inputs = np.empty((*noise.shape[:2], targets + given.shape[2]), np.float32)
    inputs[..., :targets], inputs[..., targets:] = noise, given[0, :, None]
    jumps = (final - noise).astype(np.float32).reshape(1, -1, targets)
    # An error counts in units of its condition's spread.
    variance = final[0].var(axis=1).mean(axis=1)
    weights = np.repeat(conditions.trust / (variance + 0.25 * np.median(variance) + 1e-30), _DRAWS)
    weights = (weights / weights.mean()).astype(np.float32)
    inputs = inputs.reshape(1, len(weights), -1)
    return TrainingProblem(Loss.SQUARED, inputs, jumps, np.zeros_like(jumps), weights, BATCH_MULTIPLE)
