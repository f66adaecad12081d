"""`follmer sample`."""

import time
from itertools import chain
from typing import Annotated

import numpy as np
from typer import Option

from follmer.cli import terminal
from follmer.cli.long_rows import draw_in_parts
from follmer.cli.options import ConditionsPath, Encoding, Keep, ModelPath, Quiet, Running, Seed, TableOutput
from follmer.cli.streaming import read_conditions, writing_behind
from follmer.engine import sampling
from follmer.engine.backends import prepared
from follmer.engine.limits import MAX_DRAWS, whole_number
from follmer.engine.modelfile import load_model
from follmer.tables.notices import counted
from follmer.tables.writer import check_table_output, open_output

PIECE_VALUES = 1 << 20  # 8 MB


def sample(
    path: ModelPath,
    conditions: ConditionsPath,
    output: TableOutput,
    running: Running,
    draws: Annotated[
        int, Option("--draws", "-n", metavar="N", help="Draws for each row, and for each replicate.")
    ] = 1000,
    long: Annotated[bool, Option("--long", help="Write a row for each draw, not a column.")] = False,
    keep: Keep = None,
    encoding: Encoding = "utf-8",
    seed: Seed = None,
    quiet: Quiet = False,
) -> None:
    """Draw responses for each row of a table, streaming them to a file."""
    start = time.perf_counter()
    check_table_output(output, [path, conditions])
    whole_number("the number of draws", draws, 1, MAX_DRAWS)
    options, seed, model = running.options(), sampling.resolve_seed(seed), load_model(path)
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
