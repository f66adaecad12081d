"""Every back end against the recurrence written out in float64 numpy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from follmer.engine.backends import torch_device
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.gpu.sampler import gpu_sampler
from follmer.kernels.noise import normals
from follmer.kernels.reference import ReferenceSampler
from tests.kernels.cases import draws_of, random_batch, random_flow

BACKENDS = {
    "torch": lambda flow: ReferenceSampler(flow, torch_device()),
    "cpu": lambda flow: CpuSampler(flow, False),
    "triton": lambda flow: gpu_sampler(flow, False),
}
REDUCED = {"cpu": lambda flow: CpuSampler(flow, True), "triton": lambda flow: gpu_sampler(flow, True)}
SHAPES = [
    ({"replicates": 3, "hidden": (40, 17, 9), "targets": 3, "stochastic": True}, 11, 7),
    ({"replicates": 2, "hidden": (64, 64)}, 129, 1),
    ({"hidden": (5,), "features": 0}, 1, 130),
    ({"replicates": 2, "hidden": (96, 33), "targets": 17, "features": 70, "steps": 2}, 3, 5),
    ({"hidden": (16, 16), "targets": 65, "steps": 2, "stochastic": True}, 2, 3),
]


def written_out(flow, batch):
    """The final states."""
    rows = range(batch.first_row, batch.first_row + batch.rows)
    draws = range(batch.first_draw, batch.first_draw + batch.draws)
    slots = range((len(flow.table) + 1) * flow.targets)
    noise = np.split(normals(batch.keys, rows, draws, slots).astype(float), len(flow.table) + 1, axis=-1)
    if batch.noise is not None:
        noise[0] = np.broadcast_to(batch.noise, noise[0].shape)
    if batch.step_noise is not None:
        noise[1:] = batch.step_noise
    z, m = noise[0], 0
    for (t, sigma, a, b, c, s, p, q), fresh in zip(flow.table, noise[1:], strict=True):
        parts = (z, np.array([t, sigma]), batch.conditions[:, :, None])
        u = np.concatenate([np.broadcast_to(part, (*z.shape[:3], part.shape[-1])) for part in parts], axis=-1)
        for layer, (weight, bias) in enumerate(zip(flow.field.weights, flow.field.biases, strict=True)):
            u = np.einsum("rndi,rio->rndo", u.clip(0) if layer else u, weight) + bias[:, None, None]
        z, m = a * z + b * u + c * m + s * fresh, p * z + q * u
    return z


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape, rows, draws", SHAPES)
def test_states_on_awkward_shapes(backend, shape, rows, draws):
    flow = random_flow(**shape)
    batch = random_batch(flow, rows, draws, first_row=2**32 - 2, first_draw=5)
    sampler, truth = BACKENDS[backend](flow), written_out(flow, batch)
    np.testing.assert_allclose(draws_of(sampler, flow, batch), truth, atol=1e-4)


@pytest.mark.parametrize("backend", REDUCED)
@pytest.mark.parametrize("shape, rows, draws", SHAPES[:2])
def test_reduced_precision_stays_within_one_percent(backend, shape, rows, draws):
    flow = random_flow(**shape)
    batch = random_batch(flow, rows, draws)
    error = np.abs(draws_of(REDUCED[backend](flow), flow, batch) - written_out(flow, batch))
    assert 0 < error.mean() < 0.002 and error.max() < 0.03


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("noise_shape", [(2, 9, 5, 3), (1, 1, 5, 3)])
def test_given_noise(backend, noise_shape):
    flow, rng = random_flow(2, (12, 12), 3, stochastic=True), np.random.default_rng(0)
    noise, step_noise = (rng.standard_normal(shape, np.float32) for shape in (noise_shape, (4, 2, 9, 5, 3)))
    batch = random_batch(flow, 9, 5, shared=True, noise=noise, step_noise=step_noise, first_draw=3)
    np.testing.assert_allclose(
        draws_of(BACKENDS[backend](flow), flow, batch), written_out(flow, batch), atol=1e-4
    )


@given(
    hidden=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    targets=st.integers(1, 6),
    features=st.integers(0, 20),
    rows=st.integers(0, 140),
    draws=st.integers(1, 70),
)
def test_the_cpu_kernel_on_any_shape(hidden, targets, features, rows, draws):
    flow = random_flow(2, hidden, targets, features, steps=3, stochastic=True)
    batch = random_batch(flow, rows, draws)
    np.testing.assert_allclose(
        draws_of(CpuSampler(flow, False), flow, batch), written_out(flow, batch), atol=1e-4
    )


@pytest.mark.parametrize("half_precision", [False, True])
@pytest.mark.parametrize("draws", [1, 3, 100])
def test_cpu_results_do_not_depend_on_threads_pieces_or_chunks(half_precision, draws):
    flow = random_flow(2, stochastic=True)
    batch = random_batch(flow, 150, draws)
    tail = replace(batch, first_row=37, conditions=batch.conditions[:, 37:].copy())
    whole = draws_of(CpuSampler(flow, half_precision, 1), flow, batch)
    for threads in (2, 8):
        sampler = CpuSampler(flow, half_precision, threads)
        sampler.piece = 64 * threads
        np.testing.assert_array_equal(draws_of(sampler, flow, batch), whole)
        np.testing.assert_array_equal(draws_of(sampler, flow, tail), whole[:, 37:])
