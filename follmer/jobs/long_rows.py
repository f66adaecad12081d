"""Sampling in parts, for when even one row's draws are too many to hold."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from follmer.engine.backends import get_sampler
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import condition
from follmer.jobs.streaming import Piece
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import Batch


def draw_in_parts(
    model: Model, rows: Iterable[Piece], draws: int, seed: int, options: Options, values: int
) -> Iterator[tuple[Piece, int, np.ndarray]]:
    """The draws of `sampling.sample` for pieces of one row, one replicate after another.

    Each part is its row, the number of its first draw, and (draws, targets) from there on.
    """
    members = [slice(at, at + 1) for at in range(model.replicates)]
    samplers = [
        get_sampler(replace(model, field=model.field.select(one)), options, draws=draws)[1] for one in members
    ]
    keys, size = stream_keys(seed, Stream.SAMPLING, range(model.replicates)), max(1, values // model.targets)
    for row in filter(len, rows):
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
