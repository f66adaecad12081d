import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from follmer.errors import FollmerError
from follmer.tables.by_row import read_targets, target_frame
from follmer.tables.limits import MAX_CATEGORIES, MAX_COLUMNS
from follmer.tables.training import prepare, select, split_columns


def encoded(values):
    return prepare(np.reshape(values, (-1, 1)), np.zeros(len(values))).features[:, 0]


@pytest.mark.parametrize("rows", [40, 200, 60_000])
def test_five_wild_rows_leave_the_others_alone(rows):
    clean = np.random.default_rng(0).normal(size=rows)
    np.testing.assert_allclose(encoded([*clean, *[1e9] * 5])[:rows], encoded(clean), atol=0.02)
    assert encoded(clean).std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("scale", "offset"), [(1e6, 0), (1e-200, 0), (1, 1e9)])
def test_units_do_not_matter(scale, offset):
    values = np.random.default_rng(0).lognormal(size=300)
    np.testing.assert_allclose(encoded(values * scale + offset), encoded(values), atol=1e-5)


@pytest.mark.parametrize("ones", [1, 500, 50_000])
def test_a_binary_column_keeps_a_useful_step(ones):
    features = encoded(np.arange(100_000) < ones)
    assert 1.9 < features[0] - features[-1] < 4


@pytest.mark.parametrize(
    ("step", "count", "days"),
    [
        ("h", 60, [1]),
        ("h", 500, [1, 7]),
        ("D", 365, [7, 365]),
        ("W", 200, [365]),
        ("MS", 12, [365]),
        ("YS", 9, []),
    ],
)
def test_cycles_need_the_span_and_the_resolution(step, count, days):
    X = {"when": pd.date_range("2021-01-01", periods=count, freq=step)}
    assert [period // 86_400 for period in prepare(X, np.zeros(count)).encoder.numeric[0].periods] == days


def shops(rows, count, effect):
    rng = np.random.default_rng(0)
    shop, means = rng.integers(count, size=rows), effect * rng.normal(size=count)
    return (
        pd.DataFrame({"shop": [f"s{code}" for code in shop]}),
        means[shop],
        means[shop] + rng.normal(size=rows),
    )


def test_target_means_carry_the_signal():
    X, truth, y = shops(6_000, 200, 1)
    training = prepare(X, y)
    assert training.encoder.width == 32 + 2
    assert np.corrcoef(training.features[:, -1], truth)[0, 1] > 0.95
    assert np.corrcoef(training.encoder.encode(X)[:, -1], truth)[0, 1] > 0.95


def test_target_means_do_not_leak_into_training_rows():
    X, _, y = shops(6_000, 3_000, 0)
    training = prepare(X, y)
    assert abs(np.corrcoef(training.features[:, -1], y)[0, 1]) < 0.05
    assert np.corrcoef(training.encoder.encode(X)[:, -1], y)[0, 1] > 0.5


def test_target_means_do_not_leak_within_a_group():
    X, _, y = shops(3_000, 1_000, 0)
    twins, y = pd.concat([X, X]), np.tile(y, 2) + np.random.default_rng(1).normal(0, 0.2, 6_000)
    assert np.corrcoef(prepare(twins, y).features[:, -1], y)[0, 1] > 0.2
    assert (
        abs(np.corrcoef(prepare(twins, y, groups=np.tile(range(3_000), 2)).features[:, -1], y)[0, 1]) < 0.06
    )
    by_shop = prepare(twins, y, groups=twins.shop)
    assert not by_shop.features[:, -1].any() and not by_shop.encoder.encode(twins)[:, -1].any()


def test_ids_are_left_out_and_named():
    rows = np.arange(300_000)
    X = {"order": [f"A{row}" for row in rows], "customerId": rows + 7, "paid": rows, "shop_id": rows % 9}
    training = prepare(X, rows % 3)
    assert [column.name for column in training.encoder.numeric] == ["paid", "shop_id"]
    assert not training.encoder.categorical
    assert "'order'" in training.notices[0] and "'customerId'" in training.notices[1]
    assert training.encoder.encode({"paid": [1], "shop_id": [2]}).shape == (1, 2)
    assert training.encoder.encode(np.ones((1, 4))).shape == (1, 2)


def test_rows_without_a_target_or_a_weight_are_left_out():
    X = {"a": [1.0, 1e6, 3.0, 1e6, 5.0], "c": ["p", "gone", "q", "gone", "p"]}
    training = prepare(
        X, pl.Series("cost", [1, None, 3, 4, 5]), [1, np.nan, 2, 0, 1], ["k", "k", None, "j", "k"]
    )
    alone = prepare({"a": [1.0, 3, 5], "c": ["p", "q", "p"]}, [1, 3, 5])
    np.testing.assert_array_equal(training.features, alone.features)
    assert training.targets.tolist() == [[1], [3], [5]] and training.rows_without_target == 1
    assert training.weights.tolist() == [1, 2, 1] and training.groups.tolist() == [0, 1, 0]
    assert training.target_names == ("cost",)


@pytest.mark.parametrize(
    ("y", "names", "flat"),
    [
        ([1, 2], ("y",), True),
        (pd.Series([1, 2]), ("y",), True),
        (np.ones((2, 2)), ("y0", "y1"), False),
        (pd.DataFrame({"cost ": [1, 2]}), ("cost",), False),
    ],
)
def test_target_names(y, names, flat):
    training = prepare(np.eye(2), y)
    assert (training.target_names, training.flat) == (names, flat)


def test_targets_keep_gaps():
    np.testing.assert_array_equal(
        read_targets(target_frame(np.eye(3), ["1.5", "NA", None])), [[1.5], [np.nan], [np.nan]]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [1, np.inf, -1e30]}, "infinite or beyond 1e30 in rows 2, 3"),
        ({"y": ["low", "high", "low"]}, "row 1: 'low' is not a number"),
        ({"y": [np.nan] * 3}, "No row has a value"),
        ({"y": [1, 2]}, "X has 3, but y has 2"),
        ({"y": None}, "requires y"),
        ({"sample_weight": [1, -1, 1]}, "negative or infinite in row 2"),
        ({"sample_weight": [0, 0, 0]}, "zero"),
        ({"groups": [1]}, "groups has 1"),
        ({"categorical": ["x9"]}, "no column 'x9'"),
        ({"categorical": [3]}, "column 3"),
        ({"X": pd.DataFrame(np.eye(3), columns=["a", "b", "a "])}, "'a' appears 2 times"),
        ({"X": np.zeros((3, MAX_COLUMNS + 1))}, "limit"),
        ({"X": np.zeros((0, 3)), "y": []}, "no rows"),
        ({"X": np.eye(13), "y": [*range(12), 66]}, "last row, 13, is the total"),
        ({"X": {"shop": ["a", "b", "Total"]}}, "last row, 3, is the total"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(FollmerError, match=message):
        prepare(**{"X": np.eye(3), "y": [1, 2, 3]} | arguments)


def test_too_many_categories():
    codes = np.arange(MAX_CATEGORIES + 1)
    with pytest.raises(FollmerError, match=r"'x0' has 200,001 categories"):
        prepare(codes[:, None], codes % 2, categorical=[0])


def test_split_columns_and_select():
    table = pa.table({name: [1, 2] for name in ["Id", "Body Mass", "age", "Cost", "w", "site"]})
    parts = split_columns(table, ["cost"], ["id"], "W", "site")
    assert [part.column_names for part in parts] == [["Body Mass", "age"], ["Cost"], ["w"], ["site"]]
    assert prepare(*parts).weights.tolist() == [1, 2]
    assert select(table, ["AGE", "body_mass"]).column_names == ["age", "Body Mass"]
    with pytest.raises(FollmerError, match=r"'cots'\. Did you mean 'Cost'"):
        split_columns(table, ["cots"])
    with pytest.raises(FollmerError, match="'Cost' is named twice"):
        split_columns(table, ["Cost", "Cost"])
