"""The conditioner's networks on a GPU: SiLU networks over ramps, averaged over each replicate's folds.

A program takes a tile of rows through every fold of one replicate, so only the mean reaches memory. A
member's parameters are its layers in turn, each padded with zeros: the weights, then the bias.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from follmer.kernels.gpu import field
from follmer.kernels.gpu.device import Device, Launch
from follmer.kernels.gpu.functions import clip
from follmer.kernels.gpu.layout import DOT_DEPTH, TILE, WARPS, power_of_two
from follmer.kernels.gpu.noise import INTERPRETED
from follmer.kernels.gpu.training import layers
from follmer.kernels.module import sampling_precision
from follmer.kernels.reference import forward
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import PiecewiseLinearEncoding

PANEL = 32  # inputs in one product
WIDEST = 128  # a tile's activations must stay in registers
_TORCH_ROWS = 1 << 14  # at once, where torch stands in


@triton.jit
def product(left: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`, as exact as float32, for the row-major matrix at `weights`."""
    inputs, units = tl.arange(0, left.shape[1])[:, None], tl.arange(0, total.shape[1])[None, :]
    right = tl.load(weights + inputs * total.shape[1] + units)
    return field.dot(left, right, total) if INTERPRETED else layers.dot(left, right, total)


@triton.jit
def activated(sums: tl.tensor, bias: tl.tensor) -> tl.tensor:
    sums += tl.load(bias + tl.arange(0, sums.shape[1]))[None, :]
    return sums / (1.0 + tl.exp(tl.minimum(-sums, 80.0)))


@triton.jit(
    do_not_specialize=("rows", "row_tiles", "features", "outputs", "out_row"),
    do_not_specialize_on_alignment=("out",),
)
def average_folds(
    out: tl.tensor,  # (replicates, rows, outputs), with rows `out_row` apart
    inputs: tl.tensor,  # (rows, features)
    parameters: tl.tensor,
    last_bias: tl.tensor,  # (replicates, OUTPUTS): the folds' mean
    sources: tl.tensor,  # (4, PANELS·PANEL): for each input its column, low, slope and centre
    rows: tl.int64,
    row_tiles: tl.int32,
    features: tl.int32,
    outputs: tl.int32,
    out_row: tl.int32,
    FOLDS: tl.constexpr,
    PANELS: tl.constexpr,
    PANEL: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = PANELS * PANEL
    SIZE: tl.constexpr = (INPUTS + 1 + (DEPTH - 1) * (WIDTH + 1) + OUTPUTS) * WIDTH
    replicate = (tl.program_id(0) // row_tiles).to(tl.int64)
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    own_inputs = inputs + tl.minimum(row, rows - 1) * features
    total = tl.zeros((TILE, OUTPUTS), tl.float32)
    for fold in range(FOLDS):
        layer = parameters + (replicate * FOLDS + fold) * SIZE
        sums = tl.zeros((TILE, WIDTH), tl.float32)
        for panel in range(PANELS):
            number = panel * PANEL + tl.arange(0, PANEL)[None, :]
            column = tl.load(sources + number).to(tl.int32)
            values = tl.load(own_inputs + column, column < features, 0.0)
            values = (values - tl.load(sources + INPUTS + number)) * tl.load(sources + 2 * INPUTS + number)
            values = tl.where(number >= features, clip(values, 0.0, 1.0), values)
            values -= tl.load(sources + 3 * INPUTS + number)
            sums = product(values, layer + panel * PANEL * WIDTH, sums)
        units = activated(sums, layer + INPUTS * WIDTH)
        layer += (INPUTS + 1) * WIDTH
        for _ in range(DEPTH - 1):
            units = activated(product(units, layer, tl.zeros_like(sums)), layer + WIDTH * WIDTH)
            layer += (WIDTH + 1) * WIDTH
        total = product(units, layer, total)
    output = tl.arange(0, OUTPUTS)[None, :]
    total = total * (1.0 / FOLDS) + tl.load(last_bias + replicate * OUTPUTS + output)
    tl.store(out + (replicate * rows + row) * out_row + output, total, (row < rows) & (output < outputs))


class FusedEnsemble:
    def __init__(self, network: Network, folds: int, ramps: PiecewiseLinearEncoding, card: Device) -> None:
        width, outputs = _padded(max(network.hidden)), _padded(network.outputs)
        panel = min(PANEL, _padded(network.inputs))
        panels = max(1, triton.cdiv(network.inputs, panel))
        sizes = [panels * panel, *[width] * len(network.hidden), outputs]
        blocks = []
        for weight, bias, height, length in zip(
            network.weights, network.biases, sizes, sizes[1:], strict=False
        ):
            blocks += [_filled(weight, height, length), _filled(bias[:, None], 1, length)]
        last_bias = blocks.pop().reshape(-1, folds, outputs).mean(axis=1)

        features = network.inputs - len(ramps)
        sources = np.zeros((4, sizes[0]))
        sources[0] = features  # padding reads nothing
        sources[0, :features], sources[2, :features] = np.arange(features), 1
        sources[:, features : network.inputs] = (
            ramps.columns,
            ramps.low,
            1 / (ramps.high - ramps.low),
            ramps.centre,
        )
        self.arguments = {
            "parameters": card.tensor(np.concatenate(blocks, axis=1), torch.float32),
            "last_bias": card.tensor(last_bias, torch.float32),
            "sources": card.tensor(sources, torch.float32),
            "features": features,
            "outputs": network.outputs,
            "FOLDS": folds,
            "PANELS": panels,
            "PANEL": panel,
            "WIDTH": width,
            "DEPTH": len(network.hidden),
            "OUTPUTS": outputs,
            "TILE": TILE,
            "num_warps": WARPS,
        }

    @staticmethod
    def fits(network: Network, card: Device) -> bool:
        if not (card.fused_products and network.hidden and max(*network.hidden, network.outputs) <= WIDEST):
            return False
        width = _padded(max(network.hidden))
        # Both operands of a product pass through shared memory, each as TF32 values and remainders.
        return 8 * max(width, PANEL) * (TILE + max(width, _padded(network.outputs))) <= card.shared_limit

    def __call__(self, inputs: torch.Tensor, out: torch.Tensor) -> None:
        """From contiguous (rows, ·) into `out`: some columns of a contiguous (replicates, rows, ·)."""
        tiles = triton.cdiv(len(inputs), TILE)
        own = {
            "out": out,
            "inputs": inputs,
            "rows": len(inputs),
            "row_tiles": tiles,
            "out_row": out.stride(1),
        }
        Launch(average_folds, len(out) * tiles, self.arguments | own).run()


class TorchEnsemble:
    """The same in plain torch: the reference, and what runs where the kernel does not fit."""

    def __init__(self, network: Network, folds: int, ramps: PiecewiseLinearEncoding, card: Device) -> None:
        self.folds = folds
        self.weights = [card.tensor(weight, torch.float32) for weight in network.weights]
        self.biases = [card.tensor(bias, torch.float32) for bias in network.biases]
        self.columns = card.tensor(ramps.columns, torch.int64)
        self.ramps = [card.tensor(part, torch.float32) for part in (ramps.low, ramps.high, ramps.centre)]

    def __call__(self, inputs: torch.Tensor, out: torch.Tensor) -> None:
        low, high, centre = self.ramps
        for plain, own in zip(inputs.split(_TORCH_ROWS), out.split(_TORCH_ROWS, dim=1), strict=True):
            ramps = ((plain[:, self.columns] - low) / (high - low)).clamp(0, 1) - centre
            both = torch.cat([plain, ramps], dim=1).expand(self.folds, -1, -1)
            for replicate, mean in enumerate(own):
                members = slice(replicate * self.folds, (replicate + 1) * self.folds)
                weights, biases = ([part[members] for part in parts] for parts in (self.weights, self.biases))
                with sampling_precision(inputs.device, half_precision=False):
                    mean.copy_(forward(weights, biases, both, torch.nn.functional.silu).mean(dim=0))


def gpu_ensemble(
    network: Network, folds: int, ramps: PiecewiseLinearEncoding, card: Device
) -> FusedEnsemble | TorchEnsemble:
    return (FusedEnsemble if FusedEnsemble.fits(network, card) else TorchEnsemble)(
        network, folds, ramps, card
    )


def _padded(size: int) -> int:
    return max(DOT_DEPTH, power_of_two(size))


def _filled(matrices: np.ndarray, height: int, length: int) -> np.ndarray:
    """(members, height·length), with zeros below and beside each matrix."""
    members, rows, columns = matrices.shape
    return np.pad(matrices, ((0, 0), (0, height - rows), (0, length - columns))).reshape(members, -1)
