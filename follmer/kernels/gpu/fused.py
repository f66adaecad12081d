"""Launching the fused kernel: a flow's tensors, and how a batch is shared among programs."""

from typing import Any

import torch
import triton.language as tl
from triton import cdiv

from follmer.kernels.gpu.batches import DeviceBatch
from follmer.kernels.gpu.device import Device, Launch, strides
from follmer.kernels.gpu.layout import TILE, WARPS, Layout, pack, power_of_two
from follmer.kernels.gpu.noise import INTERPRETED
from follmer.kernels.gpu.trajectory import run_trajectories
from follmer.kernels.sampling_spec import Flow

# Passes that should share one load of the conditions, and at most one load of the weights.
ITEM_PASSES = 4
PROGRAM_PASSES = 16
# Work is bundled only once each processor has this many programs, so that they all finish together.
PROCESSOR_PROGRAMS = 32


def lane_bits(draws: int) -> int:
    """Log₂ of a row's draws in one tile: the most that leave ITEM_PASSES passes, a sixteenth at most idle."""
    widths = (1 << bits for bits in range(1, TILE.bit_length()))
    return sum(ITEM_PASSES * lanes <= draws and 16 * (-draws % lanes) <= draws for lanes in widths)


class FusedFlow:
    def __init__(self, flow: Flow, layout: Layout, card: Device) -> None:
        self.card, self.stochastic = card, flow.stochastic
        weights = pack(flow.field, layout)
        # A step's slots may begin up to three into a Philox call.
        self.window = max(16, power_of_two(flow.targets + (3 if flow.targets % 4 else 0)))
        self.arguments: dict[str, Any] = {
            "weights": card.tensor(weights, torch.float16),
            "last_bias": card.tensor(flow.field.biases[-1], torch.float32),
            "table": card.tensor(flow.table, torch.float32),
            # Triton 3.6's interpreter can loop only over a constant.
            "steps": tl.constexpr(len(flow.table)) if INTERPRETED else len(flow.table),
            "TARGETS": layout.targets,
            "FEATURES": layout.features,
            "STATE": layout.state,
            "INPUTS": _constant(layout.inputs),
            "HOISTED": layout.hoisted,
            "HIDDEN": tuple(map(_constant, layout.hidden)),
            "OUTPUTS": layout.outputs,
            "PARTS": layout.parts,
            "LENGTH": weights.shape[1],
            "num_warps": WARPS,
        }

    def __call__(self, batch: DeviceBatch, out: torch.Tensor) -> None:
        replicates, bits = len(batch.keys), lane_bits(batch.draws)
        row_tiles, passes = cdiv(batch.rows, TILE >> bits), cdiv(batch.draws, 1 << bits)
        spare = replicates * row_tiles * passes // (PROCESSOR_PROGRAMS * self.card.processors)
        program_passes = min(max(1, spare), PROGRAM_PASSES)
        row_items = cdiv(passes, program_passes)
        item_passes = cdiv(passes, row_items)
        program_items = max(1, program_passes // item_passes)
        programs = cdiv(row_tiles * row_items, program_items)
        step_noise = batch.step_noise if self.stochastic else None
        arguments = {
            "out": out,
            "conditions": batch.conditions,
            "keys": batch.keys,
            "noise": batch.noise,
            "step_noise": step_noise,
            "rows": batch.rows,
            "draws": batch.draws,
            "first_row": batch.first_row,
            "first_draw": batch.first_draw,
            "lane_bits": bits,
            "item_draws": item_passes << bits,
            "row_items": row_items,
            "program_items": program_items,
            "programs": programs,
            "condition_rows": batch.rows * (len(batch.conditions) > 1),
            **strides("noise", batch.noise, ("replicate", "row")),
            "WINDOW": self.window if self.stochastic and step_noise is None else 0,
        }
        Launch(run_trajectories, replicates * programs, self.arguments | arguments).run()


def _constant(panels: tuple[int, ...]) -> tuple[tl.constexpr, ...]:
    """Triton 3.6 cannot pass a tuple of plain integers from one jit function to another."""
    return tuple(map(tl.constexpr, panels))
