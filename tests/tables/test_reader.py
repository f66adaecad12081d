import bz2
import csv
import datetime as dt
import gzip
import io
import json
import random
import sys
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from follmer.errors import FollmerError
from follmer.tables import delimited
from follmer.tables.reader import open_table, read_table
from follmer.tables.training import prepare, split_columns

NAMES = ["code", "mass", "country", "smoker", "day", "y"]
ROWS = [
    [
        f"{n % 3:03}x",
        1.125 * n,
        ["NA", "DE"][n % 2],
        "yes" if n % 3 else "no",
        dt.date(2024, 1, 1 + n % 30),
        n % 7,
    ]
    for n in range(250)
]
CLEAN = "".join(",".join(map(str, row)) + "\n" for row in [NAMES, *ROWS])
HEADER, _, BODY = CLEAN.partition("\n")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def assert_is_the_clean_table(table):
    frame = pd.DataFrame(ROWS, columns=NAMES)
    clean = prepare(frame.drop(columns="y"), frame.y)
    training = prepare(*split_columns(table, ["y"]))
    np.testing.assert_array_equal(training.features, clean.features)
    np.testing.assert_array_equal(training.targets, clean.targets)
    np.testing.assert_array_equal(clean.encoder.encode(table), clean.features)


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 9),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n"),
    "spaces-only rows": CLEAN.replace("\n", "\n   \n"),
    "separators-only rows at the end": CLEAN + ",,,,,\n , ,,,,\n",
    "separator ends some lines": CLEAN.replace("3\n", "3,\n").replace("5\n", "5, ,\n"),
    "title": "Survey, spring 2024\n\n" + CLEAN,
    "title as wide as the table": "Survey, 2024, by age, sex, town, and region\n\n" + CLEAN,
    "title that quotes": '"Best" survey\n' + CLEAN,
    "two byte-order marks": "\ufeff\ufeff" + CLEAN,
    "empty column inside": "".join(line.replace(",", ",,", 1) + "\n" for line in CLEAN.split()),
    "padded title": "Survey,,,,,\n,,,,,\n" + CLEAN,
    "separator ends each line": CLEAN.replace("\n", ",\n"),
    "separator ends each data line": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": "".join(f'"{line}"\n'.replace(",", '" , "') for line in CLEAN.split()),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.split()),
    "aligned quotes": "".join(f'"{line}"\n'.replace(",", '",   "') for line in CLEAN.split()),
    "upper-case names": f"{HEADER.upper()}\n{BODY}",
    "3.0 for 3": f"{HEADER}\n" + BODY.replace("\n", ".0\n"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "JSON lines": "".join(json.dumps(dict(zip(NAMES, row, strict=True)), default=str) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_as_people_save_it(saved, form):
    assert_is_the_clean_table(read_table(saved(FORMS[form])))


@pytest.mark.parametrize("form", ["clean", "gzip"])
def test_standard_input(monkeypatch, saved, form):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved(FORMS[form]).read_bytes())))
    assert_is_the_clean_table(read_table("-"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_need_naming(saved, encoding):
    path = saved("city,y\nZürich,1\n".encode(encoding))
    with pytest.raises(FollmerError, match=r"not UTF-8.*--encoding"):
        read_table(path)
    assert read_table(path, encoding).to_pydict() == {"city": ["Zürich"], "y": ["1"]}
    with pytest.raises(FollmerError, match="no text encoding called 'klingon'"):
        read_table(path, "klingon")


def test_parquet(tmp_path):
    pd.DataFrame(ROWS, columns=NAMES).set_axis(np.arange(250) ** 2).to_parquet(tmp_path / "t.parquet")
    assert_is_the_clean_table(read_table(tmp_path / "t.parquet"))
    pq.write_table(pa.table({"a": [1.5]})[:0], tmp_path / "empty.parquet")
    assert read_table(tmp_path / "empty.parquet").to_pydict() == {"a": []}


def test_parquet_keeps_units_zones_and_categories(tmp_path):
    columns = {
        "wait": pa.array([1500, None], pa.duration("ms")),
        "when": pa.array([0, 10**9], pa.timestamp("ms", "Asia/Tokyo")),
        "grade": pa.array(["1", "2"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet") == pa.table(columns)


def test_parquet_keeps_every_digit_of_a_wide_decimal(tmp_path):
    table = pa.table({"id": [Decimal("1" * 50)], "x": [1.5]})
    pq.write_table(table, tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet") == table


def test_a_formula_saved_without_its_result_is_no_missing_value(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["a", "b", "y"], [1, None, 1], [2, "=A3*2", 2], [3, "=A4*2", 3]]:
        workbook.active.append(row)
    workbook.active["B2"].number_format = "0.0"  # styled, but empty
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(FollmerError, match=r"'b', row 2: .* a formula with no saved result"):
        prepare(*split_columns(read_table(tmp_path / "t.xlsx"), ["y"]))


def test_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the survey"])
    sheet = workbook.create_sheet()
    for row in [["Survey"], [], NAMES, *ROWS, [], [None]]:
        sheet.append([None, *row])
    workbook.save(tmp_path / "t.xlsx")
    assert_is_the_clean_table(read_table(tmp_path / "t.xlsx"))
    sheet["C5"] = "#DIV/0!"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(FollmerError, match="'mass', row 2: '#DIV/0!'"):
        prepare(*split_columns(read_table(tmp_path / "t.xlsx"), ["y"]))


@pytest.mark.parametrize("first", ["2023", "dictionary"])
def test_a_workbook_of_several_tables_needs_its_sheet_named(tmp_path, saved, first):
    workbook = openpyxl.Workbook()
    workbook.active.title = first
    for row in [NAMES, *ROWS[:5]] if first == "2023" else [["name", "meaning"], ["y", "the cost"]]:
        workbook.active.append(row)
    sheet = workbook.create_sheet("2024")
    for row in [NAMES, *ROWS]:
        sheet.append(row)
    workbook.save(path := tmp_path / "t.xlsx")
    assert_is_the_clean_table(read_table(path, sheet="2024"))
    with pytest.raises(FollmerError, match=f"several sheets hold a table: '{first}', '2024'.*--sheet"):
        read_table(path)
    with pytest.raises(FollmerError, match=f"no sheet '2025'. Its sheets are '{first}', '2024'"):
        read_table(path, sheet="2025")
    with pytest.raises(FollmerError, match="no sheet '2024'"):
        read_table(saved(CLEAN), sheet="2024")


def test_feather(tmp_path):
    frame = pd.DataFrame(ROWS, columns=NAMES).astype({"country": "category"})
    feather.write_feather(frame.set_axis(np.arange(250) ** 2), tmp_path / "t.feather", chunksize=100)
    assert_is_the_clean_table(read_table(tmp_path / "t.feather"))


def test_json_lines_keep_their_zones(saved):
    table = read_table(saved('{"t": "2024-01-01T09:00:00+09:00", "a": 1}\n{"a": 2.5}\n'))
    assert table.to_pydict() == {"t": ["2024-01-01T09:00:00+09:00", None], "a": [1, 2.5]}


@pytest.mark.parametrize(
    ("member", "message"), [("t.csv", "zip archive, of 't.csv'"), ("content.xml", "ods")]
)
def test_a_zip_archive_is_no_workbook(tmp_path, member, message):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr(member, CLEAN)
    with pytest.raises(FollmerError, match=message):
        read_table(tmp_path / "t.zip")


def test_npy_matches_by_position(tmp_path):
    X = np.random.default_rng(0).normal(size=(25, 2))
    encoder = prepare(pd.DataFrame(X, columns=["x1", "x0"]), X[:, 0]).encoder
    np.save(tmp_path / "t.npy", np.asfortranarray(X).astype(">f8"))
    with open_table(tmp_path / "t.npy") as table:
        assert table.rows == 25
        batches = [encoder.encode(batch) for batch in table.batches(10)]
    np.testing.assert_array_equal(np.concatenate(batches), encoder.encode(X))


def test_text_is_carried_unchanged_and_a_late_decimal_is_a_number(saved):
    table = read_table(saved("id,country,x\n" + "007,NA,1\n" * 49_999 + "008,DE,2.5\n"))
    assert table[:1].to_pylist() == [{"id": "007", "country": "NA", "x": "1"}]
    encoder = prepare(table.select([1, 2]), np.zeros(50_000)).encoder
    assert encoder.categorical[0].levels == ("NA", "DE") and encoder.raw(table)[0][-1] == 2.5


def test_a_decimal_comma_anywhere_settles_the_whole_file(saved):
    table = read_table(saved("a;b\n1,234;0,5\n2,345;1\n"))
    assert prepare(table, [1, 2]).encoder.raw(table)[0].tolist() == [[1.234, 0.5], [2.345, 1]]


def test_a_late_decimal_comma_settles_earlier_batches_and_other_columns(saved):
    encoder = prepare({"a": [1, 2], "b": [1, 2]}, [1, 2]).encoder
    with open_table(saved("a;b\n" + "1,234;1\n" * 900 + "1;0,5\n")) as table:
        assert encoder.raw(next(table.batches(10)))[0][0].tolist() == [1.234, 1]
    with open_table(saved("a;b\n" + "1.234;1\n" * 900 + "1;0,5\n")) as table:
        assert encoder.raw(next(table.batches(10)))[0][0].tolist() == [1234, 1]


def test_a_decimal_point_in_another_column_settles_thousands(saved):
    table = read_table(saved('pay,rate\n"45,000",1.5\n"52,500",2\n'))
    assert prepare(table, [1, 2]).encoder.raw(table)[0].tolist() == [[45_000, 1.5], [52_500, 2]]


def test_a_workbooks_stored_numbers_say_nothing_of_its_text(tmp_path):
    for cells in (["1,234", 1.5], [1.234, "0,5"]):
        workbook = openpyxl.Workbook()
        for row in (["a", "b"], cells, cells):
            workbook.active.append(row)
        workbook.save(tmp_path / "t.xlsx")
        with pytest.raises(FollmerError, match=r"'a', row 1: .* thousands separator or a decimal mark"):
            prepare(read_table(tmp_path / "t.xlsx"), [1, 2])
    workbook.active["A2"], workbook.active["B2"], workbook.active["B3"] = "1,234", "6,211.38", 2
    workbook.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx")
    assert prepare(table, [1, 2]).encoder.raw(table)[0][0].tolist() == [1234, 6211.38]


def test_a_list_of_choices_is_no_sign_of_decimal_commas(saved):
    table = read_table(saved('choices,pay\n"1,2","45,000"\n"1,2,4","52,500"\n'))
    with pytest.raises(FollmerError, match="'45,000' may have a thousands separator"):
        prepare(table, [1, 2], categorical=["choices"])


@pytest.mark.parametrize("count", [9, 220])
@pytest.mark.parametrize("late", ["8,p,1", "  \n8,p,1"])
def test_a_blank_record_above_others_keeps_its_place(saved, monkeypatch, count, late):
    monkeypatch.setattr(delimited, "_BLOCK", 7)
    text = lines(count, row1=",,", row2="\n2,p,1", row4=",,", row5=",,,", row8=late) + ",,\n , ,\n"
    with open_table(saved(text)) as table:
        read = pa.concat_tables(table.batches(4))["a"].to_pylist()
        assert read == [None if row in (1, 4, 5) else str(row) for row in range(1, count + 1)]
        assert (table.blanks.inside, table.blanks.at_the_end) == (3, 2)


@pytest.mark.parametrize(
    ("text", "cells"),
    [('x\n1\n\n""\n2\n', ["1", None, None, "2"]), ("x\n1,5\n2,5\n", ["1,5", "2,5"]), ('x\n"a,b"\n', ["a,b"])],
)
def test_one_column(saved, text, cells):
    assert read_table(saved(text)).to_pydict() == {"x": cells}


def lines(count, **changes):
    return "a,b,c\n" + "".join(changes.get(f"row{row}", f"{row},p,1") + "\n" for row in range(1, count + 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (" \n,,\n", "empty"),
        ("a,b\n", "a header but no rows"),
        ("1.5,2\n3,4\n", "line 1 holds numbers"),
        (lines(1_000, row3='3,"p,1'), "line 4 has a stray or unclosed quote"),
        (lines(1_000, row900='3,"p,1'), "line 901 has a stray or unclosed quote"),
        (lines(1_000, row900='3,p,"1'), "line 901 has a stray or unclosed quote"),
        (lines(400_000, row900='3,p,"1'), "line 901 has a stray or unclosed quote"),
        (lines(1_000, row3='3,"p,1', row9='9,p",1'), "lines 4 and 10 each have a stray quote"),
        (lines(9_000, row700='700,",1', row8000='8000,",1'), "lines 701 and 8001 each have a stray quote"),
        (lines(1_000, row700='7,p,"', row703='7,p,"'), "lines 701 and 704 each have a stray quote"),
        (lines(1_000, row700='",p,1', row703='",p,1'), "lines 701 and 704 each have a stray quote"),
        (b"ARROW1\0\0\xff", "Cannot read"),
        ('[\n {"a": 1}, {"a": 2}]', "JSON array"),
        ('{"a": [1, 2], "b": [3, 4]}', "one JSON object"),
        ('{"a": 1}\n{"a": "n/a"}\n', "null for a missing number"),
        (b"\xfd7zXZ\0", "xz archive"),
        (lines(1_000, row500="1,234,p,1"), "line 501 has 4 cells.*thousands separator"),
        (lines(1_000, row1000="1000,p"), "line 1001 has 2 cells"),
        ("a,b\n1,234,5\n2,345,6\n", "line 2 has 3 cells"),
        (lines(9_000).encode() + b"1,\xe9,1\n", "not UTF-8"),
        (gzip.compress(lines(90_000).encode())[:-900], "Truncated"),
        (b"PAR1\x15 cut short", "Parquet"),
        (b"PK\x03\x04 cut short", "workbook"),
        (b"\x93NUMPY\x01\x00", "Cannot read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_cause(saved, content, message):
    with pytest.raises(FollmerError, match=message):
        read_table(saved(content))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,y\nkg,m\n1,2\n3,4\n", "'y', row 1: 'm'"),
        ("a,y\n-,-\n1,2\n3,4\n", "'y', row 1: '-' .* units"),
        ("in,out\na,y\n1,2\n3,4\n", "no column 'y'"),
        ("a,a,y\n1,2,3\n", "'a' appears 2 times"),
    ],
)
def test_extra_header_rows_and_duplicates(saved, text, message):
    with pytest.raises(FollmerError, match=message):
        prepare(*split_columns(read_table(saved(text)), ["y"]))


def test_a_missing_file_or_a_folder(tmp_path):
    for path, message in (
        (tmp_path / "gone.csv", "No such file"),
        (tmp_path, "folder with no Parquet files"),
    ):
        with pytest.raises(FollmerError, match=message):
            read_table(path)


def test_paths_and_names_are_only_text(tmp_path):
    folder = tmp_path / "year=2024"
    folder.mkdir()
    name = "a\"); DROP TABLE t; --'"
    for stem, value in (("it's [1]*", "wanted"), ("it's 1 too", "other")):
        frame = pd.DataFrame({name: [value], "b": ["p"]})
        frame.to_csv(folder / f"{stem}.csv", index=False)
        frame.to_parquet(folder / f"{stem}.parquet")
    for suffix in ("csv", "parquet"):
        assert read_table(folder / f"it's [1]*.{suffix}").to_pydict() == {name: ["wanted"], "b": ["p"]}


def test_no_row_is_lost_or_repeated_when_a_late_line_is_untidy(saved):
    with open_table(saved(lines(300_000, row5=",\n5,p,1", row290000="  \n290000,p,1"))) as table:
        assert table.names == ["a", "b", "c"] and table.rows is None
        batches = list(table.batches(7_000))
    assert max(map(len, batches)) == 7_000
    assert pa.concat_tables(batches)["a"].to_pylist() == [str(row) for row in range(1, 300_001)]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_the_csv_module_writes_comes_back(saved, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(delimited, "_BLOCK", rng.choice([40, 333, 1 << 20]))
    separator, end = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    awkward = [
        "007",
        " pad ",
        "a,b",
        "x;y",
        '5" nail',
        'say "hi", go',
        "two\nlines",
        "1 Elm St,\nAyr, UK",
        'ends "\n" , "so"',
        "#1",
        "é\\",
        "NA",
        None,
    ]
    names = ["key", *rng.sample(["first name", "two\nlines", "kg, net", "z"], rng.randint(1, 3))]
    rows = [
        [f"k{row}", *rng.choices(awkward, k=len(names) - 1)] for row in range(rng.choice([1, 5, 150, 300]))
    ]
    text = io.StringIO(newline="")
    text.write(rng.choice(["", end, f"Title{end}{end}", f"{end}{end}Title{separator}{end}"]))
    for row in [names, *rows]:
        line = io.StringIO(newline="")
        csv.writer(line, delimiter=separator).writerow(row)
        text.write(line.getvalue()[:-2] + end + rng.choice([""] * 200 + [end, f" {end}"]))
    assert read_table(saved(text.getvalue())).to_pylist() == [
        dict(zip(names, row, strict=True)) for row in rows
    ]
