"""`follmer calibrate`."""

from typing import Annotated

from typer import Argument, Option

from follmer.cli import terminal
from follmer.cli.options import (
    TABLE_FORMATS,
    Backend,
    Encoding,
    FileOutput,
    ModelPath,
    Outcomes,
    Precision,
    Quiet,
    RunOptions,
    Sheet,
    Threads,
    check_file_output,
)
from follmer.cli.reading import read_held_out
from follmer.engine.modelfile import load_model
from follmer.phrases import counted
from follmer.predictor import Predictor
from follmer.replicates import Replicates
from follmer.tables.training import select


def calibrate(
    path: ModelPath,
    held_out: Annotated[
        str, Argument(metavar="HELDOUT", help=f"Rows that the model was not fitted on: {TABLE_FORMATS}.")
    ],
    output: FileOutput,
    targets: Outcomes = None,
    weight: Annotated[str | None, Option(metavar="COL", help="The rows' weights.")] = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    quiet: Quiet = False,
) -> None:
    """Write a copy of a model whose prediction intervals are conformal, from held-out rows."""
    check_file_output(output, path, held_out)
    options = RunOptions(backend=backend, precision=precision, threads=threads).keywords()
    model = load_model(path)
    X, y, table = read_held_out(model, held_out, encoding, sheet, targets)
    weights = None if weight is None else select(table, [weight])
    opened = Replicates(model) if model.kind == "bootstrap" else Predictor(model)
    calibrated = opened.predictor_ if isinstance(opened, Replicates) else opened
    calibrated.calibrate(X, y, weights, **options)
    opened.save(output)
    scores = calibrated.model_.conformal_scores
    rows = 0 if scores is None else len(scores)
    terminal.say(f"Wrote {output}, calibrated on {counted(rows, 'row')}.", quiet)
