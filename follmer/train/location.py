"""Cross-fitting the location-scale network.

Residuals on a network's own training rows are smaller than future ones, so the field learns from
out-of-fold ones. The average of all folds, which predicts, errs less than any one fold. To measure by how
much, each row is held out of two folds: their disagreement is the part that averaging removes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from follmer.engine.location import LocationScale, location_and_scale
from follmer.kernels.contract import Network
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.lesson import Lesson, Loss, Ramps, bent
from follmer.train.examples import Examples
from follmer.train.loop import Schedule, Trained, fresh_network, train
from follmer.train.recipes import Recipe, best_recipe
from follmer.train.settings import Progress, Settings

HIDDEN, FOLDS = (64, 64, 64, 64), 8
RECIPES = (
    Recipe("sparse", decay=0.15, lasso=0.7, bend=True),
    Recipe("smooth", decay=2.0, bend=True),
    Recipe("exact", decay=0.03, bend=True),
    Recipe("sparse ramps", decay=0.1, lasso=0.5, bins=128, bend=True),
    Recipe("ramps", decay=0.15, bins=128, bend=True),
)

_PURPOSE = 1
_RATE = 2.0  # relative to the learning rate, which is the field's
_TRIAL_STEPS, _FINAL_STEPS = 2500, 12_000
_RAMP_BUDGET = 768
_HEAVY = 6.0  # a target with a value this many units from its median is heavy-tailed
_TARGET_LIMIT = 1e3  # past this a value only drowns the held-out loss; the gradient is the same


@dataclass(frozen=True, eq=False)
class CrossFit:
    stack: LocationScale
    summary: np.ndarray  # (datasets, rows, 2·targets), out of fold
    shrink: np.ndarray  # (datasets, 1, targets): the residuals of all folds' average, relative to these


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


def held_out_flags(examples: Examples) -> np.ndarray:
    """(folds, rows). Each group is held out of two folds, or of one where there are few groups."""
    cells = examples.cells(_PURPOSE)
    folds = min(FOLDS, cells.max() + 1)
    fold, first = np.arange(folds)[:, None], cells % folds
    second = (first + 1 + cells // folds % (folds - 1)) % folds if folds >= 6 else first
    return (fold == first) | (fold == second)


def location_lesson(examples: Examples, recipe: Recipe, ramps: Ramps, reach: np.ndarray) -> Lesson:
    targets = examples.targets.clip(-_TARGET_LIMIT, _TARGET_LIMIT)
    batch = 128 if examples.rows < 20_000 else 256 if examples.rows < 400_000 else 512
    lesson = Lesson(Loss.CRPS, examples.features[None], targets, examples.widths, examples.weights, batch)
    return recipe.applied(replace(lesson, ramps=ramps, reach=reach))


def train_folds(
    examples: Examples,
    lesson: Lesson,
    held: np.ndarray,
    steps: int,
    settings: Settings,
    progress: Callable[[float], None],
    start: Network | None = None,
) -> Trained:
    """A data set's folds stop together, on their mean loss: one fold's alone is too noisy a guide."""
    members = examples.members(examples.splits(held), _PURPOSE)
    start = start or fresh_network(members, lesson.layer_sizes(HIDDEN), len(lesson.ramps))
    rounds = int(np.clip(examples.rows // lesson.batch // 2, 20, 500))
    rate = settings.learning_rate * _RATE * lesson.batch / 128
    schedule = Schedule(
        min(rate, 2 * settings.learning_rate * _RATE), steps, rounds, team=len(held), judges=len(held)
    )
    return train(lesson, members, start, schedule, settings, progress)


def fit_location(
    examples: Examples, settings: Settings, progress: Progress
) -> tuple[Recipe, Trained, CrossFit]:
    held = held_out_flags(examples)
    ramps = functools.cache(functools.partial(quantile_ramps, examples.features))
    # A bent μ may grow to about three times the largest value seen.
    largest = np.abs(examples.targets[0]).max(axis=0).clip(0, _TARGET_LIMIT).astype(np.float64)
    reach = np.log1p(3 * largest) * (largest > _HEAVY)
    final_steps = settings.max_steps or _FINAL_STEPS
    trial_folds, trials = 8 if examples.rows < 600 else 4 if examples.rows < 20_000 else 2, iter(range(99))

    def lesson(recipe: Recipe) -> Lesson:
        return location_lesson(examples, recipe, ramps(recipe.bins), reach * recipe.bend)

    @functools.cache
    def trial(recipe: Recipe) -> Trained:
        number, count = next(trials), len(RECIPES) + reach.any()
        return train_folds(
            examples,
            lesson(recipe),
            held[:trial_folds],
            min(_TRIAL_STEPS * (1 + (examples.rows >= 20_000)), final_steps),
            settings,
            lambda done: progress("trying recipes", (number + done) / count),
        )

    recipe, _ = best_recipe(RECIPES, trial)
    if reach.any():
        recipe, _ = best_recipe([replace(recipe, bend=False), recipe], trial)
    chosen = lesson(recipe)
    show = functools.partial(progress, "location and scale")
    trained = train_folds(examples, chosen, held, final_steps, settings, show).checked()
    return recipe, trained, cross_fit(examples, trained.network, held, chosen, settings.threads)


def cross_fit(
    examples: Examples, network: Network, held: np.ndarray, lesson: Lesson, threads: int | None
) -> CrossFit:
    datasets, rows, targets = examples.targets.shape
    stack, reach = Stack(network, lesson.ramps), np.asarray(lesson.reach)
    folds, holders = len(held), held.sum(axis=0)[:, None].astype(np.float32)
    summary, apart = np.zeros((datasets, rows, 2 * targets), np.float32), np.zeros_like(examples.targets)
    sign = np.ones((rows, 1), np.float32)
    for fold, flags in enumerate(held):
        own = np.flatnonzero(flags)
        features = examples.features[own]
        for dataset, member in enumerate(range(fold, datasets * folds, folds)):
            outputs = stack.average(features, range(member, member + 1), threads)
            summary[dataset, own] += outputs / holders[own]
            apart[dataset, own] += sign[own] * bent(outputs[:, :targets], reach) / 2
        sign[own] *= -1

    # Half the pair's difference is as large as the part of their mean's error that more folds would remove.
    location, scale = location_and_scale(summary, reach)
    squares = ((examples.targets - location) ** 2 + examples.widths**2 / 12) / scale**2
    removable = (apart / scale) ** 2 * (holders > 1)
    damping = examples.weights[:, None] / np.maximum(1, (squares + removable) / 9)
    share = (damping * removable).sum(axis=1) / ((damping * squares).sum(axis=1) + 1e-30)
    shrink = np.sqrt(1 - (1 - 2 / folds) * share.clip(0, 1))[:, None]
    centre, spread = summary.mean(axis=1), summary.std(axis=1) + np.float32(0.1)
    return CrossFit(LocationScale(network, folds, lesson.ramps, reach, centre, spread), summary, shrink)
