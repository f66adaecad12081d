"""Laying out a flow for the fused CPU kernel, and sharing a batch among threads."""

from itertools import pairwise

import numpy as np

from follmer.kernels.contract import TIME_INPUTS, Batch, Flow
from follmer.kernels.cpu.chip import LANES, TILE
from follmer.kernels.cpu.compiled import Kernel, aligned_zeros
from follmer.kernels.cpu.threads import run_pieces

KERNEL = Kernel("trajectory", "run_trajectories")

# Multiply-adds in one launch: a few milliseconds, which hides the call and still balances the threads.
_PIECE_WORK = 1 << 29
_ABSENT = np.zeros(1, np.float32)


class CpuSampler:
    """`reduced` runs the layers between hidden layers in bfloat16. The first and last stay in float32."""

    def __init__(self, flow: Flow, reduced: bool, threads: int | None = None) -> None:
        field, targets, transform = flow.field, flow.targets, flow.transform
        self.path = f"cpu fused {'bfloat16' if reduced else 'float32'}"
        self.targets, self.reduced, self.threads = targets, reduced, threads
        self.widths = np.array([width + -width % TILE for width in field.hidden], np.int64)
        self.features = field.inputs - targets - TIME_INPUTS
        self.table = flow.table.astype(np.float32, order="C")
        self.tail, self.slots = float(transform.tail), transform.atoms.shape[1]
        self.rules = np.column_stack(
            [transform.whole, transform.lower, transform.upper, transform.atoms, transform.gaps]
        ).astype(np.float64, order="C")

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
            parts += [bias, _tiled(_bfloat16_pairs(weight) if reduced else weight)]
        self.weights = np.ascontiguousarray(np.concatenate(parts, axis=1))

        blocks = 10 + 3 * targets + 2 * int(self.widths[0] + self.widths.max()) + self.features
        self.scratch_size = blocks * LANES
        self.piece = max(1, _PIECE_WORK // (self.weights.shape[1] * len(self.table) * LANES)) * LANES

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        self._run(batch, out, self.piece, reduce=False)

    def moments(self, batch: Batch, out: np.ndarray) -> None:
        self._run(batch, out, max(1, self.piece // batch.draws) * batch.draws, reduce=True)

    def _run(self, batch: Batch, out: np.ndarray, piece: int, reduce: bool) -> None:
        count, noise, step_noise = batch.rows * batch.draws, batch.noise, batch.step_noise
        keys = batch.keys.view(np.int64).tolist()

        def launch(place: tuple[int, int]) -> None:
            replicate, start = place

            def own(array: np.ndarray) -> np.ndarray:
                return array[replicate % len(array)]

            KERNEL(
                self.weights[replicate], self.widths, len(self.widths), self.targets, self.features,
                self.reduced, self.table, self.step_bias[replicate], len(self.table),
                self.tail, self.rules, self.slots,
                own(batch.conditions), own(batch.location), own(batch.scale), batch.draws,
                keys[replicate], batch.first_row, batch.first_draw,
                *((_ABSENT, 0) if noise is None else (own(noise), noise.shape[1])),
                *((_ABSENT, 0) if step_noise is None else (step_noise[0, replicate], step_noise[0].size)),
                start, min(start + piece, count), reduce, out[replicate], aligned_zeros(self.scratch_size),
            )  # fmt: skip

        places = [(replicate, start) for replicate in range(len(keys)) for start in range(0, count, piece)]
        run_pieces(launch, places, self.threads if count * len(keys) > piece else 1)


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
