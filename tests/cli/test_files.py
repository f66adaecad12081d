"""Files as people save them give the clean file's result, or a message that names the cause."""

import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from follmer import load
from tests.cli.running import assert_one_error, people, read_csv

SAMPLE = "sample model -n 3 --seed 0 --quiet -o -"


def as_text(change):
    return lambda rows, path: path.write_bytes(change(rows.to_csv(index=False)).encode())


SAVED = {
    "reordered, with an extra column": lambda rows, path: rows.assign(more=1).iloc[:, ::-1].to_csv(path),
    "other case and spacing": as_text(lambda text: text.replace("Body Mass,region", " body_mass , REGION")),
    "semicolons and decimal commas": lambda rows, path: rows.to_csv(path, index=False, sep=";", decimal=","),
    "byte-order mark and CRLF": as_text(lambda text: "\ufeff" + text.replace("\n", "\r\n")),
    "a separator ending each line": as_text(lambda text: text.replace("\n", ",\n")),
    "a title and blank rows": as_text(
        lambda text: "Survey,,\n\n" + text.replace("\n0002", "\n\n0002") + ",,\n"
    ),
    "a title as wide as the table": as_text(lambda text: "Survey, spring, all regions\n" + text),
    "groups above the header": as_text(lambda text: "who,what,where\n" + text),
    "gzip": lambda rows, path: path.write_bytes(gzip.compress(rows.to_csv(index=False).encode())),
    "Parquet with categories": lambda rows, path: rows.astype({"region": "category"}).to_parquet(path),
    "xlsx": lambda rows, path: rows.to_excel(path, index=False, engine="openpyxl"),
}


@pytest.mark.parametrize("how", SAVED)
def test_it_gives_the_clean_files_result(follmer, how):
    SAVED[how](read_csv("rows.csv"), path := Path("it's [a] file"))
    found = follmer(SAMPLE, path)
    assert found.out == follmer(SAMPLE, "rows.csv").out
    assert (
        found.err.startswith("warning: Skipped 1 blank row at the end") if "blank" in how else not found.err
    )


def test_a_sheet_is_chosen_by_name(follmer, attempt):
    with pd.ExcelWriter("book.xlsx", engine="openpyxl") as book:
        read_csv("train.csv")[:50].to_excel(book, sheet_name="2023", index=False)
        read_csv("rows.csv").to_excel(book, sheet_name="2024", index=False)
    assert follmer("predict model book.xlsx --sheet 2024").out == follmer("predict model rows.csv").out
    assert "of 50 rows" in follmer("fit book.xlsx --sheet 2023 --target y -o m --max-steps 20").err
    assert_one_error(attempt("fit book.xlsx --target y -o m"), "'2023', '2024'", "--sheet")


@pytest.mark.parametrize("layout", ["-o o.npy", "-o o.parquet", "-o o.csv", "--long -o o.parquet"])
@pytest.mark.parametrize("piece", [1 << 20, 4])
def test_draws_are_written_as_float32(follmer, monkeypatch, layout, piece):
    monkeypatch.setattr("follmer.jobs.work.PIECE_VALUES", piece)
    rows = read_csv("rows.csv")[:3]
    rows.to_csv("few.csv", index=False)
    follmer(f"sample model few.csv -n 9 --seed 1 --dtype float32 {layout}")
    read = {"npy": np.load, "parquet": pd.read_parquet, "csv": lambda name: pd.read_csv(name, dtype="f4")}
    found = read[suffix := layout.rpartition(".")[2]](f"o.{suffix}")
    found = np.asarray(found["y"] if "--long" in layout else found).reshape(3, 9)
    np.testing.assert_array_equal(found, load("model").sample(rows, 9, 1).astype("f4"), strict=True)


def test_predict_to_takes_what_the_command_does(follmer):
    Path("wide.csv").write_text(Path("rows.csv").read_text(), "utf-16")
    asked = {"interval": 0.8, "method": "student-t", "n_samples": 20, "exceed": {"Z": [1, 2]}}
    load("pair").predict_to("wide.csv", "o.csv", encoding="utf-16", **asked)
    wanted = follmer("predict pair rows.csv --interval 0.8 --method student-t -n 20 --exceed z=1,2").out
    assert Path("o.csv").read_text() == wanted
    assert wanted.startswith("y_lower_0.8,y_upper_0.8,z_lower_0.8,z_upper_0.8,z_p_above_1,z_p_above_2\n")


def test_a_row_of_empty_cells_is_answered_in_its_place(follmer):
    rows = read_csv("rows.csv")
    rows.mask((rows["id"] == "00002").to_frame().to_numpy().repeat(3, 1)).to_csv("gap.csv", index=False)
    whole, gap = (follmer(f"predict model {name}") for name in ("rows.csv", "gap.csv"))
    pairs = zip(whole.out.splitlines(), gap.out.splitlines(), strict=True)
    assert [line for line, (one, other) in enumerate(pairs) if one != other] == [3]
    assert "Took 1 blank row above others for missing values" in gap.err


@pytest.mark.parametrize("command", ["sample", "predict"])
@pytest.mark.parametrize(
    ("output", "phrase"), [("out.xlsx", "format of out.xlsx"), ("gone/o.csv", "no folder")]
)
def test_a_bad_output_is_refused_before_the_model_or_table_is_opened(attempt, command, output, phrase):
    assert_one_error(attempt(f"{command} no-model no-table -o {output}"), phrase)


def test_a_table_of_one_category_gets_that_categorys_answers(follmer):
    rows = read_csv("rows.csv")
    rows[rows["region"] == "NA"].to_csv("part.csv", index=False)
    whole, part = (
        follmer(f"predict model {name} --keep id").out.splitlines() for name in ("rows.csv", "part.csv")
    )
    assert len(part) > 5
    assert set(part) < set(whole)


def test_kept_text_is_unchanged_unless_it_is_a_formula(follmer):
    Path("t.csv").write_text("id,Body Mass,region\n007,0,NA\n=1+1,0,NA\n")
    kept = read_csv(io.StringIO(follmer(f"{SAMPLE} t.csv --keep id --keep region").out))
    assert kept[["id", "region"]].to_numpy().tolist() == [["007", "NA"], ["'=1+1", "NA"]]


@pytest.mark.parametrize("command", [SAMPLE, "predict model --quiet"])
def test_odd_cells_are_told_once_and_change_no_other_row(follmer, monkeypatch, command):
    monkeypatch.setattr("follmer.jobs.streaming._BATCH_ROWS", 8)
    rows = read_csv("rows.csv")
    rows.loc[[1, 20, 39], "Body Mass"] = np.inf, 1e30, -np.inf
    rows.loc[[5, 30], "region"] = "west"
    rows.to_csv("odd.csv", index=False)
    odd = follmer(command, "odd.csv")
    unseen, absurd = odd.err.splitlines()
    assert unseen.startswith("warning: Column 'region' has a category not seen in training in 2 rows")
    assert "rows 2, 21, 40" in absurd
    found, clean = (read_csv(io.StringIO(result.out)) for result in (odd, follmer(command, "rows.csv")))
    assert np.isfinite(found).all(axis=None)
    assert set(np.flatnonzero((found != clean).any(axis=1))) == {1, 5, 20, 30, 39}


def test_a_first_decimal_on_row_50000_is_a_number(follmer):
    Path("t.csv").write_text("Body Mass,region\n" + "0,north\n" * 49_999 + "0.5,north\n")
    follmer("predict model t.csv --quantiles 0.5 -o o.npy")
    medians = np.load("o.npy")[:, 0]
    assert len(medians) == 50_000
    assert medians[-1] - medians[0] == pytest.approx(2.5, abs=0.4)


@pytest.mark.parametrize("command", ["sample model t.csv -n 3", "fit t.csv --target y"])
@pytest.mark.parametrize(
    ("row", "line", "phrases"),
    [
        (700, "1,#DIV/0!,north,1", ["'Body Mass'", "row 700", "#DIV/0!"]),
        (700, "1,about 12,north,1", ["'Body Mass'", "row 700", "about 12"]),
        (3, '1,0.5,"north,1', ["line 4", "quote"]),
        (0, "region,Body Mass,region,y", ["'region' appears 2 times"]),
    ],
)
def test_a_bad_cell_is_named_and_nothing_is_written(
    attempt, folder, monkeypatch, command, row, line, phrases
):
    monkeypatch.setattr("follmer.jobs.streaming._BATCH_ROWS", 100)
    lines = people(1000, 0).to_csv(index=False).splitlines()
    lines[row] = line
    Path("t.csv").write_text("\n".join(lines))
    before = set(folder.iterdir())
    assert_one_error(attempt(f"{command} -o out.parquet"), *phrases)
    assert set(folder.iterdir()) == before
