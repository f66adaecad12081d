"""How a field is cut into tiles for the fused kernel, and whether it fits a card.

Triton's tiles have power-of-two sides, so a layer is cut into *panels*: 96 units are 64 + 32. The
first layer reads the row `z, t, σ, condition, 1`, whose last entry carries its bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from follmer.kernels.sampling_spec import TIME_INPUTS, Network

TILE = 64  # trajectories in flight in one program: the height of one Hopper tensor-core instruction
WARPS = 4
DOT_DEPTH = 16  # the least inner size of a dot
WIDEST_PANEL = 128
# Registers, not shared memory, set these two: a tile's activations and state must stay in them.
WIDEST_LAYER = 256
WIDEST_STATE = 128
# Up to this many inputs past the first panel are multiplied again at each step, which costs fewer
# registers than keeping their product. More are multiplied once, this many at a time.
CONDITION_PANEL = 32


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def panels(width: int) -> tuple[int, ...]:
    """Powers of two, largest first, that cover `width` with less than DOT_DEPTH to spare."""
    if width <= 0:
        return ()
    covered = -(-width // DOT_DEPTH) * DOT_DEPTH
    panel = min(WIDEST_PANEL, 1 << covered.bit_length() - 1)
    return (panel, *panels(width - panel))


@dataclass(frozen=True)
class Layout:
    targets: int
    features: int
    inputs: tuple[int, ...]  # panels read at each step; the first holds z, t and σ
    hoisted: int  # further panels, of CONDITION_PANEL inputs, read once for all steps
    hidden: tuple[tuple[int, ...], ...]
    parts: int  # float16 numbers that stand for one value: 1, or a head and a remainder

    @staticmethod
    def of(field: Network, half_precision: bool) -> "Layout":
        first = max(DOT_DEPTH, power_of_two(field.outputs + TIME_INPUTS))
        rest = field.inputs + 1 - first
        hoisted = -(-rest // CONDITION_PANEL) if rest > CONDITION_PANEL else 0
        return Layout(
            targets=field.outputs,
            features=field.inputs - field.outputs - TIME_INPUTS,
            inputs=(first,) if hoisted else (first, *panels(rest)),
            hoisted=hoisted,
            hidden=tuple(map(panels, field.hidden)),
            parts=1 if half_precision else 2,
        )

    @property
    def state(self) -> int:
        """Columns of the tile that holds `z`."""
        return power_of_two(self.targets)

    @property
    def outputs(self) -> int:
        """Columns of the last dot."""
        return max(DOT_DEPTH, self.state)

    @property
    def shared_bytes(self) -> int:
        """An upper bound on the kernel's shared memory, which the compile tests hold it to."""
        widths = [sum(layer) for layer in self.hidden]
        inputs = sum(self.inputs) + CONDITION_PANEL * bool(self.hoisted)
        weights = sum(a * b for a, b in pairwise([inputs, *widths, self.outputs]))
        biases = DOT_DEPTH * sum(widths[1:])
        # A tile passes through shared memory to change layout, at worst the inputs' in float64.
        scratch = TILE * (8 * self.inputs[0] + 2 * self.parts * inputs + 2 * DOT_DEPTH)
        return 2 * (self.parts * weights + biases) + scratch

    def fits(self, shared_limit: int) -> bool:
        return (
            0 < max(map(sum, self.hidden), default=0) <= WIDEST_LAYER
            and self.inputs[0] <= WIDEST_STATE
            and self.shared_bytes <= shared_limit
        )


def balance(field: Network) -> Network:
    """The same function, with each hidden unit's incoming weights scaled to a norm near 1.

    A ReLU unit may be scaled by a power of two, and its readers by the inverse, without changing any
    result. That keeps activations near the inputs' size, far from both ends of float16's range.
    """
    weights, biases = [w.copy() for w in field.weights], [b.copy() for b in field.biases]
    for layer, bias in enumerate(biases[:-1]):
        norm = np.hypot(np.linalg.norm(weights[layer].astype(np.float64), axis=1), bias)
        exponent = np.frexp(norm)[1]
        weights[layer] = np.ldexp(weights[layer], -exponent[:, None, :])
        biases[layer] = np.ldexp(bias, -exponent)
        # A unit with no input is always zero, and what reads it must not set the next layer's scale.
        weights[layer + 1] = np.ldexp(weights[layer + 1], exponent[:, :, None]) * (norm > 0)[:, :, None]
    return Network(tuple(weights), tuple(biases))


def pack(field: Network, layout: Layout) -> np.ndarray:
    """(members, length) float16: the blocks in the order `field.py` loads them, the last bias apart."""
    field = balance(field)
    first = np.concatenate([field.weights[0], field.biases[0][:, None]], axis=1)
    resident = sum(layout.inputs)
    blocks = [*_blocks(first[:, :resident], layout.inputs, layout.hidden[0], layout.parts)]
    for layer, (inputs, outputs) in enumerate(pairwise(layout.hidden), start=1):
        # A tile of ones multiplies this block, which adds the bias's head and its remainder.
        blocks += _blocks(np.stack(_split(field.biases[layer]), axis=1), (DOT_DEPTH,), outputs, 1)
        blocks += _blocks(field.weights[layer], inputs, outputs, layout.parts)
    blocks += _blocks(field.weights[-1], layout.hidden[-1], (layout.outputs,), layout.parts)
    if layout.hoisted:
        inputs = (CONDITION_PANEL,) * layout.hoisted
        blocks += _blocks(first[:, resident:], inputs, layout.hidden[0], layout.parts)
    return np.concatenate(blocks, axis=1)


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    head = values.astype(np.float16)
    return head, (values - head).astype(np.float16)


def _blocks(
    matrix: np.ndarray, inputs: tuple[int, ...], outputs: tuple[int, ...], parts: int
) -> Iterator[np.ndarray]:
    """Cut (members, inputs, outputs) into flat zero-padded blocks: by output panel, input panel and part."""
    members, height, width = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, sum(inputs) - height), (0, sum(outputs) - width)))
    for columns in np.split(padded, np.cumsum(outputs)[:-1], axis=2):
        for block in np.split(columns, np.cumsum(inputs)[:-1], axis=1):
            yield from (part.reshape(members, -1) for part in _split(block)[:parts])
