"""Point masses, bounds, grids and tails of fitted laws, against the laws that made the data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import mean_tweedie_deviance

from follmer import FollmerRegressor, FollmerWarning
from follmer.train.support import candidate_supports, without_isolated

DATA = Path(__file__).parents[3] / "shared" / "data"
real = pytest.mark.skipif(not DATA.exists(), reason="needs the public data sets beside the checkout")
pytestmark = pytest.mark.filterwarnings("ignore::follmer.FollmerWarning")


def fit(X, y, steps=300, seed=0, **settings):
    return FollmerRegressor(random_state=seed, max_steps=steps, threads=1, **settings).fit(X, y)


def table(name):
    rows = pd.read_csv(DATA / "tables" / f"{name}.csv.gz")
    rows = rows.iloc[np.random.default_rng(0).permutation(len(rows))]
    return rows.iloc[:, :-1], rows.iloc[:, -1]


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def test_a_rare_claim_keeps_its_chance_and_its_size(rng):
    X = rng.normal(size=(5000, 3))
    y = (rng.random(5000) < 0.005) * rng.lognormal(7, 1, 5000)
    draws = fit(X, y).sample(rng.normal(size=(2000, 3)), 1000, 0)
    assert (draws > 0).mean() == pytest.approx((y > 0).mean(), rel=0.1)
    assert np.median(draws[draws > 0]) == pytest.approx(np.median(y[y > 0]), rel=0.3)


def test_a_rare_claim_keeps_its_chance_beside_a_target_that_it_depends_on(rng):
    X, noise = rng.normal(size=(6000, 2)), rng.normal(size=6000)
    claims = (noise + rng.normal(size=6000) > 4.2) * rng.lognormal(7, 1, 6000)
    draws = fit(X, np.column_stack([claims, X[:, 0] + noise])).sample(X[:1000], 500, 0)
    assert (draws[..., 0] > 0).mean() == pytest.approx((claims > 0).mean(), rel=0.25)


def test_cost_is_in_proportion_to_exposure(rng):
    X = pd.DataFrame({"x": rng.normal(size=50_000), "years": rng.uniform(0.05, 1, 50_000)})
    chance = 0.02 * X["years"] * np.exp(0.8 * X["x"])
    y = (rng.random(50_000) < chance) * rng.lognormal(7, 1.2, 50_000)
    model, safest = fit(X, y, 600, exposure="years"), chance < chance.quantile(0.2)
    assert model.predict(X[safest]).mean() == pytest.approx(chance[safest].mean() * np.exp(7.72), rel=0.25)
    years = np.array([0, 0.001, 0.1, 1, 30])
    query = pd.DataFrame({"x": 0.0, "years": years})
    means = model.predict(query)
    np.testing.assert_allclose(means, years * means[3], rtol=0.01)
    assert not model.sample(query[:1], 10_000, 0).any()


def test_counts_follow_their_exposure_far_past_the_training_range(rng):
    X = pd.DataFrame({"x": rng.normal(size=3000), "hours": rng.uniform(1, 4, 3000)})
    model = fit(X, rng.poisson(X["hours"] * np.exp(X["x"] / 2)), exposure="hours")
    hours = np.array([0.01, 2, 40])
    np.testing.assert_allclose(model.predict(pd.DataFrame({"x": 0.0, "hours": hours})), hours, rtol=0.25)


@real
def test_the_tail_of_a_book_is_steady_across_seeds():
    X, y = table("motorcycle_claims")
    with pytest.warns(FollmerWarning, match="Left out 4 rows with a target above 0 but no exposure"):
        models = [fit(X, y, seed=seed, exposure="duration") for seed in (0, 1)]
    totals = [model.totals(X, 4000, random_state=0) for model in models]
    margins = [total.quantile(0.995)[0] - total.draws.mean() for total in totals]
    assert margins[0] == pytest.approx(margins[1], rel=0.15)


@real
def test_motorcycle_claims_have_their_share_and_a_low_deviance():
    (X, y), deviances = table("motorcycle_claims"), []
    for quarter in range(2):  # one holds only 170 claims, and its deviance varies by 10 or so
        held = np.arange(len(y)) * 4 // len(y) == quarter
        model = fit(X[~held], y[~held])
        assert model.exceedance(X[~held], 0).mean() == pytest.approx((y[~held] > 0).mean(), rel=0.05)
        assert model.sample(X[held], 500, 0).max() < 10 * y.max()
        deviances.append(mean_tweedie_deviance(y[held], model.predict(X[held]), power=1.5))
    assert np.mean(deviances) < 100


@real
@pytest.mark.parametrize("name", ["rand_medexp", "rain_innsbruck", "nmes_visits"])
def test_real_zeros_and_totals_are_kept(name):
    X, y = table(name)
    model = fit(X, y)
    assert (model.sample(X, 50, 0) == 0).mean() == pytest.approx((y == 0).mean(), abs=0.01)
    error = (y - model.predict(X)).std() * len(y) ** 0.5
    assert model.predict(X).sum() == pytest.approx(y.sum(), abs=max(0.03 * y.sum(), error))


@pytest.mark.parametrize("sigma", [2, 3])
def test_a_positive_target_never_gives_zero(rng, sigma):
    X = rng.normal(size=(3000, 1))
    model = fit(X, np.exp(X[:, 0] / 2) * rng.lognormal(0, sigma, 3000))
    assert model.sample(X, 300, 0, dtype="float32").min() > 0
    truth = np.exp(X / 2 + sigma * stats.norm.ppf(0.05))
    assert np.median(model.predict_quantiles(X, [0.05]) / truth) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("top, bounds", [(1, "auto"), (1, (0, 1)), (100, "auto")])
def test_a_share_stays_strictly_inside(rng, top, bounds):
    X = rng.random((2000, 1))
    y = top * rng.beta(0.5 + 2 * X[:, 0], 0.7)
    draws = fit(X, y, bounds=bounds).sample(X, 300, 0)
    assert 0 < draws.min() < draws.max() < top
    assert (draws > 0.99 * top).mean() == pytest.approx((y > 0.99 * top).mean(), rel=0.25)


def test_a_cap_is_a_point_mass_with_nothing_above(rng):
    X = rng.normal(size=(5000, 2))
    y = np.minimum(rng.lognormal(8 + 0.3 * X[:, 0], 1), 25_000)
    draws = fit(X, y).sample(X, 100, 0)
    assert draws.max() == 25_000
    assert (draws == 25_000).mean() == pytest.approx((y == 25_000).mean(), rel=0.1)


def test_half_stars_are_learnt_as_whole_stars_would_be(rng):
    X = rng.normal(size=(3000, 2))
    doubled = np.clip(np.round(2 * (3.4 + 0.5 * X[:, 0] + 0.7 * rng.normal(size=3000))), 1, 10)
    draws = fit(X, doubled / 2).sample(X, 100, 0)
    assert np.isin(draws, np.arange(11) / 2).all()
    assert (draws == 3.5).mean() == pytest.approx((doubled == 7).mean(), abs=0.02)


GRIDS = {
    "prices": lambda latent: np.round(np.floor(np.exp(3 + latent / 2)) + 0.99, 2),
    "thousandths": lambda latent: np.round(0.02 + latent / 200, 3),
    "tens": lambda latent: 10 * np.round(latent * 4).clip(0, 10),
    "inches": lambda latent: np.round(latent * 5) / 2.54,
    "list": lambda latent: np.array([1, 2, 5, 10, 100])[(latent + 2).clip(0, 4).astype(int)],
}


@pytest.mark.parametrize("grid", GRIDS)
def test_draws_lie_on_the_grid_of_the_data(rng, grid):
    X = rng.normal(size=(1000, 1))
    draws = fit(X, GRIDS[grid](X[:, 0] + rng.normal(size=1000)), 100).sample(X, 50, 0)
    allowed = np.unique(GRIDS[grid](np.linspace(-25, 15, 2_000_000)))
    assert np.abs(np.unique(draws)[:, None] - allowed).min(axis=1).max() < 1e-12


def test_groups_orders_of_magnitude_apart_keep_their_relative_accuracy(rng):
    group = rng.integers(4, size=2000)
    model = fit(np.eye(4)[group], 100.0**group * (1 + 0.1 * rng.normal(size=2000)), 1000)
    sizes = 100.0 ** np.arange(4)
    np.testing.assert_allclose(model.predict(np.eye(4)) / sizes, 1, atol=0.02)
    np.testing.assert_allclose(
        model.predict_interval(np.eye(4)) / sizes[:, None], [[0.84, 1.16]] * 4, atol=0.03
    )


@pytest.mark.parametrize("seed", range(2))
def test_five_rows_near_a_billion_leave_the_others_alone(rng, seed):
    x = np.concatenate([1e9 * (1 + rng.random(5)), rng.normal(size=995)])
    y = x + rng.normal(size=1000)
    with pytest.warns(FollmerWarning, match="Left out 5 rows whose target"):
        model = fit(x[:, None], y, seed=seed)
    means = model.predict(x[5:, None])
    np.testing.assert_allclose(means, fit(x[5:, None], y[5:], seed=seed).predict(x[5:, None]), atol=0.1)
    # Further out lie a row or two, where a clean fit errs as much.
    assert np.abs(means - x[5:])[np.abs(x[5:]) < 2.6].max() < 0.5


@pytest.mark.parametrize("rows", [50, 100])
def test_a_small_table_gives_no_wild_draw_and_no_thin_interval(rng, rows):
    x, query = rng.normal(size=rows), rng.normal(size=(500, 1))
    model = fit(x[:, None], 10 + 2 * x + rng.normal(size=rows), None)
    assert np.abs(model.sample(query, 1000, 0) - 10 - 2 * query).max() < 10
    assert np.diff(model.predict_interval(query)).min() > 3.29 / 2


def random_law(rng):
    """A sampler at given features: some noise, then perhaps a link, a grid, a cap and a mass."""
    noise = [stats.norm(), stats.t(5), stats.uniform(-2, 4), stats.gumbel_r()][rng.integers(4)]
    link = [lambda v: 30 * v - 7, lambda v: 50 * np.exp(v / 2), lambda v: 1 / (1 + np.exp(-v))][
        rng.integers(3)
    ]
    step, capped, share = rng.choice([0, 0.02, 0.1]), rng.random() < 0.4, rng.choice([0, 0.02, 0.5])
    step, mass = step * (link(1.0) - link(0.0)), link(rng.choice([-50.0, 0.3]))

    def draw(x):
        y = link(np.minimum(x + noise.rvs(len(x), random_state=rng), 2.5 if capped else np.inf))
        y = np.round(y / step) * step if step else y
        return np.where(rng.random(len(x)) < share * np.exp(x / 3), np.round(mass, 3), y)

    return draw


@pytest.mark.parametrize("seed", range(6))
def test_a_random_law_is_recovered_with_its_masses_and_tails(seed):
    rng = np.random.default_rng(seed)
    draw, x = random_law(rng), rng.uniform(-1, 1, 4000)
    y, fresh = draw(x), np.repeat(x[:1000], 200)
    truth, draws = draw(fresh), fit(x[:, None], y, 500).sample(x[:1000, None], 200, 0).ravel()
    values, counts = np.unique(truth, return_counts=True)
    for mass in values[counts > 0.015 * len(truth)]:
        assert np.isclose(draws, mass, 1e-9, 1e-9).mean() == pytest.approx((y == mass).mean(), abs=0.015)
    for side in (fresh < 0, fresh >= 0):
        assert stats.ks_2samp(draws[side].round(9), truth[side].round(9)).statistic < 0.045
    for sign in (-1, 1):  # about four training rows lie beyond the level
        level = np.quantile(sign * truth, 0.999, method="higher")
        assert (sign * draws > level + 1e-9).mean() < 0.004
        assert (sign * draws >= level - 1e-9).mean() > 0.0002


@pytest.mark.parametrize("slope", [5, -2])
def test_a_soft_edge_near_one_is_no_bound(slope):
    for seed in range(50):
        rng = np.random.default_rng(seed)
        y = slope * rng.uniform(0, 10, 300) + rng.normal(size=300)
        support = candidate_supports(y, None, discrete=True, exposed=False)[0]
        assert {support.floor, support.ceiling} <= {-np.inf, 0, np.inf}


def test_shortfall_matches_the_mean_of_the_largest_draws(rng):
    X = rng.normal(size=(1000, 1))
    amounts = (rng.random(1000) < 0.3) * rng.lognormal(X[:, 0] / 2, 0.7)
    for y in (amounts, np.ceil(amounts), GRIDS["list"](amounts - 2)):
        model = fit(X, y, 100)
        draws = np.sort(model.sample(X[:3], 1_000_000, 0))
        for level in (0.5, 0.99):
            expected = draws[:, int(level * 1_000_000) :].mean(axis=1)
            np.testing.assert_allclose(model.expected_shortfall(X[:3], level), expected, rtol=0.03)


def test_a_few_claims_are_no_slips_beside_one_of_a_cent():
    assert without_isolated(np.concatenate([np.zeros(3000), [0.01, 900, 1500, 2200, 4000]])).all()
