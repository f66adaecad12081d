"""Laying out a flow for the fused CPU kernel, and sharing a batch among threads."""

from itertools import pairwise

import numpy as np

from follmer.kernels.cpu.chip import LANES, TILE
from follmer.kernels.cpu.compiled import Kernel, scratch
from follmer.kernels.cpu.threads import run_pieces
from follmer.kernels.sampling_spec import TIME_INPUTS, Batch, Flow

KERNEL = Kernel("trajectory", "run_trajectories")

# Multiply-adds in one launch: a few milliseconds, which hides the call and still balances the threads.
_PIECE_WORK = 1 << 29
_ABSENT = np.zeros(1, np.float32)


class CpuSampler:
    """`half_precision` runs the layers between hidden layers in bfloat16, and the rest in float32."""

    def __init__(self, flow: Flow, half_precision: bool, threads: int | None = None) -> None:
        field, targets = flow.field, flow.targets
        self.path = f"cpu fused {'bfloat16' if half_precision else 'float32'}"
        self.targets, self.half_precision, self.threads = targets, half_precision, threads
        self.widths = np.array([width + -width % TILE for width in field.hidden], np.int64)
        self.features = field.inputs - targets - TIME_INPUTS
        self.table = flow.table.astype(np.float32, order="C")

        sizes = [field.inputs, *self.widths, targets]
        weights = [_pad(w, *shape) for w, shape in zip(field.weights, pairwise(sizes), strict=True)]
        biases = [
            _pad(b[:, None], 1, columns)[:, 0] for b, columns in zip(field.biases, sizes[1:], strict=True)
        ]
        state, time, condition = np.split(weights[0], [targets, targets + TIME_INPUTS], axis=1)
        timed = np.einsum("kt,rtu->rku", flow.table[:, :TIME_INPUTS], time) + biases[0][:, None]
        self.step_bias = timed.astype(np.float32, order="C")

        parts = [_tiled(weights[-1].swapaxes(1, 2)), biases[-1], _tiled(condition), _tiled(state)]
        for weight, bias in zip(weights[1:-1], biases[1:-1], strict=True):
            parts += [bias, _tiled(_bfloat16_pairs(weight) if half_precision else weight)]
        self.weights = np.ascontiguousarray(np.concatenate(parts, axis=1))

        self.fixed = [
            (
                own, self.widths, len(self.widths), targets, self.features, half_precision,
                self.table, step_bias, len(self.table),
            )
            for own, step_bias in zip(self.weights, self.step_bias, strict=True)
        ]  # fmt: skip
        blocks = 10 + 3 * targets + 2 * int(self.widths[0] + self.widths.max()) + self.features
        self.scratch_size = blocks * LANES
        self.piece = max(1, _PIECE_WORK // (self.weights.shape[1] * len(self.table) * LANES)) * LANES

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        count = batch.rows * batch.draws
        replicates = len(batch.keys)
        piece = self.piece
        if replicates == 1 and 0 < count <= piece:
            return self.launch(batch, 0, 0, count, out)

        def launch(place: tuple[int, int]) -> None:
            replicate, start = place
            self.launch(batch, replicate, start, min(start + piece, count), out[replicate])

        places = [(replicate, start) for replicate in range(replicates) for start in range(0, count, piece)]
        run_pieces(launch, places, self.threads if count * replicates > piece else 1)

    def launch(self, batch: Batch, replicate: int, start: int, stop: int, out: np.ndarray) -> None:
        """Some of one replicate's trajectories, on this thread. `out` is that replicate's."""
        noise, step_noise = batch.noise, batch.step_noise

        def own(array: np.ndarray) -> np.ndarray:
            return array[replicate] if len(array) > 1 else array

        KERNEL(
            *self.fixed[replicate], own(batch.conditions), batch.draws,
            batch.keys.item(replicate), batch.first_row, batch.first_draw,
            *((_ABSENT, 0) if noise is None else (own(noise), noise.shape[1])),
            *((_ABSENT, 0) if step_noise is None else (step_noise[0, replicate], step_noise[0].size)),
            start, stop, out, scratch(self.scratch_size),
        )  # fmt: skip


def _pad(weight: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.pad(weight, [(0, 0), (0, rows - weight.shape[1]), (0, columns - weight.shape[2])])


def _tiled(weight: np.ndarray) -> np.ndarray:
    """(members, terms, units) in the order that the tiles read it: (members, units / TILE, terms, TILE)."""
    members, terms, units = weight.shape
    return weight.reshape(members, terms, units // TILE, TILE).swapaxes(1, 2).reshape(members, terms * units)


def _bfloat16_pairs(weight: np.ndarray) -> np.ndarray:
    """Round to bfloat16 and pack each two consecutive inputs' weights in the bits of one float32."""
    halves = (weight.view(np.uint32) + 0x8000) >> 16
    return (halves[:, ::2] | halves[:, 1::2] << 16).view(np.float32)
