"""A backtest as text, and as a page with charts by horizon."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from follmer.phrases import aligned, counted, listed, printable
from follmer.reports import svg
from follmer.reports.page import CHARTED_TARGETS, charts, table, tag, write_page
from follmer.reports.tables import Table, number, percent
from follmer.statistics.forecasts import ForecastScores

_COLOURS = (svg.BLUE, svg.ORANGE, svg.GREEN, svg.INK)


def backtest_text(result: ForecastScores) -> str:
    summary = result.summary()
    parts = [printable(_outline(result))]
    for name, scores in summary["targets"].items():
        parts += [printable(name)] * (len(result.names) > 1)
        parts += ["\n".join(aligned(cells, numeric=True)) for cells in _tables(summary, scores)]
    return "\n\n".join(parts)


def write_backtest_report(result: ForecastScores, path: str | os.PathLike[str]) -> None:
    write_page(path, f"Backtest of {listed(result.names)}", _sections(result))


def _outline(result: ForecastScores) -> str:
    origins = result.origins
    return (
        f"{counted(origins.folds, 'fit')}, each forecasting the next {counted(origins.horizon, 'value')} of "
        f"{origins.name}: {counted(result.overall.rows, 'row')} in all."
    )


def _tables(summary: dict[str, Any], scores: dict[str, Any]) -> Iterator[Table]:
    def cells(title: str, parts: list[tuple[str, dict[str, Any]]]) -> Table:
        levels = [f"{100 * own['level']:g}%" for own in scores["intervals"]]
        header = [title, "Rows", "CRPS", "Pinball", *(f"{level} covers" for level in levels)]
        rows = [
            [
                label,
                f"{own['rows']:,}",
                number(own["crps"]),
                number(own["pinball"]),
                *(percent(interval["coverage"]) for interval in own["intervals"]),
                number(own["intervals"][-1].get("width")),
            ]
            for label, own in parts
        ]
        return [[*header, f"{levels[-1]} width"], *rows]

    spans = [
        (" to ".join(dict.fromkeys(f"{own[end]:.4g}" for end in ("from", "to"))), own)
        for own in scores["horizons"]
    ]
    yield cells(f"Ahead, {summary['unit']}", [*spans, ("all", scores | {"rows": summary["rows"]})])
    yield cells("Fitted up to", [(own["origin"], own) for own in scores["folds"]])
    if "by" in summary:
        yield cells(summary["by"], [(own["segment"], own) for own in scores["segments"]])


def _sections(result: ForecastScores) -> Iterator[str]:
    summary = result.summary()
    yield tag("p", _outline(result))
    for target, (name, scores) in enumerate(summary["targets"].items()):
        yield tag("h2", name)
        if target < CHARTED_TARGETS:
            yield charts([*_by_horizon(scores, f"ahead, {summary['unit']}"), _forecasts(result, target)])
        yield from map(table, _tables(summary, scores))
    yield tag(
        "p",
        "The errors of one fit's forecasts move together, so with few fits, coverage can stray far from its "
        "level by chance. An interval includes its ends, so it covers more where outcomes tie.",
    )


def _by_horizon(scores: dict[str, Any], across: str) -> Iterator[str]:
    horizons = scores["horizons"]
    x = [(own["from"] + own["to"]) / 2 for own in horizons]

    def series(y: list[float], colour: str, label: str) -> list[svg.Mark]:
        return [
            svg.line(x, np.array(y, float), colour, label),
            svg.points(x, np.array(y, float), colour, "", 3),
        ]

    marks = []
    for at, (interval, colour) in enumerate(zip(scores["intervals"], _COLOURS, strict=False)):
        level = 100 * interval["level"]
        marks.append(svg.line([x[0], x[-1]], level, colour, dashed=True))
        marks += series([100 * own["intervals"][at]["coverage"] for own in horizons], colour, f"{level:g}%")
    yield svg.chart(marks, "Coverage by horizon", across, "coverage, %", y_range=(0, 102))
    marks = series([own["crps"] for own in horizons], svg.BLUE, "CRPS")
    marks += series([own["pinball"] for own in horizons], svg.ORANGE, "pinball loss")
    top = max(own["crps"] or 0 for own in horizons)
    yield svg.chart(marks, "Loss by horizon", across, "loss", y_range=(0, 1.1 * top or 1))


def _forecasts(result: ForecastScores, target: int) -> str:
    origins = result.origins
    times, y, bands = result.pictured
    start = origins.times[origins.origin(0)]
    x = origins.since(times, start)
    y = y[:, target]
    low, _, high = bands[..., target].T
    inside = (low <= y) & (y <= high)
    span = svg.padded(min(low.min(), y.min()), max(high.max(), y.max()))
    refits = origins.since(origins.times[[origins.origin(fold) for fold in range(origins.folds)]], start)
    marks = [
        *(svg.line(at, span, svg.GREY, "refit" * (not at), dashed=True) for at in refits),
        svg.bars(x, low, high, svg.BLUE, "90% interval", 0.3),
        svg.points(x[inside], y[inside], svg.INK, "outcome inside", 1.6),
        svg.points(x[~inside], y[~inside], svg.ORANGE, "outcome outside", 2.2),
    ]
    some = f", {len(y):,} random rows" * (len(y) < result.overall.rows)
    across = f"{'days' if origins.dates else origins.name} after {origins.text(start)}"
    name = result.names[target]
    return svg.chart(marks, f"Forecasts against outcomes{some}", across, name, y_range=span, size=(976, 340))
