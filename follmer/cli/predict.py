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
    Sheet,
    TableOutput,
    comma_separated,
    for_targets,
)
from follmer.engine.model import Model
from follmer.engine.modelfile import load_model
from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.predictor import Predictor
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
    shortfall: Annotated[
        list[str] | None, Option(metavar="LEVELS", help="The mean beyond each quantile, such as 0.99.")
    ] = None,
    draws: Annotated[
        int, Option("--draws", "-n", metavar="N", help="Draws behind a student-t interval.")
    ] = intervals.PAPER_DRAWS,
    seed: Annotated[int, Option(metavar="N", help="For those draws. Nothing else here is random.")] = 0,
    keep: Keep = None,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    scheduler: Scheduler = None,
    part_rows: PartRows = None,
    quiet: Quiet = False,
) -> None:
    """Give each row's mean, quantiles, intervals, shortfalls or chances of exceeding a value."""
    if scheduler is None:
        check_table_output(output, [path, conditions])
    if method != "auto" and not interval:
        raise FollmerError("--method chooses the kind of interval, so it needs --interval, such as 0.9")
    options = running.keywords()
    model = load_model(path)
    done = Predictor(model).predict_to(
        conditions,
        output,
        mean=mean,
        quantiles=comma_separated("--quantiles", quantiles, float),
        interval=comma_separated("--interval", interval, float),
        method=method,
        exceed=_thresholds(model, exceed or []),
        shortfall=comma_separated("--shortfall", shortfall, float),
        n_samples=draws,
        random_state=seed,
        keep=keep or (),
        encoding=encoding,
        sheet=sheet,
        client=scheduler,
        part_rows=part_rows,
        verbose=terminal.shows_progress(quiet, output),
        **options,
    )
    terminal.say(f"Answered for {counted(done.rows, 'row')} ({done.where}).", quiet)


def _thresholds(model: Model, texts: list[str]) -> dict[str, list[float]]:
    names = model.response.names
    thresholds: dict[str, list[float]] = {}
    for text in texts:
        targets, values = for_targets("--exceed", text, names)
        for target in targets:
            thresholds.setdefault(names[target], []).extend(comma_separated("--exceed", [values], float))
    return thresholds
