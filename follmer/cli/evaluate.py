"""`follmer evaluate`."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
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
    check_file_output,
    comma_separated,
)
from follmer.cli.reading import read_held_out
from follmer.engine.modelfile import load_model
from follmer.engine.sampling import resolve_seed
from follmer.phrases import counted
from follmer.progress import progress_bar
from follmer.statistics import evaluation
from follmer.statistics.summaries import checked_levels

_PIECE_ROWS = 2048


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
    levels: Annotated[str, Option(metavar="LIST", help="The intervals to check.")] = ",".join(
        map(str, evaluation.LEVELS)
    ),
    draws: Annotated[
        int, Option("--draws", "-n", metavar="N", help="Draws a row, for the CRPS and the energy score.")
    ] = evaluation.DRAWS,
    seed: Annotated[int, Option(metavar="N", help="For those draws.")] = 0,
    targets: Outcomes = None,
    encoding: Encoding = "utf-8",
    quiet: Quiet = False,
) -> None:
    """Score a model on held-out rows: CRPS, RMSE, and each interval's coverage and width."""
    if report is not None:
        check_file_output(report, path, test)
    wanted = checked_levels(comma_separated("--levels", [levels], float))
    options, seed, model = running.options(), resolve_seed(seed), load_model(path)
    features, y = read_held_out(model, test, encoding, targets)
    with progress_bar(terminal.shows_progress(quiet)) as progress:

        def pieces() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for start in range(0, len(y), _PIECE_ROWS):
                yield features[start : start + _PIECE_ROWS], y[start : start + _PIECE_ROWS]
                progress("scoring", min((start + _PIECE_ROWS) / len(y), 1.0))

        found = evaluation.evaluate_batches(model, pieces(), options, levels=wanted, draws=draws, seed=seed)
    if report is not None:
        from follmer.reports.page import write_report

        write_report(found, model, report)
        terminal.say(f"Wrote {report}.", quiet)
    (terminal.print_json if as_json else _print_scores)(found.summary())


def _print_scores(summary: dict[str, Any]) -> None:
    def shown(name: str, value: float | None) -> str:
        if value is None:
            return "-"
        return (
            f"{100 * value:g}%"
            if name == "level"
            else f"{value:.1%}"
            if "coverage" in name
            else f"{value:.5g}"
        )

    joint = [
        f", {name.replace('_', ' ')} {'infinite' if summary[name] is None else shown(name, summary[name])}"
        for name in ("log_score", "energy_score")
        if name in summary
    ]
    print(counted(summary["rows"], "row"), *joint, sep="")
    for target, scores in summary["targets"].items():
        crps, rmse = (shown(name, scores[name]) for name in ("crps", "rmse"))
        print(f"\n{terminal.printable(target)}: CRPS {crps}, RMSE {rmse}")
        names = list(dict.fromkeys(name for row in scores["intervals"] for name in row))
        rows = [[shown(name, row.get(name)) for name in names] for row in scores["intervals"]]
        titles = [name.replace("_", " ").replace("pit", "PIT") for name in names]
        terminal.print_table([titles, *rows], numeric=True)
