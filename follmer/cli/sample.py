"""`follmer sample`."""

import os
import time
from typing import Annotated

from typer import Option

from follmer.cli import terminal
from follmer.cli.image_options import Arrays, changed, refuse
from follmer.cli.options import (
    ConditionsPath,
    Encoding,
    Keep,
    ModelPath,
    PartRows,
    Quiet,
    RunOptions,
    Scheduler,
    Seed,
    Sheet,
    TableOutput,
)
from follmer.engine.container import holds_images
from follmer.engine.limits import draw_count
from follmer.engine.modelfile import load_model
from follmer.engine.options import table_for
from follmer.engine.sampling import resolve_seed
from follmer.phrases import counted
from follmer.predictor import Predictor
from follmer.tables.writer import check_table_output

_TABLE_DRAWS = 1000
_IMAGE_DRAWS = 8


def sample(
    path: ModelPath,
    conditions: ConditionsPath,
    output: TableOutput,
    running: RunOptions,
    arrays: Arrays,
    draws: Annotated[
        int | None,
        Option("--draws", "-n", metavar="N", help="For each row and replicate. Default: 1,000, or 8 images."),
    ] = None,
    long: Annotated[bool, Option("--long", help="Write a row for each draw, not a column.")] = False,
    group: Annotated[str | None, Option(metavar="COL", help="Rows of one value share a shock.")] = None,
    dtype: Annotated[str, Option(metavar="TYPE", help="float64, or float32 for half the size.")] = "float64",
    keep: Keep = None,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    scheduler: Scheduler = None,
    part_rows: PartRows = None,
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Draw responses for each row of a table, streaming them to a file."""
    start = time.perf_counter()
    options = running.options()
    of_images = os.path.isfile(path) and holds_images(path)
    usual = _IMAGE_DRAWS if of_images else _TABLE_DRAWS
    draws = draw_count(usual if draws is None else draws)
    if of_images:
        from follmer.cli import images

        refuse(
            {
                "long": long or None,
                "group": group,
                "dtype": dtype != "float64" or None,
                "keep": keep,
                "scheduler": scheduler,
                "part_rows": part_rows,
            },
            "tables",
        )
        return images.sample(
            path, conditions, output, arrays, draws, resolve_seed(seed), options, encoding, sheet, quiet
        )
    refuse(changed(arrays), "images")
    if scheduler is None:
        check_table_output(output, [path, conditions])
    model = load_model(path)
    done = Predictor(model).sample_to(
        conditions,
        output,
        draws,
        seed,
        keep=keep or (),
        long=long,
        dtype=dtype,
        groups=None if group == "none" else group,
        encoding=encoding,
        sheet=sheet,
        client=scheduler,
        part_rows=part_rows,
        verbose=terminal.shows_progress(quiet, output),
        **running.keywords(),
    )
    terminal.say(
        f"Drew {model.replicates * draws:,} for each of {counted(done.rows, 'row')} in "
        f"{time.perf_counter() - start:.2f} s "
        f"({done.where}, {counted(len(table_for(model, options)), 'evaluation')} a draw, seed {done.seed}).",
        quiet,
    )
