"""The chart of observed against predicted means."""

import numpy as np

from follmer.reports.svg import BLUE, GREY, INK, ORANGE, bars, chart, line, points
from follmer.statistics.checks import Check


def means_by_fifth(checks: list[Check], name: str) -> list[str]:
    """No chart if the rows were too few to cut in fifths."""
    fifths = [check for check in checks if check.kind == "fifth"]
    if not fifths:
        return []
    place = np.arange(1, len(fifths) + 1)
    observed, predicted, low, high = np.array([(c.observed, c.predicted, c.low, c.high) for c in fifths]).T
    off = np.array([check.off for check in fifths])
    marks = [
        bars(place, low, high, GREY, "range of chance", 0.3),
        line(place, predicted, BLUE, "predicted"),
        points(place[~off], observed[~off], INK, "observed", 3.5),
        points(place[off], observed[off], ORANGE, "off" * bool(off.any()), 4.5),
    ]
    return [
        chart(
            marks,
            "The mean by fifth of predicted means",
            "fifth, from the lowest",
            name,
            x_range=(0.5, len(fifths) + 0.5),
            whole_x=True,
        )
    ]
