"""Holding a heavy tail to the training total.

One residual curve serves narrow rows and wide ones. Where it is heavy, or a log link magnifies it, what suits
the narrow rows can give the wide ones values far beyond any seen, and those decide the mean. So the tail's
shape is changed just enough for the observed total to be a typical one of the model's.
"""

from dataclasses import replace

import numpy as np

from follmer.engine.laws import RowLaws
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.kernels.cpu.law import CpuLawSampler
from follmer.kernels.law_spec import Counters, Curve, Laws
from follmer.kernels.noise import Stream, stream_keys
from follmer.train.examples import Examples
from follmer.train.policy import TAILS
from follmer.train.tails import SCORES, ResidualLaw, rising

_BISECTIONS = 7


def with_typical_totals(
    model: Model, laws: list[list[ResidualLaw]], examples: Examples, y: np.ndarray, threads: int | None
) -> tuple[Model, list[list[ResidualLaw]]]:
    """The model, and its laws with their new shapes. `y` is (replicates, rows, targets)."""
    values = model.residuals.values.copy()
    laws = [list(own) for own in laws]
    rows = slice(None, None, -(-examples.rows // TAILS.sample_rows))
    for replicate, own in enumerate(laws):
        row_laws = None
        for target, law in enumerate(own):
            support = model.response.supports[target]
            outcomes = y[replicate, rows, target]
            side = 1 if outcomes.mean() >= np.median(outcomes) else -1
            tail = law.upper if side > 0 else law.lower
            unbounded = np.isinf(support.greatest if side > 0 else support.least)
            if not unbounded or not (support.softness or tail.shape > TAILS.heavy_shape):
                continue
            options = Options(backend="cpu", threads=threads)
            row_laws = row_laws or RowLaws.of(model.select(replicate), examples.features[rows], options)
            marginal = row_laws.marginal(target, row_laws.knots if model.targets == 1 else None)
            change = _shape_change(marginal, side, outcomes, examples.weights[rows], examples.seed, threads)
            values[replicate, target] = _reshaped(values[replicate, target], side, change)
            changed = replace(tail, shape=tail.shape + change)
            own[target] = replace(law, upper=changed) if side > 0 else replace(law, lower=changed)
    return replace(model, residuals=replace(model.residuals, values=values)), laws


def _reshaped(values: np.ndarray, side: int, change: float) -> np.ndarray:
    if not change:
        return values
    middles = side * (SCORES[1:] + SCORES[:-1]) / 2
    growth = (np.maximum(middles, TAILS.reshaped_from) ** 2 - TAILS.reshaped_from**2) / 2
    steps = np.diff(values.astype(np.float64)) * np.exp(change * growth)
    middle = len(values) // 2
    left, right = steps[:middle][::-1].cumsum()[::-1], steps[middle:].cumsum()
    return rising(values[middle] + np.concatenate([-left, [0], right]))


def _shape_change(
    laws: Laws, side: int, y: np.ndarray, weights: np.ndarray, seed: int, threads: int | None
) -> float:
    # The median of the model's totals, since the mean of a very heavy law is mostly of values not yet seen.
    drawn = np.empty((1, len(y), int(np.clip(TAILS.total_draws // len(y), *TAILS.scenarios))))
    counters = Counters(stream_keys(seed, Stream.TRAINING, 0))

    def excess(change: float) -> float:
        curve = Curve(_reshaped(laws.residuals.values[0], side, change)[None], laws.residuals.reach)
        CpuLawSampler(threads).draw(replace(laws, residuals=curve), counters, drawn)
        return side * float(np.median(weights @ drawn[0]) - weights @ y)

    found = excess(0.0)
    error = np.linalg.norm(weights * (y - np.median(drawn[0], axis=1)))
    allowed = np.copysign(max(TAILS.total_errors * error, TAILS.total_share * weights @ np.abs(y)), found)
    if abs(found) <= abs(allowed):
        return 0.0
    short = 0.0
    past = TAILS.shape_changes[int(found < 0)]
    for _ in range(_BISECTIONS):
        middle = (short + past) / 2
        short, past = (middle, past) if (excess(middle) - allowed) * found > 0 else (short, middle)
    return past
