import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from follmer import FollmerError
from follmer.tables.dataset import open_dataset, read_part
from follmer.tables.reader import read_table


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12), *[st.integers(1, 50)] * 3)
def test_parts_cover_the_rows_once_and_in_order(tmp_path_factory, lengths, group, part_rows, batch):
    folder, ends = tmp_path_factory.mktemp("set"), np.cumsum([0, *lengths])
    for number in range(len(lengths)):
        rows = pd.DataFrame({"row": np.arange(ends[number], ends[number + 1])})
        rows.to_parquet(folder / f"part.{number}.parquet", row_group_size=group)
    dataset, found = open_dataset(folder), []
    for part in dataset.parts(part_rows):
        assert part.first_row == len(found) and len(part.rows) <= part_rows
        found += pa.concat_tables(read_part(part, dataset.schema, batch))["row"].to_pylist()
    assert found == list(range(ends[-1]))


def test_a_partitioned_folder_gives_its_keys_as_text(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "shop": ["007", "a/b c", None]}, index=[5, 9, 2])
    frame.to_parquet(tmp_path, partition_cols=["shop"])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part.crc").write_text("x")
    assert read_table(tmp_path).sort_by("x").to_pydict() == {"x": [1, 2, 3], "shop": ["007", "a/b c", None]}


def test_files_are_matched_by_column_name_and_widened(tmp_path):
    pd.DataFrame({"a": [1], "b": [None]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"b": pd.Categorical(["x"]), "a": [2.5]}).to_parquet(tmp_path / "1.parquet")
    assert read_table(tmp_path).to_pydict() == {"a": [1.0, 2.5], "b": [None, "x"]}


def test_a_wrong_folder_names_the_cause(tmp_path):
    with pytest.raises(FollmerError, match="no Parquet files"):
        read_table(tmp_path)
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "0.parquet")
    for other, message in (({"b": [1]}, "1.parquet has other columns"), ({"a": ["x"]}, "incompatible types")):
        pd.DataFrame(other).to_parquet(tmp_path / "1.parquet")
        with pytest.raises(FollmerError, match=message):
            read_table(tmp_path)
    (tmp_path / "1.parquet").write_text("a\n1\n")
    with pytest.raises(FollmerError, match=r"1\.parquet is not Parquet"):
        read_table(tmp_path)
