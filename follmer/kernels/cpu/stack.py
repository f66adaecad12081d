"""Evaluating a stack of SiLU networks in float32, with a result for each row that no chunking changes."""

import numpy as np

from follmer.kernels.cpu.chip import CHUNK, SPAN
from follmer.kernels.cpu.compiled import Kernel, aligned_zeros, scratch
from follmer.kernels.cpu.layout import Layout
from follmer.kernels.cpu.threads import run_pieces
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import PiecewiseLinearEncoding

PREPARE, EVALUATE = Kernel("forward", "prepare_stack"), Kernel("forward", "evaluate_stack")

_PIECE_WORK = 1 << 28  # multiply-adds in one launch


class Stack:
    def __init__(self, network: Network, ramps: PiecewiseLinearEncoding) -> None:
        self.layout = layout = Layout(network, ramps)
        self.parameters = layout.pack(network)
        # Evaluation derives values only from the first layer.
        self.derived = aligned_zeros(network.members * layout.first_size).reshape(network.members, -1)
        PREPARE(
            self.parameters,
            self.derived,
            layout.size,
            network.members,
            layout.shape,
            layout.spans,
            layout.ramps,
        )
        self.scratch_size = layout.outputs * CHUNK + int(layout.spans[0]) * SPAN + layout.activations

    def average(self, inputs: np.ndarray, members: range, threads: int | None = None) -> np.ndarray:
        """From float32, C-contiguous (rows, features) to the mean of these members: (rows, outputs)."""
        layout = self.layout
        rows, features = inputs.shape
        out = np.zeros((rows, layout.outputs), np.float32)
        piece = (_PIECE_WORK // (len(members) * layout.size * SPAN) or 1) * SPAN

        def launch(start: int) -> None:
            EVALUATE(
                self.parameters[members.start], self.derived[members.start], layout.size, len(members),
                layout.shape, layout.layers, layout.outputs, layout.spans, layout.ramps,
                inputs[start:], features, min(piece, rows - start),
                out[start:], scratch(self.scratch_size),
            )  # fmt: skip

        if 0 < rows <= piece:
            launch(0)
        else:
            run_pieces(launch, range(0, rows, piece), threads)
        return out
