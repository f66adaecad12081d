"""Which columns move the middle, the spread and the tail of a model's laws: permutation importance."""

import numpy as np

from follmer.engine.laws import is_stochastic
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.statistics.marginals import order_statistics
from follmer.statistics.summaries import quantiles
from follmer.tables.encoder import Encoder

ASPECTS = ("middle", "spread", "tail")

# A law is read as its quantiles at the middles of these stretches of probability.
_EDGES = np.array([0, 0.01, 0.04, *np.linspace(0.1, 0.9, 9), 0.94, 0.97, 0.98, 0.99, 0.994, 0.998, 1])
_TAIL_FROM = 0.99
_ANSWERS = 20_000  # the laws to read in all, a target: a wide table gets fewer rows
_LEAST_ROWS = 16
_STOCHASTIC_DRAWS = 1000


def drivers(model: Model, features: np.ndarray, options: Options) -> dict[str, np.ndarray]:
    """By column, (aspects, targets): the mean absolute change when that column's values are shuffled.

    The middle is the mean, the spread is the mean absolute deviation from it, and the tail is how far the
    mean of the top 1% lies above it. All are in the target's units. The rows must be in random order.
    """
    places = _places(model.encoder)
    features = features[: max(_ANSWERS // (model.targets * max(len(places), 1)), _LEAST_ROWS)]
    usual = _aspects(model, features, options)
    found = {}
    for name, columns in places.items():
        shuffled = features.copy()
        shuffled[:, columns] = np.roll(features[:, columns], 1, axis=0)
        found[name] = np.abs(_aspects(model, shuffled, options) - usual).mean(axis=1)
    return found


def _aspects(model: Model, features: np.ndarray, options: Options) -> np.ndarray:
    """(aspects, rows, targets)."""
    levels = (_EDGES[1:] + _EDGES[:-1]) / 2
    weights = np.diff(_EDGES)
    if is_stochastic(model, options):
        values = order_statistics(sample(model, features, _STOCHASTIC_DRAWS, 0, options)[0].mT, levels)
    else:
        values = quantiles(model, features, levels, options)[0]
    middle = weights @ values
    deviations = values - middle[:, None]
    top = weights * (levels > _TAIL_FROM)
    return np.stack([middle, weights @ np.abs(deviations), top / top.sum() @ deviations])


def _places(encoder: Encoder) -> dict[str, list[int]]:
    """The encoded features that each column fills."""
    numeric = encoder.numeric
    owners = [column.name for column in numeric]
    owners += [column.name for column in numeric if column.flag_missing]
    owners += [column.name for column in numeric for _ in range(2 * len(column.periods))]
    places: dict[str, list[int]] = {}
    for place, name in enumerate(owners):
        places.setdefault(name, []).append(place)
    for column, own in encoder.category_places():
        places[column.name] = list(range(own.start, own.stop))
    return places
