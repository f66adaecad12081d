"""`follmer backtest`."""

from typing import Annotated

from typer import Option

from follmer import backtesting
from follmer.cli import terminal
from follmer.cli.options import AsJson, Encoding, Quiet, Sheet, TrainPath, check_file_output, comma_separated
from follmer.cli.reading import read_whole
from follmer.cli.training import Training
from follmer.errors import FollmerError
from follmer.estimator import FollmerRegressor
from follmer.statistics.forecasts import LEVELS
from follmer.tables.training import select, split_columns


def backtest(
    train: TrainPath,
    training: Training,
    folds: Annotated[int, Option(metavar="N", help="The number of origins to refit at.")] = 5,
    horizon: Annotated[
        int | None,
        Option(metavar="N", help="Distinct times to forecast. Default: the folds share the last half."),
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COL", help="Also score each value of this column, such as each series.")
    ] = None,
    levels: Annotated[str, Option(metavar="LIST", help="The intervals to check.")] = ",".join(
        map(str, LEVELS)
    ),
    report: Annotated[str | None, Option(metavar="FILE", help="Also write an HTML page of charts.")] = None,
    as_json: AsJson = False,
    seed: Annotated[int, Option(metavar="N", help="For the fits and the draws.")] = 0,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    quiet: Quiet = False,
) -> None:
    """Refit at rolling origins along the --time column, and score the forecasts by horizon."""
    if training.time in ("auto", "none"):
        raise FollmerError("a backtest needs --time COL, the column that orders the rows")
    if report is not None:
        check_file_output(report, train)
    wanted = comma_separated("--levels", [levels], float)
    estimator = FollmerRegressor(**training.parameters(), verbose=terminal.shows_progress(quiet))
    needed = [*training.target, training.time, *filter(None, [by, training.weight, training.group])]
    table = read_whole(train, encoding, needed, answered_by_row=False, sheet=sheet)
    X, y, weights, groups = split_columns(
        table, training.target, training.drop or (), training.weight, training.group
    )
    result = backtesting.backtest(
        X,
        y,
        training.time,
        folds=folds,
        horizon=horizon,
        estimator=estimator,
        by=None if by is None else select(table, [by]),
        sample_weight=weights,
        groups=groups,
        levels=wanted,
        random_state=seed,
        report=report,
    )
    if report is not None:
        terminal.say(f"Wrote {report}.", quiet)
    if as_json:
        terminal.print_json(result.summary())
    else:
        print(result)
