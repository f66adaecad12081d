"""Sampling and writing in parts, for when even one row's draws are too many to hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from follmer.atomic import atomic_write
from follmer.cli.streaming import Piece
from follmer.engine.backends import Options, prepared
from follmer.engine.model import Model
from follmer.engine.sampling import condition
from follmer.kernels.contract import Batch
from follmer.kernels.noise import Stream, stream_keys
from follmer.tables.arrow import from_numpy, whole
from follmer.tables.writer import open_output

WritePart = Callable[
    [Piece, int, np.ndarray], None
]  # a row, the number of a draw, and (draws, targets) from it on


def draw_in_parts(
    model: Model, rows: Iterable[Piece], draws: int, seed: int, options: Options, values: int
) -> Iterator[tuple[Piece, int, np.ndarray]]:
    """The draws of `sampling.sample` for pieces of one row, one replicate after another."""
    members = [slice(at, at + 1) for at in range(model.replicates)]
    samplers = [prepared(replace(model, field=model.field.select(one)), options)[1] for one in members]
    keys, size = stream_keys(seed, Stream.SAMPLING, range(model.replicates)), max(1, values // model.targets)
    for row in rows:
        if not len(row):  # an empty table still gets its header
            yield row, 0, np.empty((0, model.targets))
            continue
        batch = condition(model, row.features, options.threads)
        for one, sampler in zip(members, samplers, strict=True):
            own = [
                part[one] if len(part) > 1 else part
                for part in (batch.conditions, batch.location, batch.scale)
            ]
            for first in range(0, draws, size):
                out = np.empty((1, 1, min(size, draws - first), model.targets))
                sampler.draw(
                    Batch(own[0], own[1], own[2], out.shape[2], keys[one], row.first_row, first), out
                )
                yield row, one.start * draws + first, out[0, 0]


@contextmanager
def long_table(path: str, names: Sequence[str]) -> Iterator[WritePart]:
    """The columns of the writer's long form."""

    def write(row: Piece, first: int, part: np.ndarray) -> None:
        same = np.zeros(len(part), np.int64)
        kept = [] if row.kept is None else [whole(column).take(from_numpy(same)) for column in row.kept]
        labels = [from_numpy(same + row.first_row), *kept, from_numpy(np.arange(first, first + len(part)))]
        titles = ["row", *([] if row.kept is None else row.kept.column_names), "draw"]
        out.write(dict(zip(names, part.T, strict=True)), pa.Table.from_arrays(labels, titles))

    with open_output(path) as out:
        yield write


@contextmanager
def array_file(path: str, draws: int, targets: int) -> Iterator[WritePart]:
    """A .npy file. numpy pads its header so that the count of rows can be put in afterwards."""

    def write_header(rows: int) -> None:
        shape = (rows, draws, targets)[: 2 + (targets > 1)]
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})

    def write(row: Piece, first: int, part: np.ndarray) -> None:
        file.write(part.astype("<f8", copy=False).reshape(-1).data)

    with atomic_write(path) as file:
        write_header(0)
        start = file.tell()
        yield write
        rows = (file.tell() - start) // (8 * draws * targets)
        file.seek(0)
        write_header(rows)
