"""`follmer sample`."""

import time
from itertools import chain
from typing import Annotated

import numpy as np
from typer import Option

from follmer.cli import terminal
from follmer.cli.image_options import Arrays, changed, refuse
from follmer.cli.long_rows import draw_in_parts
from follmer.cli.options import ConditionsPath, Encoding, Keep, ModelPath, Quiet, Running, Seed, TableOutput
from follmer.cli.streaming import read_conditions, writing_behind
from follmer.engine import sampling
from follmer.engine.backends import prepared
from follmer.engine.container import holds_images
from follmer.engine.limits import MAX_DRAWS, whole_number
from follmer.engine.modelfile import load_model
from follmer.tables.notices import counted
from follmer.tables.writer import check_table_output, open_output

PIECE_VALUES = 1 << 20  # 8 MB
_TABLE_DRAWS, _IMAGE_DRAWS = 1000, 8


def sample(
    path: ModelPath,
    conditions: ConditionsPath,
    output: TableOutput,
    running: Running,
    arrays: Arrays,
    draws: Annotated[
        int | None,
        Option("--draws", "-n", metavar="N", help="For each row and replicate. Default: 1,000, or 8 images."),
    ] = None,
    long: Annotated[bool, Option("--long", help="Write a row for each draw, not a column.")] = False,
    keep: Keep = None,
    encoding: Encoding = "utf-8",
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Draw responses for each row of a table, streaming them to a file."""
    start = time.perf_counter()
    options, seed, of_images = running.options(), sampling.resolve_seed(seed), holds_images(path)
    usual = _IMAGE_DRAWS if of_images else _TABLE_DRAWS
    draws = whole_number("the number of draws", usual if draws is None else draws, 1, MAX_DRAWS)
    if of_images:
        from follmer.cli import images

        refuse({"long": long or None, "keep": keep}, "tables")
        return images.sample(path, conditions, output, arrays, draws, seed, options, encoding, quiet)
    refuse(changed(arrays), "images")
    check_table_output(output, [path, conditions])
    model = load_model(path)
    flow, sampler = prepared(model, options)
    names, shape = model.response.names, (model.replicates * draws, model.targets)
    rows_per_piece, rows = PIECE_VALUES // (shape[0] * shape[1]), 0
    # Any other request with so many draws is one that the writer refuses.
    in_parts = not rows_per_piece and (long or output.lower().endswith(".npy"))

    bar = terminal.shows_progress(quiet, output)
    with (
        read_conditions(model, conditions, encoding, keep, rows_per_piece or 1, bar) as (stream, advance),
        open_output(output) as out,
        writing_behind(output) as behind,
    ):
        # Writing no rows shows whether the format can take them, before any work.
        opening = next(stream)
        out.write_draws(np.empty((0, *shape)), names, opening.cut(0, 0).kept, long)
        pieces = chain([opening], stream)
        if in_parts:
            for row, first, part in draw_in_parts(model, pieces, draws, seed, options, PIECE_VALUES):
                behind(out.write_part, part, first, shape[0], names, row.kept)
                advance(row.first_row + (first + len(part)) / shape[0])
                rows = row.first_row + 1
        else:
            for piece in pieces:
                drawn = sampling.sample(model, piece.features, draws, seed, options, first_row=rows)
                behind(out.write_draws, drawn.swapaxes(0, 1).reshape(-1, *shape), names, piece.kept, long)
                advance(rows := rows + len(piece))

    terminal.say(
        f"Drew {shape[0]:,} for each of {counted(rows, 'row')} in {time.perf_counter() - start:.2f} s "
        f"({sampler.path}, {counted(len(flow.table), 'evaluation')} a draw, seed {seed}).",
        quiet,
    )
