"""The kernels that finish rows' laws and draw from them. `device_laws.py` launches them."""

import triton
import triton.language as tl

from follmer.kernels import law_spec
from follmer.kernels.gpu.functions import LEAST_CHANCE, normal_cdfs
from follmer.kernels.gpu.laws.steps import (
    UNITS,
    choose,
    choose_by_score,
    invert,
    look_up,
    packed_words,
    respond,
)
from follmer.kernels.gpu.noise import four_normals, uniform

LEAST_SLOPE = tl.constexpr(law_spec.LEAST_SLOPE)
# Triton would compile again when one of these is 1 or a multiple of 16.
LAW_SIZES = ("rows", "knot_count", "knot_replicate", "knot_row", "residual_count")
TILE_SIZES = ("first_draw", "draws", "lane_bits", "row_tiles", "draw_tiles")


@triton.jit
def law_at(laws: tl.tuple, replicate: tl.tensor, row: tl.tensor, MASSES: tl.constexpr) -> tl.tuple:
    """The law of `steps.py`, from the arguments that these kernels begin with. `replicate` is int64."""
    (
        rules, units, stretches, rows, knots, knot_count, knot_reach, knot_replicate, knot_row,
        residuals, residual_count, residual_reach,
    ) = laws  # fmt: skip
    number = replicate * rows + row
    return (
        rules,
        (knots + replicate * knot_replicate + row * knot_row, knot_count, knot_reach),
        (residuals + replicate * residual_count, residual_count, residual_reach),
        units + number * UNITS,
        stretches + number * (3 * MASSES + 1),
    )


@triton.jit
def tile_places(
    rows: tl.tensor, first_draw: tl.tensor, draws: tl.tensor,
    lane_bits: tl.tensor, row_tiles: tl.tensor, draw_tiles: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's tile, which is `BLOCK / lanes` rows by `lanes` Philox calls of four draws each.

    It gives the replicate, columns of rows and of the calls' global numbers, the draws, and which are real.
    """
    program, place = tl.program_id(0), tl.arange(0, BLOCK)[:, None]
    replicate = (program // draw_tiles // row_tiles).to(tl.int64)
    row = (program // draw_tiles % row_tiles).to(tl.int64) * (BLOCK >> lane_bits) + (place >> lane_bits)
    quad = ((program % draw_tiles).to(tl.int64) << lane_bits) + (place & ((1 << lane_bits) - 1))
    draw = 4 * quad + tl.arange(0, 4)[None, :] - (first_draw & 3)
    real = (row < rows) & (draw >= 0) & (draw < draws)
    return replicate, tl.minimum(row, rows - 1), (first_draw >> 2) + quad, draw, real


@triton.jit
def counted_scores(
    law: tl.tuple, key: tl.tensor, row: tl.tensor, quad: tl.tensor, PACKED: tl.constexpr, MASSES: tl.constexpr
) -> tl.tuple:
    """Step 1, from `Counters`. `row` and `quad` are global."""
    if PACKED:
        word = packed_words(key, row, quad)
        score, hit = choose(law, uniform(word), uniform(word ^ 0xFFFFFFFF), MASSES)
    else:
        draw = 4 * quad + tl.arange(0, 4)[None, :]
        score, hit = choose_by_score(law, four_normals(key, row, draw, tl.zeros_like(draw))[0], MASSES)
    return score, hit


@triton.jit(do_not_specialize=(*LAW_SIZES, "count"))
def place_masses(
    rules: tl.tensor, units: tl.tensor, stretches: tl.tensor, rows: tl.int64,
    knots: tl.tensor, knot_count: tl.int32, knot_reach: tl.float32,
    knot_replicate: tl.int64, knot_row: tl.int64,
    residuals: tl.tensor, residual_count: tl.int32, residual_reach: tl.float32,
    chances: tl.tensor, edges: tl.tensor, count: tl.int64,
    MASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write `stretches`: for each mass, the chances under it, of it and over it, then 1 over the body's."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, number = place < count, tl.minimum(place, count - 1)
    replicate, row = number // rows, number % rows
    laws = (
        rules, units, stretches, rows, knots, knot_count, knot_reach, knot_replicate, knot_row,
        residuals, residual_count, residual_reach,
    )  # fmt: skip
    _, own_knots, own_residuals, own_units, own_stretches = law_at(laws, replicate, row, MASSES)
    own_chances = chances + number * (MASSES + 1)
    body = tl.load(own_chances + MASSES)
    for mass in range(MASSES):
        edge = tl.load(edges + mass)
        residual = (edge - tl.load(own_units)) / tl.maximum(tl.load(own_units + 1), 1e-300)
        under, over = normal_cdfs(invert(own_knots, invert(own_residuals, residual)).to(tl.float32))
        before, after = body * under, body * over
        for other in range(MASSES):
            chance = tl.load(own_chances + other)
            before += tl.where(other < mass, chance, 0.0)
            after += tl.where(other > mass, chance, 0.0)
        tl.store(own_stretches + 3 * mass, before, real)
        tl.store(own_stretches + 3 * mass + 1, tl.load(own_chances + mass), real)
        tl.store(own_stretches + 3 * mass + 2, after, real)
    tl.store(own_stretches + 3 * MASSES, 1.0 / tl.maximum(body, LEAST_CHANCE), real)


@triton.jit(
    do_not_specialize=(
        *LAW_SIZES, *TILE_SIZES, "first_row",
        "given_replicate", "given_row", "given_draw", "out_replicate", "out_row", "out_draw",
    ),
    do_not_specialize_on_alignment=("out", "given"),
)  # fmt: skip
def draw_laws(
    rules: tl.tensor, units: tl.tensor, stretches: tl.tensor, rows: tl.int64,
    knots: tl.tensor, knot_count: tl.int32, knot_reach: tl.float32,
    knot_replicate: tl.int64, knot_row: tl.int64,
    residuals: tl.tensor, residual_count: tl.int32, residual_reach: tl.float32,
    out: tl.tensor, out_replicate: tl.int64, out_row: tl.int64, out_draw: tl.int64,
    given: tl.tensor, given_replicate: tl.int64, given_row: tl.int64, given_draw: tl.int64,
    keys: tl.tensor, first_row: tl.int64, first_draw: tl.int64,
    states: tl.tensor, draws: tl.int64, lane_bits: tl.int32, row_tiles: tl.int32, draw_tiles: tl.int32,
    PACKED: tl.constexpr, BODY_SCORES: tl.constexpr, MASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Names that end in an axis are strides. `given` or `keys` is None, and `states` may be."""
    replicate, row, quad, draw, real = tile_places(
        rows, first_draw, draws, lane_bits, row_tiles, draw_tiles, BLOCK
    )
    laws = (
        rules, units, stretches, rows, knots, knot_count, knot_reach, knot_replicate, knot_row,
        residuals, residual_count, residual_reach,
    )  # fmt: skip
    law = law_at(laws, replicate, row, MASSES)

    if given is not None:
        score = tl.load(given + replicate * given_replicate + row * given_row + draw * given_draw, real, 0.0)
        score, hit = choose_by_score(law, score, MASSES)
    else:
        score, hit = counted_scores(law, keys + replicate, first_row + row, quad, PACKED, MASSES)

    if BODY_SCORES:
        result = score
    else:
        if states is not None:
            state = tl.load(states + (replicate * rows + row) * draws + draw, real, 0.0)
        else:
            state = look_up(law[1], score)
        result = respond(law, state, hit, MASSES, out.dtype.element_ty == tl.float32)
    tl.store(out + replicate * out_replicate + row * out_row + draw * out_draw, result, real)


@triton.jit(do_not_specialize=("rows", "count"))
def raise_knots(
    out: tl.tensor,
    shifts: tl.tensor,
    rows: tl.int64,
    count: tl.int32,
    spacing: tl.float32,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,  # at least the knots on one side of the middle one
) -> None:
    """As `cpu.law.rising_knots`: from the middle knot outwards, a sum of steps that all rise."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    middle = row * count + count // 2
    away = 1 + tl.arange(0, HALF)[None, :]
    real = (row < rows) & (away <= count // 2)
    centre = tl.load(shifts + middle, row < rows, 0.0)
    tl.store(out + middle, centre, row < rows)
    for side in tl.static_range(-1, 2, 2):
        outer = middle + side * away
        step = (
            side * (tl.load(shifts + outer, real, 0.0) - tl.load(shifts + outer - side, real, 0.0)) + spacing
        )
        step = tl.where(step < LEAST_SLOPE * spacing, LEAST_SLOPE * spacing, step)
        tl.store(out + outer, centre + side * tl.cumsum(step, axis=1), real)


@triton.jit(
    do_not_specialize=("length", "count", "stride", "knot_count"), do_not_specialize_on_alignment=("points",)
)
def follow_curves(
    out: tl.tensor,
    points: tl.tensor,  # `stride` apart, and `length` for each replicate
    knots: tl.tensor,
    knot_count: tl.int32,
    reach: tl.float32,
    length: tl.int64,
    count: tl.int64,
    stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    read = tl.minimum(place, count - 1)
    curve = (knots + read // length * knot_count, knot_count, reach)
    tl.store(out + place, look_up(curve, tl.load(points + read * stride)), place < count)
