"""`follmer calibrate`."""

from typing import Annotated

import numpy as np
from typer import Argument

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
    Threads,
    check_file_output,
)
from follmer.cli.reading import read_held_out
from follmer.engine.modelfile import load_model, save_model
from follmer.phrases import counted
from follmer.statistics import intervals


def calibrate(
    path: ModelPath,
    held_out: Annotated[
        str, Argument(metavar="HELDOUT", help=f"Rows that the model was not fitted on: {TABLE_FORMATS}.")
    ],
    output: FileOutput,
    targets: Outcomes = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
    encoding: Encoding = "utf-8",
    quiet: Quiet = False,
) -> None:
    """Write a copy of a model whose prediction intervals are conformal, from held-out rows."""
    check_file_output(output, path, held_out)
    options, model = (
        RunOptions(backend=backend, precision=precision, threads=threads).options(),
        load_model(path),
    )
    features, y, _ = read_held_out(model, held_out, encoding, targets)
    save_model(intervals.calibrate(model, features, y, options), output)
    rows = int(np.count_nonzero(~np.isnan(y).any(axis=1)))
    terminal.say(f"Wrote {output}, calibrated on {counted(rows, 'row')}.", quiet)
