"""Holding rows within the training range, on a GPU. `engine/extrapolation.py` defines a row's terms."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from follmer.kernels import training_spec
from follmer.kernels.gpu.device import Launch
from follmer.kernels.gpu.functions import clip
from follmer.kernels.gpu.layout import power_of_two

NEAREST = tl.constexpr(16 / training_spec.DISTANCE_LIMIT)
TERMS = tl.constexpr(4)
_TILE, _WIDEST_PANEL = 512, 32


@triton.jit
def unsquashed(encoded: tl.tensor) -> tl.tensor:
    """The inverse of the encoder's squashing, in float64."""
    size = tl.abs(encoded).to(tl.float64)
    size = tl.where(size > 4, 16.0 / tl.where(8.0 - size < NEAREST, NEAREST, 8.0 - size), size)
    return tl.where(encoded < 0, -size, size)


@triton.jit(do_not_specialize=("rows", "row_tiles", "width", "time"))
def hold_rows(
    held: tl.tensor,
    terms: tl.tensor,
    features: tl.tensor,
    limits: tl.tensor,
    slopes: tl.tensor,
    growth: tl.tensor,
    rows: tl.int64,
    row_tiles: tl.int32,
    width: tl.int32,
    time: tl.int32,
    PANELS: tl.constexpr,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes some rows for one target. `Ranges` gives the shapes."""
    target = (tl.program_id(0) // row_tiles).to(tl.int64)
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    shift = tl.zeros((ROWS, PANEL), tl.float64)
    absolute, trend, ahead = shift, shift, shift
    for panel in range(PANELS):
        feature = panel * PANEL + tl.arange(0, PANEL)[None, :]
        column = tl.minimum(feature, width - 1)
        real = (row[:, None] < rows) & (feature < width)
        value = tl.load(features + row[:, None] * width + feature, real, 0.0)
        inside = clip(value, tl.load(limits + column), tl.load(limits + width + column))
        if target == 0:
            tl.store(held + row[:, None] * width + feature, inside, real)

        own = slopes + target * 6 * width + column
        distance = tl.where(real, unsquashed(value) - unsquashed(inside), 0.0)
        shift += distance * tl.where(distance > 0, tl.load(own + width), tl.load(own))
        variance = tl.where(distance > 0, tl.load(own + 3 * width), tl.load(own + 2 * width))
        unseen = real & (value == tl.load(limits + 2 * width + column))
        absolute += distance * distance * variance + tl.where(unseen, tl.load(own + 4 * width), 0.0)
        trend += tl.where(real, inside * tl.load(own + 5 * width), 0.0)
        ahead += tl.where(feature == time, distance, 0.0)

    horizon, rates = tl.sum(ahead, 1), growth + target * 7
    size = tl.abs(horizon)
    added = tl.where(size > 0, tl.load(rates + 1), 0.0) + size * (
        tl.load(rates + 2) + size * tl.load(rates + 3)
    )
    relative = tl.where(size > 0, tl.load(rates + 4), 0.0) + size * (
        tl.load(rates + 5) + size * tl.load(rates + 6)
    )
    out = terms + (target * rows + row) * TERMS
    tl.store(out, tl.sum(shift, 1) + horizon * tl.sum(trend, 1), row < rows)
    tl.store(out + 1, horizon * tl.load(rates), row < rows)
    tl.store(out + 2, tl.sum(absolute, 1) + added, row < rows)
    tl.store(out + 3, relative, row < rows)


@dataclass(frozen=True, eq=False)
class Ranges:
    """An `Extrapolation`, with an entry for every feature."""

    limits: torch.Tensor  # (3, width), float32: low, high, and the value of an unseen category or else NaN
    # (targets, 6, width), float64: the slope below and above, its variance likewise, unseen variance, drift
    slopes: torch.Tensor
    growth: torch.Tensor  # (targets, 7), float64: the compounding, then the absolute and relative growth
    time: int | None

    def __call__(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The held features, and their terms: (targets, rows, 4)."""
        rows, width = features.shape
        panel = min(_WIDEST_PANEL, power_of_two(width))
        row_tiles = triton.cdiv(rows, _TILE // panel)
        held, terms = torch.empty_like(features), self.slopes.new_empty(len(self.slopes), rows, TERMS.value)
        arguments = {
            **vars(self),
            "time": -1 if self.time is None else self.time,
            "held": held,
            "terms": terms,
            "features": features,
            "rows": rows,
            "row_tiles": row_tiles,
            "width": width,
            "PANELS": triton.cdiv(width, panel),
            "PANEL": panel,
            "ROWS": _TILE // panel,
        }
        Launch(hold_rows, len(terms) * row_tiles, arguments).run()
        return held, terms
