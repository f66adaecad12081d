"""Averages and effects, against least squares and against the laws that made the data."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from follmer import DeepBootstrap, FollmerError, FollmerRegressor, FollmerWarning, load
from follmer.engine.container import packed, unpacked
from follmer.engine.options import Options
from follmer.statistics import effects
from follmer.tables.training import prepare
from follmer.train.clusters import learn_random_effects
from follmer.train.fit import fit_stages
from follmer.train.settings import Settings


def quick(replicates, steps, **more):
    return DeepBootstrap(FollmerRegressor(max_steps=steps, threads=1, **more), replicates, random_state=0)


@pytest.fixture(scope="module")
def trial():
    """The old are likelier to be treated. Training is so short that the network learns part of the effect."""
    rng = np.random.default_rng(0)
    age, region = rng.normal(50, 10, 1500), rng.choice(["east", "west", "north"], 1500)
    treated = rng.random(1500) < stats.norm.cdf((age - 50) / 20)
    X = pd.DataFrame({"treated": treated, "age": age, "region": region})
    y = treated + 0.2 * (age - 50) + (region == "west") + rng.normal(size=1500)
    return quick(29, 12).fit(X, y), X, y


def test_an_effect_and_its_error_are_those_of_least_squares_though_the_fit_is_biased(trial):
    boot, X, y = trial
    design = np.column_stack([X.treated, X.age, pd.get_dummies(X.region)]).astype(float)
    expected, error = np.linalg.lstsq(design, y)[0][0], np.linalg.inv(design.T @ design)[0, 0] ** 0.5
    treated, control = X.assign(treated=True), X.assign(treated=False)
    assert abs((boot.predict(treated) - boot.predict(control)).mean() - expected) > 3 * error
    found = boot.effect(treated, control)
    assert found.estimate == pytest.approx(expected, abs=0.4 * error)
    # What the fit has not learnt counts as noise.
    assert found.standard_error == pytest.approx(error * (y - boot.predict(X)).std(), rel=0.35)
    half = stats.t.ppf(0.975, 29) * found.standard_error
    assert (found.lower, found.upper) == pytest.approx((found.estimate - half, found.estimate + half))


def test_the_training_rows_average_is_their_mean_and_weights_count_as_copies(trial):
    boot, X, y = trial
    found = boot.average(X)
    assert found.estimate == pytest.approx(y.mean(), abs=1e-4) and isinstance(found.estimate, float)
    assert found.standard_error == pytest.approx((y - boot.predict(X)).std() / 1500**0.5, rel=0.35)
    counts = np.arange(100) % 4
    weighted, copied = boot.average(X[:100], counts), boot.average(X.iloc[np.repeat(range(100), counts)])
    assert vars(weighted) == pytest.approx(vars(copied))
    assert vars(boot.average(X[:100].assign(n=counts), "n")) == pytest.approx(vars(copied))


def test_many_rows_give_the_same_estimate_from_a_sample_of_the_replicates_rows(trial, monkeypatch):
    boot, X, _ = trial
    weights = X.age**4
    whole = boot.average(X, weights)
    monkeypatch.setattr(effects, "_REPLICATE_ROWS", 300)
    sampled = boot.average(X, weights)
    assert sampled.estimate == pytest.approx(whole.estimate)
    assert sampled.standard_error == pytest.approx(whole.standard_error, rel=0.1)
    assert sampled.standard_error != whole.standard_error


def test_partial_dependence_is_the_average_at_each_value(trial):
    boot, X = trial[0], trial[1][:200]
    curve = boot.partial_dependence(X, "age")
    np.testing.assert_allclose(curve.values[[0, -1]], X.age.quantile([0.05, 0.95]))
    truth = X.treated.mean() + 0.2 * (curve.values - 50) + (X.region == "west").mean()
    assert (np.abs(curve.estimate - truth) < 3.5 * curve.standard_error).all()
    assert curve.upper[3] == pytest.approx(boot.average(X.assign(age=curve.values[3])).upper)
    levels = boot.partial_dependence(X, 2)
    assert (levels.column, list(levels.values)) == ("region", ["east", "north", "west"])
    assert levels.estimate[2] == pytest.approx(boot.average(X.assign(region="west")).estimate)
    absent = boot.partial_dependence(X.drop(columns="region"), "Region", ["WEST"])
    assert absent.estimate == pytest.approx(levels.estimate[2:])


@pytest.mark.parametrize(
    "ask, cause",
    [
        (lambda boot, X: boot.average(X[:0]), "no rows"),
        (lambda boot, X: boot.average(X, [1, 2]), "rows"),
        (lambda boot, X: boot.average(X, -X.age), "negative"),
        (lambda boot, X: boot.effect(X, X, level=95), "0.95"),
        (lambda boot, X: boot.partial_dependence(X, "aeg"), "'age'"),
        (lambda boot, X: boot.partial_dependence(X, 3), "not among"),
        (lambda boot, X: boot.partial_dependence(X, "age", []), "one or more"),
        (lambda boot, X: boot.partial_dependence(X, "age", 40), "one or more"),
        (lambda boot, X: boot.partial_dependence(X, "age", [np.nan]), "missing"),
        (lambda boot, X: boot.partial_dependence(X, "region", ["wset"]), "no level 'wset'"),
    ],
)
def test_mistakes_are_refused(trial, ask, cause):
    with pytest.raises(FollmerError, match=cause):
        ask(trial[0], trial[1][:20])


def test_a_file_keeps_the_debiasing_and_is_checked(trial, tmp_path):
    boot, X, _ = trial
    boot.save(path := tmp_path / "boot")
    assert vars(load(path).average(X[:50])) == vars(boot.average(X[:50]))
    with unpacked(path) as (description, arrays):
        arrays = {name: np.array(part) for name, part in arrays.items() if name != "sha256"}
    path.write_bytes(packed(description, arrays | {"debiasing.columns": arrays["debiasing.columns"] + 9}))
    with pytest.raises(FollmerError, match="debiasing"):
        load(path)
    path.write_bytes(packed(description, {k: part for k, part in arrays.items() if "debiasing" not in k}))
    with pytest.warns(FollmerWarning, match="cannot debias"):
        assert load(path).average(X).estimate == pytest.approx(boot.predict(X).mean())


def test_a_band_holds_where_replicates_cannot_see_the_fits_bias():
    rng = np.random.default_rng(1)
    X, query = rng.random((6000, 1)), np.linspace(0.02, 0.98, 97)[:, None]

    def truth(x):
        return np.interp(x[:, 0], [4 / 9, 5 / 9, 6 / 9], [0, 1, 0])

    boot = quick(19, 12).fit(X, truth(X) + rng.normal(size=6000))
    low, high = boot.confidence_interval(query, method="band").T
    assert np.abs(boot.predict(query) - truth(query)).max() > 0.6
    assert ((low <= truth(query)) & (truth(query) <= high)).all()
    assert np.median(high - low) < 0.7


def test_treatment_by_cluster_has_the_error_of_the_clusters_means():
    rng = np.random.default_rng(0)
    clinic = np.repeat(np.arange(40), 25)
    X = pd.DataFrame({"treated": clinic % 2, "x": rng.normal(size=1000)})
    noise = 0.7 * rng.normal(size=40)[clinic] + rng.normal(size=1000)
    boot = quick(39, 40).fit(X, X.x + noise, groups=clinic)
    found, means = boot.effect(X.assign(treated=1), X.assign(treated=0)), noise.reshape(40, 25).mean(axis=1)
    test = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    assert found.upper - found.lower == pytest.approx(test.high - test.low, rel=0.3)
    assert found.estimate == pytest.approx((test.high + test.low) / 2, abs=0.04)
    assert boot.confidence(X[:50]).standard_error.min() > 0.7 * means.std() / 40**0.5


@pytest.mark.parametrize("law", ["slopes", "yes or no", "lognormal"])
def test_random_effects_are_those_of_the_latent_normal(law):
    rng = np.random.default_rng(2)
    group, x = np.repeat(np.arange(600), 10), np.tile([-1.0, 1.0], 3000)
    shares = np.array([0.2, 0.3] if law == "slopes" else [0.4, 0])
    intercept, slope = (rng.normal(size=(600, 2)) * shares**0.5)[group].T
    z = intercept + slope * x + (1 - shares.sum()) ** 0.5 * rng.normal(size=6000)
    y = {"slopes": z, "yes or no": z > 0.8, "lognormal": np.exp(0.8 * z)}[law]
    data = prepare(np.column_stack([x, rng.normal(size=6000)]), y, groups=group)
    fit = fit_stages(data, Settings(max_steps=60, threads=1), 0, for_bootstrap=True)
    learnt = learn_random_effects(fit, data, data.groups, Options(threads=1))
    noise = np.concatenate([learnt.noise(0, number).reshape(600, 10) for number in range(8)])
    correlations = np.corrcoef(noise.T)
    assert noise.std() == pytest.approx(1, abs=0.02)
    assert correlations[0, 2::2].mean() == pytest.approx(shares.sum(), abs=0.08)
    assert correlations[0, 1::2].mean() == pytest.approx(shares[0] - shares[1], abs=0.08)


def test_claims_with_an_exposure_have_the_error_of_their_total():
    """A point mass at zero, a log link for the rest, and a rate in proportion to the exposure."""
    rng = np.random.default_rng(3)
    X = pd.DataFrame({"young": rng.random(3000) < 0.5, "years": rng.uniform(0.1, 2, 3000)})
    rate = X.years * np.where(X.young, 0.4, 0.2)
    y = rng.gamma(2 * rng.poisson(rate), 500)
    boot = quick(19, 60, exposure="years").fit(X, y)
    found = boot.average(X)
    assert found.estimate == pytest.approx(y.mean(), rel=1e-3)
    assert found.standard_error == pytest.approx(np.sqrt(rate.sum() * 6) * 500 / 3000, rel=0.4)
    year = X[:1].assign(years=1.0)
    young = boot.effect(year.assign(young=True), year.assign(young=False))
    assert 0 < young.lower < 200 < young.upper
    curve = boot.partial_dependence(X[:200], "years", [0.25, 1.0])
    assert curve.estimate[1] / curve.estimate[0] == pytest.approx(4, rel=0.3)
    draws = boot.sample(X[:500], 4, 0)
    assert draws.min() == 0 and np.ptp((draws == 0).mean(axis=(1, 2))) < 0.08
    assert (draws == 0).mean() == pytest.approx((y == 0).mean(), abs=0.03)


def test_several_targets_with_groups_on_an_array():
    rng = np.random.default_rng(4)
    X, group = rng.normal(size=(600, 2)), np.arange(600) // 20
    Y = X + rng.normal(size=(600, 2)) + [1, 0] * rng.normal(size=(30, 1))[group]
    boot = quick(9, 30).fit(X, Y, groups=group)
    found = boot.average(X[:60])
    assert found.standard_error[0] > 2 * found.standard_error[1]
    curve = boot.partial_dependence(X[:20], 1, [-1, 1])
    np.testing.assert_allclose(curve.estimate[1] - curve.estimate[0], [0, 2], atol=0.5)
