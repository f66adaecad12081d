import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone

from follmer import DeepBootstrap, FollmerError, FollmerRegressor, FollmerWarning, load
from follmer.engine.modelfile import model_bytes
from follmer.statistics.confidence import margins, statistic
from follmer.tables.training import prepare
from follmer.train import bootstrap as driver
from follmer.train import crossfit, replicates
from follmer.train.fit import LOCATION, fit_stages
from follmer.train.policy import CONDITIONER, REPLICATES
from follmer.train.replicates import retrain
from follmer.train.settings import Settings

QUERY = np.linspace(-1.5, 1.5, 40)[:, None]


def line(rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 1))
    return X, 2 * X[:, 0] + rng.normal(size=rows)


def quick(replicates=4, steps=60, **more):
    return DeepBootstrap(FollmerRegressor(max_steps=steps), replicates, **{"random_state": 0} | more)


@pytest.fixture(scope="module")
def boot():
    return quick(39, 300).fit(*line(1000))


@pytest.fixture(scope="module")
def refits():
    """Fits to fresh tables, whose spread is what the bootstrap estimates."""
    return [
        FollmerRegressor(max_steps=300, random_state=seed).fit(*line(1000, seed)) for seed in range(1, 13)
    ]


def test_standard_errors_are_those_of_refits_and_intervals_hold_the_truth(boot, refits):
    found, truth = boot.confidence(QUERY), 2 * QUERY[:, 0]
    errors = np.array([model.predict(QUERY) - truth for model in refits])
    assert 2 / 3 < np.sqrt((found.standard_error**2).mean() / (errors**2).mean()) < 3 / 2
    assert ((found.lower <= truth) & (truth <= found.upper)).mean() >= 0.85
    np.testing.assert_array_equal(found.estimate, boot.predict(QUERY))
    assert not found.monte_carlo_error.any()
    assert (
        np.ptp(boot.predictor_.predict_interval(QUERY, 0.95), axis=1) > 5 * (found.upper - found.lower)
    ).all()


def test_a_quantile_is_estimated_too(boot, refits):
    found, truth = boot.confidence(QUERY, quantile=0.9, method="band"), 2 * QUERY[:, 0] + stats.norm.ppf(0.9)
    errors = np.array([model.predict_quantiles(QUERY, [0.9])[:, 0] - truth for model in refits])
    assert 2 / 3 < np.sqrt((found.standard_error**2).mean() / (errors**2).mean()) < 3 / 2
    assert (found.lower <= truth).all() and (truth <= found.upper).all()


def test_a_band_holds_its_share_of_whole_curves_and_is_wider_than_the_intervals(boot):
    curves = statistic(boot.model_, boot.model_.encoder.encode(QUERY), 0.5)[0][1:, :, 0]
    low, high = boot.confidence_interval(QUERY, 0.8, "band", quantile=0.5).T
    assert ((low <= curves) & (curves <= high)).all(axis=1).mean() >= 0.78
    # Less its allowance for bias, it holds just its share of the curves about their own mean.
    centred, spread = curves - curves.mean(axis=0), curves.std(axis=0)
    factor = (high - low) / 2 / (np.abs(curves.mean(axis=0) - boot.predict(QUERY, quantile=0.5)) + spread)
    np.testing.assert_allclose(factor, factor[0])
    peaks = [
        np.abs(own / np.sqrt((np.delete(centred, at, 0) ** 2).mean(0))).max()
        for at, own in enumerate(centred)
    ]
    assert factor[0] == pytest.approx(np.sort(peaks)[31])
    assert (high - low).mean() > 1.1 * np.ptp(
        boot.confidence_interval(QUERY, 0.8, "symmetric", quantile=0.5), axis=1
    ).mean()


def test_intervals_on_departures_worked_by_hand():
    departures = np.arange(-4.0, 15)[:, None]  # 19 of them, with mean 5
    expected = {"percentile": (3, 13), "reflected": (13, 3), "symmetric": (11, 11), "bias-aware": (13, 13)}
    for method, ends in expected.items():
        np.testing.assert_array_equal(np.ravel(margins(departures, 0.8, method)), ends)


@pytest.mark.parametrize("level, method", [(0.99, "auto"), (0.97, "percentile"), (95, "auto"), (0.9, "bca")])
def test_what_the_replicates_cannot_support_is_refused(boot, level, method):
    with pytest.raises(FollmerError):
        boot.confidence_interval(QUERY, level, method)


def test_replicates_save_load_pickle_and_sample(boot, tmp_path):
    boot.save(tmp_path / "boot.follmer")
    for copy in (load(tmp_path / "boot.follmer"), pickle.loads(pickle.dumps(boot))):
        np.testing.assert_array_equal(copy.confidence_interval(QUERY), boot.confidence_interval(QUERY))
        assert copy.n_replicates_ == 39 and copy.sample(QUERY, 3, 0).shape == (40, 40, 3)
    assert clone(boot).get_params()["estimator__max_steps"] == 300


@pytest.mark.parametrize("steps, warm_start", [(60, False), (600, True)])
def test_a_replicate_of_a_stack_equals_itself_alone(steps, warm_start):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    data, settings = prepare(X, np.sin(3 * X[:, 0]) + 0.01 * rng.normal(size=300)), Settings(max_steps=steps)
    fit = fit_stages(data, settings, 0, for_bootstrap=True)
    stack, alone = (
        retrain(fit, data, settings, 0, numbers, warm_start).model for numbers in ([1, 2, 3], [3])
    )
    assert model_bytes(stack.select(2)) == model_bytes(alone) != model_bytes(stack.select(1))


@pytest.mark.parametrize("random_state", [0, None])
def test_an_interrupted_run_resumes_with_the_same_result(tmp_path, monkeypatch, random_state):
    asked = []

    def stopping(*arguments):
        asked.append(arguments[4])
        if len(asked) == 2:
            raise KeyboardInterrupt
        return retrain(*arguments)

    monkeypatch.setattr(driver, "retrain", stopping)
    monkeypatch.setattr(driver, "_group_size", lambda *_: 2)
    resumable = quick(5, checkpoint=tmp_path / "parts", random_state=random_state)
    with pytest.raises(KeyboardInterrupt):
        resumable.fit(*line(200))
    resumed = resumable.fit(*line(200)).model_
    assert asked == [[1, 2], [3, 4], [3, 4], [5]] and not (tmp_path / "parts").exists()
    assert model_bytes(resumed) == model_bytes(
        quick(5, random_state=resumed.record["seed"]).fit(*line(200)).model_
    )

    asked.clear()
    with pytest.raises(KeyboardInterrupt):
        resumable.fit(*line(200))
    asked[:] = ["another table", "reuses nothing"]
    resumable.fit(*line(200, seed=1))
    assert asked[2:] == [[1, 2], [3, 4], [5]]


def test_a_replicate_whose_training_blows_up_is_flagged():
    data, settings = prepare(*line(200)), Settings(max_steps=60)
    fit = fit_stages(data, settings, 0, for_bootstrap=True)
    stage = fit.stages[LOCATION]
    wild = replace(stage, trained=replace(stage.trained, rounds=[(range(60), 1e3)]))
    assert not retrain(fit, data, settings, 0, [1, 2], False).diverged.any()
    assert retrain(
        replace(fit, stages=fit.stages | {LOCATION: wild}), data, settings, 0, [1, 2], False
    ).diverged.all()


def test_diverged_replicates_are_retried_then_left_out_and_reported(monkeypatch):
    def failing(*arguments):
        numbers = np.array(arguments[4])
        return replace(retrain(*arguments), diverged=(numbers == 2) | (numbers % driver.MAX_REPLICATES == 3))

    monkeypatch.setattr(driver, "retrain", failing)
    with pytest.warns(FollmerWarning, match="1 replicate of 12 diverged"):
        assert quick(12, 20).fit(*line(100)).n_replicates_ == 11
    with pytest.raises(FollmerError, match="diverged"):
        quick(4, 20).fit(*line(100))


def test_rare_categories_get_wider_intervals_and_bounds_hold():
    rng = np.random.default_rng(0)
    codes = np.concatenate([np.zeros(600, int), np.repeat(np.arange(1, 61), 10)])
    X = pd.DataFrame(
        {"shop": [f"s{code}" for code in codes], "size": np.where(codes % 7, rng.normal(size=1200), np.nan)}
    )
    y = pd.DataFrame(
        {"sales": 2 * rng.normal(size=61)[codes] + rng.normal(size=1200), "returns": rng.poisson(0.05, 1200)}
    )
    found = quick(19, 200).fit(X, y).confidence(X.iloc[[0, *range(1000, 1200, 10)]])
    assert np.median(found.standard_error[1:, 0]) > 2.5 * found.standard_error[0, 0]
    assert found.lower.shape == (21, 2) and found.lower[:, 1].min() >= 0


def test_the_papers_procedure_takes_monte_carlo_means_and_reflects():
    boot = quick(9, 800, procedure="paper").fit(*line(2000))
    model, found = boot.model_, boot.confidence(QUERY, 0.8, n_samples=40)
    assert (model.objective, model.conditioner.ensembles, model.solver.name) == ("score", (), "exponential")
    assert model.solver.table[:, 5].all()  # no closing step
    means = statistic(model, model.encoder.encode(QUERY), draws=40)[0][..., 0]
    np.testing.assert_allclose(
        [found.lower, found.upper], [2 * means[0] - means[1:].max(0), 2 * means[0] - means[1:].min(0)]
    )
    # Opposite noise leaves the mean of the draws as it is, and takes away most of its error.
    plain = boot.predictor_.sample(QUERY, 4000, 0).mean(axis=1)
    assert np.abs(found.estimate - plain).mean() < 0.04
    again = [boot.predict(QUERY[::8], n_samples=40, random_state=seed) for seed in range(20)]
    assert 0.5 < np.std(again, axis=0).mean() / found.monte_carlo_error[::8].mean() < 2
    assert np.abs(found.estimate - 2 * QUERY[:, 0]).mean() < 0.2
    median = boot.confidence(QUERY, 0.8, quantile=0.5, n_samples=400)
    assert np.median(median.monte_carlo_error) == pytest.approx(1.25 * 1.1 / 20, rel=0.25)


def test_warm_replicates_move_as_fresh_ones_do_on_the_large_table_paths(monkeypatch):
    """The policy is scaled down, so that 4,000 rows get a relaxed fit, and warm starts counted in passes."""
    monkeypatch.setattr(replicates, "REPLICATES", replace(REPLICATES, warm_steps=1, warm_passes=8))
    monkeypatch.setattr(
        crossfit, "CONDITIONER", replace(CONDITIONER, relaxed_steps=(1, 3000), hidden=(32, 32))
    )
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4000, 2))
    y = np.sin(4 * X[:, 0]) + X[:, 1] ** 2 + 0.3 * rng.normal(size=4000)
    data, settings = prepare(X, y), Settings(max_steps=500, threads=1)
    fit = fit_stages(data, settings, 0, for_bootstrap=True)
    stage = fit.stages[LOCATION]
    assert stage.relaxation

    for own in (fit, replace(fit, stages=fit.stages | {LOCATION: replace(stage, relaxation=())})):
        warm, fresh = (retrain(own, data, settings, 0, [1, 2, 3, 4, 5], each).model for each in (True, False))
        for quantile in (None, 0.9):
            first, second = (statistic(each, data.features[:300], quantile)[0] for each in (warm, fresh))
            first, second = first - first.mean(axis=0), second - second.mean(axis=0)
            assert 0.75 < first.std() / second.std() < 1.3
            # They were given the same responses. The luck of their starting weights alone would not agree.
            assert np.corrcoef(first.ravel(), second.ravel())[0, 1] > 0.6


@pytest.mark.parametrize("seed", range(3))
def test_a_table_with_no_signal_still_shows_its_error(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(100, 3)), rng.normal(size=100)
    found = quick(19, 300, random_state=seed).fit(X, y).confidence(X)
    assert found.standard_error.min() > 0.05  # the mean of 100 rows alone has an error of 0.1
    assert ((found.lower <= 0) & (found.upper >= 0)).mean() > 0.8


def test_calibrating_the_fit_lasts():
    boot, (X, y) = quick(2).fit(*line(200)), line(100, seed=1)
    boot.predictor_.calibrate(X, y + 10)
    assert (boot.predictor_.predict_interval(X)[:, 1] >= y + 10).mean() >= 0.9


def test_a_replicate_with_exploding_tails_is_dropped_and_ordinary_ones_are_not(boot):
    models = {number: boot.model_.select(number) for number in range(1, 40)}
    field = models[7].field
    wild = replace(field, biases=(*field.biases[:-1], field.biases[-1] + 3))
    models[7] = replace(models[7], field=wild)
    kept = driver.without_outliers(boot.model_.fitted(), models, boot.model_.encoder.encode(QUERY))
    assert set(models) - set(kept) == {7}
