"""Rows' laws in a GPU's memory, and the launches that read them. Nothing here waits for the GPU."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from triton import cdiv

from follmer.kernels.gpu.device import Device, Launch, strides
from follmer.kernels.gpu.laws import kernels
from follmer.kernels.gpu.layout import power_of_two
from follmer.kernels.law_spec import Curve, Support, float32_limits

BLOCK = 256  # Philox calls, or rows, in one program
_KNOT_TILE = 1024


@dataclass(frozen=True, eq=False)
class DeviceCurve:
    """A `Curve` whose values are a contiguous tensor."""

    values: torch.Tensor
    reach: float

    @staticmethod
    def of(curve: Curve, card: Device) -> "DeviceCurve":
        return DeviceCurve(card.tensor(curve.values, torch.float32), curve.reach)

    def of_target(self, states: torch.Tensor, target: int) -> torch.Tensor:
        """Each replicate's curve at one target's part of contiguous (replicates, rows, draws, targets)."""
        out = states.new_empty(states.shape[:3])
        arguments = {
            "out": out,
            "points": states[..., target],
            "knots": self.values,
            "knot_count": self.values.shape[1],
            "reach": float(self.reach),
            "length": out[0].numel(),
            "count": out.numel(),
            "stride": states.shape[3],
            "BLOCK": BLOCK,
        }
        Launch(kernels.follow_curves, cdiv(out.numel(), BLOCK), arguments).run()
        return out


@dataclass(frozen=True, eq=False)
class DeviceCounters:
    """`Counters`, with the keys' bits as int64."""

    keys: torch.Tensor
    first_row: int = 0
    first_draw: int = 0
    packed: bool = True


DeviceScores = DeviceCounters | torch.Tensor  # a tensor is float32, (replicates|1, rows|1, draws)


def support_rules(support: Support, card: Device) -> torch.Tensor:
    """`steps.DERIVED_RULES`, then the support's own."""
    step = support.step or 1.0
    derived = (1 / (support.softness or 1.0), support.divisor / step, 0.5 - support.origin / step)
    return card.tensor(np.concatenate([derived, float32_limits(support), support.rules]), torch.float64)


@dataclass(frozen=True, eq=False)
class DeviceLaws:
    """`Laws`, as contiguous tensors with the same shapes."""

    rules: torch.Tensor  # see `support_rules`
    residuals: DeviceCurve
    knots: DeviceCurve
    units: torch.Tensor  # (replicates, rows, 4), float64: see `steps.UNITS`
    chances: torch.Tensor | None
    edges: torch.Tensor

    @property
    def masses(self) -> int:
        return len(self.edges)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """What every kernel that reads the laws begins with. The first use places the point masses."""
        replicates, rows, _ = self.units.shape
        arguments = {
            "rules": self.rules,
            "units": self.units,
            "stretches": self.knots.values.new_empty(replicates, rows, 3 * self.masses + 1),
            "rows": rows,
            "knots": self.knots.values,
            "knot_count": self.knots.values.shape[2],
            "knot_reach": float(self.knots.reach),
            **strides("knot", self.knots.values, ("replicate", "row")),
            "residuals": self.residuals.values,
            "residual_count": self.residuals.values.shape[1],
            "residual_reach": float(self.residuals.reach),
            "MASSES": self.masses,
        }
        if self.masses:
            own = {"chances": self.chances, "edges": self.edges, "count": replicates * rows, "BLOCK": BLOCK}
            Launch(kernels.place_masses, cdiv(replicates * rows, BLOCK), arguments | own).run()
        return arguments

    def draw(self, scores: DeviceScores, out: torch.Tensor, states: torch.Tensor | None = None) -> None:
        """As `LawSampler.draw`. `states` is contiguous."""
        self._launch(scores, out, states, body_scores=False)

    def body_scores(self, scores: DeviceScores, out: torch.Tensor) -> None:
        self._launch(scores, out, None, body_scores=True)

    def _launch(
        self, scores: DeviceScores, out: torch.Tensor, states: torch.Tensor | None, body_scores: bool
    ) -> None:
        given = scores if isinstance(scores, torch.Tensor) else None
        source: dict[str, Any] = {"keys": None, "first_row": 0, "PACKED": False}
        first_draw = 0
        if isinstance(scores, DeviceCounters):
            first_draw = scores.first_draw
            source = {"keys": scores.keys, "first_row": scores.first_row, "PACKED": scores.packed}
        programs, tiles = tiling(out.shape, first_draw)
        own = {
            "out": out,
            **strides("out", out, ("replicate", "row", "draw")),
            "given": given,
            **strides("given", given, ("replicate", "row", "draw")),
            "states": states,
            "BODY_SCORES": body_scores,
        }
        Launch(kernels.draw_laws, programs, self.arguments | source | tiles | own).run()


def tiling(shape: tuple[int, ...], first_draw: int) -> tuple[int, dict[str, Any]]:
    """The programs that cover (replicates, rows, draws), and the arguments of `kernels.tile_places`."""
    replicates, rows, draws = shape
    quads = cdiv(first_draw % 4 + draws, 4)
    # A row takes as many of a tile's Philox calls as leave an eighth idle at most.
    bits = sum(8 * (-quads % (1 << bits)) <= quads for bits in range(1, BLOCK.bit_length()))
    tiles = {"row_tiles": cdiv(rows, BLOCK >> bits), "draw_tiles": cdiv(quads, 1 << bits)}
    sizes = {"first_draw": first_draw, "draws": draws, "lane_bits": bits, "BLOCK": BLOCK}
    return replicates * tiles["row_tiles"] * tiles["draw_tiles"], tiles | sizes


def rising_knots(shifts: torch.Tensor, reach: float) -> DeviceCurve:
    """Knots from how far each lies from its score: (..., knots), float32 and contiguous."""
    count, out = shifts.shape[-1], torch.empty_like(shifts)
    rows, half = shifts.numel() // count, power_of_two(count // 2)
    sizes = {"rows": rows, "count": count, "ROWS": max(1, _KNOT_TILE // half), "HALF": half}
    arguments = {"out": out, "shifts": shifts, "spacing": 2 * reach / (count - 1), **sizes}
    Launch(kernels.raise_knots, cdiv(rows, sizes["ROWS"]), arguments).run()
    return DeviceCurve(out, reach)
