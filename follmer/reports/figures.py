"""The evaluation report's charts."""

from typing import Any

import numpy as np

from follmer.engine.laws import is_stochastic
from follmer.engine.model import Model
from follmer.engine.response import grid_places, grid_values, point_masses
from follmer.engine.sampling import sample
from follmer.reports.svg import BLUE, GREEN, GREY, INK, ORANGE, Mark, band, bars, chart, line, padded, points
from follmer.statistics.evaluation import Evaluation
from follmer.statistics.marginals import order_statistics
from follmer.statistics.probabilities import cdf

_CURVE, _THIRD, _WIDE = (480, 260), (320, 240), (976, 340)  # in pixels, on a page 976 wide
_DRAWS = 2000
_LAWS = 6
_MOST_MASSES = 60
_MOST_STAGES = 6


def shown_draws(evaluation: Evaluation, model: Model, targets: int) -> np.ndarray:
    """Draws of the first few targets at the rows that the evaluation kept: (rows, targets, draws)."""
    features, options = evaluation.shown_features, evaluation.options
    draws = np.empty((len(features), min(targets, model.targets), _DRAWS))
    for row in range(len(features)):  # one at a time, since a model may have a thousand targets
        draws[row] = sample(model, features[row, None], _DRAWS, 0, options, first_row=row)[0, 0].T[:targets]
    return draws


def calibration(evaluation: Evaluation, target: int) -> str:
    counts = evaluation.pit_counts[:, target]
    half = len(counts) // 2
    nominal = np.linspace(0, 1, half + 1)
    covered = np.append(0, np.cumsum(counts[half:] + counts[:half][::-1])) / evaluation.rows
    chance = 1.96 * np.sqrt(nominal * (1 - nominal) / evaluation.effective_rows)
    marks = [
        band(100 * nominal, 100 * (nominal - chance), 100 * (nominal + chance), GREY, "range of chance", 0.3),
        line([0, 100], [0, 100], GREY, dashed=True),
        line(
            100 * nominal,
            100 * covered,
            BLUE,
            "by randomised PIT" if evaluation.discrete[target] else "observed",
        ),
    ]
    for name, label, colour in (
        ("coverage", "intervals", ORANGE),
        ("conformal_coverage", "conformal", GREEN),
    ):
        if np.isfinite(observed := evaluation.intervals[name][:, target]).any():
            marks.append(points(100 * evaluation.levels, 100 * observed, colour, label, 3))
    return chart(
        marks,
        "Calibration",
        "nominal coverage, %",
        "observed coverage, %",
        x_range=(0, 102),
        y_range=(0, 102),
    )


def pit_histogram(evaluation: Evaluation, target: int) -> str:
    bins = 20 if evaluation.rows >= 500 else 10
    heights = evaluation.pit_counts[:, target].reshape(bins, -1).sum(axis=1) * bins / evaluation.rows
    chance = 1.96 * np.sqrt((bins - 1) / evaluation.effective_rows)
    marks = [
        band([0, 1], 1 - chance, 1 + chance, GREY, "range of chance", 0.3),
        bars((np.arange(bins) + 0.5) / bins, 0, heights, BLUE, "observed"),
        line([0, 1], 1, INK, dashed=True),
    ]
    top = 1.1 * max(heights.max(), 1.4)
    across = "randomised CDF" if evaluation.discrete[target] else "CDF"
    return chart(
        marks, "PIT histogram", f"{across} at the outcome", "density", x_range=(0, 1), y_range=(0, top)
    )


def intervals_against_outcomes(evaluation: Evaluation, target: int, draws: np.ndarray) -> str:
    order = np.argsort(draws[:, target].mean(axis=1))
    y = evaluation.shown_y[order, target]
    place = np.arange(1, len(order) + 1)
    low, lower, upper, high = order_statistics(draws[order], np.array([0.05, 0.25, 0.75, 0.95]))[
        ..., target
    ].T
    inside = (low <= y) & (y <= high)
    # A few wild values must not flatten the rest. Outcomes beyond the range sit on its edge.
    everything = np.concatenate([low, high, y])
    least, most = np.quantile(everything, [0.02, 0.98])
    if least == most:  # nearly all are one point mass
        least, most = everything.min(), everything.max()
    span = padded(max(everything.min(), 2 * least - most), min(everything.max(), 2 * most - least))
    y = y.clip(*span)
    thickness = 0.004 * (span[1] - span[0])  # an interval of one value still shows
    marks = [
        bars(place, low - thickness, high + thickness, BLUE, "90% interval", 0.22),
        bars(place, lower - thickness, upper + thickness, BLUE, "50% interval", 0.45),
        points(place[inside], y[inside], INK, "outcome inside"),
        points(place[~inside], y[~inside], ORANGE, "outcome outside", 2.6),
    ]
    some = f"{len(y):,} random rows" if len(y) < evaluation.rows else "rows"
    return chart(
        marks,
        "Intervals against outcomes",
        f"{some}, in order of predicted mean",
        evaluation.names[target],
        x_range=(0, len(y) + 1),
        y_range=span,
        size=_WIDE,
        whole_x=True,
    )


def conditional_laws(evaluation: Evaluation, model: Model, target: int, draws: np.ndarray) -> list[str]:
    """The laws of a few rows, from a low predicted mean to a high one."""
    order = np.argsort(draws[:, target].mean(axis=1))
    count = _LAWS if model.targets == 1 else _LAWS // 2
    rows = order[np.unique(((np.arange(count) + 0.5) / count * len(order)).astype(np.int64))]
    return [_law(evaluation, model, target, row, draws[row, target]) for row in rows]


def _law(evaluation: Evaluation, model: Model, target: int, row: int, draws: np.ndarray) -> str:
    response = model.response
    outcome = evaluation.shown_y[row, target]
    exact = model.targets == 1 and not is_stochastic(model, evaluation.options)

    def below(values: np.ndarray) -> np.ndarray:
        if not exact:
            return np.searchsorted(np.sort(draws), values, side="right") / len(draws)
        features = np.repeat(evaluation.shown_features[row : row + 1], len(values), axis=0)
        return cdf(model, features, values[:, None], evaluation.options)[0, :, 0]

    least, inner_low, inner_high, most = np.quantile(draws, [0.002, 0.03, 0.97, 0.998], method="nearest")
    reach = inner_high - inner_low or np.inf  # a long tail gets no more room than the body
    low, high = min(max(least, inner_low - reach), outcome), max(min(most, inner_high + reach), outcome)
    support = response.supports[target]
    step = support.step / support.divisor * support.counted
    whole = bool(step) and step % 1 == support.origin % support.divisor == 0 and not len(support.values)
    if whole and high - low <= _MOST_MASSES:
        values = np.arange(np.floor(low) - 2, high + 2)
        heights = np.diff(below(values))
        marks = [bars(values[1:], 0, heights)]
        y_label = "probability"
        span = (values[1] - 0.5, values[-1] + 0.5)
    else:
        span = padded(low, high)
        special = [*point_masses(support), *support.values, response.lower[target], response.upper[target]]
        if step and not whole and not len(support.values) and high - low <= _MOST_MASSES * step:
            special += np.unique(draws).tolist()
        atoms = np.unique([value for value in special if span[0] <= value <= span[1]])
        masses = below(atoms) - below(
            atoms - step / 2 if step and not len(support.values) else np.nextafter(atoms, -np.inf)
        )
        start, stop = np.clip(span, response.lower[target], response.upper[target])
        edges = np.linspace(start, stop, 81 if exact else 31)
        if support.step and not len(support.values):  # bins that hold whole cells
            edges = grid_values(support, grid_places(support, edges)[1] + 0.5)
        edges = np.unique(edges)
        spread_out = below(edges) - (masses * (atoms <= edges[:, None])).sum(axis=1)
        middles = (edges[1:] + edges[:-1]) / 2
        heights = (np.diff(spread_out) / np.diff(edges)).clip(0)
        marks = [band(middles, 0, heights), line(middles, heights)]
        y_label = "density"
        marks += _point_masses(atoms, masses, heights.max(initial=0) or 1.0)
    top = 1.08 * (heights.max(initial=0) or 1.0)
    marks.append(line(outcome, [0, top], ORANGE, "outcome", dashed=True))
    return chart(
        marks,
        "",
        evaluation.names[target],
        y_label,
        x_range=span,
        y_range=(0, top),
        size=_THIRD,
        whole_x=whole,
    )


def _point_masses(atoms: np.ndarray, masses: np.ndarray, full_height: float) -> list[Mark]:
    """Stems on a scale where certainty is the density's peak. The legend gives their size."""
    seen = masses >= 0.005
    if not seen.any():
        return []
    atoms = atoms[seen]
    masses = masses[seen]
    label = f"{masses[0]:.0%} at {atoms[0]:g}" if len(atoms) == 1 else f"{masses.sum():.0%} in point masses"
    stems = [line(atom, [0, mass * full_height], GREEN) for atom, mass in zip(atoms, masses, strict=True)]
    return [*stems, points(atoms, masses * full_height, GREEN, label, 4)]


def training_curves(record: dict[str, Any]) -> list[str]:
    """The record comes from a file, so whatever is not a list of (step, loss) pairs is passed over."""
    curves = record.get("curves")
    charts = []
    for stage, curve in list(curves.items())[:_MOST_STAGES] if isinstance(curves, dict) else ():
        try:
            steps, losses = np.array(curve, np.float64).T
            marks = [line(steps, losses), points(steps, losses, BLUE)]
        except (TypeError, ValueError, OverflowError):
            continue
        if steps.ndim == 1:
            charts.append(chart(marks, str(stage), "step", "held-out loss", size=_CURVE, whole_x=True))
    return charts
