import csv
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from follmer.errors import FollmerError
from follmer.tables.limits import MAX_OUTPUT_COLUMNS
from follmer.tables.writer import check_output_path, check_table_output, open_output

TABLES = ["out.parquet", "out.csv", "out.tsv"]


def read_back(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    separator = "\t" if path.suffix == ".tsv" else ","
    return pd.read_csv(path, sep=separator, dtype={"id": str})


def write_in_batches(path, draws, keep=True, long=False):
    kept = pa.table({"id": pa.array([f"{row:03}" for row in range(len(draws))], pa.string())})
    with open_output(path) as output:
        for start in range(0, max(len(draws), 1), 300):
            chunk = draws[start : start + 300].copy()
            output.write_draws(
                chunk, ["a", "b"][: draws.shape[2]], kept[start : start + 300] if keep else None, long
            )
            chunk[:] = np.nan


@pytest.mark.parametrize("rows", [0, 1, 701])
@pytest.mark.parametrize("name", TABLES)
def test_wide_and_long_draws(tmp_path, name, rows):
    draws = np.random.default_rng(0).normal(size=(rows, 3, 2))
    write_in_batches(tmp_path / name, draws)
    wide = read_back(tmp_path / name)
    assert list(wide) == ["id", "a_0", "a_1", "a_2", "b_0", "b_1", "b_2"]
    assert wide.id.tolist() == [f"{row:03}" for row in range(rows)]
    np.testing.assert_array_equal(wide.iloc[:, 1:], np.hstack([draws[:, :, 0], draws[:, :, 1]]))
    write_in_batches(tmp_path / name, draws, long=True)
    long = read_back(tmp_path / name)
    assert list(long) == ["row", "id", "draw", "a", "b"]
    expected = [[row, f"{row:03}", draw, *draws[row, draw]] for row in range(rows) for draw in range(3)]
    assert long.to_numpy().tolist() == expected


@pytest.mark.parametrize("shape", [(0, 3, 1), (701, 3, 1), (701, 1, 2)])
def test_npy(tmp_path, shape):
    draws = np.random.default_rng(0).normal(size=shape)
    write_in_batches(tmp_path / "out.npy", draws, keep=False)
    np.testing.assert_array_equal(
        np.load(tmp_path / "out.npy"), draws[..., 0] if shape[2] == 1 else draws, strict=True
    )


def test_parquet_flushes_row_groups_as_it_goes(tmp_path):
    values = np.arange(3_000_000.0)
    with open_output(tmp_path / "out.parquet") as output:
        for batch in range(4):
            output.write({"mean": values + batch * len(values)})
    assert pq.read_metadata(tmp_path / "out.parquet").num_row_groups == 2
    np.testing.assert_array_equal(pq.read_table(tmp_path / "out.parquet")["mean"], np.arange(12e6))


def test_whole_numbers_on_standard_output(capfdbinary):
    with open_output("-") as output:
        output.write({"y": np.array([3.0, -0.0, -2.5, 123456789012.0])}, pa.table({"n": [1, None, -3, 4]}))
    assert capfdbinary.readouterr().out == b"n,y\n1,3\n,0\n-3,-2.5\n4,123456789012\n"


def test_text_stays_text_in_csv_and_is_untouched_in_parquet(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "=a,b"]
    harmless = ["-5", "-1.5e-3", "-1,5", "-", 'a "b"', "two\nlines", "x;=1", "007"]
    kept = pa.table({"=name": formulas + harmless})
    for name in ("out.csv", "out.parquet"):
        with open_output(tmp_path / name) as output:
            output.write({"y": np.full(len(kept), -1.0)}, kept)
    with open(tmp_path / "out.csv", newline="") as file:
        texts = ["'" + text for text in formulas] + harmless
        assert list(csv.reader(file)) == [["'=name", "y"]] + [[text, "-1"] for text in texts]
    assert pq.read_table(tmp_path / "out.parquet").select([0]) == kept


@pytest.mark.parametrize(
    ("name", "count", "kept", "long", "message"),
    [
        ("out.txt", 1, None, False, r"\.parquet, \.csv"),
        ("gone/out.csv", 1, None, False, "no folder"),
        ("out.csv", MAX_OUTPUT_COLUMNS + 1, None, False, r"--long.*\.npy"),
        ("out.csv", 1, "y", True, "two columns called 'y'"),
        ("out.npy", 1, "id", False, "kept columns"),
        ("out.npy", 1, None, True, "no long form"),
    ],
)
def test_refusals_leave_nothing(tmp_path, name, count, kept, long, message):
    with pytest.raises(FollmerError, match=message), open_output(tmp_path / name) as output:
        output.write_draws(np.zeros((1, count, 1)), ["y"], kept and pa.table({kept: [1]}), long)
    assert not list(tmp_path.iterdir())


def test_an_input_is_refused_under_any_name(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("a\n1\n")
    (tmp_path / "soft.csv").symlink_to(source)
    os.link(source, tmp_path / "hard.csv")
    for path in (source, tmp_path / "soft.csv", tmp_path / "hard.csv", f"{tmp_path}/./in.csv"):
        with pytest.raises(FollmerError, match="also an input"):
            check_table_output(path, ["absent", source])
    with pytest.raises(FollmerError, match="folder or a device"):
        check_output_path(tmp_path)


@pytest.mark.parametrize("name", [*TABLES, "out.npy"])
def test_an_interruption_keeps_the_earlier_file(tmp_path, name):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt), open_output(tmp_path / name) as output:
        output.write({"y": np.ones(5)})
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
