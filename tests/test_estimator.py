import pickle
import random
from dataclasses import asdict

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from follmer import FollmerError, FollmerRegressor, FollmerWarning
from follmer.engine import sampling
from follmer.train.settings import Settings

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (300, 2))
Y = 3 * X[:, 0] + 0.3 * RNG.normal(size=300)

CANNOT_PASS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "repeating a row changes the random folds and batches, so it equals a weight only on average"
    )
}


def quick(**settings):
    return FollmerRegressor(**{"max_steps": 100, "random_state": 0, "threads": 1} | settings)


@pytest.mark.filterwarnings("ignore::follmer.FollmerWarning")
@parametrize_with_checks([quick(max_steps=50, hidden=(16,))], expected_failed_checks=lambda _: CANNOT_PASS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_every_setting_is_an_argument_with_the_same_default():
    assert asdict(Settings()).items() <= FollmerRegressor().get_params().items()


def test_a_search_over_a_pipeline_prefers_the_trained_model():
    grid = {"follmerregressor__max_steps": [1, 100]}
    search = GridSearchCV(make_pipeline(StandardScaler(), quick()), grid, cv=2).fit(X, Y)
    assert search.best_params_ == {"follmerregressor__max_steps": 100}
    assert search.score(X, Y) > 0.9


def test_a_second_fit_equals_a_fresh_one():
    model = quick().fit(pd.DataFrame({"a": Y}), X)
    model.calibrate(Y[:, None], X).sample(Y[:, None])
    model.fit(X, Y)
    fresh = clone(model).fit(X, Y)
    np.testing.assert_array_equal(model.predict_interval(X), fresh.predict_interval(X))
    np.testing.assert_array_equal(model.sample(X, 3, 0), fresh.sample(X, 3, 0))
    assert model.n_features_in_ == 2
    assert not hasattr(model, "feature_names_in_")


def test_a_seed_fixes_the_fit_at_any_threads_and_leaves_global_generators_alone():
    states = random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()
    fits = [quick(threads=threads).fit(X, Y) for threads in (1, 2, 8)]
    fits += [quick(random_state=None).fit(X, Y) for _ in range(2)]
    assert states == (random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist())
    draws = [fit.sample(X, 1, 0).tobytes() for fit in fits]
    assert len(set(draws[:3])) == 1
    assert len(set(draws)) == 3


def test_the_fits_seed_gives_unrelated_draws():
    x = np.zeros((4000, 1))
    y = np.random.default_rng(0).normal(size=4000)
    assert abs(np.corrcoef(quick().fit(x, y).sample(x, 1, 0)[:, 0], y)[0, 1]) < 0.05


def test_pickle_and_joblib_after_a_first_call(tmp_path):
    model = quick().fit(X, Y)
    expected = model.sample(X, 3, 0)
    joblib.dump(model, tmp_path / "model")
    copies = [joblib.load(tmp_path / "model", mmap_mode=mode) for mode in (None, "r")]
    for copy in [*copies, pickle.loads(pickle.dumps(model))]:
        np.testing.assert_array_equal(copy.sample(X, 3, 0), expected)


def test_pandas_and_polars_give_one_model_that_finds_columns_by_name():
    columns = {"size": X[:, 0], "zone": np.where(X[:, 1] > 0, 7, 3), "kind": ["a", "b", "c"] * 100}
    y = Y + 5 * (columns["zone"] == 7)
    first = quick(categorical=["zone"]).fit(pd.DataFrame(columns), pd.Series(y))
    second = quick(categorical=[1]).fit(pl.DataFrame(columns), pl.Series(y))
    assert first.feature_names_in_.tolist() == list(columns)
    assert [column.name for column in first.model_.encoder.categorical] == ["zone", "kind"]
    reordered = pl.DataFrame(columns).select("kind", "zone", "size")
    np.testing.assert_array_equal(first.predict(reordered), second.predict(pd.DataFrame(columns)))
    assert first.score(reordered, y) > 0.9


def test_a_column_of_y_keeps_its_axis():
    model = quick().fit(X, Y[:, None])
    assert model.sample(X, 4).shape == (300, 4, 1)
    assert model.predict_quantiles(X, [0.5]).shape == (300, 1, 1)
    assert model.log_prob(X, Y).shape == (300,)


def test_weights_tilt_the_law():
    y = np.tile([0, 1], 500)
    model = quick(max_steps=300).fit(
        np.zeros((1000, 1)), y, sample_weight=1 + 3 * y, groups=np.arange(1000) // 4
    )
    assert model.predict([[0]]) == pytest.approx(0.8, abs=0.06)


def test_rows_without_a_target_are_counted_in_a_warning():
    with pytest.warns(FollmerWarning, match="Left out 30 rows with no target") as heard:
        quick().fit(X, np.where(np.arange(300) % 10, Y, np.nan))
    assert heard[0].filename == __file__


def test_every_draw_stays_with_its_row(monkeypatch):
    x = np.random.default_rng(1).uniform(-1, 1, (2000, 1))
    model = quick(max_steps=400).fit(x, 100 * x[:, 0] + np.random.default_rng(2).normal(size=2000))
    for draws, chunk in [(3, 1 << 22), (7, 100), (1001, 5000)]:
        monkeypatch.setattr(sampling, "CHUNK_VALUES", chunk)
        assert np.quantile(np.abs(model.sample(x[:129], draws, 0) - 100 * x[:129]), 0.9, axis=1).max() < 8


def test_a_failed_fit_is_a_plain_error_and_leaves_no_model(tmp_path):
    model = quick(learning_rate=1e3)
    with pytest.raises(FollmerError, match="diverged"):
        model.fit(X, Y)
    for call in (lambda: model.save(tmp_path / "model"), lambda: model.sample(X), model.distill):
        with pytest.raises(NotFittedError):
            call()
    assert not list(tmp_path.iterdir())


def test_progress_goes_to_standard_error_only_when_asked_for(capsys):
    quick().fit(X, Y)
    assert capsys.readouterr() == ("", "")
    quick(verbose=True).fit(X, Y)
    out, err = capsys.readouterr()
    assert not out
    assert "field" in err
    assert "100%" in err
