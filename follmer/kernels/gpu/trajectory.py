"""The fused kernel: the noise and every solver step in one launch.

A tile's trajectories are `TILE / lanes` rows by `lanes` draws, and a *pass* runs them to the end. An
*item* is some passes over the same rows. A program loads one replicate's weights and runs some items.
The outer loops use `while` because Triton 3.6's interpreter cannot make a `range` from a tensor.
"""

# Triton builds tuples by adding to them, and reads an annotated name as a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from follmer.kernels.gpu.field import TILE, condition_panel, evaluate, hoisted_terms, load_field, operand
from follmer.kernels.gpu.noise import four_normals, noise_window
from follmer.kernels.gpu.recurrence import ROW_LENGTH, advance, diffuse


@triton.jit
def widen(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeat a tile's columns up to WIDTH."""
    NARROW: tl.constexpr = tile.shape[1]
    if NARROW == 1 or NARROW == WIDTH:
        wide = tl.broadcast_to(tile, (TILE, WIDTH))
    else:
        wide = tl.reshape(tl.broadcast_to(tile[:, None, :], (TILE, WIDTH // NARROW, NARROW)), (TILE, WIDTH))
    return wide


@triton.jit
def narrow(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The first WIDTH columns of a tile whose other columns are zero."""
    if WIDTH == 1:
        tile = tl.sum(tile, axis=1, keep_dims=True)
    elif tile.shape[1] > WIDTH:
        tile = tl.sum(tl.reshape(tile, (TILE, tile.shape[1] // WIDTH, WIDTH)), axis=1)
    return tile


@triton.jit
def columns_from(window: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH columns from `first` on, wrapping round."""
    if WIDTH == 1:
        tile = narrow(tl.where(tl.arange(0, window.shape[1])[None, :] == first, window, 0.0), 1)
    else:
        column = (first + tl.arange(0, WIDTH)[None, :]) & (window.shape[1] - 1)
        tile = tl.gather(window, tl.broadcast_to(column, (TILE, WIDTH)), axis=1)
    return tile


@triton.jit
def starting_noise(key: tl.tensor, row: tl.tensor, draw: tl.tensor, STATE: tl.constexpr) -> tl.tensor:
    if STATE >= 4:
        z = noise_window(key, row, draw, 0, STATE)
    else:
        n0, n1, _, _ = four_normals(key, row, draw, tl.zeros_like(draw))
        z = tl.where(tl.arange(0, STATE)[None, :] == 0, n0, n1)
    return z


SIZES = (
    *("steps", "rows", "draws", "first_row", "first_draw"),
    *("lane_bits", "item_draws", "row_items", "program_items", "programs"),
    *("condition_rows", "noise_replicate", "noise_row"),
)


@triton.jit(do_not_specialize=SIZES)
def run_trajectories(
    out: tl.tensor,
    weights: tl.tensor,
    last_bias: tl.tensor,
    table: tl.tensor,
    conditions: tl.tensor,
    keys: tl.tensor,
    noise: tl.tensor,  # or None
    step_noise: tl.tensor,  # or None
    steps: tl.int32,
    rows: tl.int64,
    draws: tl.int64,
    first_row: tl.int64,
    first_draw: tl.int64,
    lane_bits: tl.int32,
    item_draws: tl.int64,  # draws of each row in one item
    row_items: tl.int64,  # items that share the same rows
    program_items: tl.int32,
    programs: tl.int32,  # for each replicate
    condition_rows: tl.int64,  # rows from one replicate to the next: 0 where they are shared
    noise_replicate: tl.int64,  # elements from one replicate to the next
    noise_row: tl.int64,
    TARGETS: tl.constexpr,
    FEATURES: tl.constexpr,
    STATE: tl.constexpr,
    INPUTS: tl.constexpr,
    HOISTED: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    LENGTH: tl.constexpr,  # of one replicate's packed weights
    WINDOW: tl.constexpr,  # normals made at once for a stochastic table, or 0
) -> None:
    replicate = (tl.program_id(0) // programs).to(tl.int64)
    matrices, biases, hoisted_weights = load_field(
        weights + replicate * LENGTH, INPUTS, HIDDEN, OUTPUTS, PARTS
    )
    key = keys + replicate
    lanes = 1 << lane_bits
    place = tl.arange(0, TILE)[:, None]
    lane = place & (lanes - 1)
    column = tl.arange(0, INPUTS[0])[None, :]
    # Spare columns, lanes and rows repeat the last real one, so that only stores need a mask.
    real_target = tl.arange(0, STATE)[None, :] < TARGETS
    target = tl.minimum(tl.arange(0, STATE)[None, :], TARGETS - 1)
    bias = tl.load(last_bias + replicate * TARGETS + target)

    item = (tl.program_id(0) % programs).to(tl.int64) * program_items
    last_item = tl.minimum(item + program_items, ((rows * lanes + TILE - 1) // TILE) * row_items)
    while item < last_item:
        top_row = (item // row_items) * (TILE >> lane_bits)
        last_place = tl.minimum(rows - 1 - top_row, TILE).to(tl.int32)
        real_row = (place >> lane_bits) <= last_place
        row = top_row + tl.minimum(place >> lane_bits, last_place)

        features = conditions + (replicate * condition_rows + row) * FEATURES
        FIRST: tl.constexpr = INPUTS[0] - TARGETS - 2  # the first feature past the first panel
        fixed = condition_panel(features, -TARGETS - 2, INPUTS[0], FEATURES)
        further = ()
        if len(INPUTS) == 2:
            further = (operand(condition_panel(features, FIRST, INPUTS[1], FEATURES), PARTS),)
        hoisted = hoisted_terms(features, hoisted_weights, FIRST, FEATURES, HOISTED, HIDDEN[0], PARTS)

        pass_draw = (item % row_items) * item_draws
        end_draw = tl.minimum(pass_draw + item_draws, draws)
        while pass_draw < end_draw:
            last_lane = (draws - 1 - pass_draw).to(tl.int32)
            draw = pass_draw.to(tl.int32) + tl.minimum(lane, last_lane)
            element = ((replicate * rows + row) * draws + draw) * TARGETS + target
            row_number, draw_number = first_row + row, first_draw.to(tl.int32) + draw

            if WINDOW > 0:
                window = noise_window(key, row_number, draw_number, 0, WINDOW)
                window_start = 0
            if noise is not None:
                given = noise + replicate * noise_replicate + row * noise_row
                z = tl.load(given + draw.to(tl.int64) * TARGETS + target)
            elif WINDOW > 0:
                z = columns_from(window, 0, STATE)
            else:
                z = starting_noise(key, row_number, draw_number, STATE)
            m = tl.zeros_like(z)

            # Carried through the loop, the inputs take the tensor cores' layout once and keep it.
            first = fixed
            # Before Hopper, Triton leaves the weights in shared memory only round a `for` loop.
            for step in range(steps):
                table_row = table + step * ROW_LENGTH
                first = tl.where(column == TARGETS + 1, tl.load(table_row + 1), first)
                first = tl.where(column == TARGETS, tl.load(table_row), first)
                first = tl.where(column < TARGETS, widen(z, INPUTS[0]), first)
                u = evaluate(operand(first, PARTS), further, hoisted, matrices, biases, PARTS)
                z, m = advance(z, m, narrow(u, STATE) + bias, table_row)
                if step_noise is not None:
                    replicates = (tl.num_programs(0) // programs).to(tl.int64)
                    given_step = step_noise + replicates * rows * draws * TARGETS * step
                    z = diffuse(z, tl.load(given_step + element), table_row)
                elif WINDOW > 0:
                    slot = (step + 1) * TARGETS
                    if slot + TARGETS > window_start + WINDOW:
                        window_start = slot & -4
                        window = noise_window(key, row_number, draw_number, slot >> 2, WINDOW)
                    z = diffuse(z, columns_from(window, slot - window_start, STATE), table_row)

            tl.store(out + element, z, mask=real_row & (lane <= last_lane) & real_target)
            pass_draw += lanes
        item += 1
