"""Many draws of one target from a few dozen trajectories.

A deterministic solver maps noise to the response by one curve a row. That curve is integrated at
evenly spaced noise, and joined by straight lines. Each row is checked on its own: a draw beyond the
nodes, or in a cell where the curve bends, as it does between two modes, is integrated in full. Either way
its noise is the one that the plain kernel would give it.
"""

from dataclasses import replace

import numpy as np

from follmer.kernels.cpu.chip import LANES
from follmer.kernels.cpu.compiled import Kernel, scratch
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.cpu.threads import run_pieces
from follmer.kernels.sampling_spec import Batch, Flow, Transform

KERNEL = Kernel("interpolation", "interpolate_draws")

# By the draws a row. With fewer than the least here, nodes would save too little.
_NODES = {4096: 256, 512: 80, 128: 48}
_REACH = 3.75
# The largest second difference allowed, in standard deviations. A line then errs by an eighth of that on a
# smooth curve, and by a quarter at a kink.
_BEND = 0.02
_PIECE_DRAWS = 1 << 18


def nodes_for(draws: int) -> int:
    """0 where every draw should be integrated."""
    return next((nodes for least, nodes in _NODES.items() if draws >= least), 0)


class InterpolatingSampler:
    """For one target and a deterministic solver. `draw` makes its own noise."""

    def __init__(self, flow: Flow, plain: CpuSampler, nodes: int) -> None:
        self.nodes, self.scores = nodes, np.linspace(-_REACH, _REACH, nodes, dtype=np.float32)
        middles = (self.scores[1:] + self.scores[:-1]).astype(np.float64) / 2
        self.density = np.exp(-(middles**2) / 2) / np.sqrt(2 * np.pi)
        self.plain, self.path = plain, f"{plain.path}, interpolated"
        self.curve = CpuSampler(replace(flow, transform=Transform.identity(1)), plain.half_precision)
        self.moments = plain.moments

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        span = min(batch.draws, _PIECE_DRAWS)
        height = max(1, min(_PIECE_DRAWS // span, 4 * self.curve.piece // self.nodes))
        places = [
            (replicate, slice(top, top + height), slice(first, first + span))
            for replicate in range(len(batch.keys))
            for top in range(0, batch.rows, height)
            for first in range(0, batch.draws, span)
        ]
        run_pieces(lambda place: self._fill(batch, *place, out[place]), places, self.plain.threads)

    def _fill(self, batch: Batch, replicate: int, rows: slice, draws: slice, out: np.ndarray) -> None:
        """`out` is contiguous: it holds whole rows, or a part of one."""
        (height, span, _), plain = out.shape, self.plain
        conditions, location, scale = (
            part[replicate % len(part), None, rows]
            for part in (batch.conditions, batch.location, batch.scale)
        )
        values = np.empty((height, self.nodes))
        nodes = Batch(
            conditions, location, scale, self.nodes, batch.keys, noise=self.scores[None, None, :, None]
        )
        self.curve.launch(nodes.in_state_units(), replicate, 0, values.size, values)
        missed, noise = np.empty(out.size + 1, np.int64), np.empty(out.size, np.float32)
        KERNEL(
            values, self.nodes, _REACH, self.density, _BEND, plain.tail, plain.rules, plain.slots,
            location, scale, height, span,
            batch.keys.item(replicate), batch.first_row + rows.start, batch.first_draw + draws.start,
            out, missed, noise, scratch(2 * (LANES + self.nodes)),
        )  # fmt: skip
        # A row's conditions are copied for each of its missed draws, so those go a bounded number at a time.
        size = max(LANES, _PIECE_DRAWS // max(plain.features, 1))
        for start in range(0, missed[0], size):
            places = missed[1 : 1 + missed[0]][start : start + size]
            own = [part.take(places // span, axis=1) for part in (conditions, location, scale)]
            given, exact = noise[None, start : start + len(places), None, None], np.empty(len(places))
            plain.launch(
                Batch(own[0], own[1], own[2], 1, batch.keys, noise=given), replicate, 0, len(places), exact
            )
            out.put(places, exact)
