import numpy as np
import pandas as pd
import pytest

from follmer import FollmerError, FollmerRegressor
from follmer.tables.training import prepare


def policies(rows=400):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=rows), "years": rng.uniform(0.1, 2, rows)})
    return X, rng.poisson(X["years"] * np.exp(X["age"] / 2)).astype(float)


@pytest.fixture(scope="module")
def model():
    return FollmerRegressor(exposure="years", max_steps=100, random_state=0, threads=1).fit(*policies())


@pytest.mark.parametrize("value", [np.nan, -0.5, np.inf])
def test_a_bad_exposure_is_named_in_training_and_in_a_query(model, value):
    X, y = policies()
    X.loc[6, "years"] = value
    with pytest.raises(FollmerError, match=r"'years' is missing, negative or infinite in row"):
        prepare(X, y, exposure="years")
    for ask in (model.predict, model.sample, model.predict_interval):
        with pytest.raises(FollmerError, match=r"'years' is missing, negative or infinite in row"):
            ask(X[:10])


def test_a_bad_exposure_is_no_matter_in_a_row_that_is_not_used():
    X, y = policies()
    X.loc[6, "years"] = np.nan
    assert len(prepare(X, y, np.arange(400) != 6, exposure="years").targets) == 399


@pytest.mark.parametrize(
    ("columns", "exposure", "message"),
    [
        ({}, "length", "length"),
        ({}, 2, "exposure"),
        ({}, True, "column of X"),
        ({}, np.ones(400), "column of X"),
        ({"years": 0.0}, "years", "0 in every row"),
        ({"years": pd.date_range("2020-01-01", periods=400)}, "years", "holds dates"),
        ({"years": ["short", "long"] * 200}, "years", "years"),
    ],
)
def test_what_cannot_be_an_exposure_is_refused(columns, exposure, message):
    X, y = policies()
    with pytest.raises(FollmerError, match=message):
        prepare(X.assign(**columns), y, exposure=exposure)


def test_a_negative_target_is_refused_and_rows_without_exposure_are_left_out():
    X, y = policies()
    with pytest.raises(FollmerError, match="cannot be negative"):
        prepare(X, y - 1, exposure="years")
    X.loc[:2, "years"], y[:3] = 0, [0, 0, 4]
    data = prepare(X, y, exposure="years")
    assert len(data.targets) == 397 and "1 row with a target above 0 but no exposure" in data.notices[0]


@pytest.mark.filterwarnings("ignore::follmer.FollmerWarning")
def test_no_exposure_means_no_event_and_the_chance_of_none_is_exponential_in_it(model):
    years = np.array([0, 1e-3, 0.5, 1, 6, 40])
    X = pd.DataFrame({"age": -0.5, "years": years})
    assert not model.sample(X[:1], 1000).any() and model.predict(X)[0] == 0
    rates = -model.log_prob(X, 0)[1:] / years[1:]
    np.testing.assert_allclose(rates, rates[0], rtol=1e-4)
