"""The recurrence in plain torch: the definition that the fused back ends are tested against."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from follmer.kernels.noise import normals
from follmer.kernels.sampling_spec import TAIL_REACH, Batch, Flow, Transform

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


def to_response(
    z: torch.Tensor, location: torch.Tensor, scale: torch.Tensor, transform: Transform
) -> torch.Tensor:
    """Apply the output transform. Targets lie along the last axis."""
    atoms, gaps, whole, lower, upper = (
        torch.tensor(part, device=z.device)
        for part in (transform.atoms, transform.gaps, transform.whole, transform.lower, transform.upper)
    )
    excess = (z.abs() - transform.tail).clamp(0, TAIL_REACH)
    y = location + scale * (z.clamp(-transform.tail, transform.tail) + z.sign() * excess.expm1()).double()
    for atom, gap in zip(atoms.T, gaps.T, strict=True):
        y = torch.maximum(y - gap, torch.minimum(y, atom))
    return torch.where(whole > 0, (y + 0.5).floor(), y).clamp(lower, upper)


class ReferenceSampler:
    def __init__(self, flow: Flow, device: str = "cpu") -> None:
        self.flow, self.device, self.path = flow, device, f"torch {device} float32"
        self.weights = [self._tensor(weight) for weight in flow.field.weights]
        self.biases = [self._tensor(bias) for bias in flow.field.biases]

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        for rows in self._row_groups(batch):
            out[:, rows] = self._responses(batch, rows).cpu().numpy()

    def moments(self, batch: Batch, out: np.ndarray) -> None:
        for rows in self._row_groups(batch):
            variance, mean = torch.var_mean(self._responses(batch, rows), dim=2, correction=0)
            out[:, rows] = torch.stack([mean, variance], dim=-1).cpu().numpy()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def _row_groups(self, batch: Batch) -> list[slice]:
        size = max(1, TRAJECTORIES // (len(batch.keys) * batch.draws))
        return [slice(start, min(start + size, batch.rows)) for start in range(0, batch.rows, size)]

    def _responses(self, batch: Batch, rows: slice) -> torch.Tensor:
        targets = self.flow.targets
        shape = (len(batch.keys), rows.stop - rows.start, batch.draws)
        conditions, location, scale = (
            self._tensor(part[:, rows, None]) for part in (batch.conditions, batch.location, batch.scale)
        )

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

        z = integrate(field, self.flow.table, noise(0, batch.noise), step_noise)
        return to_response(z, location, scale, self.flow.transform)
