"""Coverage on rows unlike the training rows. `python -m bench accuracy shift` runs many seeds in full."""

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import follmer
from bench.accuracy import shift
from follmer import DeepBootstrap, FollmerRegressor, FollmerWarning
from follmer.export.runtime import OnnxSampler

pytestmark = pytest.mark.filterwarnings("ignore::follmer.FollmerWarning")


def fitted(case, steps=150, seed=0, **settings):
    return FollmerRegressor(max_steps=steps, threads=1, random_state=seed, **settings).fit(case.X, case.y)


def scored(name, seed=0, steps=150):
    case = shift.CASES[name](np.random.default_rng(seed))
    return shift.scores(fitted(case, steps, seed), case)


def test_copies_give_the_answers_of_one_copy():
    once, five = (shift.copies(np.random.default_rng(0), times) for times in (1, 5))
    assert np.array_equal(*(fitted(case, 30).predict_interval(case.X_new) for case in (once, five)))


def test_resampled_and_jittered_rows_are_covered():
    assert 0.86 < scored("resampled and jittered")["coverage"] < 0.94


def test_past_a_range_the_trend_goes_on_and_the_interval_only_widens():
    model = fitted(shift.CASES["a line, to five times the range"](np.random.default_rng(0)))
    for x in (np.array([10.0, 12, 15, 20, 50]), np.array([0.0, -5, -40])):
        with pytest.warns(FollmerWarning, match=f"'x0' lies far outside .* in {len(x) - 1} rows"):
            low, high = model.predict_interval(x[:, None]).T
        assert (np.diff(high - low) > 0).all() and ((low < 5 * x) & (5 * x < high)).all()
        assert np.allclose(model.predict(x[:, None]), 5 * x, rtol=0.15, atol=1)
        assert high[-1] - low[-1] < 200
    assert np.isfinite(model.sample([[np.inf], [-1e30], [1e12]], 100)).all()


@pytest.mark.parametrize(("sites", "rows"), [(150, 15), (32, 20)])  # with target means, and without
def test_an_unseen_level_carries_the_spread_between_levels(sites, rows):
    case = shift.new_sites(np.random.default_rng(sites), sites, rows)
    found = shift.scores(fitted(case), case)
    assert found["coverage"] > 0.85 and found["width"] < 1.4


@pytest.mark.parametrize("rows", [5, 10, 20, 50])
def test_a_small_table_is_covered(rows):
    found = pd.DataFrame([scored(f"{rows} rows", seed, 60) for seed in range(3)])
    assert found["coverage"].mean() > 0.85
    assert rows < 20 or (found["least_width"].min() > 0.5 and found["width"].max() < 1.8)


def test_a_trend_is_followed_far_past_the_last_date():
    found = scored("a trend, 100 to 700 days on")
    assert found["coverage"] > 0.85 and found["width"] < 4


def test_a_random_walk_widens_with_the_horizon():
    cases = [shift.random_walk(np.random.default_rng(seed), 300, 60) for seed in range(3)]
    models = [fitted(case, 120) for case in cases]
    found = pd.DataFrame(map(shift.scores, models, cases)).mean()
    assert found["coverage"] > 0.8 and found["width"] < 2
    rows = shift.dated(np.array([200, 302, 359]))
    inside, near, far = np.mean([np.diff(model.predict_interval(rows))[:, 0] for model in models], axis=0)
    assert inside < near < far / 1.5


def test_hourly_counts_that_grow_are_forecast_in_proportion():
    rng, hours = np.random.default_rng(0), np.arange(24 * 120)
    level = (1 + hours / 2000) * np.exp(0.02 * rng.normal(size=120).cumsum()[hours // 24])
    mean = 100 * level * (1.1 + np.sin(2 * np.pi * hours / 24))
    X, y, past = shift.dated(hours / 24), rng.poisson(mean), hours < 24 * 90
    case = shift.Case(X[past], y[past], X[~past], y[~past])
    model = fitted(case)
    assert shift.scores(model, case)["coverage"] > 0.82
    assert model.predict(case.X_new).sum() == pytest.approx(mean[~past].sum(), rel=0.12)
    widths = np.diff(model.predict_interval(case.X_new))[:, 0]
    assert widths[mean[~past] > 300].mean() > 3 * widths[mean[~past] < 40].mean()


@functools.cache
def shops():
    case = shift.shops(np.random.default_rng(0), 120)
    return case, fitted(case, 200)


def test_each_series_keeps_its_own_trend():
    case, model = shops()
    found = shift.scores(model, case)
    assert found["coverage"] > 0.85 and found["width"] < 2
    errors = pd.Series(model.predict(case.X_new) - case.y_new).groupby(case.X_new["shop"].to_numpy())
    assert errors.mean().abs().max() < 1


def test_rows_inside_the_period_pay_nothing():
    case = shift.trend(np.random.default_rng(0))
    timed, untimed = (fitted(case, 20, time=time) for time in ("auto", None))
    rows = pd.concat([case.X, case.X_new[:1]])
    first, second = timed.predict_interval(rows), untimed.predict_interval(rows)
    assert np.array_equal(first[:-1], second[:-1]) and not np.array_equal(first[-1], second[-1])
    assert np.array_equal(first[:-1], timed.predict_interval(case.X))


def test_files_back_ends_and_graphs_extrapolate_alike(tmp_path):
    _, model = shops()
    rows = shift.dated(np.array([-50, 60, 121, 300, 60, 9000]), shop=["s0", "s1", "s2", "s3", "new", "new"])
    noise = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
    expected = model.sample(rows, 40, noise=noise)
    model.save(tmp_path / "m.follmer")
    assert np.array_equal(follmer.load(tmp_path / "m.follmer").sample(rows, 40, noise=noise), expected)
    model.export_onnx(tmp_path / "m.onnx")
    graph = OnnxSampler(tmp_path / "m.onnx", threads=1).sample(rows, noise=noise[..., None])
    for drawn in (graph, model.sample(rows, 40, noise=noise, backend="torch")):
        assert (np.abs(drawn.reshape(6, 40) - expected).mean(axis=1) < 0.02 * expected.std(axis=1)).all()


@pytest.mark.parametrize(
    "damage", [{"unseen_features": np.array([999])}, {"time": 1}, {"growth": -np.ones((2, 3, 1))}]
)
def test_a_damaged_record_is_refused(damage, tmp_path):
    model = shops()[1].model_
    conditioner = replace(model.conditioner, extrapolation=replace(model.conditioner.extrapolation, **damage))
    follmer.Predictor(replace(model, conditioner=conditioner)).save(tmp_path / "m.follmer")
    with pytest.raises(follmer.FollmerError, match="extrapolation"):
        follmer.load(tmp_path / "m.follmer")


def test_a_generator_and_several_targets_extrapolate():
    rng = np.random.default_rng(0)
    x = rng.uniform(-10, 10, (300, 1))
    model = fitted(shift.Case(x, x * [5, -2] + rng.normal(size=(300, 2)), None, None), 100)
    for drawing in (model, model.distill(hidden=(16,), tolerance=0.2)):
        edge, far = drawing.sample([[10.0], [30.0]], 1000, random_state=0)
        assert np.allclose(far.mean(axis=0), [150, -60], rtol=0.15)
        assert (far.std(axis=0) > 2 * edge.std(axis=0)).all()


def test_the_bootstrap_merges_copies_and_doubts_what_lies_outside():
    case = shift.copies(np.random.default_rng(0), 5)
    estimator = FollmerRegressor(max_steps=60, threads=1)
    boot = DeepBootstrap(estimator, 8, random_state=0).fit(case.X, case.y)
    assert boot.model_.record["rows"] == 300
    x = np.array([0.0, 6, 20])
    low, high = boot.confidence_interval(x[:, None], level=0.75, method="symmetric").T
    assert ((low < 10 + 2 * x) & (10 + 2 * x < high))[1:].all()
    assert (np.diff(high - low) > 1).all()
