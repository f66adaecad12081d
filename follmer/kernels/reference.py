"""The recurrence in plain torch: the definition that the fused back ends are tested against."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from follmer.kernels.noise import normals
from follmer.kernels.sampling_spec import Batch, Flow

# Trajectories held at once, which bounds the activations whatever the batch.
TRAJECTORIES = 1 << 15


def forward(
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor],
    inputs: torch.Tensor,
    activation: Callable[[torch.Tensor], torch.Tensor] = torch.relu,
) -> torch.Tensor:
    """A stack of MLPs: (members, rows, inputs) to (members, rows, outputs)."""
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        inputs = activation(torch.baddbmm(bias[:, None], inputs, weight))
    return torch.baddbmm(biases[-1][:, None], inputs, weights[-1])


def integrate(
    field: Callable[[torch.Tensor, float, float], torch.Tensor],
    table: np.ndarray,
    z: torch.Tensor,
    step_noise: Callable[[int], torch.Tensor],
) -> torch.Tensor:
    """Run a solver table from the noise `z`, with `field(z, t, σ)` giving `u`."""
    m = torch.zeros_like(z)
    for step, (t, sigma, a, b, c, s, p, q) in enumerate(table.tolist()):
        u = field(z, t, sigma)
        z, m = a * z + b * u + c * m, p * z + q * u
        if s:
            z = z + s * step_noise(step)
    return z


class ReferenceSampler:
    def __init__(self, flow: Flow, device: str = "cpu") -> None:
        self.flow = flow
        self.device = device
        self.path = f"torch {device} float32"
        self.weights = [self._tensor(weight) for weight in flow.field.weights]
        self.biases = [self._tensor(bias) for bias in flow.field.biases]

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        size = max(1, TRAJECTORIES // (len(batch.keys) * batch.draws))
        for start in range(0, batch.rows, size):
            rows = slice(start, min(start + size, batch.rows))
            out[:, rows] = self._states(batch, rows).cpu().numpy()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def _states(self, batch: Batch, rows: slice) -> torch.Tensor:
        targets = self.flow.targets
        shape = (len(batch.keys), rows.stop - rows.start, batch.draws)
        conditions = self._tensor(batch.conditions[:, rows, None])

        def field(z: torch.Tensor, t: float, sigma: float) -> torch.Tensor:
            parts = (z, z.new_tensor([t, sigma]), conditions)
            inputs = torch.cat([part.expand(*shape, -1) for part in parts], dim=-1)
            return forward(self.weights, self.biases, inputs.flatten(1, 2)).view_as(z)

        def noise(stage: int, given: np.ndarray | None) -> torch.Tensor:
            if given is not None:
                return self._tensor(np.broadcast_to(given, (shape[0], batch.rows, *given.shape[2:]))[:, rows])
            numbers = range(batch.first_row + rows.start, batch.first_row + rows.stop)
            draws = range(batch.first_draw, batch.first_draw + batch.draws)
            slots = range(stage * targets, (stage + 1) * targets)
            return self._tensor(normals(batch.keys, numbers, draws, slots))

        def step_noise(step: int) -> torch.Tensor:
            return noise(step + 1, None if batch.step_noise is None else batch.step_noise[step])

        return integrate(field, self.flow.table, noise(0, batch.noise), step_noise)
