"""Drawing images, a chunk at a time. Noise is keyed by row and draw, as for tables."""

import copy
import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
import torch

from follmer.engine.backends import or_on_cpu, torch_device, usable_device
from follmer.engine.limits import draw_count, require_memory, whole_number
from follmer.engine.options import Options, table_for
from follmer.engine.sampling import check_noise
from follmer.engine.selfcheck import gpu_failures, require_agreement, some_noise
from follmer.errors import FollmerError
from follmer.images.model import ImageModel
from follmer.kernels.cpu.chip import HAS_BF16_DOT
from follmer.kernels.cpu.threads import torch_threads
from follmer.kernels.gpu.device import Device
from follmer.kernels.module import Chunk, ModuleSampler, TorchModuleSampler
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import NOISE_COLUMN

Place = tuple[slice, slice]  # some rows, and some of their draws


def has_bfloat16(device: str) -> bool:
    """Without the instructions, torch's bfloat16 is many times slower than float32."""
    return HAS_BF16_DOT if device == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False)


def sampler_for(model: ImageModel, options: Options) -> ModuleSampler:
    """Only the latest is kept, since one on a card holds a graph and its memory."""
    key = options, usable_device(options.backend)  # a forked child finds no device
    kept = _samplers.get(model)
    if kept is None or kept[0] != key:
        card = key[1]
        made = or_on_cpu(
            options.backend, lambda name: _make_sampler(model, options, None if name == "cpu" else card)
        )
        kept = _samplers[model] = key, made
    return kept[1]


def _make_sampler(model: ImageModel, options: Options, card: Device | None) -> ModuleSampler:
    table = table_for(model, options)
    half_precision = options.precision == "auto" and model.solver.reduced_precision
    if card is not None:
        from follmer.kernels.gpu.module import GpuModuleSampler

        with gpu_failures():
            _check_update(table, model.shape, half_precision, card)
            field = copy.deepcopy(model.field).to(card.device)
            return GpuModuleSampler(
                field, table, model.shape, model.conditioning.tensor_shape, half_precision, card
            )
    device = torch_device() if options.backend == "torch" else "cpu"
    field = model.field if device == "cpu" else copy.deepcopy(model.field).to(device)
    return TorchModuleSampler(field, table, model.shape, half_precision and has_bfloat16(device), device)


class _Shrinking(torch.nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, z: torch.Tensor, t: torch.Tensor, conditions: torch.Tensor) -> torch.Tensor:
        return (-z).to(self.dtype)


def _check_update(table: np.ndarray, shape: tuple[int, ...], half_precision: bool, card: Device) -> None:
    """The self-check. The network is torch's own, so a trivial one stands in, for each kind of step."""
    from follmer.kernels.gpu.module import GpuModuleSampler

    table = table[np.unique(table[:, NOISE_COLUMN] != 0, return_index=True)[1]]
    field = _Shrinking(torch.bfloat16 if half_precision else torch.float32)
    samplers = (
        GpuModuleSampler(field, table, shape, (1,), False, card),
        TorchModuleSampler(field, table, shape, False, "cpu"),
    )
    given = some_noise(True, 1, *shape)
    assert given is not None
    for noise in ({}, dict.fromkeys(range(1 + len(table)), given)):
        chunk = Chunk(torch.zeros(1, 1), np.ones(1, np.uint64), range(1), range(1), noise)
        found, expected = (sampler.states(chunk).cpu().numpy().ravel() for sampler in samplers)
        require_agreement("the update kernel", found, expected, axis=0)


def final_states(
    model: ImageModel,
    given: np.ndarray,
    draws: int,
    keys: np.ndarray,
    options: Options,
    first_row: int = 0,
    noise: dict[int, np.ndarray] | None = None,
) -> Iterator[tuple[Place, torch.Tensor]]:
    """Each chunk's last `z`, (rows, draws, height, width, channels), in the order of the whole result."""
    sampler = sampler_for(model, options)
    span = min(draws, sampler.capacity)
    height = sampler.capacity // span
    for top in range(0, len(given), height):
        rows = slice(top, min(top + height, len(given)))
        conditions = model.conditioning.tensor(given[rows], model.response)
        for first in range(0, draws, span):
            own = range(first, min(first + span, draws))
            place = rows, slice(own.start, own.stop)
            chunk = Chunk(
                conditions.repeat_interleave(len(own), dim=0),
                keys,
                range(first_row + rows.start, first_row + rows.stop),
                own,
                {stage: np.array(values[place], order="C") for stage, values in (noise or {}).items()},
            )
            with torch_threads(options.threads):
                states = sampler.states(chunk)
            yield place, states.unflatten(0, (-1, len(own)))


def image_chunks(
    model: ImageModel,
    given: np.ndarray,
    draws: int,
    seed: int,
    options: Options,
    first_row: int = 0,
    noise: np.ndarray | None = None,
    step_noise: np.ndarray | None = None,
) -> Iterator[tuple[Place, np.ndarray]]:
    """As `final_states`, but float64 images on the caller's scale and in the caller's shape."""
    draws = draw_count(draws)
    table = table_for(model, options)
    check_noise(table, (len(given), draws, *model.outer_shape), noise, step_noise)
    by_stage = {} if noise is None else {0: noise}
    if step_noise is not None:
        by_stage |= dict(zip((np.flatnonzero(table[:, NOISE_COLUMN]) + 1).tolist(), step_noise, strict=True))
    keys = stream_keys(seed, Stream.SAMPLING, 0)
    first_row = whole_number("first_row", first_row, 0, 2**62)
    for place, z in final_states(model, given, draws, keys, options, first_row, by_stage):
        # Clamping to the range would hide an infinity.
        if not z.isfinite().all():
            raise FollmerError("the field gave values that are not finite; try precision='float32'")
        with torch_threads(options.threads):
            images = model.response.restored(z).cpu().numpy()
        if model.conditioning.kind == "mask":
            partial = given[place[0], None]
            np.copyto(images, np.ma.getdata(partial), where=~np.ma.getmaskarray(partial))
        yield place, images.reshape(*images.shape[:2], *model.outer_shape)


def gathered(
    model: ImageModel, rows: int, draws: int, chunks: Iterator[tuple[Place, np.ndarray]]
) -> np.ndarray:
    shape = (rows, draw_count(draws), *model.outer_shape)
    require_memory(math.prod(shape))
    out = np.empty(shape)
    for place, images in chunks:
        out[place] = images
    return out


_samplers: "WeakKeyDictionary[ImageModel, tuple[object, ModuleSampler]]" = WeakKeyDictionary()
