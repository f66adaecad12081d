"""Sums across rows on a GPU, and the shocks that rows share. `totals_spec.py` defines both.

Rows are sorted by segment and cut into *runs*. A thread adds up one run for a few scenarios in registers, and
a second kernel adds each segment's runs in order. So no draw is stored, and there are no atomics.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from follmer.kernels.gpu.device import Launch, strides
from follmer.kernels.gpu.functions import clip, normal_quantile
from follmer.kernels.gpu.laws.device_laws import BLOCK, DeviceCounters, DeviceLaws, tiling
from follmer.kernels.gpu.laws.kernels import LAW_SIZES, TILE_SIZES, counted_scores, law_at, tile_places
from follmer.kernels.gpu.laws.steps import choose_by_score, look_up, packed_words, respond
from follmer.kernels.gpu.noise import uniform
from follmer.kernels.gpu.transfers import Upload
from follmer.kernels.totals_spec import Terms

RUN = 128  # rows, at most
AXES = ("replicate", "row", "draw")


@triton.jit
def two_sum(high: tl.tensor, low: tl.tensor, term: tl.tensor) -> tl.tuple:
    after = high + term
    taken = after - high
    return after, low + ((high - (after - taken)) + (term - taken))


@triton.jit
def added(
    high: tl.tensor, low: tl.tensor, y: tl.tensor, layer: tl.tensor, floor: tl.tensor, real: tl.tensor
) -> tl.tuple:
    """Add a row's term where it is `real`. `layer` points at its weight, deductible and limit."""
    term = tl.load(layer) * clip(y - tl.load(layer + 1), floor, tl.load(layer + 2))
    return two_sum(high, low, tl.where(real, term, 0.0))


@triton.jit
def mixed_scores(
    shock: tl.tuple, replicate: tl.tensor, row: tl.tensor, quad: tl.tensor, FACTORS: tl.constexpr
) -> tl.tensor:
    """`quad` is global. `used` has a bit for each factor that any row loads."""
    keys, groups, loadings, loading_replicate, used = shock
    scores = tl.zeros((quad.shape[0], 4), tl.float32)
    for factor in range(FACTORS):
        if (used >> factor) & 1:
            word = packed_words(
                keys + replicate * FACTORS + factor, tl.load(groups + row * FACTORS + factor), quad
            )
            loading = tl.load(loadings + replicate * loading_replicate + row * FACTORS + factor)
            scores += loading * normal_quantile(uniform(word), uniform(word ^ 0xFFFFFFFF))
    return scores


@triton.jit(
    do_not_specialize=(*TILE_SIZES, "rows", "loading_replicate", "used", *(f"out_{axis}" for axis in AXES)),
    do_not_specialize_on_alignment=("out",),
)
def write_scores(
    out: tl.tensor, out_replicate: tl.int64, out_row: tl.int64, out_draw: tl.int64, rows: tl.int64,
    keys: tl.tensor, groups: tl.tensor, loadings: tl.tensor, loading_replicate: tl.int64, used: tl.int32,
    first_draw: tl.int64, draws: tl.int64, lane_bits: tl.int32, row_tiles: tl.int32, draw_tiles: tl.int32,
    FACTORS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    replicate, row, quad, draw, real = tile_places(
        rows, first_draw, draws, lane_bits, row_tiles, draw_tiles, BLOCK
    )
    scores = mixed_scores((keys, groups, loadings, loading_replicate, used), replicate, row, quad, FACTORS)
    tl.store(out + replicate * out_replicate + row * out_row + draw * out_draw, scores, real)


@triton.jit
def store_sums(
    sums: tl.tensor, high: tl.tensor, low: tl.tensor, number: tl.tensor, draw: tl.tensor, draws: tl.tensor,
    real: tl.tensor,
) -> None:  # fmt: skip
    tl.store(sums + 2 * number * draws + draw, high, real)
    tl.store(sums + (2 * number + 1) * draws + draw, low, real)


@triton.jit(do_not_specialize=(*LAW_SIZES, *TILE_SIZES, "runs", "first_row", "loading_replicate", "used"))
def sum_laws(
    rules: tl.tensor, units: tl.tensor, stretches: tl.tensor, rows: tl.int64,
    knots: tl.tensor, knot_count: tl.int32, knot_reach: tl.float32,
    knot_replicate: tl.int64, knot_row: tl.int64,
    residuals: tl.tensor, residual_count: tl.int32, residual_reach: tl.float32,
    sums: tl.tensor, order: tl.tensor, starts: tl.tensor, runs: tl.int64,
    layers: tl.tensor, floor: tl.float32,
    keys: tl.tensor, groups: tl.tensor, loadings: tl.tensor, loading_replicate: tl.int64, used: tl.int32,
    first_row: tl.int64,
    first_draw: tl.int64, draws: tl.int64, lane_bits: tl.int32, row_tiles: tl.int32, draw_tiles: tl.int32,
    FACTORS: tl.constexpr, PACKED: tl.constexpr, MASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write each run's `sums`: (replicates, runs, 2, draws). Without FACTORS, `keys` are the counters'."""
    replicate, run, quad, draw, real = tile_places(
        runs, first_draw, draws, lane_bits, row_tiles, draw_tiles, BLOCK
    )
    laws = (
        rules, units, stretches, rows, knots, knot_count, knot_reach, knot_replicate, knot_row,
        residuals, residual_count, residual_reach,
    )  # fmt: skip
    start, stop = tl.load(starts + run), tl.load(starts + run + 1)
    high = tl.zeros((BLOCK, 4), tl.float64)
    low = high
    turn, turns = 0, tl.max(stop - start)
    while turn < turns:
        row = tl.load(order + tl.minimum(start + turn, stop - 1)).to(tl.int64)
        law = law_at(laws, replicate, row, MASSES)
        if FACTORS > 0:
            score = mixed_scores(
                (keys, groups, loadings, loading_replicate, used), replicate, row, quad, FACTORS
            )
            score, hit = choose_by_score(law, score, MASSES)
        else:
            score, hit = counted_scores(law, keys + replicate, first_row + row, quad, PACKED, MASSES)
        y = respond(law, look_up(law[1], score), hit, MASSES, False)
        high, low = added(high, low, y, layers + 3 * row, floor, start + turn < stop)
        turn += 1
    store_sums(sums, high, low, replicate * runs + run, draw, draws, real)


@triton.jit(
    do_not_specialize=(*TILE_SIZES, "runs", *(f"drawn_{axis}" for axis in AXES)),
    do_not_specialize_on_alignment=("drawn",),
)
def sum_draws(
    drawn: tl.tensor, drawn_replicate: tl.int64, drawn_row: tl.int64, drawn_draw: tl.int64,
    sums: tl.tensor, order: tl.tensor, starts: tl.tensor, runs: tl.int64,
    layers: tl.tensor, floor: tl.float32,
    first_draw: tl.int64, draws: tl.int64, lane_bits: tl.int32, row_tiles: tl.int32, draw_tiles: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """As `sum_laws`, from stored draws."""
    replicate, run, _, draw, real = tile_places(
        runs, first_draw, draws, lane_bits, row_tiles, draw_tiles, BLOCK
    )
    start, stop = tl.load(starts + run), tl.load(starts + run + 1)
    high = tl.zeros((BLOCK, 4), tl.float64)
    low = high
    turn, turns = 0, tl.max(stop - start)
    while turn < turns:
        row = tl.load(order + tl.minimum(start + turn, stop - 1)).to(tl.int64)
        y = tl.load(drawn + replicate * drawn_replicate + row * drawn_row + draw * drawn_draw, real, 0.0)
        high, low = added(high, low, y, layers + 3 * row, floor, start + turn < stop)
        turn += 1
    store_sums(sums, high, low, replicate * runs + run, draw, draws, real)


@triton.jit(
    do_not_specialize=(
        "segment_stride",
        "replicate_stride",
        "low_offset",
        "runs",
        "present",
        "draws",
        "tiles",
    ),
    do_not_specialize_on_alignment=("totals",),
)
def add_runs(
    totals: tl.tensor, segment_stride: tl.int64, replicate_stride: tl.int64, low_offset: tl.int64,
    sums: tl.tensor, segments: tl.tensor, first_runs: tl.tensor, runs: tl.int64, present: tl.int32,
    draws: tl.int64, tiles: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program adds the runs of one replicate and segment to `totals`, for some scenarios."""
    replicate = (tl.program_id(0) // tiles // present).to(tl.int64)
    place = tl.program_id(0) // tiles % present
    draw = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = draw < draws
    own = totals + tl.load(segments + place) * segment_stride + replicate * replicate_stride + draw
    high, low = tl.load(own, real, 0.0), tl.load(own + low_offset, real, 0.0)
    run, stop = tl.load(first_runs + place), tl.load(first_runs + place + 1)
    while run < stop:
        pair = sums + 2 * (replicate * runs + run) * draws + draw
        high, low = two_sum(high, low + tl.load(pair + draws, real, 0.0), tl.load(pair, real, 0.0))
        run += 1
    tl.debug_barrier()  # another thread may hold a copy of what this one stores
    tl.store(own, high, real)
    tl.store(own + low_offset, low, real)


@dataclass(frozen=True, eq=False)
class DeviceShock:
    """A `Shock` as contiguous tensors. Its loadings may be shared by the replicates."""

    keys: torch.Tensor
    groups: torch.Tensor
    loadings: torch.Tensor
    used: tuple[bool, ...]  # False for a factor that no row loads

    @property
    def arguments(self) -> dict[str, Any]:
        used = sum(bit << factor for factor, bit in enumerate(self.used))
        return (
            vars(self)
            | strides("loading", self.loadings, AXES[:1])
            | {"used": used, "FACTORS": len(self.used)}
        )

    def scores(self, first_draw: int, out: torch.Tensor) -> None:
        """As `Reducer.scores`."""
        programs, tiles = tiling(out.shape, first_draw)
        own = {"out": out, **strides("out", out, AXES), "rows": out.shape[1]}
        Launch(write_scores, programs, self.arguments | tiles | own).run()


class DeviceTerms:
    """Some rows' `Terms`, cut into runs. Summing gives each run's sums, which `add` takes."""

    def __init__(self, terms: Terms, upload: Upload) -> None:
        order = np.argsort(terms.segments, kind="stable")
        firsts = np.flatnonzero(np.diff(terms.segments[order], prepend=-1))
        counts = -(-np.diff(firsts, append=len(order)) // RUN)
        first_runs = np.r_[0, counts.cumsum()]
        starts = np.repeat(firsts - RUN * first_runs[:-1], counts) + RUN * np.arange(first_runs[-1])
        self.runs = len(starts)
        self.segments = upload(terms.segments[order[firsts]], torch.int64)
        self.first_runs = upload(first_runs, torch.int32)
        self.arguments = {
            "order": upload(order, torch.int32),
            "starts": upload(np.append(starts, len(order)), torch.int32),
            "runs": self.runs,
            "layers": upload(
                np.column_stack([terms.weights, terms.deductibles, terms.limits]), torch.float64
            ),
            "floor": float(terms.floor),
        }

    def sum_laws(
        self, laws: DeviceLaws, counters: DeviceCounters, shock: DeviceShock | None, draws: int
    ) -> torch.Tensor:
        alone = {"keys": counters.keys, "groups": None, "loadings": None, "loading_replicate": 0, "used": 0}
        source = alone | {"FACTORS": 0} if shock is None else shock.arguments
        own = {"first_row": counters.first_row, "PACKED": counters.packed}
        return self._sum(sum_laws, laws.arguments | source | own, laws.units, draws, counters.first_draw)

    def sum_draws(self, drawn: torch.Tensor) -> torch.Tensor:
        """`drawn` is (replicates, rows, scenarios) in float64, and may be strided."""
        return self._sum(
            sum_draws, {"drawn": drawn, **strides("drawn", drawn, AXES)}, drawn, drawn.shape[2], 0
        )

    def add(self, sums: torch.Tensor, totals: torch.Tensor) -> None:
        """`totals` is as a `Reducer`'s sums. Launches that share it must be ordered."""
        replicates, _, _, draws = sums.shape
        tiles = triton.cdiv(draws, BLOCK)
        arguments = {
            "totals": totals,
            **dict(zip(("segment_stride", "replicate_stride", "low_offset"), totals.stride(), strict=False)),
            "sums": sums,
            "segments": self.segments,
            "first_runs": self.first_runs,
            "runs": self.runs,
            "present": len(self.segments),
            "draws": draws,
            "tiles": tiles,
            "BLOCK": BLOCK,
        }
        Launch(add_runs, replicates * len(self.segments) * tiles, arguments).run()

    def _sum(
        self, kernel: Any, source: dict[str, Any], like: torch.Tensor, draws: int, first_draw: int
    ) -> torch.Tensor:
        """`like` is float64, with a first axis of replicates."""
        sums = like.new_empty(len(like), self.runs, 2, draws)
        programs, tiles = tiling((len(like), self.runs, draws), first_draw)
        Launch(kernel, programs, self.arguments | source | tiles | {"sums": sums, "num_warps": 8}).run()
        return sums
