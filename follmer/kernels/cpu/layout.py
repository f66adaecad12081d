"""Where the row-major kernels find a network's weights and activations.

A member's parameters are one row of float32. Each hidden layer has its weights, (terms, units), then its
bias, with units padded by zeros to whole blocks. The first layer's ramp weights follow its plain ones.
The output layer is stored transposed. Kernels keep what they derive from a weight at the same place in a
second buffer. The `shape` table has one entry a layer, and a last one whose `ACTIVATIONS` is the total.
"""

from collections.abc import Iterator

import numpy as np

from follmer.kernels.cpu.chip import CHUNK, LANES, TILE
from follmer.kernels.cpu.compiled import aligned_zeros
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import PiecewiseLinearEncoding

ENTRY = 5
TERMS, UNITS, WEIGHTS, BIAS, ACTIVATIONS = range(ENTRY)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class Layout:
    def __init__(self, network: Network, ramps: PiecewiseLinearEncoding) -> None:
        self.sizes = [network.inputs, *network.hidden, network.outputs]
        self.layers = len(network.hidden)
        self.outputs = network.outputs
        self.plain = network.inputs - len(ramps)

        entries = []
        terms = _round_up(self.plain, TILE)
        size = 0
        activations = 0
        for layer, width in enumerate(self.sizes[1:]):
            units = _round_up(width, LANES if layer < self.layers else TILE)
            bias = size + (terms + (0 if layer else len(ramps))) * units
            entries.append((terms, units, size, bias, activations))
            terms, size, activations = units, bias + _round_up(units, LANES), activations + terms * CHUNK
        self.shape = np.array([*entries, (0, 0, size, size, activations)], np.int64)
        self.size = size
        self.first_size = entries[1][WEIGHTS]
        self.activations = activations

        # The number of columns with ramps, then each one's first ramp and column, then the number of ramps.
        firsts = np.flatnonzero(np.diff(ramps.columns, prepend=-1))
        pairs = np.column_stack([firsts, ramps.columns[firsts]])
        self.spans = np.array([len(firsts), *pairs.ravel(), len(ramps)], np.int64)
        self.ramps = np.column_stack([ramps.low, 1 / (ramps.high - ramps.low), ramps.centre]).astype(
            np.float32
        )

    def pack(self, network: Network) -> np.ndarray:
        """(members, size)."""
        packed = aligned_zeros(network.members * self.size).reshape(network.members, self.size)
        for stored, part in self._parts(packed, network):
            stored[...] = part
        return packed

    def unpack(self, packed: np.ndarray) -> Network:
        members = len(packed)
        sizes = self.sizes
        network = Network(
            tuple(np.empty((members, sizes[i], sizes[i + 1]), np.float32) for i in range(len(sizes) - 1)),
            tuple(np.empty((members, width), np.float32) for width in sizes[1:]),
        )
        for stored, part in self._parts(packed, network):
            part[...] = stored
        return network

    def _parts(self, packed: np.ndarray, network: Network) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Pairs of views that hold the same values."""
        for layer, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
            terms, units, start, end, _ = self.shape[layer]
            _, inputs, outputs = weight.shape
            yield packed[:, end : end + outputs], bias
            if layer == self.layers:
                stored = packed[:, start:end].reshape(len(packed), units, terms).swapaxes(1, 2)
            else:
                stored = packed[:, start:end].reshape(len(packed), (end - start) // units, units)
            plain = inputs if layer else self.plain
            yield stored[:, :plain, :outputs], weight[:, :plain]
            yield stored[:, terms:, :outputs], weight[:, plain:]
