"""`follmer effect`."""

import os
from typing import Annotated

import numpy as np
import pyarrow as pa
from typer import Option

from follmer.cli import terminal
from follmer.cli.confidence import Level, load_bootstrap
from follmer.cli.options import (
    ConditionsPath,
    Encoding,
    ModelPath,
    Quiet,
    RunOptions,
    Sheet,
    TableOutput,
    check_file_output,
)
from follmer.cli.reading import read_whole
from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.reports.effect import write_effect_report
from follmer.statistics import effects
from follmer.tables.by_row import row_weights
from follmer.tables.counterfactual import as_numbers, feature_name, with_values
from follmer.tables.encoder import Encoder
from follmer.tables.notices import Notices
from follmer.tables.writer import check_table_output, open_output


def effect(
    path: ModelPath,
    conditions: ConditionsPath,
    running: RunOptions,
    treated: Annotated[
        list[str] | None, Option("--set", metavar="COL=VALUE", help="Set a feature in every row. Repeatable.")
    ] = None,
    versus: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="Subtract the average with this set. Repeatable.")
    ] = None,
    along: Annotated[
        str | None, Option(metavar="COL", help="Give the average at each of several values of this feature.")
    ] = None,
    value: Annotated[
        list[str] | None,
        Option("--value", metavar="VALUE", help="A value for --along. Repeatable. Default: from the rows."),
    ] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="The rows' weights in the average.")] = None,
    level: Level = 0.95,
    output: TableOutput = "-",
    report: Annotated[str | None, Option(metavar="FILE", help="Plot the result in an HTML page.")] = None,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    quiet: Quiet = False,
) -> None:
    """Give an average over the rows, an effect, or a curve along a feature, with confidence intervals."""
    if along is not None and (treated or versus):
        raise FollmerError("give either --along, or --set and --versus")
    if value and along is None:
        raise FollmerError("--value needs --along")
    check_table_output(output, [path, conditions])
    if report is not None:
        check_file_output(report, path, conditions)
        if os.path.realpath(report) == os.path.realpath(output):
            raise FollmerError("two outputs have the same path")
    options = running.options()
    model = load_bootstrap(path)
    encoder = model.encoder
    settings = [_settings(encoder, "--set", treated), _settings(encoder, "--versus", versus)]
    rows = read_whole(conditions, encoding, [weight] if weight else [], encoder.used, sheet=sheet)
    weights = row_weights(rows, weight) if weight else None

    found: effects.Estimate
    if along is not None:
        found = curve = effects.partial_dependence(model, rows, along, value, weights, level, options)
        heading = curve.column
        labels = [str(each) for each in curve.values]
        title = f"The average along {heading}"
        positions = as_numbers(encoder, heading, curve.values)
    else:
        notices = Notices()
        first = with_values(encoder, rows, settings[0], notices)
        if versus:
            second = with_values(encoder, rows, settings[1], Notices())
            found = effects.effect(model, first, second, (weights, weights), level, options)
        else:
            found = effects.average(model, first, weights, level, options)
        for message in notices.messages():
            terminal.warn(message)
        found = effects.Estimate(*(part[None] for part in vars(found).values()))
        label = " versus ".join(
            ", ".join(side or ["as given"]) for side in (treated, versus)[: 1 + bool(versus)]
        )
        heading = "rows"
        labels = [label]
        positions = None
        title = "The effect" if versus else "The average"

    subject = "effect" if versus else "average"
    parts = {
        "": found.estimate,
        "_se": found.standard_error,
        "_ci_lower": found.lower,
        "_ci_upper": found.upper,
    }
    columns = {
        f"{name}_{subject}{suffix}": values[:, target]
        for target, name in enumerate(model.response.names)
        for suffix, values in parts.items()
    }
    with open_output(output) as out:
        shown = curve.values if along is not None and not value else np.array(labels)
        out.write(columns, None if out.bare_array else pa.table({heading: shown}))
    if report is not None:
        write_effect_report(model, found, title, labels, positions, heading, level, report)
    terminal.say(f"{level:.4g} confidence for the true {subject} over {counted(len(rows), 'row')}.", quiet)


def _settings(encoder: Encoder, option: str, texts: list[str] | None) -> dict[str, str]:
    """A name or a value may itself hold "=", so the split is the first that names a feature."""
    settings: dict[str, str] = {}
    for text in texts or ():
        splits = [at for at, character in enumerate(text) if character == "="]
        if not splits:
            raise FollmerError(f"{option} takes COL=VALUE, not {text!r}")
        at = next((at for at in splits if text[:at].strip() in encoder.names), splits[0])
        if (name := feature_name(encoder, text[:at])) in settings:
            raise FollmerError(f"{option} sets {name!r} twice")
        settings[name] = text[at + 1 :]
    return settings
