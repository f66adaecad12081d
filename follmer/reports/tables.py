"""An evaluation as tables of text, for the terminal and for the page. A table's first row is its header."""

from typing import Any

from follmer.statistics.drivers import ASPECTS
from follmer.statistics.evaluation import Evaluation

Table = list[list[str]]

NOTHING_OFF = "Nothing is off beyond chance."
JOINT_SCORES = {"log_score": "Log score", "energy_score": "Energy score"}
_SHOWN_DRIVERS = 8
_INTERVAL_COLUMNS = {
    "level": "Level",
    "coverage": "Coverage",
    "pit_coverage": "PIT coverage",
    "width": "Mean width",
    "conformal_coverage": "Conformal coverage",
    "conformal_width": "Conformal width",
}


def number(value: float | None) -> str:
    if value is None:
        return "∞"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def score_table(summary: dict[str, Any]) -> Table:
    header = ["Target", "CRPS", "Skill", "Pinball loss", "RMSE"]
    rows = [
        [name, number(own["crps"]), percent(own["skill"]), number(own["pinball"]), number(own["rmse"])]
        for name, own in summary["targets"].items()
    ]
    joint = {title: number(summary[key]) for key, title in JOINT_SCORES.items() if key in summary}
    if len(rows) == 1:
        return [[*header, *joint], [*rows[0], *joint.values()]]
    together = ["All together", *[""] * (len(header) - 1), *joint.values()]
    return [[*header, *joint], *([*row, *[""] * len(joint)] for row in rows), together]


def interval_table(levels: list[dict[str, float]]) -> Table:
    def cell(found: dict[str, float], key: str) -> str:
        if key not in found:
            return "too few rows"
        if key == "level":
            return f"{100 * found[key]:g}%"
        return percent(found[key]) if key.endswith("coverage") else number(found[key])

    keys = [key for key in _INTERVAL_COLUMNS if any(key in found for found in levels)]
    return [
        [_INTERVAL_COLUMNS[key] for key in keys],
        *([cell(found, key) for key in keys] for found in levels),
    ]


def check_table(evaluation: Evaluation, target: int) -> Table:
    checks = [check for check in evaluation.checks[target] if not check.kind.startswith("segment")]
    rows = [
        [check.subject.removeprefix("The ").removesuffix(","), *check.texts(), "off" * check.off]
        for check in checks
    ]
    return [["Check", "Observed", "Predicted", "Range of chance", ""], *rows]


def segment_table(evaluation: Evaluation, target: int) -> Table:
    means, coverages = (
        [check for check in evaluation.checks[target] if check.kind == f"segment {kind}"]
        for kind in ("mean", "coverage")
    )
    rows = [
        [
            label,
            f"{scores.rows:,}",
            number(scores.crps[target]),
            number(scores.pinball[:, target].mean()),
            *mean.texts(),
            percent(coverage.observed),
            ", ".join(["mean"] * mean.off + ["coverage"] * coverage.off),
        ]
        for (label, scores), mean, coverage in zip(evaluation.segments.items(), means, coverages, strict=True)
    ]
    header = ["Rows", "CRPS", "Pinball", "Mean", "Predicted", "Range of chance", "90% covers", "Off"]
    return [[str(evaluation.by), *header], *rows]


def driver_table(drivers: list[dict[str, Any]]) -> Table:
    """The columns that matter most to any aspect, in the order given."""
    ranks = {
        aspect: sorted((own[aspect] or 0 for own in drivers), reverse=True)[:3] or [0] for aspect in ASPECTS
    }
    shown = [
        own
        for place, own in enumerate(drivers)
        if place < _SHOWN_DRIVERS or any((own[aspect] or 0) > ranks[aspect][-1] for aspect in ASPECTS)
    ]
    rows = [[own["column"], *(number(own[aspect]) for aspect in ASPECTS)] for own in shown]
    return [["Driven by", *map(str.capitalize, ASPECTS)], *rows]
