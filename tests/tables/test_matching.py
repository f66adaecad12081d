"""Columns and rows are matched as the caller means them."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from follmer import FollmerRegressor
from follmer.errors import FollmerError
from follmer.tables.by_row import row_column, row_groups, row_numbers
from follmer.tables.state import from_state, to_state
from follmer.tables.training import prepare

RNG = np.random.default_rng(0)
ARRAY = RNG.normal(size=(40, 4)) * [1, 10, 100, 1000]


def fitted(X, **options):
    return from_state(*to_state(prepare(X, np.sin(np.arange(len(X))), **options).encoder))


@pytest.mark.parametrize("trained", [[2, 0, 1], [0, 1, 2], [3, 1], [1, 2, 3]])
def test_integer_labels_are_names(trained):
    X = pd.DataFrame(ARRAY)
    encoder = fitted(X[trained])
    wanted = encoder.encode(ARRAY[:, trained])
    for query in (X[sorted(trained)], X[[3, 2, 1, 0]], X[[1, 0, 3, 2]].rename(columns=str)):
        np.testing.assert_array_equal(encoder.encode(query), wanted)


def test_a_missing_integer_label_is_not_filled_by_position():
    X = pd.DataFrame(ARRAY)
    for trained, asked in (([3, 0, 1], [0, 1, 2]), ([0, 1, 2], [1, 2, 3])):
        with pytest.raises(FollmerError, match="no column"):
            fitted(X[trained]).encode(X[asked])


def test_names_counted_from_one_are_not_an_arrays_made_up_names():
    encoder = fitted(ARRAY)
    named = pd.DataFrame(ARRAY, columns=["x1", "x2", "x3", "x4"])
    np.testing.assert_array_equal(encoder.encode(named), encoder.encode(ARRAY))
    with pytest.raises(FollmerError, match="no column 'x0'"):
        encoder.encode(named.iloc[:, ::-1])


def test_categorical_takes_a_mask_a_label_or_a_position():
    X = pd.DataFrame(ARRAY.round() % 3, columns=["a", "b", "shop", "d"])
    by_name = pd.Series(X.columns == "shop", X.columns)[::-1]
    for given in (
        by_name,
        X.columns == "shop",
        [False, False, True, False],
        X.dtypes.index[2:3],
        "shop",
        2,
        [2],
    ):
        assert [column.name for column in fitted(X, categorical=given).categorical] == ["shop"]
    assert fitted(X.set_axis([2, 0, 1, 7], axis=1), categorical=[2]).categorical[0].name == "2"
    for given, message in (([True, False], "mask of 2"), ([True, "shop"], "mixes booleans")):
        with pytest.raises(FollmerError, match=message):
            fitted(X, categorical=given)


def test_rows_that_pandas_would_pair_otherwise_are_refused():
    X, y = pd.DataFrame(ARRAY), pd.Series(ARRAY[:, 0] ** 2)
    shuffled = y.sample(frac=1, random_state=0)
    for arguments in ((X, shuffled), (X, y, shuffled), (X, y, None, shuffled), ({"a": y, "b": shuffled}, y)):
        with pytest.raises(FollmerError, match="same index labels in different orders"):
            prepare(*arguments)
    np.testing.assert_array_equal(prepare(X, y.set_axis(range(5, 45))).targets[:, 0], y)


def test_a_value_for_each_row_is_a_column_or_given():
    X = pd.DataFrame({"Site": ["b", None, "a", "b"], "paid": ["1.5", "2", None, "4"]})
    for given in ("PAID", X.paid, [1.5, 2, None, 4], X[["paid"]]):
        np.testing.assert_array_equal(row_numbers(X, given, "limit"), [1.5, 2, np.nan, 4])
    assert row_numbers(X, 1, "limit").tolist() == [1] * 4
    assert row_column(X, 1, "exposure").name == "paid"
    assert row_groups(X, "site").tolist() == [0, 1, 2, 0]
    with pytest.raises(FollmerError, match="X has 4, but limit has 2"):
        row_numbers(X, [1, 2], "limit")


ZONED_SOURCES = [
    lambda times: pd.DataFrame({"t": times}),
    lambda times: pd.DataFrame({"t": times}).convert_dtypes(dtype_backend="pyarrow"),
    lambda times: pl.from_pandas(pd.DataFrame({"t": times})),
    lambda times: pa.table({"t": times}),
    lambda times: [[moment] for moment in times.to_pydatetime()],
    lambda times: [[moment.isoformat()] for moment in times],
]


@pytest.mark.parametrize("source", ZONED_SOURCES)
def test_a_time_zone_is_neither_dropped_nor_assumed(source):
    local = pd.date_range("2024-03-01", periods=30, freq="5h")
    zoned = local.tz_localize("Asia/Tokyo")
    encoder = fitted(source(zoned))
    wanted = encoder.encode(np.array([[moment.timestamp()] for moment in zoned]))
    np.testing.assert_array_equal(encoder.encode(source(zoned.tz_convert("UTC"))), wanted)
    with pytest.raises(FollmerError, match="no time zone, but had one in training"):
        encoder.encode(source(local))
    with pytest.raises(FollmerError, match="a time zone, but had none in training"):
        fitted(source(local)).encode(source(zoned))


@pytest.mark.parametrize("frequency", ["M", "Q", "W", "D", "h"])
def test_a_period_is_its_start(frequency):
    periods = pd.period_range("2019-01", periods=50, freq=frequency)
    X = pd.DataFrame({"p": periods})
    assert fitted(X).raw(X)[0][:, 0].tolist() == [period.start_time.timestamp() for period in periods]


@pytest.mark.parametrize(
    "make",
    [
        lambda seconds: (dt.datetime(2000, 1, 1) + dt.timedelta(seconds=seconds)).time(),
        lambda seconds: dt.timedelta(seconds=seconds),
        lambda seconds: pd.Timedelta(seconds=seconds),
        lambda seconds: np.timedelta64(int(seconds * 1000), "ms"),
    ],
)
def test_times_and_durations_are_seconds(make):
    seconds = [0, 59.5, 3600, 86_399]
    X = [[make(value)] for value in seconds] + [[None]]
    np.testing.assert_array_equal(fitted(X).raw(X)[0][:, 0], [*seconds, np.nan])


@pytest.mark.parametrize("empty", [np.nan, None, "", pd.Categorical([None] * 40)])
def test_a_column_that_was_empty_in_training_is_ignored(empty):
    X = pd.DataFrame({"a": ARRAY[:, 0]})
    encoder = fitted(X.assign(notes=empty))
    assert encoder.describe()[1] == ("notes", "left out: empty")
    for query in (X, X.assign(notes="call back"), X.assign(notes=3.0).to_numpy()):
        np.testing.assert_array_equal(encoder.encode(query), fitted(X).encode(X))


@pytest.fixture(scope="module")
def waits():
    """Two durations of about 1,000 and 100,000 seconds, under the names that an array's would get."""
    X = pd.DataFrame({"x": RNG.uniform(size=300)})
    seconds = (1 + X.to_numpy() + 0.02 * RNG.normal(size=(300, 2))) * [1e3, 1e5]
    Y = pd.DataFrame((seconds * 1e9).astype("m8[ns]"), columns=["y0", "y1"])
    return FollmerRegressor(max_steps=150, threads=1, random_state=0).fit(X, Y), X[:40], Y[:40], seconds[:40]


def test_every_method_reads_y_as_fit_does(waits):
    model, X, Y, seconds = waits
    errors = ((model.predict(X) - seconds) ** 2)[5:].sum(axis=0)
    r_squared = np.mean(1 - errors / (35 * seconds[5:].var(axis=0)))
    assert r_squared > 0.9
    hidden = np.arange(40) < 5
    gappy = Y.mask(np.column_stack([hidden, hidden]))
    masks = [np.ma.array(values, mask=gappy.isna()) for values in (Y.to_numpy(), seconds)]
    for y in (gappy, gappy[["y1", "y0"]], gappy.astype(object), gappy.astype("string"), *masks):
        assert model.score(X, y) == pytest.approx(r_squared)
    assert model.score(X, Y, sample_weight=~hidden) == pytest.approx(r_squared)
    scores = model.evaluate(X, Y[["y1", "y0"]], n_samples=20).summary()["targets"]
    assert scores["y0"]["rmse"] < 100
    for method in (model.score, model.evaluate, model.calibrate, model.cdf):
        with pytest.raises(FollmerError, match="different orders"):
            method(X, Y[::-1])


def test_a_duration_is_a_threshold(waits):
    model, X, _, _ = waits
    wanted = model.cdf(X[:3], 3600.0)
    np.testing.assert_allclose(wanted, [[1, 0]] * 3, atol=0.01)
    for hour in (np.timedelta64(1, "h"), pd.Timedelta("1h"), dt.timedelta(hours=1), {"y1": 3600, "y0": 3600}):
        np.testing.assert_array_equal(model.cdf(X[:3], hour), wanted)
    np.testing.assert_allclose(model.cdf(X[:1], [[-np.inf, np.inf]]), [[0, 1]], atol=1e-9)
