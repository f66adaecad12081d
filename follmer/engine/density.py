"""The density of a flow's final state, by the instantaneous change of variables (Chen and others, 2018).

The state is carried back to its noise `w`. Then `log p = log φ(w) − ∫ div u dθ`, along the whole path.
"""

import math

import numpy as np

from follmer.engine.backends import torch_device
from follmer.engine.options import Options
from follmer.engine.solvers import midpoint_table
from follmer.kernels.cpu.divergence import carry_with_divergence
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.sampling_spec import Flow, Network


def state_log_density(
    field: Network, time_range: tuple[float, float], steps: int, conditions: np.ndarray, states: np.ndarray,
    options: Options,
) -> np.ndarray:  # fmt: skip
    """(rows,) in float64, for a field of one member, from `steps` midpoint steps."""
    # The steps are shortest at the data, where a sharp law's divergence is greatest.
    table = midpoint_table(math.pi / 2 * (1 - np.linspace(0, 1, steps + 1) ** 2), time_range)
    if options.backend == "torch":
        from follmer.kernels import divergence_reference

        ends = divergence_reference.carry_with_divergence(field, table, conditions, states, torch_device())
    else:
        sampler = CpuSampler(Flow(field, table), False, options.threads)
        ends = carry_with_divergence(sampler, conditions, states)
    ends = ends.astype(np.float64)
    return ends[:, -1] - (ends[:, :-1] ** 2 + math.log(2 * math.pi)).sum(axis=1) / 2
