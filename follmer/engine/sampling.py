"""Sampling a model on encoded features, a chunk of rows at a time.

Noise is keyed by a row's global number, so chunks, threads and processes cannot change a draw.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from follmer.engine.backends import get_sampler
from follmer.engine.limits import draw_count, require_memory, whole_number
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.sampling_spec import NOISE_COLUMN, Batch, Flow, adds_noise, noisy_steps
from follmer.tables.encoder import LazyFeatures

CHUNK_VALUES = 1 << 22  # in a chunk's conditions and results together
DEFAULTS = Options()


def resolve_seed(random_state: Any) -> int:
    """A seed from a whole number, a numpy generator (which advances) or `None` (fresh entropy)."""
    if random_state is None:
        return int.from_bytes(os.urandom(8))
    if hasattr(random_state, "bytes"):
        return int.from_bytes(random_state.bytes(8))
    return whole_number("the seed", random_state, 0, 2**64 - 1)


def rows_per_chunk(model: Model, draws: int) -> int:
    return max(1, CHUNK_VALUES // (model.replicates * (model.field.inputs + draws * model.targets)))


def condition(model: Model, features: np.ndarray, threads: int | None = None) -> Batch:
    """All that depends on the rows alone, as a batch whose draws and noise are still to be set."""
    return Batch(*_by_row(model, features, threads), 1, np.zeros(model.replicates, np.uint64))


def _by_row(
    model: Model, features: np.ndarray, threads: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    response, stack, features = (
        model.response,
        model.location_scale,
        np.ascontiguousarray(features, np.float32),
    )
    if stack is not None:
        return stack.finish(features, stack.summarise(features, threads), response)
    ones = np.ones((1, len(features), model.targets))
    return features[None], response.offset * ones, response.unit * ones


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
) -> np.ndarray:
    """(replicates, rows, draws, targets) in float64.

    `noise` is (rows, draws, targets), and `step_noise` has steps before those. Replicates share both.
    """
    draws = draw_count(draws)
    shape = (len(features), draws, model.targets)
    require_memory(model.replicates * len(features) * draws * model.targets)
    flow, sampler = get_sampler(model, options, draws=draws if noise is None else 0)
    if given := noise is not None or step_noise is not None:
        check_noise(flow.table, shape, noise, step_noise)

    out = np.empty((model.replicates, *shape))
    for rows, batch in _batches(model, features, draws, draws, seed, options, first_row):
        if given:
            batch = _with_noise(flow, batch, rows, noise, step_noise)
        if (place := out[:, rows]).flags.c_contiguous:
            sampler.draw(batch, place)
        else:
            sampler.draw(batch, part := np.empty(place.shape))
            place[:] = part
    return out


def moments(
    model: Model,
    features: np.ndarray,
    draws: int,
    seed: int,
    options: Options = DEFAULTS,
    *,
    first_row: int = 0,
) -> np.ndarray:
    """The mean and variance of `sample`'s draws, which are never stored: (replicates, rows, targets, 2)."""
    draws = draw_count(draws)
    require_memory(model.replicates * len(features) * model.targets * 2)
    sampler = get_sampler(model, options)[1]
    out = np.empty((model.replicates, len(features), model.targets, 2))
    for rows, batch in _batches(model, features, draws, 2, seed, options, first_row):
        sampler.moments(batch, part := np.empty(out[:, rows].shape))
        out[:, rows] = part
    return out


def _batches(
    model: Model,
    features: np.ndarray | LazyFeatures,
    draws: int,
    stored: int,
    seed: int,
    options: Options,
    first_row: int,
) -> Iterator[tuple[slice, Batch]]:
    first_row = whole_number("first_row", first_row, 0, 2**62)
    keys, size = stream_keys(seed, Stream.SAMPLING, range(model.replicates)), rows_per_chunk(model, stored)
    for start in range(0, len(features), size):
        rows = slice(start, start + size)
        yield rows, Batch(*_by_row(model, features[rows], options.threads), draws, keys, first_row + start)


def as_noise(name: str, given: Any) -> np.ndarray | None:
    try:
        return None if given is None else np.asarray(given, np.float32)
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


def _with_noise(
    flow: Flow, batch: Batch, rows: slice, noise: np.ndarray | None, step_noise: np.ndarray | None
) -> Batch:
    if noise is not None:
        batch = replace(batch, noise=np.ascontiguousarray(noise[None, rows], np.float32))
    if step_noise is not None:
        by_row = np.zeros(
            (len(flow.table), len(batch.keys), batch.rows, batch.draws, flow.targets), np.float32
        )
        by_row[flow.table[:, NOISE_COLUMN] != 0] = step_noise[:, None, rows]
        batch = replace(batch, step_noise=by_row)
    return batch
