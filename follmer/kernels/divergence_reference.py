"""The state and the field's divergence through a solver table, by autograd: the kernel's definition."""

import numpy as np
import torch

from follmer.kernels.reference import TRAJECTORIES, forward, integrate
from follmer.kernels.sampling_spec import Network


def carry_with_divergence(
    field: Network, table: np.ndarray, conditions: np.ndarray, states: np.ndarray, device: str = "cpu"
) -> np.ndarray:
    """The end of the table from `states`, then the integral of the divergence: (rows, targets + 1).

    `field` has one member, and the table adds no noise.
    """

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float32, device=device)

    weights, biases = ([tensor(part) for part in parts] for parts in (field.weights, field.biases))

    def carry(condition: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        def with_divergence(state: torch.Tensor, t: float, sigma: float) -> torch.Tensor:
            with torch.enable_grad():
                z = state[:, :-1].detach().requires_grad_()
                time = z.new_tensor([t, sigma]).expand(len(z), -1)
                u = forward(weights, biases, torch.cat([z, time, condition], dim=1)[None])[0]
                diagonal = [
                    torch.autograd.grad(u[:, target].sum(), z, retain_graph=True)[0][:, target]
                    for target in range(field.outputs)
                ]
            return torch.column_stack([u.detach(), torch.stack(diagonal).sum(0)])

        start = torch.nn.functional.pad(start, (0, 1))
        return integrate(with_divergence, table, start, lambda step: torch.zeros_like(start))

    pieces = (tensor(part).split(TRAJECTORIES) for part in (conditions, states))
    return torch.cat([carry(*piece) for piece in zip(*pieces, strict=True)]).cpu().numpy()
