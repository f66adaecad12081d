"""`follmer distill`."""

from typing import Annotated

from typer import Argument, Option

from follmer.cli import terminal
from follmer.cli.image_options import Arrays, changed, refuse
from follmer.cli.options import (
    Backend,
    Encoding,
    FileOutput,
    ModelPath,
    Quiet,
    RunOptions,
    Seed,
    Sheet,
    Threads,
    check_file_output,
    comma_separated,
)
from follmer.engine.container import holds_images
from follmer.engine.modelfile import load_model
from follmer.engine.sampling import resolve_seed
from follmer.predictor import Predictor
from follmer.progress import progress_bar
from follmer.tables.reader import read_table
from follmer.train import distill as distillation


def distill(
    path: ModelPath,
    output: FileOutput,
    arrays: Arrays,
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
    max_steps: Annotated[
        int | None, Option(metavar="N", help="Training steps. Default: 4,000.", rich_help_panel="Images")
    ] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Train a generator that takes one network evaluation a draw. It is a model like any other."""
    check_file_output(output, path, *([] if conditions is None else [conditions]))
    options = RunOptions(backend=backend, threads=threads).options()
    seed = resolve_seed(seed)
    if holds_images(path):
        from follmer.cli import images

        refuse({"hidden": hidden, "tolerance": tolerance != distillation.TOLERANCE or None}, "tables")
        return images.distill(
            path, conditions, output, arrays, max_steps, seed, options, encoding, sheet, quiet
        )
    refuse(changed(arrays) | {"max_steps": max_steps}, "images")
    widths = None if hidden is None else tuple(comma_separated("--hidden", [hidden], int))
    predictor = Predictor(load_model(path))
    X = None if conditions is None else read_table(conditions, encoding, sheet)
    with progress_bar(terminal.shows_progress(quiet)) as progress:
        generator = predictor.distill(
            X, seed, hidden=widths, tolerance=tolerance, backend=backend, threads=threads, progress=progress
        )
    generator.save(output)
    terminal.say(distillation.describe(generator.model_), quiet)
    terminal.say(f"Wrote {output} (seed {seed}).", quiet)
