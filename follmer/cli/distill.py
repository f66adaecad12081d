"""`follmer distill`."""

from typing import Annotated

from typer import Argument, Option

from follmer.cli import terminal
from follmer.cli.options import (
    Backend,
    Encoding,
    FileOutput,
    ModelPath,
    Quiet,
    Running,
    Seed,
    Threads,
    check_file_output,
    comma_separated,
)
from follmer.engine.modelfile import load_model, save_model
from follmer.engine.sampling import resolve_seed
from follmer.progress import progress_bar
from follmer.tables.reader import read_table
from follmer.train import distill as distillation


def distill(
    path: ModelPath,
    output: FileOutput,
    conditions: Annotated[
        str | None,
        Argument(metavar="[CONDITIONS]", help="Real rows to learn and be judged on. Default: made-up ones."),
    ] = None,
    tolerance: Annotated[
        float, Option(metavar="SD", help="The mean distance allowed from the model, in standard deviations.")
    ] = distillation.TOLERANCE,
    hidden: Annotated[
        str | None,
        Option(metavar="WIDTHS", help="The generator's layers. Default: the smallest that will do."),
    ] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    encoding: Encoding = "utf-8",
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Train a generator that takes one network evaluation a draw. It is a model like any other."""
    check_file_output(output, path, *([] if conditions is None else [conditions]))
    Running(backend=backend, threads=threads).options()
    widths = None if hidden is None else tuple(comma_separated("--hidden", [hidden], int))
    seed, model = resolve_seed(seed), load_model(path)
    features = None if conditions is None else model.encoder.encode(read_table(conditions, encoding))
    with progress_bar(terminal.shows_progress(quiet)) as progress:
        generator = distillation.distill(
            model, features, seed,
            hidden=widths, tolerance=tolerance, backend=backend, threads=threads, progress=progress,
        )  # fmt: skip
    save_model(generator, output)
    terminal.say(distillation.describe(generator), quiet)
    terminal.say(f"Wrote {output} (seed {seed}).", quiet)
