"""The report on totals: their distribution, their tail, and each segment's range."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from follmer.phrases import listed
from follmer.reports import svg
from follmer.reports.page import CHARTED_TARGETS, charts, table, tag, write_page
from follmer.reports.tables import Table, number
from follmer.statistics.summaries import checked_levels
from follmer.statistics.totals import LEVELS, SHORTFALLS, Totals

_BINS = 60
_SHOWN_SEGMENTS = 100
_LEAST_BEYOND = 5  # scenarios, where the tail's curve ends


def write_totals_report(
    totals: Totals, path: str | os.PathLike[str], levels: Any = LEVELS, shortfalls: Any = SHORTFALLS
) -> None:
    asked = checked_levels(levels).tolist(), checked_levels(shortfalls).tolist()
    write_page(path, f"Totals of {listed(totals.names)}", _sections(totals, *asked))


def _sections(totals: Totals, levels: list[float], shortfalls: list[float]) -> Iterator[str]:
    titles = {"mean": "Mean"} | {f"q{level}": f"{100 * level:.6g}% point" for level in levels}
    titles |= {f"shortfall_{level}": f"Shortfall at {100 * level:.6g}%" for level in shortfalls}
    whole = totals.combined()
    overall, measures = (each.measures(levels, shortfalls) for each in (whole, totals))
    yield tag("p", f"{totals.outline()} Seed {totals.seed}.")
    if not totals.replicates:
        yield tag("p", "These leave out the fit's own error, which a bootstrap's totals include.")
    for target, name in enumerate(totals.names):
        yield tag("h2", f"{name}, over all rows")
        rows = [
            [title, _amount(overall[key][0, target]), _amount(overall[f"{key}_error"][0, target])]
            for key, title in titles.items()
        ]
        yield table([["", "Total", "Monte Carlo error"], *rows])
        if target < CHARTED_TARGETS:
            draws = whole.draws.reshape(-1, len(totals.names))[:, target]
            yield charts([_histogram(draws, name, max(levels)), _tail(draws, name)])
        if totals.by is not None and len(totals.segments):
            yield from _segments(
                totals, {title: measures[key][:, target] for key, title in titles.items()}, target
            )


def _segments(totals: Totals, columns: dict[str, np.ndarray], target: int) -> Iterator[str]:
    shown = np.sort(np.argsort(-np.abs(columns["Mean"]), kind="stable")[:_SHOWN_SEGMENTS])
    yield tag("h3", f"By {totals.by}")
    if len(shown) < len(totals.segments):
        yield tag("p", f"The {len(shown)} with the largest means, of {len(totals.segments):,}.")
    if target < CHARTED_TARGETS:
        draws = totals.draws[shown].reshape(len(shown), -1, len(totals.names))[..., target]
        far_low, low, high, far_high = np.quantile(draws, [0.005, 0.05, 0.95, 0.995], axis=1)
        place = np.arange(1, len(shown) + 1)
        marks = [
            svg.bars(place, far_low, far_high, svg.BLUE, "0.5% to 99.5%", 0.22),
            svg.bars(place, low, high, svg.BLUE, "5% to 95%", 0.45),
            svg.points(place, draws.mean(axis=1), svg.INK, "mean", 3),
        ]
        across = f"{totals.by}, numbered as in the table"
        span = (0.5, len(shown) + 0.5)
        yield charts([svg.chart(marks, "", across, "total", x_range=span, size=(976, 300), whole_x=True)])
    cells: Table = [
        [
            f"{place}. {totals.segments[at]}",
            f"{totals.rows[at]:,}",
            *(_amount(own[at]) for own in columns.values()),
        ]
        for place, at in enumerate(shown, 1)
    ]
    yield table([[str(totals.by), "Rows", *columns], *cells])


def _histogram(draws: np.ndarray, name: str, level: float) -> str:
    point = np.quantile(draws, level)
    low, high = np.quantile(draws, [0.0005, 0.999])
    span = svg.padded(min(low, point), max(high, point))
    edges = np.linspace(*span, _BINS + 1)
    shares = 100 * np.diff(np.searchsorted(np.sort(draws), edges)) / len(draws)
    top = 1.08 * shares.max() or 1.0
    marks = [
        svg.bars((edges[1:] + edges[:-1]) / 2, 0, shares),
        svg.line(draws.mean(), [0, top], svg.INK, "mean", dashed=True),
        svg.line(point, [0, top], svg.ORANGE, f"{100 * level:.6g}% point", dashed=True),
    ]
    return svg.chart(marks, "Distribution", f"total {name}", "% of scenarios", x_range=span, y_range=(0, top))


def _tail(draws: np.ndarray, name: str) -> str:
    beyond = np.geomspace(0.5, min(_LEAST_BEYOND / len(draws), 0.25), 80)
    error = 2 * np.sqrt(beyond * (1 - beyond) / len(draws))
    low, middle, high = (np.quantile(draws, (1 - beyond + shift).clip(0, 1)) for shift in (-error, 0, error))
    x = -np.log10(beyond)
    marks = [
        svg.band(x, low, high, svg.BLUE, "Monte Carlo range, 95%"),
        svg.line(x, middle, svg.BLUE, "quantile"),
    ]
    return svg.chart(marks, "Upper tail", "k: exceeded in one scenario of 10^k", f"total {name}")


def _amount(value: float) -> str:
    return "too few scenarios" if np.isnan(value) else number(value)
