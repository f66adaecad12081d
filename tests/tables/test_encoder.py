import datetime as dt
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from follmer.errors import FollmerError, FollmerWarning
from follmer.tables.encoder import Categorical, Encoder, Numeric
from follmer.tables.notices import Notices
from follmer.tables.state import from_state, to_state
from follmer.tables.training import prepare


def people(rows=120):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "Body mass": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(70, 9, rows).round(2)),
            "children": rng.integers(0, 5, rows),
            "smoker": rng.random(rows) < 0.3,
            "country": rng.choice(["NA", "DE", "FR", None], rows),
            "seen": pd.Timestamp("2022-03-01") + pd.to_timedelta(rng.integers(0, 20_000, rows), "h"),
        }
    )


def fitted(X, **options):
    return prepare(X, np.sin(np.arange(len(X))), **options).encoder


def test_layout_and_values_follow_the_formula():
    table = np.array([[1, 0], [0, 1], [0.5, 0.25]], np.float32)
    encoder = Encoder(
        (Numeric("a", "number", 10.0, 2.0, True), Numeric("t", "date", 0.0, 100.0, False, (400.0,))),
        (Categorical("c", ("p", "q"), table),),
        ("c", "a", "t"),
    )
    rows = [
        ["q", 12, dt.datetime(1970, 1, 1, 0, 1, 40)],
        ["p", None, None],
        ["new", -6, "1970-01-01 00:03:20"],
    ]
    expected = [[1, 1, 0, 1, 0, 0, 1], [0, 0, 1, 0, 0, 1, 0], [-(4 + 4 / 2), 2, 0, 0, -1, 0.5, 0.25]]
    features = encoder.encode(rows, Notices())
    assert features.dtype == np.float32 and features.flags.c_contiguous
    np.testing.assert_allclose(features, expected, atol=1e-7)
    numbers, categories = encoder.raw(rows)
    np.testing.assert_array_equal(numbers, [[12, 100], [np.nan, np.nan], [-6, 200]])
    assert categories.tolist() == [["q"], ["p"], ["new"]]


def test_heavy_tails_are_squashed_alike_in_any_layout():
    X = np.random.default_rng(0).standard_cauchy((40_000, 3))
    encoder = fitted(X)
    v = (X - [column.centre for column in encoder.numeric]) / [column.spread for column in encoder.numeric]
    excess = np.maximum(np.abs(v) - 4, 0)
    expected = np.clip(v, -4, 4) + np.sign(v) * excess / (1 + excess / 4)
    np.testing.assert_allclose(encoder.encode(X), expected, rtol=2e-7)
    frozen = np.asfortranarray(X)
    frozen.flags.writeable = False
    for rows in (0, 1, 129):
        np.testing.assert_array_equal(
            encoder.encode(frozen[: 2 * rows : 2]), encoder.encode(X)[: 2 * rows : 2]
        )


SOURCES = {
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "text": lambda frame: frame.astype("string"),
    "objects": lambda frame: frame.astype(object),
    "category": lambda frame: frame.astype({"country": pd.CategoricalDtype(["FR", "NA", "unused", "DE"])}),
    "polars": pl.from_pandas,
    "polars category": lambda frame: pl.from_pandas(frame).cast({"country": pl.Categorical}),
    "arrow": pa.Table.from_pandas,
    "arrow chunks": lambda frame: pa.Table.from_batches(pa.Table.from_pandas(frame).to_batches(7)),
    "object array": lambda frame: frame.to_numpy(),
    "string array": lambda frame: frame.astype("string").fillna("").to_numpy(str),
    "lists": lambda frame: frame.to_numpy().tolist(),
    "records": lambda frame: frame.to_dict("records"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_fits_and_encodes_alike(source):
    frame = people()
    encoder, other = fitted(frame), SOURCES[source](frame)
    np.testing.assert_array_equal(encoder.encode(other), encoder.encode(frame))
    np.testing.assert_array_equal(fitted(other).encode(other), encoder.encode(frame))


def test_describe():
    assert fitted(people().assign(one=1, id=range(120))).describe() == [
        ("Body mass", "number, has missing values"),
        ("children", "number"),
        ("smoker", "yes/no"),
        ("country", "category, 4 levels"),
        ("seen", "date, week cycle, year cycle, time"),
        ("one", "number, constant"),
        ("id", "left out: an id"),
    ]


def test_columns_match_in_any_order_case_and_spacing():
    frame = people()
    other = frame.iloc[:, ::-1].rename(columns={"Body mass": " body_MASS", "smoker": "Smoker "})
    other["extra"] = [[1]] * len(frame)
    np.testing.assert_array_equal(fitted(frame).encode(other), fitted(frame).encode(frame))


def test_names_that_differ_only_in_case_never_stand_in_for_each_other():
    frame = pd.DataFrame({"t": [1.0, 2, 4], "T": [300.0, 200, 250]})
    encoder = fitted(frame)
    np.testing.assert_array_equal(encoder.encode(frame[["T", "t"]]), encoder.encode(frame))
    with pytest.raises(FollmerError, match="no column 't'"):
        encoder.encode(frame[["T"]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="smoker"), "no column 'smoker'"),
        (lambda frame: frame.rename(columns={"children": "chlidren"}), "'children'. Did you mean 'chlidren'"),
        (lambda frame: pd.concat([frame, frame.children], axis=1), "'children' appears 2 times"),
        (lambda frame: frame.to_numpy()[:, :3], "has 3 features, but follmer is expecting 5"),
        (lambda frame: frame.assign(seen=20240101), "'seen' holds numbers, but dates in training"),
        (lambda frame: frame.assign(smoker="maybe"), "'smoker', row 1: 'maybe'"),
        (lambda frame: frame.assign(children=1j), "Complex"),
        (lambda frame: np.zeros(5), "Reshape"),
        (lambda frame: [[1, 2], [3]], "all rows of one length"),
        (lambda frame: sparse.eye(5).tocsr(), "sparse"),
    ],
)
def test_wrong_input_is_named(change, message):
    with pytest.raises(FollmerError, match=message):
        fitted(people()).encode(change(people()))


def test_a_model_fitted_on_an_array_takes_a_frame_by_position_or_by_its_made_up_names():
    X = np.random.default_rng(0).normal(size=(30, 3))
    encoder = fitted(X)
    for frame in (pd.DataFrame(X, columns=list("abc")), pd.DataFrame(X)[[2, 0, 1]]):
        np.testing.assert_array_equal(encoder.encode(frame), encoder.encode(X))


def test_a_frame_with_one_category_encodes_it_the_same():
    frame = people()
    encoder, german = fitted(frame), (frame.country == "DE").to_numpy()
    only = frame[german].astype({"country": "category"})
    np.testing.assert_array_equal(encoder.encode(only), encoder.encode(frame)[german])


def test_unseen_categories_are_the_average_one_and_are_counted_over_batches():
    encoder, notices = fitted(pd.DataFrame({"c": list("aaab")})), Notices()
    assert encoder.encode({"c": ["z", "b", None]}, notices).tolist() == [[0.75, 0.25], [0, 1], [0.75, 0.25]]
    encoder.encode({"c": ["z"]}, notices, 3)
    (message,) = notices.messages()
    assert "'c'" in message and "3 rows" in message and "'z'" in message
    with pytest.warns(FollmerWarning, match="1 row "):
        encoder.encode({"c": ["z"]})


def test_spellings_of_a_word_merge_but_codes_keep_their_case():
    words = ["São Paulo"] * 3 + [" SÃO  PAULO", "Sa\u0303o\xa0Paulo.", "AA", "AA", "Aa"]
    encoder = fitted(pd.DataFrame({"c": words}))
    assert encoder.categorical[0].levels == ("São Paulo", "AA", "Aa")
    assert encoder.raw({"c": words})[1][:, 0].tolist() == ["São Paulo"] * 5 + ["AA", "AA", "Aa"]


@pytest.mark.parametrize("seed", range(5))
def test_levels_are_found_as_a_dict_finds_them(seed):
    """Texts of every length around a word's, which share their ends, in a slice of an array with nulls."""
    rng = np.random.default_rng(seed)
    texts = sorted(
        {"1" + "".join(rng.choice(list("aaaaaaaaé\0"), size)) for size in rng.integers(40, size=900)}
    )
    levels = ("", *texts[::2])
    table = np.arange((len(levels) + 1) * (seed + 1), dtype=np.float32).reshape(-1, seed + 1)
    encoder = Encoder((), (Categorical("c", levels, table),), ("c",))
    asked = [texts[at] if at % 7 else None for at in rng.integers(len(texts), size=500)]
    rows = [levels.index(text or "") if (text or "") in levels else -1 for text in asked]
    query = pa.table({"c": asked})[3:]
    np.testing.assert_array_equal(encoder.encode(query, Notices()), table[rows[3:]])
    copy = pickle.loads(pickle.dumps(encoder))
    np.testing.assert_array_equal(copy.encode(query, Notices()), table[rows[3:]])


def test_a_large_frame_is_encoded_a_run_at_a_time():
    encoder = fitted(people())
    frame = people(120_000)
    frame.loc[100_000, "country"] = "new"
    with pytest.warns(FollmerWarning) as eager:
        wanted = encoder.encode(frame)
    lazy = encoder.encode_lazily(frame)
    assert not isinstance(lazy, np.ndarray)
    with pytest.warns(FollmerWarning) as late:
        runs = [lazy[start : start + 50_001] for start in range(0, len(lazy), 50_001)]
    np.testing.assert_array_equal(np.concatenate(runs), wanted)
    assert [str(one.message) for one in late] == [str(one.message) for one in eager]


def test_numeric_categories_match_however_they_are_written():
    encoder = fitted(np.array([[3], [3], [10]]), categorical=[0])
    for query in ([[3.0], [10.0]], [["3.0"], [" 10"]], np.array([[3], [10]], np.float32)):
        assert encoder.encode(query).tolist() == [[1, 0], [0, 1]]


def test_absurd_values_are_named_and_change_no_other_row():
    X = np.random.default_rng(0).normal(size=(100, 2))
    encoder, notices, spoilt = fitted(X), Notices(), X.copy()
    spoilt[[4, 50, 99], 1] = np.inf, -np.inf, 1e30
    features = encoder.encode(spoilt, notices, first_row=1000)
    assert features[[4, 50, 99], 1].tolist() == [8, -8, 8]
    np.testing.assert_array_equal(features[spoilt == X], encoder.encode(X)[spoilt == X])
    assert "'x1' is infinite or beyond 1e30 in rows 1005, 1051, 1100" in notices.messages()[0]
    training = prepare(spoilt, X[:, 0])
    assert "rows 5, 51, 100" in training.notices[0] and np.isfinite(training.features).all()


def test_a_constant_column_is_zero_whatever_it_later_holds():
    encoder = fitted(np.full((9, 1), 5000.0))
    assert not encoder.encode(np.array([[5000], [-1e29], [np.inf], [np.nan]]), Notices()).any()


def test_no_usable_feature():
    for X in (np.empty((30, 0)), pd.DataFrame({"id": range(30)})):
        encoder = from_state(*to_state(fitted(X)))
        assert encoder.width == 0 and encoder.encode(X).shape == (30, 0)


def test_state_round_trips_through_strict_json():
    frame = people().assign(one=1)
    meta, arrays = to_state(fitted(frame))
    restored = from_state(json.loads(json.dumps(meta, allow_nan=False)), arrays)
    np.testing.assert_array_equal(restored.encode(frame), fitted(frame).encode(frame))


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def test_any_damage_to_the_state_is_refused_or_harmless():
    frame = people(30)
    meta, arrays = to_state(fitted(frame))
    refused = 0
    for node, key in list(slots(meta)):
        good = node[key]
        for node[key] in (None, -1, 0, 10**400, 1e-320, np.nan, np.inf, "", "\ud800", True, [], {}, [[]]):
            try:
                assert np.isfinite(from_state(meta, arrays).encode(frame, Notices())).all()
            except FollmerError:
                refused += 1
        node[key] = good
    assert refused > 400
    table = arrays["category0"]
    for bad in (None, table[1:], table[:, :0], table[0], table.astype(float), table * np.nan):
        with pytest.raises(FollmerError, match="damaged"):
            from_state(meta, {"category0": bad})


def test_imports_stay_light(tmp_path):
    (tmp_path / "in.csv").write_text("a;b;c;d;y\n1,5;p;2024-01-05;yes;1\nNA;q;13/01/2024;no;2\n")
    script = """
import sys, numpy as np
from follmer.tables.training import prepare, split_columns
prepare(np.eye(4), np.ones(4), groups=np.arange(4), categorical=[1]).encoder.encode(np.eye(4))
assert "pyarrow" not in sys.modules
from follmer.tables.reader import read_table
from follmer.tables.writer import open_output
X, y, _, _ = split_columns(read_table("in.csv"), ["y"])
encoder = prepare(X, y).encoder
for name in ("out.csv", "out.parquet"):
    with open_output(name) as output:
        output.write_draws(np.zeros((2, 2, 1)), ["y"], X, long=True)
    encoder.encode(read_table(name))
assert not {"pandas", "scipy", "openpyxl"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_gap_in_a_column_that_had_none_is_named():
    X = np.column_stack([np.arange(30.0), np.where(np.arange(30) % 5, np.arange(30.0) ** 2, np.nan)])
    encoder, notices = prepare(X, np.arange(30.0)).encoder, Notices()
    encoder.encode(np.array([[1, np.nan], [np.nan, 4]]), notices, first_row=10)
    assert [message[:35] for message in notices.messages()] == ["Column 'x0' is missing in row 12, b"]
