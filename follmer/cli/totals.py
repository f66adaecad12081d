"""`follmer totals`."""

import os
import time
from typing import Annotated

import numpy as np
import pyarrow as pa
from typer import Argument, Option

from follmer.cli import terminal
from follmer.cli.options import (
    TABLE_FORMATS,
    Encoding,
    ModelPath,
    PartRows,
    Quiet,
    RunOptions,
    Scheduler,
    Seed,
    Sheet,
    TableOutput,
    check_file_output,
    comma_separated,
)
from follmer.engine.modelfile import load_model
from follmer.errors import FollmerError
from follmer.predictor import Predictor
from follmer.reports.tables import number
from follmer.reports.totals import write_totals_report
from follmer.statistics.summaries import checked_levels
from follmer.statistics.totals import LEVELS, SCENARIOS, SHORTFALLS, Totals
from follmer.tables.arrow import from_numpy, from_strings
from follmer.tables.writer import check_table_output, open_output


def totals(
    path: ModelPath,
    rows: Annotated[str, Argument(metavar="ROWS", help=f"The rows to add up: {TABLE_FORMATS}.")],
    running: RunOptions,
    output: TableOutput = "-",
    draws: Annotated[int, Option("--draws", "-n", metavar="N", help="The number of scenarios.")] = SCENARIOS,
    by: Annotated[str | None, Option(metavar="COL", help="A total for each value of this column.")] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="Multiplies what each row adds.")] = None,
    group: Annotated[
        str | None,
        Option(
            metavar="COL", help="Rows of one value share a shock; or none. Default: the fit's group or time."
        ),
    ] = None,
    deductible: Annotated[str, Option(metavar="X", help="Taken off each row: a number or a column.")] = "0",
    limit: Annotated[
        str | None, Option(metavar="X", help="The most a row adds: a number or a column.")
    ] = None,
    quantiles: Annotated[str, Option(metavar="LIST", help="The levels to give.")] = ",".join(
        map(str, LEVELS)
    ),
    shortfall: Annotated[
        str, Option(metavar="LIST", help="Levels beyond which to give the mean.")
    ] = ",".join(map(str, SHORTFALLS)),
    draws_to: Annotated[str | None, Option(metavar="FILE", help="Also write each scenario's totals.")] = None,
    report: Annotated[str | None, Option(metavar="FILE", help="Also write an HTML page of charts.")] = None,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    scheduler: Scheduler = None,
    part_rows: PartRows = None,
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Simulate the total over a table's rows, and write its mean, quantiles and expected shortfall."""
    start = time.perf_counter()
    _check_outputs(output, draws_to, report, [path, rows])
    levels = checked_levels(comma_separated("--quantiles", [quantiles], float))
    shortfalls = checked_levels(comma_separated("--shortfall", [shortfall], float))
    found = Predictor(load_model(path)).totals(
        rows,
        draws,
        seed,
        by=by,
        weights=weight,
        groups=False if group == "none" else group,
        deductible=_amount(deductible),
        limit=_amount(limit),
        encoding=encoding,
        sheet=sheet,
        client=scheduler,
        part_rows=part_rows,
        verbose=terminal.shows_progress(quiet),
        **running.keywords(),
    )
    columns = found.summary(levels, shortfalls)
    del columns["segment"]
    with open_output(output) as out:
        out.write(columns, None if out.bare_array else _segments(found))
    if draws_to is not None:
        with open_output(draws_to) as out:
            drawn = found.draws.reshape(*found.draws.shape[:2], len(found.names))
            out.write_draws(
                drawn, found.names, None if out.bare_array else _segments(found), not out.bare_array
            )
    if report is not None:
        write_totals_report(found, report, levels, shortfalls)
    terminal.say(f"{found.outline()} It took {time.perf_counter() - start:.2f} s (seed {found.seed}).", quiet)
    whole = found.combined()
    top = levels.max()
    for name, mean, point in zip(found.names, whole.mean().ravel(), whole.quantile(top).ravel(), strict=True):
        terminal.say(f"All rows' {name}: mean {number(mean)}, {100 * top:.6g}% point {number(point)}.", quiet)


def _check_outputs(output: str, draws_to: str | None, report: str | None, inputs: list[str]) -> None:
    for table in filter(None, [output, draws_to]):
        check_table_output(table, inputs)
    if report is not None:
        check_file_output(report, *inputs)
    files = [os.path.realpath(name) for name in filter(None, [output, draws_to, report])]
    if len(set(files)) < len(files):
        raise FollmerError("--output, --draws-to and --report must each name a different file")


def _amount(text: str | None) -> float | str | None:
    """A number, or else a column's name."""
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def _segments(found: Totals) -> pa.Table:
    values = found.segments
    if values.dtype.kind in "if":
        return pa.Table.from_arrays([from_numpy(values)], ["segment"])
    texts = np.datetime_as_string(values, unit="auto") if values.dtype.kind == "M" else values
    return pa.Table.from_arrays([from_strings(list(map(str, texts)))], ["segment"])
