"""A calibration lasts wherever the model goes."""

import numpy as np
import pytest

from follmer import DeepBootstrap, FollmerRegressor, load
from follmer.errors import FollmerError
from follmer.export.runtime import OnnxSampler


def rows(count, noise, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (count, 1))
    return X, 2 * X[:, 0] + noise * rng.normal(size=count)


@pytest.fixture(scope="module")
def boot():
    return DeepBootstrap(FollmerRegressor(max_steps=100, threads=1), 2, random_state=0).fit(*rows(300, 1, 0))


def coverage(model, noise):
    X, y = rows(3000, noise, 2)
    low, high = model.predict_interval(X, 0.9).T
    return np.mean((low <= y) & (y <= high))


def test_a_bootstrap_saves_its_predictors_calibration(boot, tmp_path):
    boot.predictor_.calibrate(*rows(1000, 2, 1))
    boot.save(tmp_path / "boot")
    load(tmp_path / "boot").save(tmp_path / "again")
    assert coverage(load(tmp_path / "again").predictor_, 2) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("noise", [0.5, 5])
def test_an_exported_graph_gives_the_calibrated_intervals(boot, tmp_path, noise):
    model = boot.predictor_.calibrate(*rows(500, noise, 1))
    model.export_onnx(tmp_path / "model.onnx")
    graph, X = OnnxSampler(tmp_path / "model.onnx", threads=1), rows(20, 1, 3)[0]
    assert coverage(graph, noise) == pytest.approx(0.9, abs=0.04)
    np.testing.assert_allclose(graph.predict_interval(X, 0.8), model.predict_interval(X, 0.8), atol=0.02)
    with pytest.raises(FollmerError, match="does not reach the level"):
        graph.predict_interval(X, 0.999)
    graph.metadata["calibration"] = None
    np.testing.assert_allclose(graph.predict_interval(X), model.predict_quantiles(X, [0.05, 0.95]), atol=0.02)
