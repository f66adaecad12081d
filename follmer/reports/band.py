"""The bootstrap's report: the estimate, its intervals and its band along one feature."""

import os
from dataclasses import dataclass

import numpy as np

from follmer.atomic import atomic_write
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.phrases import listed
from follmer.reports import svg
from follmer.reports.page import CHARTED_TARGETS, charts, document, tag
from follmer.statistics.confidence import PAPER_DRAWS, confidence
from follmer.tables.encoder import Encoder, Numeric
from follmer.tables.frames import find_columns
from follmer.tables.limits import ABSURD
from follmer.tables.notices import Notices

_POINTS = 120


@dataclass(frozen=True, eq=False)
class Sweep:
    """One feature over its range in a table, with the others as in that table's most typical row."""

    column: Numeric
    values: np.ndarray  # (points,)
    features: np.ndarray  # (points, width), encoded
    typical_row: int


def sweep(encoder: Encoder, rows: object, along: str | None) -> Sweep:
    """`along` defaults to the first numeric feature."""
    names = [column.name for column in encoder.numeric]
    name = encoder.names[find_columns(encoder.names, [along])[0]] if along else next(iter(names), None)
    if name not in names:
        raise FollmerError(
            f"the report plots along a numeric feature, and those are: {listed(names) or 'none'}"
        )
    place = names.index(name)
    numbers = encoder.raw(rows)[0]
    features = encoder.encode(rows, Notices())
    known = numbers[np.abs(numbers[:, place]) < ABSURD, place]
    if not len(known) or known.min() == known.max():
        raise FollmerError(f"the report needs rows that differ in {name!r}, to plot along it")
    typical = int(np.abs(features - np.median(features, axis=0)).sum(axis=1).argmin())
    numbers = numbers[[typical] * _POINTS]
    numbers[:, place] = np.linspace(known.min(), known.max(), _POINTS)
    swept = encoder.encode_numbers(numbers, Notices())
    for _, columns in encoder.category_places():
        swept[:, columns] = features[typical, columns]
    return Sweep(encoder.numeric[place], numbers[:, place], swept, typical)


def write_band_report(
    model: Model,
    along: Sweep,
    path: str | os.PathLike[str],
    level: float,
    method: str,
    quantile: float | None,
    options: Options,
    draws: int = PAPER_DRAWS,
) -> None:
    name = along.column.name
    x = along.values
    each, whole = (
        confidence(model, along.features, level, kind, quantile, options, draws)
        for kind in ("auto" if method == "band" else method, "band")
    )
    subject = "mean" if quantile is None else f"{quantile:g} quantile"
    share = f"{100 * level:g}%"
    unit = " (epoch seconds)" * (along.column.kind == "date")
    figures = [
        svg.chart(
            [
                svg.band(
                    x,
                    whole.lower[:, at],
                    whole.upper[:, at],
                    label=f"{share} band, whole curve",
                    opacity=0.15,
                ),
                svg.band(
                    x,
                    each.lower[:, at],
                    each.upper[:, at],
                    label=f"{share} interval, each point",
                    opacity=0.35,
                ),
                svg.line(x, each.estimate[:, at], svg.INK, "estimate"),
            ],
            x_label=name + unit,
            y_label=f"{subject} of {target}",
            size=(940, 420),
        )
        for at, target in enumerate(model.response.names[:CHARTED_TARGETS])
    ]
    explanation = (
        f"From {model.replicates - 1:,} bootstrap replicates. The other features are held as in row "
        f"{along.typical_row + 1:,} of the query table. These are confidence intervals for the true "
        f"conditional {subject}: a new response varies far more widely, as a prediction interval shows."
    )
    page = document(f"The {subject} along {name}", [tag("p", explanation), charts(figures)])
    with atomic_write(path) as file:
        file.write(page.encode())
