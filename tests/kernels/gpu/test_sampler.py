"""These run on the card when there is one, and in Triton's interpreter otherwise."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from follmer.kernels.gpu import fused, stepped, transfers
from follmer.kernels.gpu.sampler import gpu_sampler
from follmer.kernels.noise import normals
from follmer.kernels.reference import ReferenceSampler
from follmer.kernels.sampling_spec import Flow, Network
from tests.kernels.cases import draws_of, random_batch, random_flow

pytest.importorskip("triton")

TOLERANCE = {False: 1e-5, True: 5e-3}  # by `half_precision`, on states of about unit size
HIDDEN = {"fused": (24,), "stepped": (260,)}
both_paths = pytest.mark.parametrize("path", HIDDEN)


def sampler_on(path, flow, half_precision=False):
    sampler = gpu_sampler(flow, half_precision)
    assert sampler.path.endswith(f"{path} {'float16' if half_precision else 'float32'}")
    return sampler


def assert_matches_reference(path, flow, batch, half_precision=False):
    expected = draws_of(ReferenceSampler(flow), flow, batch)
    assert_allclose(
        draws_of(sampler_on(path, flow, half_precision), flow, batch), expected, 0, TOLERANCE[half_precision]
    )


def rows_of(batch, start, stop):
    return replace(
        batch, first_row=batch.first_row + start, conditions=batch.conditions[:, start:stop].copy()
    )


@pytest.mark.parametrize("half_precision", [False, True])
@pytest.mark.parametrize(
    ("path", "hidden", "targets", "features", "rows", "draws"),
    [
        ("fused", (64, 64), 1, 10, 129, 1),
        ("fused", (64, 64, 64), 1, 12, 3, 16),  # the first panel is just full
        ("fused", (96, 40), 3, 11, 5, 3),  # only the bias is left for a second panel
        ("fused", (8,), 2, 0, 1, 17),
        ("fused", (20, 33, 7, 48, 16, 30), 1, 44, 7, 2),  # the most features that are not hoisted
        ("fused", (144, 24), 1, 301, 9, 1),
        ("fused", (32, 32), 17, 45, 3, 2),
        ("fused", (32,), 65, 3, 2, 1),
        ("stepped", (300, 40), 1, 7, 43, 3),
        ("stepped", (16,), 127, 0, 3, 1),
        ("stepped", (), 2, 3, 3, 2),
    ],
)
def test_draws_match_the_reference(path, hidden, targets, features, rows, draws, half_precision):
    flow = random_flow(2, hidden, targets, features, steps=2)
    assert_matches_reference(path, flow, random_batch(flow, rows, draws), half_precision)


@both_paths
@pytest.mark.parametrize(("targets", "steps"), [(1, 18), (2, 9), (3, 11), (4, 5), (14, 4), (17, 4)])
def test_every_slot_gets_its_own_normal(path, targets, steps):
    """With a silent field the last state is a weighted sum of all the noise. The steps outlast a window."""
    flow = random_flow(1, HIDDEN[path], targets, steps=steps)
    table = np.zeros((steps, 8))
    table[:, 2], table[:, 5] = 1, np.linspace(0.3, 0.9, steps)
    flow = replace(flow, table=table)
    batch = random_batch(flow, 4, 3, first_row=2**40 + 2**32 - 2, first_draw=2**31 - 3)
    rows, draws = range(batch.first_row, batch.first_row + 4), range(2**31 - 3, 2**31)
    noise = normals(batch.keys, rows, draws, range((steps + 1) * targets)).reshape(1, 4, 3, -1, targets)
    expected = np.r_[1, table[:, 5]] @ noise
    assert_allclose(draws_of(sampler_on(path, flow), flow, batch), expected, 0, 3e-5)


@both_paths
@pytest.mark.parametrize("shared", [False, True])
def test_stochastic_tables_match_the_reference(path, shared):
    flow = random_flow(2, HIDDEN[path], 3, stochastic=True)
    assert_matches_reference(path, flow, random_batch(flow, 5, 3, shared, first_row=2**32 - 2, first_draw=7))


@both_paths
@pytest.mark.parametrize(
    ("leading", "given_steps"),
    [((2, 5), True), ((1, 5), False), ((2, 1), False), ((1, 1), True), (None, True)],
)
def test_given_noise_is_used_in_every_piece(path, leading, given_steps, monkeypatch):
    rng = np.random.default_rng(0)
    flow = random_flow(2, HIDDEN[path], 3, steps=3, stochastic=True)
    noise = leading and rng.standard_normal((*leading, 3, 3), np.float32)
    step_noise = rng.standard_normal((3, 2, 5, 3, 3), np.float32) if given_steps else None
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1000 if given_steps else 400)
    assert_matches_reference(path, flow, random_batch(flow, 5, 3, noise=noise, step_noise=step_noise))


@both_paths
def test_chunks_and_threads_change_no_bit(path):
    flow = random_flow(1, HIDDEN[path], steps=2, stochastic=True)
    batch, sampler = (
        random_batch(flow, 35, 9, first_row=2**32 - 9),
        sampler_on(path, flow, half_precision=True),
    )
    chunks = [rows_of(batch, *ends) for ends in ((0, 1), (1, 1), (1, 18), (18, 35))]
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda chunk: draws_of(sampler, flow, chunk), chunks))
    whole = draws_of(sampler, flow, batch)
    assert np.isfinite(whole).all()
    assert_array_equal(np.concatenate(parts, axis=1), whole)


@pytest.mark.parametrize(("rows", "draws"), [(300, 1), (70, 2), (2, 290), (20, 21)])
def test_programs_that_run_several_items_miss_none(rows, draws, monkeypatch):
    flow = random_flow(2, HIDDEN["fused"], steps=1)
    batch, sampler = random_batch(flow, rows, draws), sampler_on("fused", flow)
    expected = draws_of(ReferenceSampler(flow), flow, batch)
    monkeypatch.setattr(fused, "PROCESSOR_PROGRAMS", 1)
    monkeypatch.setattr(fused, "PROGRAM_PASSES", 4)
    monkeypatch.setattr(sampler.run, "card", replace(sampler.card, processors=1))
    assert_allclose(draws_of(sampler, flow, batch), expected, 0, 1e-5)


def test_a_row_may_have_more_draws_than_the_stepped_buffers(monkeypatch):
    monkeypatch.setattr(stepped, "CAPACITY", {"cpu": 16, "cuda": 16})
    flow = random_flow(1, HIDDEN["stepped"], 2, steps=2, stochastic=True)
    batch = random_batch(flow, 2, 37)
    assert_matches_reference("stepped", flow, batch)


@both_paths
@pytest.mark.parametrize("half_precision", [False, True])
@pytest.mark.parametrize("gain", [1e-7, 1e7])
def test_activations_beyond_float16_do_no_harm(path, half_precision, gain):
    flow = random_flow(1, (*HIDDEN[path], 24), steps=2)
    (w0, w1, w2), (b0, b1, b2), gain = flow.field.weights, flow.field.biases, np.float32(gain)
    w0[:, :, 0] = b0[:, 0] = 0  # a dead unit, whose outgoing weights become the largest by far
    field = Network((w0 * gain, w1 / gain**2, w2 * gain), (b0 * gain, b1 / gain, b2))
    assert_matches_reference(path, Flow(field, flow.table), random_batch(flow, 9, 2), half_precision)


@both_paths
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_row(path):
    flow = random_flow(1, HIDDEN[path], steps=2)
    batch, sampler = random_batch(flow, 5, 8), sampler_on(path, flow, half_precision=True)
    batch.conditions[0, 4, 1] = np.nan
    result = draws_of(sampler, flow, batch)
    assert np.isnan(result[:, 4]).all() and np.isfinite(result[:, :4]).all()


def test_float32_stays_accurate_when_the_process_allows_tf32(request):
    flow = random_flow(1, (300, 300), steps=2)
    batch = random_batch(flow, 9, 2)
    expected = draws_of(ReferenceSampler(flow), flow, batch)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with torch.inference_mode():
        sampler = sampler_on("stepped", flow)
    with torch.autocast(sampler.card.device.type):
        assert_allclose(draws_of(sampler, flow, batch), expected, 0, 1e-5)


@both_paths
def test_a_launch_fills_its_tensor_and_nothing_beside_it(path):
    flow = random_flow(2, HIDDEN[path], 3, steps=1)
    batch, sampler = random_batch(flow, 3, 5), sampler_on(path, flow)
    guarded = torch.full((3, 2, 3, 5, 3), np.nan, device=sampler.card.device)
    sampler.run(sampler.upload(batch), guarded[1])
    assert guarded[::2].isnan().all() and guarded[1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "draws"), [(2**21 + 3, 1025), (2, 2**30 + 1)])
def test_more_than_two_billion_draws(rows, draws):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB on the card")
    flow = random_flow(steps=2)
    batch, sampler = random_batch(flow, rows, draws), sampler_on("fused", flow)
    out = torch.full((1, rows, draws, 1), np.nan, device="cuda")
    sampler.run(sampler.upload(batch), out)
    corner = replace(rows_of(batch, rows - 2, rows), draws=100, first_draw=draws - 100)
    assert_allclose(out[:, -2:, -100:].cpu(), draws_of(ReferenceSampler(flow), flow, corner), 0, 1e-5)
    assert out.sum().isfinite()


@pytest.mark.gpu
@both_paths
def test_a_bootstrap_sized_batch_on_many_streams(path):
    flow = random_flow(200, {"fused": (64, 64), "stepped": (300, 300)}[path], stochastic=True)
    batch, sampler = random_batch(flow, 2500, 16), sampler_on(path, flow, half_precision=True)

    def on_its_own_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return draws_of(sampler, flow, batch)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(on_its_own_stream, range(4))
    assert all(np.array_equal(first, other) for other in others)
    expected = draws_of(ReferenceSampler(flow), flow, rows_of(batch, 2490, 2500))
    assert_allclose(first[:, 2490:], expected, 0, 1e-2)
