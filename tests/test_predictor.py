import multiprocessing
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import follmer
from follmer import FollmerError, FollmerRegressor, FollmerWarning, Predictor, load
from follmer.engine import sampling
from tests.statistics.laws import built, fitted, simulate, stacked

X, Y = simulate("heavy", 129, 1)


@pytest.fixture
def model():
    return Predictor(fitted("heavy"))


def answers(model, X, y=0.5, **running):
    return [
        model.sample(X, 5, 0, **running),
        model.predict(X, **running),
        model.predict_quantiles(X, [0.9, 0.1, 0.5], **running),
        model.predict_interval(X, **running),
        model.predict_interval(X, method="student-t", **running),
        model.cdf(X, y, **running),
        model.exceedance(X, y, **running),
    ]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("rows", [0, 1, 129])
@pytest.mark.parametrize("targets", [1, 17, 65])
def test_shapes_and_values(rows, targets):
    x = X[:rows, :1]
    found = answers(Predictor(built(targets=targets)), x)
    last = (targets,) * (targets > 1)
    assert [part.shape for part in found] == [(rows, *own, *last) for own in [[5], [], [3], [2], [2], [], []]]
    np.testing.assert_allclose(found[1].reshape(rows, targets), np.tile(x, targets), atol=1e-5)
    np.testing.assert_allclose(
        found[5].reshape(rows, targets), np.tile(norm.cdf(0.5 - x), targets), atol=1e-3
    )


def test_a_bootstrap_adds_a_replicate_axis():
    model = Predictor(stacked([built([(-30.0, slope)], unit=2.0) for slope in (0, 1)]))
    assert [part.shape[:2] for part in answers(model, X[:7, :1])] == [(2, 7)] * 7
    assert model.log_prob(X[:7, :1], 0).shape == (2, 7)
    np.testing.assert_allclose(model.sample([[0.0]], noise=[[1.0, 2.0]]), [[[2, 4]], [[64, 68]]])


def test_array_layouts_change_nothing(model):
    frozen = X.copy()
    frozen.flags.writeable = False
    layouts = [np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2], X[::-1].copy()[::-1], X.astype(">f8")]
    for layout in [*layouts, frozen, X.tolist()]:
        assert_same(answers(model, layout, np.repeat(Y, 2)[::2]), answers(model, X, Y))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_other_back_ends_give_the_same_answers(backend):
    model, running = Predictor(built([(0.0, 1.0)], tail=3.0)), {"precision": "float32"}
    found = answers(model, X[:2, :1], backend=backend, **running)
    for one, other in zip(found, answers(model, X[:2, :1], backend="cpu", **running), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3)


def test_noise_sets_the_draws(model):
    levels = np.array([0.1, 0.5, 0.99])
    for precision in ("auto", "float32"):
        draws = model.sample(X, noise=np.tile(norm.ppf(levels), (len(X), 1)), precision=precision)
        np.testing.assert_allclose(draws, model.predict_quantiles(X, levels, precision=precision), atol=1e-5)
    noise = np.random.default_rng(0).normal(size=(5, len(X), 3))
    given = {"solver": "exponential", "steps": 4, "noise": noise[0], "step_noise": noise[1:]}
    np.testing.assert_array_equal(
        model.sample(X, random_state=1, **given), model.sample(X, random_state=2, **given)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.sample(X, 0), "number of draws"),
        (lambda model: model.sample(X, 2.5), "number of draws"),
        (lambda model: model.sample(X, 10**9), "stream"),
        (lambda model: model.sample(X, 4, noise=np.zeros((129, 3))), "noise must have shape"),
        (lambda model: model.sample(X, noise=np.zeros(129)), r"\(rows, draws\)"),
        (lambda model: model.sample(X, noise="white"), "numbers"),
        (lambda model: model.sample(X, random_state=-1), "seed"),
        (lambda model: model.sample(X, backend="tpu"), "unknown backend"),
        (lambda model: model.predict(X, solver="rk4"), "unknown solver"),
        (lambda model: model.predict_quantiles(X, [5, 50, 95]), "give 0.05"),
        (lambda model: model.cdf(X, Y[:5]), "X has 129, but y has 5"),
        (lambda model: model.evaluate(X, None), "None"),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(FollmerError, match=message):
        call(model)


def test_an_unknown_keyword_is_not_ignored(model):
    with pytest.raises(TypeError, match="'seed'"):
        model.sample(X, seed=None)


def test_targets_are_matched_by_name():
    table, y = simulate("pair", 60, 0)
    y = pd.DataFrame(y, columns=["height", "count"])
    model = FollmerRegressor(max_steps=50, random_state=0).fit(table, y)
    shuffled = y[["count", "height"]].rename(columns=str.upper).assign(note="x")
    np.testing.assert_array_equal(model.cdf(table, shuffled), model.cdf(table, y.to_numpy()))
    with pytest.raises(FollmerError, match="no column 'height'"):
        model.evaluate(table, y.rename(columns={"height": "weight"}))


def test_a_saved_or_pickled_model_answers_the_same_and_stays_calibrated(model, tmp_path):
    plain = model.predict_interval(X)
    expected = answers(model.calibrate(X, 3 * Y), X)
    assert (np.diff(expected[3]) > 2 * np.diff(plain)).all()
    np.testing.assert_array_equal(model.predict_interval(X, method="quantile"), plain)
    model.save(tmp_path / "model")
    assert_same(answers(load(tmp_path / "model"), X), expected)
    assert_same(answers(pickle.loads(pickle.dumps(model)), X), expected)


def test_a_generator_answers_like_its_teacher_calibration_included(model):
    generator = model.calibrate(X, Y / 3).distill(X, random_state=0)
    assert len(generator.model_.solver.table) == 1
    np.testing.assert_allclose(generator.cdf(X, Y), model.cdf(X, Y), atol=0.05)
    np.testing.assert_allclose(generator.predict_interval(X), model.predict_interval(X), atol=0.2)


def test_the_exported_graph_gives_the_same_draws(model, tmp_path):
    import onnxruntime

    model.export_onnx(tmp_path / "model.onnx")
    noise = np.random.default_rng(0).standard_normal((len(X), 4, 1), np.float32)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["samples"], {"features": X, "noise": noise}
    )
    np.testing.assert_allclose(found[..., 0], model.sample(X, noise=noise), atol=1e-3)


def test_using_a_saved_model_imports_no_heavy_library(model, tmp_path):
    model.calibrate(X, Y).save(tmp_path / "model")
    script = """
import sys, follmer
assert "numpy" not in sys.modules
import numpy
model, X = follmer.load(sys.argv[1]), numpy.zeros((2, 2))
model.sample(X), model.predict(X), model.predict_quantiles(X, [0.5]), model.predict_interval(X)
model.cdf(X, 0), model.log_prob(X, numpy.ones(2))
print([name for name in ("torch", "sklearn", "scipy", "pandas") if name in sys.modules])
"""
    arguments = [sys.executable, "-c", script, tmp_path / "model"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output(arguments, text=True, env=environment).strip() == "[]"


def test_every_public_name_resolves():
    assert [getattr(follmer, name).__name__ for name in follmer.__all__] == follmer.__all__
    assert not hasattr(follmer, "missing")


def test_one_seed_gives_one_result_at_any_threads_and_chunks(model, monkeypatch):
    states = random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()
    expected = model.sample(X, 1001, 7, threads=1)
    model.sample(X)
    assert states == (random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist())
    np.testing.assert_array_equal(model.sample(X[100:], 1001, 7, first_row=100), expected[100:])
    for threads, chunk in [(2, 1 << 22), (8, 1 << 22), (2, 7000), (8, 1)]:
        monkeypatch.setattr(sampling, "CHUNK_VALUES", chunk)
        np.testing.assert_array_equal(model.sample(X, 1001, 7, threads=threads), expected)


def test_identical_rows_and_successive_chunks_get_independent_noise(model, monkeypatch):
    monkeypatch.setattr(sampling, "CHUNK_VALUES", 11_000)
    ranks = model.sample(np.zeros((8, 2)), 5000, 0).argsort().argsort()
    assert np.abs(np.corrcoef(ranks) - np.eye(8)).max() < 0.06


def test_a_numpy_generator_seeds_and_advances(model):
    for make in (np.random.default_rng, np.random.RandomState):
        generator = make(0)
        first, second = model.sample(X, 1, generator), model.sample(X, 1, generator)
        np.testing.assert_array_equal(first, model.sample(X, 1, make(0)))
        assert (first != second).all()


def test_eight_threads_on_one_model_give_the_serial_results(model):
    fresh = pickle.loads(pickle.dumps(model))  # nothing is laid out for it yet
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda job: answers(fresh, X[job:], steps=2 + job), range(16)))
    for job, result in enumerate(found):
        assert_same(result, answers(model, X[job:], steps=2 + job))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_processes_repeat_a_seed_and_differ_without_one(model):
    running = {"backend": "cpu", "threads": 2}
    expected, context = model.sample(X, 1001, 3, **running), multiprocessing.get_context("fork")
    results = context.Queue()

    def work():
        same = np.array_equal(model.sample(X, 1001, 3, **running), expected)
        results.put((same, model.sample(X[:1], **running).item()))

    workers = [context.Process(target=work, daemon=True) for _ in range(4)]
    for worker in workers:
        worker.start()
    same, unseeded = zip(*(results.get(timeout=60) for _ in workers), strict=True)
    assert all(same)
    assert len(set(unseeded)) == 4


def test_a_large_array_is_encoded_in_chunks_with_the_same_draws_and_notice(monkeypatch):
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = FollmerRegressor(max_steps=20, random_state=0).fit(X, X.sum(axis=1))
    X[[3, 299], 1] = np.nan
    with pytest.warns(FollmerWarning, match="rows 4, 300"):
        whole = model.sample(X, 3, 0)
    monkeypatch.setattr("follmer.tables.encoder._LAZY_CELLS", 10)
    monkeypatch.setattr("follmer.engine.sampling.CHUNK_VALUES", 500)
    with pytest.warns(FollmerWarning, match="rows 4, 300") as heard:
        np.testing.assert_array_equal(model.sample(X, 3, 0), whole)
    assert len(heard) == 1
