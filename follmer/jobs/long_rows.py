"""Sampling in parts, for when even one row's draws are too many to hold."""

from collections.abc import Iterable, Iterator

import numpy as np

from follmer.engine.laws import RowLaws
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.shocks import shared_noise
from follmer.jobs.streaming import Piece
from follmer.kernels.law_spec import Counters
from follmer.kernels.noise import Stream, stream_keys


def draw_in_parts(
    model: Model, rows: Iterable[Piece], draws: int, seed: int, options: Options, values: int
) -> Iterator[tuple[Piece, int, np.ndarray]]:
    """The draws of `sampling.sample` for pieces of one row, one replicate after another.

    Each part is its row, the number of its first draw, and (draws, targets) from there on.
    """
    members = [model.select(replicate) for replicate in range(model.replicates)]
    keys = stream_keys(seed, Stream.SAMPLING, range(model.replicates))
    size = max(1, values // model.targets)
    for row in filter(len, rows):
        for replicate, member in enumerate(members):
            laws = RowLaws.of(member, row.features, options)
            for first in range(0, draws, size):
                out = np.empty((1, 1, min(size, draws - first), model.targets))
                counters = Counters(keys[replicate, None], row.first_row, first, bool(model.knots))
                noise: Counters | np.ndarray = counters
                if row.grouping is not None:
                    part = slice(first, first + out.shape[2])
                    noise = shared_noise(laws, row.grouping, counters, seed, part, replicate)
                laws.draw(noise, out, draws)
                yield row, replicate * draws + first, out[0, 0]
