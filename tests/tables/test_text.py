import numpy as np
import pandas as pd
import polars as pl
import pytest

from follmer.errors import FollmerError
from follmer.tables.notices import Notices
from follmer.tables.training import prepare


def read(cells):
    encoder = prepare({"c": cells}, np.zeros(len(cells))).encoder
    return encoder.numeric[0].kind, encoder.raw({"c": cells})[0][:, 0]


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        ([" 1 ", "+2.", "-.5e1", "−3", "3.0"], "number", [1, 2, -5, -3, 3]),
        (["1", "n/a", "NA", "NaN", "", " ", "#N/A"], "number", [1] + [np.nan] * 6),
        (["1,5", "1,234", "-7"], "number", [1.5, 1.234, -7]),
        (["9:30", "12:00:05 AM", "", "-0:01", "-1 days +23:00:00"], "number", [34200, 5, np.nan, -60, -3600]),
        (["1970-02", "Mar 1970", "1970Q2", "Q3 1970"], "date", np.array([31, 59, 90, 181]) * 86_400),
        ([" yes", "No ", "YES", "NA"], "boolean", [1, 0, 1, np.nan]),
        (["1,5", "1.234"], "number", [1.5, 1234]),
        (["950", "1,230", "12,345"], "number", [950, 1230, 12_345]),
        (["$1,234", "($2,000)", " $ -  ", "$ (5)"], "number", [1234, -2000, 0, -5]),
        (["12%", "0", "12.3 %", "-100%"], "number", [0.12, 0, 0.123, -1]),
        (["₹1,23,456.50", "inf"], "number", [123_456.5, np.inf]),
        (["Y", "N"], "boolean", [1, 0]),
    ],
)
def test_numbers_and_booleans(cells, kind, values):
    assert read(cells)[0] == kind
    np.testing.assert_array_equal(read(cells)[1], values)


@pytest.mark.parametrize(
    "pattern",
    ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", " %Y/%m/%d %H:%M:%S UTC", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p",
     "%d.%m.%Y %H:%M", "%d-%b-%Y %H:%M", "%B %d, %Y %H:%M", "%a, %d %b %Y %H:%M:%S GMT",
     "%A, %B %d, %Y %H:%M", "%d%b%Y %H:%M", "%d-%m-%y %H:%M"],
)  # fmt: skip
def test_dates(pattern):
    moments = pd.date_range("2023-12-28", periods=60, freq="7h", tz="UTC")
    kind, seconds = read([*moments.strftime(pattern), None])
    assert kind == "date"
    np.testing.assert_array_equal(seconds, [*(moment.timestamp() for moment in moments), np.nan])


@pytest.mark.parametrize("dress", ["{}", "${}", "{} €", "EUR {}", "R$ {}", "{} kr"])
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\u202f,", "'.", "\xa0."])
def test_numbers_as_a_spreadsheet_shows_them(dress, marks):
    rng = np.random.default_rng(0)
    values = (rng.choice([-1, 1], 60) * 10 ** rng.uniform(-2, 9, 60)).round(2)
    digits = [f"{abs(value):,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    cells = ["-" * int(value < 0) + dress.format(text) for value, text in zip(values, digits, strict=True)]
    np.testing.assert_array_equal(read(cells)[1], values)


def test_a_decimal_mark_carries_over_to_later_batches():
    encoder, notices = prepare({"c": [0, 2000]}, [0, 1]).encoder, Notices()
    encoder.encode({"c": ["0,5"]}, notices)
    assert encoder.encode({"c": ["1.234"]}, notices) == encoder.encode({"c": [1234]})


def test_time_zones_are_converted():
    assert read(["1970-01-01T02:00:00+01:00", "1970-01-01 00:30 UTC"])[1].tolist() == [3600, 1800]
    with pytest.raises(FollmerError, match="row 2: '1970-01-01 00:30' has no time zone, but others"):
        read(["1970-01-01T02:00:00+01:00", "1970-01-01 00:30"])


def test_the_order_of_day_and_month_carries_over_to_later_batches():
    encoder, notices = prepare({"c": ["2024-01-01", "2024-03-01"]}, [0, 1]).encoder, Notices()
    encoder.encode({"c": ["01/31/2024"]}, notices)
    assert encoder.encode({"c": ["02/01/2024"]}, notices) == encoder.encode({"c": ["2024-02-01"]})


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "#DIV/0!", "3"], "'c', row 2: '#DIV/0!' is a spreadsheet error"),
        (["1", "2", "about 12"], "'c', row 3: 'about 12' is not a number"),
        (["kg", "2", "3"], "row 1: 'kg' .* units"),
        (["999", "1,234", "12,345"], "row 2: '1,234' .* thousands separator"),
        (["1,234", "2,000"], "row 1: '1,234' .* thousands separator"),
        (["950", "1.230"], "row 2: '1.230' .* thousands separator"),
        (["1,5", "2.5", "1.234"], "row 3: '1.234' .* thousands separator"),
        (["12,34,5", "1"], "row 1: '12,34,5' is not a plain number"),
        (["$5", "€6.50"], "row 2: '€6.50' is not in the currency"),
        (["5%", "0", "6"], "row 3: '6' is not in the currency or the per cent"),
        (["-$-5", "6"], "row 1: .* is not a plain number"),
        *(
            ([form.format(n / 2) for n in range(50)], "row 1: .* is not a plain number")
            for form in ("{}kg", "{} years", "'{}", "{}°", "{} m²")
        ),
        (["#DIV/0!", "#DIV/0!", "0.5"], "row 1: '#DIV/0!' is a spreadsheet error"),
        ([f"24-01-{day:02}" for day in range(1, 9)], "row 1: '24-01-01' .* day or year may be first"),
        ([*map(str, range(300)), *["unknown"] * 700], "row 301: 'unknown'"),
        (["01/02/2024", "03/04/2024"], "row 1: '01/02/2024' is an ambiguous date"),
        (
            ["13/02/2024", "14/02/2024", "02/15/2024"],
            "row 3: '02/15/2024' is not a date, or not in the order",
        ),
        (["2024-02-28", "2024-02-30"], "row 2: '2024-02-30' is not a date"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(cells, message):
    with pytest.raises(FollmerError, match=message):
        read(cells)


def test_na_in_a_query_is_a_gap_unless_training_had_it_as_a_level():
    gaps, namibia = (prepare({"c": ["p", "", last]}, [0, 1, 2]).encoder for last in ("q", "NA"))
    assert gaps.raw({"c": ["NA", "n/a"]})[1].tolist() == [[""], [""]]
    assert namibia.raw({"c": ["NA"]})[1].tolist() == [["NA"]]


def test_a_yes_no_column_coded_as_1_and_2_is_refused():
    encoder = prepare({"c": ["yes", "no"]}, [0, 1]).encoder
    assert encoder.raw({"c": [0, 1]})[0].tolist() == [[0], [1]]
    with pytest.raises(FollmerError, match="'c', row 2: 2 is neither"):
        encoder.encode({"c": [1, 2]})


def test_polars_wide_integers_and_lazy_frames():
    frame = pl.DataFrame({"c": [1, None, 3]}, {"c": pl.Int128})
    np.testing.assert_array_equal(read(frame["c"])[1], [1, np.nan, 3])
    with pytest.raises(FollmerError, match="collect"):
        prepare(frame.lazy(), [1, 2, 3])


def test_one_bad_cell_among_many_is_found():
    cells = [f"{row}.5" for row in range(60_000)]
    cells[49_999] = "about 12"
    with pytest.raises(FollmerError, match="row 50000: 'about 12'"):
        read(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["NA", "NO", "DE"],
        ["yes", "no", "maybe"],
        ["F", "M"],
        ["2010-11", "2011-12", "2012-13"],
        ["36 months", "60 months"],
        [f"Store {n}" for n in range(30)] * 2,
        [f"{n}{seat}" for n in range(9) for seat in "ABC"] * 2,
    ],
)
def test_text_that_resembles_gaps_or_booleans_is_a_category(cells):
    assert set(prepare({"c": cells}, np.zeros(len(cells))).encoder.categorical[0].levels) == set(cells)
