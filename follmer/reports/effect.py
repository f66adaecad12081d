"""The report of `follmer effect`: an average along one feature, or an effect, with its intervals."""

import os
from collections.abc import Sequence

import numpy as np

from follmer.atomic import atomic_write
from follmer.engine.model import Model
from follmer.reports import svg
from follmer.reports.page import CHARTED_TARGETS, charts, document, tag
from follmer.statistics.effects import Estimate


def write_effect_report(
    model: Model,
    found: Estimate,
    title: str,
    labels: Sequence[str],
    positions: np.ndarray | None,
    x_label: str,
    level: float,
    path: str | os.PathLike[str],
) -> None:
    """Each part of `found` is (labels, targets). With `positions` it is a curve, and otherwise bars."""
    interval = f"{100 * level:g}% confidence interval"
    parts = [
        tag(
            "p",
            f"From {model.replicates - 1:,} bootstrap replicates. Each interval is for a true mean over the "
            "given rows. A difference is causal only if the features include every common cause.",
        )
    ]
    for target, name in enumerate(model.response.names[:CHARTED_TARGETS]):
        own = np.stack([found.estimate, found.standard_error, found.lower, found.upper])[..., target]
        if positions is not None and len(positions) > 2:
            order = np.argsort(positions)
            x = positions[order]
            estimate, _, lower, upper = own[:, order]
            marks = [svg.band(x, lower, upper, label=interval), svg.line(x, estimate, svg.INK, "estimate")]
            chart = svg.chart(marks, "", x_label, name, size=(940, 420))
        else:
            x = np.arange(1, len(labels) + 1)
            estimate, _, lower, upper = own
            marks = [
                svg.bars(x, lower, upper, label=interval, opacity=0.35),
                svg.points(x, estimate, label="estimate", radius=3),
            ]
            span = (0.5, len(labels) + 0.5)
            chart = svg.chart(
                marks, "", "row of the table", name, x_range=span, size=(940, 420), whole_x=True
            )
        headings = ["row", x_label, "estimate", "standard error", "lower", "upper"]
        rows = [[row + 1, label, *(f"{v:.5g}" for v in own[:, row])] for row, label in enumerate(labels)]
        lines = ["".join(tag("th", cell) for cell in headings)]
        lines += ["".join(tag("td", cell) for cell in row) for row in rows]
        parts += [tag("h2", name), charts([chart]), f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"]
    with atomic_write(path) as file:
        file.write(document(title, parts).encode())
