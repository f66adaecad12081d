"""The evaluation report: one HTML page that holds its own charts."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from follmer import __version__
from follmer.atomic import atomic_write
from follmer.engine.model import Model
from follmer.phrases import counted, listed
from follmer.reports import figures, tables
from follmer.reports.check_figures import means_by_fifth
from follmer.reports.svg import text
from follmer.statistics.evaluation import Evaluation

CHARTED_TARGETS = 8

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #24292f; background: #fff; max-width: 976px;
  margin: 32px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin: 0 } h3 { font-size: 15px; margin: 24px 0 0 }
h2 { font-size: 19px; margin: 36px 0 12px; padding-bottom: 4px; border-bottom: 1px solid #d8dee4 }
p { color: #57606a; margin: 4px 0 12px }
table { border-collapse: collapse; margin: 12px 0; font-variant-numeric: tabular-nums }
th, td { padding: 4px 0 4px 28px; text-align: right; border-bottom: 1px solid #e8ebef }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.charts { display: flex; flex-wrap: wrap; gap: 8px; margin: 12px 0 }
.charts > svg { max-width: 100%; height: auto }
"""


def write_report(evaluation: Evaluation, model: Model, path: str | os.PathLike[str]) -> None:
    write_page(path, f"Evaluation of {listed(evaluation.names)}", _sections(evaluation, model.fitted()))


def write_page(path: str | os.PathLike[str], title: str, parts: Iterable[str]) -> None:
    page = document(title, parts)
    with atomic_write(path) as file:
        file.write(page.encode())


def document(title: str, parts: Iterable[str]) -> str:
    """A page of ready HTML parts, which the browser is told may run and fetch nothing."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{text(title)}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join([tag("h1", title), *parts])
        + "\n</body></html>\n"
    )


def _sections(evaluation: Evaluation, model: Model) -> Iterator[str]:
    summary = evaluation.summary()
    left_out = evaluation.rows_without_target
    note = f" Left out {counted(left_out, 'row')} with no target." if left_out else ""
    yield tag("p", f"{counted(evaluation.rows, 'row')}, scored by follmer {__version__}.{note}")
    yield tag("h2", "What is off")
    if findings := summary["findings"]:
        yield f"<ul>{''.join(tag('li', finding) for finding in findings)}</ul>"
    else:
        yield tag("p", tables.NOTHING_OFF)
    yield tag("h2", "Scores")
    yield tag(
        "p",
        "CRPS judges the whole distribution, pinball loss five of its quantiles and RMSE its mean, in the "
        "target's units; lower is better. Skill is the share of a featureless model's CRPS that is removed.",
    )
    yield table(tables.score_table(summary))

    draws = figures.shown_draws(evaluation, model, CHARTED_TARGETS)
    for target, (name, scores) in enumerate(summary["targets"].items()):
        own = f"{name}: " * (model.targets > 1)
        yield from _checks(evaluation, target, own)
        yield tag("h2", f"{own}Calibration")
        yield table(tables.interval_table(scores["intervals"]))
        surplus = evaluation.intervals["coverage"] - evaluation.intervals["pit_coverage"]
        if evaluation.discrete[target] and surplus[:, target].max() > 0.005:
            yield tag(
                "p",
                "Many outcomes share a value here, so an interval that includes its ends covers "
                "more than its level. PIT coverage splits those ties at random, and should match the level.",
            )
        if target < CHARTED_TARGETS:
            yield from _target_charts(evaluation, model, target, draws)
        yield tag("h2", f"{own}What drives the predictions")
        yield tag(
            "p",
            "The mean change, in the target's units, when one column is shuffled among the rows. The middle "
            "is the mean, the spread is the mean distance from it, and the tail is how far the top 1% lies "
            "above it.",
        )
        yield table(tables.driver_table(scores["drivers"]))
    if curves := figures.training_curves(model.record):
        yield tag("h2", "Training") + tag("p", "Each stage keeps the weights of its lowest held-out loss.")
        yield charts(curves)


def _checks(evaluation: Evaluation, target: int, prefix: str) -> Iterator[str]:
    yield tag("h2", f"{prefix}Observed against predicted")
    yield tag(
        "p",
        "If the model is right and the rows are independent, every check falls in its range 19 times in 20. "
        "One that is outside is marked off, unless the difference is too small to matter.",
    )
    yield table(tables.check_table(evaluation, target))
    if target < CHARTED_TARGETS:
        yield charts(means_by_fifth(evaluation.checks[target], evaluation.names[target]))
    if evaluation.by is not None:
        yield tag("h3", f"By {evaluation.by}")
        yield table(tables.segment_table(evaluation, target))


def _target_charts(evaluation: Evaluation, model: Model, target: int, draws: np.ndarray) -> Iterator[str]:
    yield charts([figures.calibration(evaluation, target), figures.pit_histogram(evaluation, target)])
    yield tag(
        "p",
        "A calibrated model follows the diagonal and has a flat histogram. A U shape means that its "
        "distributions are too narrow, a hump too wide, and a slope biased.",
    )
    if model.targets == 1:
        yield tag("h2", "Predictions")
    yield charts([figures.intervals_against_outcomes(evaluation, target, draws)])
    yield tag("h3", "The distributions of a few rows, from a low predicted mean to a high one")
    yield charts(figures.conditional_laws(evaluation, model, target, draws))


def tag(name: str, words: object) -> str:
    return f"<{name}>{text(words)}</{name}>"


def table(cells: tables.Table) -> str:
    lines = ("".join(tag("td" if place else "th", cell) for cell in row) for place, row in enumerate(cells))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def charts(drawings: list[str]) -> str:
    return f'<div class="charts">{"".join(drawings)}</div>'
