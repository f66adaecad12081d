"""`follmer predict`."""

from typing import Annotated

from typer import Option

from follmer.cli import terminal
from follmer.cli.options import (
    ConditionsPath,
    Encoding,
    Keep,
    ModelPath,
    PartRows,
    Quiet,
    RunOptions,
    Scheduler,
    TableOutput,
    comma_separated,
    for_targets,
)
from follmer.engine.model import Model
from follmer.engine.modelfile import load_model
from follmer.errors import FollmerError
from follmer.jobs.run import Files, run_job
from follmer.jobs.work import PredictRequest
from follmer.phrases import counted
from follmer.statistics import intervals
from follmer.tables.writer import check_table_output


def predict(
    path: ModelPath,
    conditions: ConditionsPath,
    running: RunOptions,
    output: TableOutput = "-",
    mean: Annotated[
        bool, Option("--mean", help="The mean. It is the default if nothing else is asked.")
    ] = False,
    quantiles: Annotated[
        list[str] | None, Option(metavar="LEVELS", help="Quantiles, such as 0.05,0.5,0.95.")
    ] = None,
    interval: Annotated[
        list[str] | None, Option(metavar="LEVELS", help="Intervals for a new response, such as 0.9.")
    ] = None,
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            help=f"The intervals': {', '.join(intervals.METHODS)}. auto is conformal for a calibrated model.",
        ),
    ] = "auto",
    exceed: Annotated[
        list[str] | None,
        Option(metavar="VALUES", help="The chances of exceeding values. Put COL= first for one target."),
    ] = None,
    draws: Annotated[
        int, Option("--draws", "-n", metavar="N", help="Draws behind a student-t interval.")
    ] = intervals.PAPER_DRAWS,
    seed: Annotated[int, Option(metavar="N", help="For those draws. Nothing else here is random.")] = 0,
    keep: Keep = None,
    encoding: Encoding = "utf-8",
    scheduler: Scheduler = None,
    part_rows: PartRows = None,
    quiet: Quiet = False,
) -> None:
    """Give each row's mean, quantiles, intervals or chances of exceeding a value."""
    if scheduler is None:
        check_table_output(output, [path, conditions])
    if method != "auto" and not interval:
        raise FollmerError("--method chooses the kind of interval, so it needs --interval, such as 0.9")
    options, model = running.options(), load_model(path).fitted()
    asked = PredictRequest.of(
        mean,
        comma_separated("--quantiles", quantiles, float),
        comma_separated("--interval", interval, float),
        method,
        draws,
        _thresholds(model, exceed or []),
    )
    files = Files(conditions, output, keep or (), encoding, part_rows)
    done = run_job(model, asked, files, options, seed, scheduler, terminal.shows_progress(quiet, output))
    terminal.say(f"Answered for {counted(done.rows, 'row')} ({done.where}).", quiet)


def _thresholds(model: Model, texts: list[str]) -> dict[float, list[int]]:
    thresholds: dict[float, list[int]] = {}
    for text in texts:
        targets, values = for_targets("--exceed", text, model.response.names)
        for value in comma_separated("--exceed", [values], float):
            thresholds.setdefault(value, []).extend(targets)
    return thresholds
