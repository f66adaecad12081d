import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from follmer import FollmerError, FollmerWarning, load
from follmer.engine.options import Options
from follmer.engine.solvers import SOLVERS
from follmer.images.field import Field
from follmer.images.pixels import Pixels
from follmer.images.predictor import ImagePredictor
from follmer.images.sampling import image_chunks, sampler_for
from tests.images.cases import ExactGaussian, Tiny, blobs


@pytest.fixture(scope="module")
def gaussian(by_label):
    """Its pixels are independent, with mean 0 and standard deviation 0.5."""
    model = by_label.model_
    response = Pixels(True, *np.array([[0], [1], [-9], [9], [0.0]]), (np.empty(0),))
    return ImagePredictor(replace(model, field=Field(ExactGaussian(0.5)), width=None, response=response))


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_draws_a_known_law(gaussian, solver):
    drawn = gaussian.sample([0, 1], 300, 0, solver=solver, steps=100, precision="float32")
    assert drawn.std() == pytest.approx(0.5, rel=0.03)
    assert abs(np.corrcoef(drawn[0].ravel(), drawn[1].ravel())[0, 1]) < 0.03


def test_given_noise_is_mapped_as_the_exact_flow_maps_it(gaussian):
    noise = np.random.default_rng(0).standard_normal((2, 3, 8, 8), np.float32)[::-1]
    drawn = gaussian.sample([0, 1], noise=noise, solver="midpoint", steps=40, precision="float32")
    np.testing.assert_allclose(drawn, 0.5 * noise, atol=2e-3)


@pytest.mark.parametrize("draws", [3, 11])
@pytest.mark.parametrize("solver", ["multistep", "exponential"])
def test_the_fused_update_agrees_with_torch(by_mask, solver, draws):
    images, mask = blobs(3, 1)[1], np.eye(5, 7)
    options = {"mask": mask, "solver": solver, "steps": 2, "precision": "float32", "first_row": 2**40}
    fused, plain = (by_mask.sample(images, draws, 5, backend=name, **options) for name in ("triton", "cpu"))
    np.testing.assert_allclose(fused, plain, atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("solver", ["multistep", "exponential"])
def test_a_replayed_graph_agrees_with_the_cpu_over_several_chunks(own_module, by_label, solver):
    for model, X in ((by_label, [1, 5, 7]), (own_module, blobs(3, 1)[0])):
        options = {"solver": solver, "steps": 4, "precision": "float32"}
        fused, plain = (model.sample(X, 700, 5, backend=name, **options) for name in ("triton", "cpu"))
        assert np.abs(fused - plain).mean() < 0.01 * plain.std()  # cuDNN may use TF32
        assert sampler_for(model.model_, Options(backend="triton")).graph is not None


def test_a_faulty_update_kernel_is_caught_before_it_draws(gaussian, monkeypatch):
    monkeypatch.setattr("follmer.kernels.gpu.device.Launch.run", lambda launch: None)
    monkeypatch.setattr("follmer.engine.backends.has_gpu_driver", lambda: True)
    with pytest.raises(FollmerError, match="update kernel differs from the CPU"):
        gaussian.sample([0], backend="triton", steps=2)
    with pytest.warns(FollmerWarning, match="using the CPU"):
        drawn = gaussian.sample([0], 1, 0, steps=2)
    np.testing.assert_array_equal(drawn, gaussian.sample([0], 1, 0, backend="cpu", steps=2))


def test_the_fused_update_takes_given_noise(gaussian):
    noise = np.random.default_rng(0).standard_normal((3, 2, 5, 8, 8))
    options = {"solver": "exponential", "steps": 2, "noise": noise[0], "step_noise": noise[1:]}
    fused, plain = (gaussian.sample([0, 1], backend=name, **options) for name in ("triton", "cpu"))
    np.testing.assert_allclose(fused, plain, atol=1e-4)


def test_parts_of_a_request_get_the_wholes_draws(gaussian):
    whole = gaussian.sample([0, 1, 2], 1500, 7, solver="exponential", steps=2)
    part = gaussian.sample([1, 2], 3, 7, first_row=1, solver="exponential", steps=2)
    np.testing.assert_allclose(part, whole[1:, :3], atol=1e-6)
    assert len(np.unique(whole[:, :, 0, 0])) > 4490


@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float64]))
def test_observed_pixels_are_kept_exactly_and_hidden_ones_are_never_read(by_mask, seed, dtype):
    rng = np.random.default_rng(seed)
    images = blobs(2, seed)[1].astype(dtype)
    mask = rng.random(images.shape) < rng.uniform(0, 0.9)
    drawn = by_mask.sample(np.where(mask, images, 1e30), 2, 0, mask=mask, steps=1)
    for draw in drawn.swapaxes(0, 1):
        np.testing.assert_array_equal(draw[mask], images[mask])
    for same in (np.where(mask, images, np.nan), np.ma.MaskedArray(images, ~mask)):
        np.testing.assert_array_equal(by_mask.sample(same, 2, 0, steps=1), drawn)


def test_a_label_may_be_spelt_in_any_type(by_label):
    drawn = by_label.sample([3, 7], 2, 0)
    spellings = ([3.0, 7.0], ["3.0", " 7"], [[3], [7]], pd.Series([3, 7], dtype="category"), np.uint8([3, 7]))
    for labels in spellings:
        np.testing.assert_array_equal(by_label.sample(labels, 2, 0), drawn)
    assert by_label.sample([], 2).shape == (0, 2, 8, 8)


def test_memory_follows_the_chunk(gaussian):
    def peak(rows):
        given = np.zeros(rows, np.int64)
        tracemalloc.start()
        for _ in image_chunks(gaussian.model_, given, 100, 0, Options(steps=1)):
            pass
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) < 1.1 * peak(40)
    with pytest.raises(FollmerError, match="stream it"):
        gaussian.sample([0] * 1000, 10**9)


def test_saved_and_pickled_models_draw_the_same(by_label, by_mask, own_module, tmp_path):
    X, images = blobs(2, 1)
    images[:, 2:] = np.nan
    for model, given_, field in (
        (by_label, [1, 2], None),
        (by_mask, images, None),
        (own_module, X, Tiny(2, (3, 5, 7))),
    ):
        drawn = model.sample(given_, 3, 0)
        model.save(tmp_path / "model")
        for copy in (load(tmp_path / "model", field), pickle.loads(pickle.dumps(model))):
            np.testing.assert_array_equal(copy.sample(given_, 3, 0), drawn)
