"""Launching the fused density kernel."""

import numpy as np

from follmer.kernels.cpu.chip import LANES
from follmer.kernels.cpu.compiled import Kernel, scratch
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.cpu.threads import run_pieces

KERNEL = Kernel("divergence", "run_divergences")


def carry_with_divergence(sampler: CpuSampler, conditions: np.ndarray, states: np.ndarray) -> np.ndarray:
    """As `divergence_reference.carry_with_divergence`, with the weights and table of a float32 sampler."""
    targets, widths = sampler.targets, sampler.widths
    conditions = np.ascontiguousarray(conditions, np.float32)
    out = np.zeros((len(states), targets + 1), np.float32)
    out[:, :targets] = states
    blocks = 3 * (targets + 1) + int(widths[0] + widths.sum() + 2 * widths.max()) + sampler.features
    piece = max(1, sampler.piece // ((targets + 1) * LANES)) * LANES

    def launch(start: int) -> None:
        KERNEL(
            sampler.weights[0], widths, len(widths), targets, sampler.features,
            sampler.table, sampler.step_bias[0], len(sampler.table),
            conditions[start:], out[start:], min(piece, len(out) - start), scratch(blocks * LANES),
        )  # fmt: skip

    run_pieces(launch, range(0, len(out), piece), sampler.threads)
    return out
