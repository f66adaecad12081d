import numpy as np
import pandas as pd
import pytest

from follmer.errors import FollmerError
from follmer.tables.notices import Notices
from follmer.tables.state import from_state, to_state
from follmer.tables.training import prepare


def heard(encoder, rows):
    encoder.encode(rows, notices := Notices())
    return notices.messages()


def test_a_notice_counts_the_rows_far_outside_and_names_the_column():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=1000), "dose": rng.uniform(0, 10, 1000)})
    encoder = from_state(*to_state(prepare(X, rng.normal(size=1000)).encoder))
    assert heard(encoder, {"age": [0] * 7, "dose": [5, 10.2, 12, 15, 20, 50, -3]}) == [
        "Column 'dose' lies far outside its training range in 5 rows (rows 3, 4, 5, 6, 7). "
        "The answers there are extrapolated."
    ]


@pytest.mark.parametrize("law", ["normal", "uniform", "exponential"])
def test_fresh_rows_from_the_same_law_get_no_notice(law):
    draw = getattr(np.random.default_rng(0), law)
    assert not heard(prepare(draw(size=(500, 3)), draw(size=500)).encoder, draw(size=(1000, 3)))


DAYS = pd.date_range("2024-01-01", periods=50)
TABLE = pd.DataFrame({"Week no": np.arange(50), "day": DAYS, "shop": ["a", "b"] * 25, "one": 1})


@pytest.mark.parametrize(
    ("extra", "time", "found"),
    [
        ({}, "auto", "day"),
        ({"born": DAYS[::-1]}, "auto", None),
        ({}, None, None),
        ({}, "week_NO", "Week no"),
        ({}, 0, "Week no"),
    ],
)
def test_the_time_column(extra, time, found):
    encoder = prepare(TABLE.assign(**extra), np.arange(50), time=time).encoder
    assert encoder.time == from_state(*to_state(encoder)).time == found


@pytest.mark.parametrize("time", ["shop", "one", "dya", 4, -1, True, 1.5, ["day"]])
def test_a_column_that_cannot_be_the_time_is_refused(time):
    with pytest.raises(FollmerError, match=r"time|dya"):
        prepare(TABLE, np.arange(50), time=time)
