import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import follmer
from tests.images.cases import blobs

RNG = np.random.default_rng(0)


def test_a_generator_runs_at_any_size_and_refuses_an_unknown_label(by_label, tmp_path):
    generator = by_label.distill(random_state=0, max_steps=2)
    generator.export_onnx(path := tmp_path / "generator.onnx")
    session = onnxruntime.InferenceSession(path)
    for labels, draws in (([4], 1), ([9, 0, 3], 5)):
        noise = RNG.standard_normal((len(labels), draws, 8, 8), np.float32)
        (drawn,) = session.run(None, {"labels": np.array(labels), "noise": noise})
        assert (drawn == generator.sample(labels, noise=noise, precision="float32")).mean() > 0.995
    for labels in ([10, 0, 3], [1]):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session.run(None, {"labels": np.array(labels), "noise": noise})
    assert list(tmp_path.iterdir()) == [path]
    for private in (Path(follmer.__file__).parent, sys.prefix):
        assert str(private).encode() not in path.read_bytes()


def test_a_stochastic_inpainting_graph_keeps_the_observed_pixels(by_mask, tmp_path):
    solving = {"solver": "exponential", "steps": 3}
    by_mask.export_onnx(tmp_path / "model.onnx", **solving)
    images, noise = blobs(3, 1)[1], RNG.standard_normal((4, 3, 2, 5, 7, 3), np.float32)
    images[:, 2:] = np.nan
    feed = {"noise": noise[0], "step_noise": noise[1:]}
    (drawn,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed | {"images": images})
    np.testing.assert_allclose(
        drawn, by_mask.sample(images, precision="float32", **feed, **solving), atol=1e-4
    )
    np.testing.assert_array_equal(drawn[:, 1, :2], images[:, :2])


def test_a_host_loop_over_the_step_graph_of_a_users_module_is_the_engines_euler(own_module, tmp_path):
    own_module.export_onnx(tmp_path / "step.onnx", "step")
    session, X = onnxruntime.InferenceSession(tmp_path / "step.onnx"), blobs(2, 1)[0]
    z = noise = RNG.standard_normal((2, 3, 5, 7, 3), np.float32)
    for t in np.arange(10) * 0.0999:
        z = z + np.float32(0.0999) * session.run(["velocity"], {"features": X, "z": z, "t": np.array(t)})[0]
    (drawn,) = session.run(["samples"], {"features": X, "z": z, "t": np.array(0.0)})
    euler = {"solver": "euler", "steps": 10, "closing_step": False, "precision": "float32"}
    np.testing.assert_allclose(drawn, own_module.sample(X, noise=noise, **euler), atol=1e-4)
