"""Sampling a model on encoded features, a chunk of rows at a time.

Noise is keyed by a row's global number, so chunks, threads and processes cannot change a draw.
"""

import math
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from follmer.engine.laws import CHUNK_VALUES, RowLaws, rows_per_chunk
from follmer.engine.limits import draw_count, require_memory, whole_number
from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.engine.placement import Work, run_on_best
from follmer.engine.shocks import Grouping, shared_noise
from follmer.errors import FollmerError
from follmer.kernels.law_spec import Counters
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import adds_noise, by_table_row, noisy_steps
from follmer.tables.encoder import LazyFeatures

DEFAULTS = Options()
_UNSTORED = 64  # a chunk has this many times the draws if it stores none: about half a second's work


def resolve_seed(random_state: Any) -> int:
    """A seed from a whole number, a numpy generator (which advances) or `None` (fresh entropy)."""
    if random_state is None:
        return int.from_bytes(os.urandom(8))
    if hasattr(random_state, "bytes"):
        return int.from_bytes(random_state.bytes(8))
    return whole_number("the seed", random_state, 0, 2**64 - 1)


def sample(
    model: Model,
    features: np.ndarray | LazyFeatures,
    draws: int,
    seed: int,
    options: Options = DEFAULTS,
    *,
    first_row: int = 0,
    noise: np.ndarray | None = None,
    step_noise: np.ndarray | None = None,
    dtype: DTypeLike = np.float64,
    grouping: Grouping | None = None,
    device: Any = None,
) -> Any:
    """(replicates, rows, draws, targets): an array, or a torch tensor if `device` names a GPU.

    `noise` is (rows, draws, targets), and `step_noise` has steps before those. Replicates share both.
    """
    draws = draw_count(draws)
    kind = result_type(dtype)
    shape = (model.replicates, len(features), draws, model.targets)
    table = table_for(model, options)
    if noise is not None or step_noise is not None:
        check_noise(table, shape[1:], noise, step_noise)
        if grouping is not None:
            raise FollmerError("groups make the noise themselves, so they cannot go with your own")

    def fill(out: Any, options: Options) -> Any:
        if options.backend == "triton":
            from follmer.engine.gpu_jobs import GpuDraws

            counters = job_counters(model, seed, first_row)
            GpuDraws(model, options, draws, counters, noise, step_noise, None, grouping, seed).fill(
                features, out
            )
            return out
        for (rows, part), laws, counters in chunks(model, features, draws, seed, options, first_row):
            steps = None if step_noise is None else by_table_row(table, step_noise[:, rows, part], shape[0])
            given = counters if noise is None else noise[None, rows, part]
            if grouping is not None:
                given = shared_noise(laws, grouping[rows], counters, seed, part)
            laws.draw(given, out[:, rows, part], draws, counters, steps)
        return out

    if device is not None and str(device) != "cpu":
        from follmer.engine.tensors import filled_tensor

        return filled_tensor(shape, kind, device, options, fill)
    require_memory(math.prod(shape) * kind.itemsize // 8)
    return run_on_best(
        options,
        lambda: Work.of(model, options, shape[1], draws, draws * model.targets * kind.itemsize),
        partial(fill, np.empty(shape, kind)),
    )


def moments(
    model: Model,
    features: np.ndarray,
    draws: int,
    seed: int,
    options: Options = DEFAULTS,
    *,
    first_row: int = 0,
) -> np.ndarray:
    """The mean and variance of `sample`'s draws, a chunk at a time: (replicates, rows, targets, 2)."""
    draws = draw_count(draws)
    require_memory(model.replicates * len(features) * model.targets * 5)
    pivot, first, second = np.zeros((3, model.replicates, len(features), model.targets))
    for (rows, part), laws, counters in chunks(model, features, draws, seed, options, first_row):
        drawn = np.empty((*pivot[:, rows].shape, part.stop - part.start))
        laws.draw(counters, drawn.swapaxes(2, 3), draws)
        if not part.start:  # sums about a draw keep their digits, whatever the offset
            pivot[:, rows] = drawn[..., 0]
        drawn -= pivot[:, rows, :, None]
        first[:, rows] += drawn.sum(axis=3)
        second[:, rows] += np.square(drawn, out=drawn).sum(axis=3)
    return np.stack([pivot + first / draws, np.maximum(second / draws - (first / draws) ** 2, 0)], axis=3)


def chunks(
    model: Model,
    features: np.ndarray | LazyFeatures,
    draws: int,
    seed: int,
    options: Options,
    first_row: int,
    stored: bool = True,
) -> Iterator[tuple[tuple[slice, slice], RowLaws, Counters]]:
    """The rows and draws of each chunk of a job, with their laws and their noise."""
    start_of_job = job_counters(model, seed, first_row)
    height = rows_per_chunk(model, draws if stored else draws // _UNSTORED, options)
    span = max(1, CHUNK_VALUES // (model.replicates * model.targets))
    for top in range(0, len(features), height):
        rows = slice(top, top + height)
        laws = RowLaws.of(model, features[rows], options)
        for start in range(0, draws, span):
            counters = Counters(start_of_job.keys, start_of_job.first_row + top, start, start_of_job.packed)
            yield (rows, slice(start, min(start + span, draws))), laws, counters


def job_counters(model: Model, seed: int, first_row: int) -> Counters:
    keys = stream_keys(seed, Stream.SAMPLING, range(model.replicates))
    return Counters(keys, whole_number("first_row", first_row, 0, 2**62), packed=model.knots is not None)


def result_type(dtype: Any) -> np.dtype:
    for name in ("float64", "float32"):
        if dtype in (name, getattr(np, name)):
            return np.dtype(name)
    raise FollmerError(f"dtype must be float64 or float32, not {dtype!r}")


def on_host(data: Any) -> Any:
    """A torch tensor, on any device, as an array. Anything else is left alone, and torch is not imported."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(data, torch.Tensor):
        return data
    return (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)


def as_noise(name: str, given: Any) -> np.ndarray | None:
    try:
        return None if given is None else np.asarray(on_host(given), np.float32)
    except (TypeError, ValueError):
        raise FollmerError(f"{name} must be an array of numbers") from None


def check_noise(
    table: np.ndarray, shape: tuple[int, ...], noise: np.ndarray | None, step_noise: np.ndarray | None
) -> None:
    """The caller's own noise, for a result of this shape."""
    if step_noise is not None and not adds_noise(table):
        raise FollmerError("step_noise is only for the stochastic solvers: exponential and euler-maruyama")
    for name, given in (("noise", noise), ("step_noise", step_noise)):
        if given is None:
            continue
        wanted = shape if name == "noise" else (noisy_steps(table), *shape)
        if given.shape != wanted:
            raise FollmerError(f"{name} must have shape {wanted}, not {given.shape}")
        if not np.isfinite(given).all():
            raise FollmerError(f"{name} holds values that are not finite")
