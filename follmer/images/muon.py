"""Muon (Jordan and others, 2024): Nesterov momentum, with each matrix's update orthogonalised."""

import math
from typing import Any

import torch

_MOMENTUM = 0.95
_ITERATIONS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # the published coefficients, steepest at 0
_ADAM_RMS = 0.2  # the usual size of AdamW's update, so that both can share one rate


class Muon(torch.optim.Optimizer):
    """As `torch.optim.Muon`, whose bfloat16 products are ten times slower on a chip that lacks them."""

    def __init__(self, matrices: list[torch.nn.Parameter], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(matrix)
            momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM)
            update = orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM).to(self.dtype))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(update, alpha=-group["lr"] * (_ADAM_RMS * math.sqrt(max(matrix.shape))))


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """The same singular vectors with singular values near 1, by the Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
