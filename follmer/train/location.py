"""Cross-fitting the location-scale network.

Residuals on a network's own training rows are smaller than future ones, so the field learns from
out-of-fold ones. The average of all folds, which predicts, errs less than any one fold. To measure by how
much, each row is held out of two folds: their disagreement is the part that averaging removes.
"""

from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.location import LocationScale, location_and_scale
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.lesson import Lesson, Loss, Ramps
from follmer.train.examples import Examples
from follmer.train.loop import Schedule, Trained, fresh_network, train
from follmer.train.settings import Progress, Settings

_PURPOSE = 1
_RAMP_BUDGET = 1024
_TARGET_LIMIT = 1e3  # past this a value only drowns the held-out loss; the gradient is the same


@dataclass(frozen=True)
class Recipe:
    hidden: tuple[int, ...] = (64, 64, 64)
    folds: int = 8
    bins: int = 0
    ramp_rate: float = 1.0
    decay: float = 0.01
    batch: int = 128
    max_steps: int = 10000
    rate: float = 1.0
    team: int = 1


@dataclass(frozen=True, eq=False)
class CrossFit:
    stack: LocationScale
    summary: np.ndarray  # (datasets, rows, 2·targets), out of fold
    shrink: np.ndarray  # (datasets, 1, targets): the residuals of all folds' average, relative to these
    trained: Trained


def quantile_ramps(features: np.ndarray, bins: int) -> Ramps:
    """Ramps between the quantiles of each column that has more than two values."""
    sample = features[:: max(1, len(features) // 20_000)]
    varied = [column for column in range(sample.shape[1]) if len(np.unique(sample[:, column])) > 2]
    bins = min(bins, _RAMP_BUDGET // max(len(varied), 1))
    parts = []
    for column in varied if bins > 1 else ():
        values = sample[:, column]
        knots = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))
        knots = knots[np.diff(knots, prepend=-np.inf) > 1e-4]
        low, high = knots[:-1], knots[1:]
        centre = ((values[:, None] - low) / (high - low)).clip(0, 1).mean(axis=0)
        parts.append((np.full(len(low), column, np.int64), low, high, centre))
    return Ramps(*map(np.concatenate, zip(*parts, strict=True)))


def held_out_flags(examples: Examples, folds: int) -> np.ndarray:
    """(folds, rows). Each group is held out of two folds, or of one where there are few folds."""
    cells = examples.cells(_PURPOSE)
    folds = min(folds, cells.max() + 1)
    fold, first = np.arange(folds)[:, None], cells % folds
    second = (first + 1 + cells // folds % (folds - 1)) % folds if folds >= 6 else first
    return (fold == first) | (fold == second)


def cross_fit(examples: Examples, recipe: Recipe, settings: Settings, progress: Progress) -> CrossFit:
    held = held_out_flags(examples, recipe.folds)
    ramps = quantile_ramps(examples.features, recipe.bins)
    lesson = Lesson(
        Loss.CRPS,
        examples.features[None],
        examples.targets.clip(-_TARGET_LIMIT, _TARGET_LIMIT),
        examples.widths,
        examples.weights,
        recipe.batch,
        recipe.decay,
        ramps,
        recipe.ramp_rate,
    )
    members = examples.members(examples.splits(held), _PURPOSE)
    start = fresh_network(members, lesson.layer_sizes(recipe.hidden), len(ramps))
    team = min(recipe.team, len(held))
    schedule = Schedule(
        settings.learning_rate * recipe.rate, settings.max_steps or recipe.max_steps, team=team, judges=team
    )
    trained = train(
        lesson, members, start, schedule, settings, lambda done: progress("location and scale", done)
    )
    summary, shrink = _out_of_fold(examples, Stack(trained.network, ramps), held, settings.threads)
    stack = LocationScale(trained.network, len(held), ramps, summary.mean(axis=1), summary.std(axis=1) + 0.01)
    return CrossFit(stack, summary, shrink, trained)


def _out_of_fold(
    examples: Examples, stack: Stack, held: np.ndarray, threads: int | None
) -> tuple[np.ndarray, np.ndarray]:
    datasets, rows, targets = examples.targets.shape
    folds, holders = len(held), held.sum(axis=0)[:, None].astype(np.float32)
    summary, apart = np.zeros((datasets, rows, 2 * targets), np.float32), np.zeros_like(examples.targets)
    sign = np.ones((rows, 1), np.float32)
    for fold, flags in enumerate(held):
        features = examples.features[flags]
        for dataset, member in enumerate(range(fold, datasets * folds, folds)):
            outputs = stack.average(features, range(member, member + 1), threads)
            summary[dataset, flags] += outputs / holders[flags]
            apart[dataset, flags] += sign[flags] * outputs[:, :targets] / 2
        sign[flags] *= -1
    if holders.max() == 1:
        return summary, np.ones((datasets, 1, targets))

    # Half the pair's difference is as large as the part of their mean's error that more folds would remove.
    location, scale = location_and_scale(summary)
    squares = ((examples.targets - location) ** 2 + examples.widths**2 / 12) / scale**2
    damping = examples.weights[:, None] / np.maximum(1, (squares + (apart / scale) ** 2) / 9)
    share = (damping * (apart / scale) ** 2).sum(axis=1) / ((damping * squares).sum(axis=1) + 1e-30)
    return summary, np.sqrt(1 - (1 - 2 / folds) * share.clip(0, 1))[:, None]
