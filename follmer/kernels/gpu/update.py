"""One solver step for a network that runs elsewhere: the recurrence and its noise.

Nothing here knows the network, and all that changes from one call to the next lies in device memory,
so that a CUDA graph of these launches can be replayed.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from follmer.kernels.gpu.device import Launch
from follmer.kernels.gpu.noise import noise_window
from follmer.kernels.gpu.recurrence import ROW_LENGTH, advance, diffuse

BLOCK = 256  # Philox calls, of four elements each, in one program


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Contiguous tensors on one device."""

    z: torch.Tensor  # (trajectories, targets), float32
    m: torch.Tensor  # as z
    key: torch.Tensor  # (1,), int64: the bits of the replicate's key
    row: torch.Tensor  # (trajectories,), int64: global numbers, which select the noise
    draw: torch.Tensor  # as row

    @staticmethod
    def zeros(count: int, targets: int, device: torch.device) -> "Trajectories":
        z, m = (torch.zeros(count, targets, dtype=torch.float32, device=device) for _ in range(2))
        key, row, draw = (torch.zeros(size, dtype=torch.int64, device=device) for size in (1, count, count))
        return Trajectories(z, m, key, row, draw)


@triton.jit(do_not_specialize=("stage", "count", "groups"))
def update_state(
    z: tl.tensor,
    m: tl.tensor,
    key: tl.tensor,
    row: tl.tensor,
    draw: tl.tensor,
    u: tl.tensor,  # None at stage 0, which starts from the noise
    table: tl.tensor,  # likewise
    given_noise: tl.tensor,  # or None
    stage: tl.int64,
    count: tl.int64,
    groups: tl.int64,  # Philox calls that one trajectory's slots touch at this stage
    TARGETS: tl.constexpr,
    NOISY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    call = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    trajectory = tl.minimum(call // groups, count - 1)
    first_slot = stage.to(tl.int64) * TARGETS
    group = (first_slot >> 2) + call % groups
    target = 4 * group + tl.arange(0, 4)[None, :] - first_slot
    element = trajectory * TARGETS + target
    real = (call < count * groups) & (target >= 0) & (target < TARGETS)

    if given_noise is not None:
        noise = tl.load(given_noise + element, mask=real)
    elif NOISY:
        noise = noise_window(key, tl.load(row + trajectory), tl.load(draw + trajectory), group, 4)
    if u is None:
        state, memory = noise, tl.zeros_like(noise)
    else:
        table_row = table + (stage - 1) * ROW_LENGTH
        field = tl.load(u + element, mask=real).to(tl.float32)
        state, memory = advance(
            tl.load(z + element, mask=real), tl.load(m + element, mask=real), field, table_row
        )
        if NOISY:
            state = diffuse(state, noise, table_row)
    tl.store(z + element, state, mask=real)
    tl.store(m + element, memory, mask=real)


def start(state: Trajectories, noise: torch.Tensor | None = None) -> Launch:
    """Set `z` to the starting noise, made here unless given, and `m` to zero."""
    return _update(state, 0, None, None, True, noise)


def step(
    state: Trajectories,
    u: torch.Tensor,
    table: torch.Tensor,
    index: int,
    noisy: bool,
    noise: torch.Tensor | None = None,
) -> Launch:
    """Apply row `index` of the float32 `table` in place. `u`, of any float type, is laid out as `z`."""
    return _update(state, index + 1, u, table, noisy, noise)


def _update(
    state: Trajectories,
    stage: int,
    u: torch.Tensor | None,
    table: torch.Tensor | None,
    noisy: bool,
    noise: torch.Tensor | None,
) -> Launch:
    count, targets = state.z.shape
    groups = triton.cdiv(stage * targets % 4 + targets, 4)
    tensors = {**vars(state), "u": u, "table": table, "given_noise": noise}
    sizes = {"stage": stage, "count": count, "groups": groups, "TARGETS": targets, "BLOCK": BLOCK}
    return Launch(update_state, triton.cdiv(count * groups, BLOCK), {**tensors, **sizes, "NOISY": noisy})
