"""Which networks the fused trainer holds, and where their parameters lie.

A member's parameters are rows of WIDTH floats, padded with zeros. Padding gets no gradient, so it stays zero.

    first layer        a row for each input, then the bias, which is the weight of a constant input
    each later layer   WIDTH rows of weights, then the bias
    head               a row for each output (the last layer, transposed), then the biases
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from follmer.kernels.gpu.layout import power_of_two
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import BATCH_MULTIPLE, TrainingProblem

WIDTH, TILE, WARPS = 64, BATCH_MULTIPLE, 4
MAX_TARGETS = 16  # the head takes them one at a time, and keeps their gradients in registers
PARAMETERS, FIRST_MOMENT, SECOND_MOMENT, AVERAGED = COPIES = range(4)


@dataclass(frozen=True)
class Layout:
    inputs: int  # ramps included
    hidden: tuple[int, ...]
    outputs: int

    @staticmethod
    def of(network: Network) -> "Layout":
        return Layout(network.inputs, network.hidden, network.outputs)

    @property
    def panel(self) -> int:
        """Inputs in one product."""
        return min(max(16, power_of_two(self.inputs + 1)), WIDTH)

    @property
    def panels(self) -> int:
        return self.inputs // self.panel + 1

    @property
    def head_rows(self) -> int:
        return power_of_two(self.outputs)

    @property
    def rows(self) -> int:
        return self._first_row(len(self.hidden)) + self.head_rows + 1

    def scratch_size(self, problem: TrainingProblem) -> int:
        """Floats a member: a batch's sums in each hidden layer, then its examples."""
        staged = 1 + 2 * problem.targets.shape[2] + self.inputs - len(problem.ramps)
        return problem.batch * (WIDTH * len(self.hidden) + staged)

    def holds(self, problem: TrainingProblem) -> bool:
        # Offsets within a member are 32 bits wide.
        largest = max(len(COPIES) * self.rows * WIDTH, self.scratch_size(problem))
        narrow = len(self.hidden) >= 2 and max(self.hidden) <= WIDTH
        return narrow and problem.targets.shape[2] <= MAX_TARGETS and largest < 2**31

    def pack(self, network: Network) -> np.ndarray:
        """(members, rows, WIDTH)"""
        packed = np.zeros((network.members, self.rows, WIDTH), np.float32)
        views = self._views(packed)
        for view, part in zip(views.weights + views.biases, network.weights + network.biases, strict=True):
            view[:] = part
        return packed

    def unpack(self, packed: np.ndarray) -> Network:
        views = self._views(packed)
        return Network(tuple(w.copy() for w in views.weights), tuple(b.copy() for b in views.biases))

    def _first_row(self, layer: int) -> int:
        return self.panels * self.panel + (layer - 1) * (WIDTH + 1) if layer else 0

    def _views(self, packed: np.ndarray) -> Network:
        weights, biases = [], []
        for layer, (inputs, units) in enumerate(pairwise((self.inputs, *self.hidden))):
            block = packed[:, self._first_row(layer) :, :units]
            weights.append(block[:, :inputs])
            biases.append(block[:, WIDTH if layer else inputs])
        head = packed[:, self._first_row(len(self.hidden)) :]
        weights.append(head[:, : self.outputs, : self.hidden[-1]].swapaxes(1, 2))
        biases.append(head[:, -1, : self.outputs])
        return Network(tuple(weights), tuple(biases))
