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
from follmer.kernels.sampling_spec import Transform
from tests.kernels.cases import draws_of, moments_of, random_batch, random_flow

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
    """The final states, scaled: the result under the identity transform."""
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
    return batch.location[:, :, None] + batch.scale[:, :, None] * z


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape, rows, draws", SHAPES)
def test_draws_and_moments_on_awkward_shapes(backend, shape, rows, draws):
    flow = random_flow(**shape)
    batch = random_batch(flow, rows, draws, first_row=2**32 - 2, first_draw=5)
    sampler, truth = BACKENDS[backend](flow), written_out(flow, batch)
    np.testing.assert_allclose(draws_of(sampler, flow, batch), truth, atol=1e-4)
    moments = np.stack([truth.mean(axis=2), truth.var(axis=2)], axis=-1)
    np.testing.assert_allclose(moments_of(sampler, flow, batch), moments, atol=1e-4)


@pytest.mark.parametrize("backend", REDUCED)
@pytest.mark.parametrize("shape, rows, draws", SHAPES[:2])
def test_reduced_precision_stays_within_one_percent(backend, shape, rows, draws):
    flow = random_flow(**shape)
    batch = random_batch(flow, rows, draws)
    error = np.abs(draws_of(REDUCED[backend](flow), flow, batch) - written_out(flow, batch))
    assert 0 < (error / batch.scale[:, :, None]).mean() < 0.002 and error.max() < 0.03


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("noise_shape", [(2, 9, 5, 3), (1, 1, 5, 3)])
def test_given_noise(backend, noise_shape):
    flow, rng = random_flow(2, (12, 12), 3, stochastic=True), np.random.default_rng(0)
    noise, step_noise = (rng.standard_normal(shape, np.float32) for shape in (noise_shape, (4, 2, 9, 5, 3)))
    batch = random_batch(flow, 9, 5, shared=True, noise=noise, step_noise=step_noise, first_draw=3)
    np.testing.assert_allclose(
        draws_of(BACKENDS[backend](flow), flow, batch), written_out(flow, batch), atol=1e-4
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_output_transform_on_values_worked_by_hand(backend):
    # The first target has point masses at 0 and 2. The second is whole, from -1 to 30.
    atoms, gaps = np.array([[0.0, 2], [0, 0]]), np.array([[1.0, 0.5], [0, 0]])
    transform = Transform(
        4.0, atoms, gaps, np.array([0.0, 1]), np.array([-np.inf, -1]), np.array([np.inf, 30])
    )
    flow = random_flow(targets=2, steps=1, transform=transform)
    flow.table[0, 2:] = 1, 0, 0, 0, 0, 0
    noise = np.float32([-2.25, 0.4, 1.5, 3.25, 3.75, 4 + np.log(3), 9])[None, None, :, None].repeat(2, axis=3)
    batch = replace(
        random_batch(flow, 1, 7, noise=noise), location=np.zeros((1, 1, 2)), scale=np.ones((1, 1, 2))
    )
    masses, whole = draws_of(BACKENDS[backend](flow), flow, batch)[0, 0].T
    np.testing.assert_allclose(masses, [-2.25, 0, 0.5, 2, 2.25, 4.5, 1.5 + np.exp(5)], rtol=1e-5)
    np.testing.assert_array_equal(whole, [-1, 0, 2, 3, 4, 6, 30])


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
    tail = replace(
        batch,
        first_row=37,
        **{name: getattr(batch, name)[:, 37:].copy() for name in ("conditions", "location", "scale")},
    )
    for result in (draws_of, moments_of):
        whole = result(CpuSampler(flow, half_precision, 1), flow, batch)
        for threads in (2, 8):
            sampler = CpuSampler(flow, half_precision, threads)
            sampler.piece = 64 * threads
            np.testing.assert_array_equal(result(sampler, flow, batch), whole)
            np.testing.assert_array_equal(result(sampler, flow, tail), whole[:, 37:])
