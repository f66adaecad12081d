"""`follmer evaluate`."""

from typing import Annotated

from typer import Argument, Option

from follmer.cli import terminal
from follmer.cli.options import (
    TABLE_FORMATS,
    AsJson,
    Encoding,
    ModelPath,
    Outcomes,
    Quiet,
    RunOptions,
    Sheet,
    check_file_output,
    comma_separated,
)
from follmer.cli.reading import read_held_out
from follmer.engine.modelfile import load_model
from follmer.phrases import counted
from follmer.predictor import Predictor
from follmer.reports import tables
from follmer.statistics import evaluation
from follmer.statistics.summaries import checked_levels
from follmer.tables.training import select


def evaluate(
    path: ModelPath,
    test: Annotated[
        str, Argument(metavar="TEST", help=f"Held-out rows with their targets: {TABLE_FORMATS}.")
    ],
    running: RunOptions,
    as_json: AsJson = False,
    report: Annotated[
        str | None, Option(metavar="FILE", help="Also write a self-contained HTML page.")
    ] = None,
    by: Annotated[str | None, Option(metavar="COL", help="Also score each value of this column.")] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="The rows' weights.")] = None,
    levels: Annotated[str, Option(metavar="LIST", help="The intervals to check.")] = ",".join(
        map(str, evaluation.LEVELS)
    ),
    draws: Annotated[
        int, Option("--draws", "-n", metavar="N", help="Draws a row, for scores and checks; 200 at least.")
    ] = evaluation.DRAWS,
    seed: Annotated[int, Option(metavar="N", help="For those draws.")] = 0,
    targets: Outcomes = None,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    quiet: Quiet = False,
) -> None:
    """Say what is off in a model, from held-out rows, and give its scores and what drives it."""
    if report is not None:
        check_file_output(report, path, test)
    wanted = checked_levels(comma_separated("--levels", [levels], float))
    options = running.keywords()
    model = load_model(path)
    X, y, rows = read_held_out(model, test, encoding, sheet, targets)
    found = Predictor(model).evaluate(
        X,
        y,
        None if weight is None else select(rows, [weight]),
        by=None if by is None else select(rows, [by]),
        levels=wanted,
        n_samples=draws,
        random_state=seed,
        report=report,
        verbose=terminal.shows_progress(quiet),
        **options,
    )
    if report is not None:
        terminal.say(f"Wrote {report}.", quiet)
    if as_json:
        terminal.print_json(found.summary())
    else:
        _print(found)


def _print(found: evaluation.Evaluation) -> None:
    def show(table: tables.Table) -> None:
        print()
        terminal.print_table(table, numeric=True)

    summary = found.summary()
    rows = counted(found.rows, "row")
    print(f"What is off, on {rows}:" if summary["findings"] else f"{rows}. {tables.NOTHING_OFF}")
    for finding in summary["findings"]:
        print(f"- {terminal.printable(finding)}")
    show(tables.score_table(summary))
    for target, (name, scores) in enumerate(summary["targets"].items()):
        if len(found.names) > 1:
            print(f"\n{terminal.printable(name)}")
        show(tables.check_table(found, target))
        show(tables.interval_table(scores["intervals"]))
        if found.by is not None:
            show(tables.segment_table(found, target))
        show(tables.driver_table(scores["drivers"]))
