"""Default fits on awkward data, against the laws that made the data."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from follmer import FollmerError, FollmerRegressor, FollmerWarning

LEVELS = [0.1, 0.5, 0.9]


def fit(X, y, steps=600, sample_weight=None, groups=None, **settings):
    return FollmerRegressor(random_state=0, max_steps=steps, **settings).fit(X, y, sample_weight, groups)


def linear(rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X, 2 * X[:, 0] - X[:, 1] + 0.5 * rng.normal(size=rows)


def crps(model, X, y):
    draws = model.sample(X, 200, random_state=1)
    return np.abs(draws - y[:, None]).mean() - np.abs(draws[:, 1:] - draws[:, :-1]).mean() / 2


@pytest.fixture(scope="module")
def clean():
    return fit(*linear(1500))


def test_quantiles_of_a_gaussian_law_match_the_truth(clean):
    X, _ = linear(300, seed=1)
    truth = stats.norm.ppf(LEVELS, (2 * X[:, 0] - X[:, 1])[:, None], 0.5)
    assert np.abs(clean.predict_quantiles(X, LEVELS) - truth).mean() < 0.07


@pytest.mark.parametrize("factor, shift, clock", [(1e6, 0, 0), (1e-6, 0, 0), (1, 1e9, 0), (1, 0, 1.7e9)])
def test_units_do_not_matter(clean, factor, shift, clock):
    (X, y), (query, _) = linear(1500), linear(300, seed=1)
    stretch, move = [86400 if clock else 1, 1, 1], [clock, 0, 0]
    found = fit(X * stretch + move, y * factor + shift).predict_quantiles(query * stretch + move, LEVELS)
    assert np.abs((found - shift) / factor - clean.predict_quantiles(query, LEVELS)).mean() < 0.03


@pytest.mark.parametrize("spoilt", ["feature", "target"])
def test_five_wild_rows_do_not_spoil_the_rest(clean, spoilt):
    X, y = linear(1500)
    (X[:, 0] if spoilt == "feature" else y)[:5] = 1e9
    assert crps(fit(X, y), *linear(1000, seed=1)) < 1.1 * crps(clean, *linear(1000, seed=1))


def test_a_constant_feature_is_ignored_and_a_constant_target_is_returned():
    X, y = linear(200)
    X[:, 2] = 7
    model, moved = fit(X, y, 100), X + np.array([0, 0, 1e6])
    np.testing.assert_array_equal(model.predict(moved), model.predict(X))
    constant = fit(X, np.full(200, 5000.0), 100)
    assert (constant.sample(X, 20) == 5000).all() and (constant.predict(X) == 5000).all()


@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_bounds_whole_numbers_and_zeros_hold_jointly_on_every_back_end(kinds_of_response, backend):
    model, X = kinds_of_response
    positive, share, counts, claims = np.moveaxis(model.sample(X[:8], 128, 0, backend=backend), -1, 0)
    assert positive.min() >= 0 and 0 <= share.min() <= share.max() <= 1
    assert (counts == counts.round()).all() and counts.min() >= 0
    assert claims.min() == 0 and 0.55 < (claims == 0).mean() < 0.85


@pytest.fixture(scope="module")
def kinds_of_response():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    y = pd.DataFrame(
        {
            "positive": rng.exponential(size=1000),
            "share": rng.beta(0.5, 0.5, 1000),
            "count": rng.poisson(np.exp(X[:, 0] / 2)),
            "claims": (rng.random(1000) < 0.3) * rng.lognormal(size=1000),
        }
    )
    return fit(X, y, 800, bounds={"share": (0, 1)}), X


def test_bounds_can_be_lifted_and_must_hold_the_data():
    X, y = np.zeros((500, 1)), np.random.default_rng(0).exponential(size=500)
    assert fit(X, y, 100, bounds=None).sample(X, 50, 0).min() < 0
    with pytest.raises(FollmerError, match="outside its bounds"):
        fit(X, y, bounds=(0, 1))
    with pytest.raises(FollmerError, match="not a target"):
        fit(X, y, bounds={"z": (0, None)})


def test_seventy_percent_zeros_stay_exact_zeros():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 2))
    model = fit(X, (rng.random(5000) < 0.3) * rng.lognormal(X[:, 0] / 2), 2000)
    assert 0.67 <= (model.sample(X, 100, 0) == 0).mean() <= 0.73
    assert (model.predict_quantiles(X[:500], [0.5]) == 0).all()


def test_counts_have_the_probabilities_of_their_law():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, size=(19_000, 1))
    model = fit(X, rng.poisson(np.exp(X[:, 0])), 2000)
    draws = model.sample(np.array([[-0.5], [0.5]]), 20_000, 0)
    for row, rate in zip(draws, np.exp([-0.5, 0.5]), strict=True):
        shares = np.bincount(row.astype(int), minlength=6)[:6] / len(row)
        np.testing.assert_allclose(shares, stats.poisson.pmf(range(6), rate), atol=0.04)


NOISES = {
    "bimodal": lambda rng, rows: rng.choice([-1, 1], rows) + 0.2 * rng.normal(size=rows),
    "skewed": lambda rng, rows: rng.lognormal(size=rows),
    "heavy-tailed": lambda rng, rows: rng.standard_t(2, rows),
    "heteroscedastic": lambda rng, rows: rng.normal(size=rows),
}


def noisy(law, rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((rows, 2))
    return X, np.sin(4 * X[:, 1]) + (0.3 + 2 * X[:, 0]) * NOISES[law](rng, rows)


@pytest.mark.parametrize("law", NOISES)
def test_intervals_cover_in_each_third_of_the_noise_level(law):
    X, y = noisy(law, 15_000, seed=1)
    low, high = fit(*noisy(law, 10_000, seed=0), None).predict_interval(X, 0.9).T
    for third in range(3):
        assert 0.87 <= ((low <= y) & (y <= high))[(3 * X[:, 0]).astype(int) == third].mean() <= 0.93


@pytest.mark.parametrize("law", NOISES)
def test_two_hundred_rows_give_sensible_intervals(law):
    X, y = noisy(law, 3000, seed=1)
    low, high = fit(*noisy(law, 200, seed=0), None).predict_interval(X, 0.9).T
    assert 0.82 <= ((low <= y) & (y <= high)).mean() <= 0.96


@pytest.mark.parametrize("rows", [200, 10_000])
def test_both_modes_appear(rows):
    rng = np.random.default_rng(0)
    X = rng.random((rows, 2))
    model = fit(X, X[:, 0] + 2 * NOISES["bimodal"](rng, rows), None if rows < 1000 else 3000)
    offsets = model.sample(X[:200], 200, 0) - X[:200, :1]
    assert min((np.abs(offsets - mode) < 1).mean() for mode in (-2, 2)) > 0.35
    assert (np.abs(offsets) < 0.7).mean() < 0.1  # a Gaussian of this spread would put 27% there


def test_several_targets_keep_their_dependence():
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-1, 1, size=(4000, 1)), rng.normal(size=(4000, 2))
    rho = 0.8 * X[:, 0]
    y = np.column_stack([noise[:, 0], rho * noise[:, 0] + np.sqrt(1 - rho**2) * noise[:, 1]])
    draws = fit(X, y, 2000).sample(np.array([[-0.75], [0.75]]), 5000, 0)
    np.testing.assert_allclose([np.corrcoef(row.T)[0, 1] for row in draws], [-0.6, 0.6], atol=0.08)


@pytest.mark.parametrize("objective", ["angle", "velocity", "score"])
@pytest.mark.parametrize("solver", [None, "euler", "exponential"])
def test_the_plain_field_learns_under_every_objective(plain_fields, objective, solver):
    draws = plain_fields(objective).sample(np.array([[-1.0], [1.0]]), 20_000, 0, solver=solver)
    np.testing.assert_allclose(draws.mean(axis=1), [-1, 1], atol=0.08)
    np.testing.assert_allclose(draws.std(axis=1), 0.5, atol=0.06)


@pytest.fixture(scope="module")
def plain_fields():
    rng, fitted = np.random.default_rng(0), {}
    X = rng.normal(size=(5000, 1))
    y = X[:, 0] + 0.5 * rng.normal(size=5000)

    def field(objective):
        if objective not in fitted:
            fitted[objective] = fit(X, y, 3000, objective=objective, location_scale=False)
        return fitted[objective]

    return field


def test_the_default_solver_is_within_one_percent_of_a_fine_solve():
    model, (X, _) = fit(*noisy("bimodal", 3000, seed=0), 2000), noisy("bimodal", 300, seed=1)
    fine = model.sample(X, 200, 0, solver="midpoint", steps=200, precision="float32")
    assert (np.abs(model.sample(X, 200, 0) - fine).mean(axis=1) / fine.std(axis=1)).mean() < 0.01


def test_weights_tilt_the_law():
    rng = np.random.default_rng(0)
    side = rng.random(3000) < 0.5
    X, y = rng.normal(size=(3000, 1)), 3.0 * side + rng.normal(size=3000)
    assert fit(X, y, 1500, sample_weight=1 + 3 * side).predict(X).mean() == pytest.approx(2.4, abs=0.12)


def test_groups_keep_near_copies_from_leaking_between_folds():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), 10)
    X, y = rng.normal(size=(150, 4))[groups], rng.normal(size=150)[groups] + 0.01 * rng.normal(size=1500)
    fresh = rng.normal(size=(2000, 4)), rng.normal(size=2000)
    low, high = fit(X, y, groups=groups).predict_interval(fresh[0], 0.9).T
    assert 0.82 < ((low <= fresh[1]) & (fresh[1] <= high)).mean() < 0.96


def test_missing_values_categories_and_rows_without_a_target():
    rng = np.random.default_rng(0)
    effects, codes = rng.normal(size=100), rng.integers(100, size=4000)
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes], "size": rng.normal(size=4000)})
    X.loc[:799, "size"] = np.nan
    mean = effects[codes] + X["size"].fillna(2).to_numpy()
    y = mean + 0.3 * rng.normal(size=4000)
    y[-7:] = np.nan
    with pytest.warns(FollmerWarning, match="7 rows with no target"):
        model = fit(X, y, 1000)
    assert np.sqrt(((model.predict(X) - mean) ** 2).mean()) < 0.25


@pytest.mark.parametrize("location_scale", [True, False])
def test_a_huge_learning_rate_is_a_plain_error(location_scale):
    with pytest.raises(FollmerError, match="diverged"):
        fit(*linear(300), learning_rate=1e3, location_scale=location_scale)


def test_a_fit_does_not_depend_on_the_threads():
    X, y = linear(300)
    one, two = (fit(X, y, 100, threads=threads).sample(X, 5, 0) for threads in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_torch_and_the_fused_kernel_fit_the_same_model():
    X, y = linear(300)
    fused, plain = (
        fit(X, y, 20, backend=backend).predict_quantiles(X, LEVELS) for backend in ("cpu", "torch")
    )
    np.testing.assert_allclose(plain, fused, atol=0.01)


@pytest.mark.parametrize("values", [(0, 1), (-1, 1), (0, 100), (0.5, 1.5)])
def test_a_rare_event_keeps_its_two_values_and_its_rate(values):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    event = X[:, 0] + 0.5 * rng.logistic(size=3000) > 2.6
    model = fit(X, np.where(event, values[1], values[0]), 1000)
    draws = model.sample(X, 50, 0)
    assert set(np.unique(draws)) == set(values)
    assert (draws == values[1]).mean() == pytest.approx(event.mean(), abs=0.007)
    assert model.predict(X).mean() == pytest.approx(draws.mean(), abs=0.002 * np.ptp(values))


def test_weights_count_towards_a_point_mass():
    rng = np.random.default_rng(0)
    zero = np.arange(1200) < 30
    X, y, weights = np.zeros((1200, 1)), rng.gamma(2, size=1200) * ~zero, np.where(zero, 30.0, 1)
    share = (fit(X, y, 1500, sample_weight=weights).sample(X[:1], 20_000, 0) == 0).mean()
    assert share == pytest.approx(np.average(zero, weights=weights), abs=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_tiny_tables_two_groups_and_vanishing_weights_fit(seed):
    X, y = linear(200, seed)
    groups = np.arange(200) % 2
    apart = np.column_stack([groups, X])
    for model, rows in (
        (fit(X[: seed + 1], y[: seed + 1], 100), X),
        (fit(apart, groups + 0.05 * y, 100, groups=groups), apart),
        (fit(X[:40], y[:40], 100, sample_weight=np.exp(-20.0 * np.arange(40)) + 1e-300), X),
    ):
        assert np.isfinite(model.sample(rows, 5, 0)).all()
