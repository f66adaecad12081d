"""A row's law in plain torch and float64: the definition that the fused back ends are tested against."""

import numpy as np
import torch

from follmer.kernels import noise
from follmer.kernels.law_spec import (
    LEAST_CHANCE,
    LINK_REACH,
    PACKED_SLOT,
    Counters,
    Laws,
    Scores,
    Support,
    float32_limits,
)


class ReferenceLawSampler:
    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    def draw(self, laws: Laws, scores: Scores, out: np.ndarray, states: np.ndarray | None = None) -> None:
        body, hits = self._choose(laws, scores, out.shape[2])
        knots, residuals = self._curves(laws)
        state = look_up(knots, laws.knots.reach, body) if states is None else self._tensor(states)
        location = self._tensor(laws.location)[..., None]
        scale = self._tensor(laws.scale)[..., None]
        latent = location + scale * look_up(residuals, laws.residuals.reach, state)
        y = onto_support(
            latent, laws.support, 1.0 if laws.gain is None else self._tensor(laws.gain)[..., None]
        )
        if out.dtype == np.float32:
            y = y.clamp(*float32_limits(laws.support))
        for number, mass in enumerate(laws.support.masses.tolist(), 1):
            y = torch.where(hits == number, mass, y)
        out[...] = y.cpu().numpy()

    def body_scores(self, laws: Laws, scores: Scores, out: np.ndarray) -> None:
        out[...] = self._choose(laws, scores, out.shape[2])[0].cpu().numpy()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float64, device=self.device)

    def _curves(self, laws: Laws) -> tuple[torch.Tensor, torch.Tensor]:
        knots = self._tensor(laws.knots.values)
        residuals = self._tensor(laws.residuals.values)[:, None]
        return knots.expand(*laws.shape, -1), residuals.expand(*laws.shape, -1)

    def _choose(self, laws: Laws, scores: Scores, draws: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Step 1: the body scores, and the number of each draw's mass from 1, or 0 for none."""
        made = made_scores(scores, laws.shape[1], draws) if isinstance(scores, Counters) else scores
        z = self._tensor(made).expand(*laws.shape, draws)
        hits = torch.zeros_like(z)
        if laws.chances is None:
            return z, hits
        knots, residuals = self._curves(laws)
        chances, body = self._tensor(laws.chances).split([len(laws.support.masses), 1], dim=2)
        location = self._tensor(laws.location)[..., None]
        scale = self._tensor(laws.scale)[..., None]
        edges = (self._tensor(laws.edges) - location) / scale.clamp(min=1e-300)
        edges = invert(knots, laws.knots.reach, invert(residuals, laws.residuals.reach, edges))
        before = body * _cdf(edges) + chances.cumsum(2) - chances
        after = body * _cdf(-edges) + chances.flip(2).cumsum(2).flip(2) - chances
        left, right = under, over = _cdf(z), _cdf(-z)
        for mass, chance in enumerate(chances.split(1, dim=2)):
            rise = under - before[..., mass, None]
            fall = over - after[..., mass, None]
            hits = torch.where((rise > 0) & (fall > 0) & (chance > 0), mass + 1, hits)
            left = left - rise.clamp(min=0).minimum(chance)
            right = right - fall.clamp(min=0).minimum(chance)
        tail = (left.minimum(right) / body.clamp(min=LEAST_CHANCE)).clamp(LEAST_CHANCE, 0.5)
        return torch.special.ndtri(tail).copysign(left - right).where(hits == 0, 0), hits


def made_scores(counters: Counters, rows: int, draws: int) -> np.ndarray:
    """(replicates, rows, draws)."""
    numbers = range(counters.first_row, counters.first_row + rows)
    places = range(counters.first_draw, counters.first_draw + draws)
    if not counters.packed:
        return noise.normals(counters.keys, numbers, places, range(1))[..., 0]
    row = np.array(numbers, np.uint64)[:, None]
    draw = np.array(places)
    words = noise.philox(counters.keys[:, None, None], row & noise.WORD, row >> 32, draw // 4, PACKED_SLOT)
    word = np.choose(draw % 4, np.broadcast_arrays(*words))
    under, over = noise.uniform(word), noise.uniform(word ^ noise.WORD)
    size = torch.special.ndtri(torch.tensor(np.minimum(under, over), dtype=torch.float64))
    return np.copysign(size.numpy(), under - over)


def look_up(values: torch.Tensor, reach: float, points: torch.Tensor) -> torch.Tensor:
    place = (points + reach) * (values.shape[-1] - 1) / (2 * reach)
    cell = place.nan_to_num().clamp(0, values.shape[-1] - 2).long()
    left, right = values.gather(-1, cell), values.gather(-1, cell + 1)
    return left + (place - cell) * (right - left)


def invert(values: torch.Tensor, reach: float, targets: torch.Tensor) -> torch.Tensor:
    cell = (values[..., None, 1:-1] <= targets[..., None]).sum(-1)
    left, right = values.gather(-1, cell), values.gather(-1, cell + 1)
    return (cell + (targets - left) / (right - left).clamp(min=1e-30)) * 2 * reach / (
        values.shape[-1] - 1
    ) - reach


def onto_support(latent: torch.Tensor, support: Support, gain: torch.Tensor | float) -> torch.Tensor:
    y = latent.clamp(support.floor, support.ceiling)
    for sign, bound in ((1, support.floor), (-1, support.ceiling)):
        if support.softness and np.isfinite(bound):
            distance = ((latent - bound).abs() / support.softness).clamp(max=LINK_REACH)
            y = y + sign * support.softness * (-distance).exp().log1p()
    y = gain * y
    for value, length in support.plateaus.tolist():
        y = torch.maximum(y - length, y.clamp(max=value))
    if support.step:
        places = ((y * support.divisor - support.origin) / support.step + 0.5).floor()
        y = (places * support.step + support.origin) / support.divisor
    y = y.clamp(support.least, support.greatest)
    return y.new_tensor(support.values)[y.nan_to_num().long()] if len(support.values) else y


def _cdf(z: torch.Tensor) -> torch.Tensor:
    return torch.special.erfc(-z / 2**0.5) / 2
