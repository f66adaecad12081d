import re
from xml.etree import ElementTree

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from follmer.reports.svg import band, bars, chart, line, points


def labels(root, anchor):
    return [text for text in root.iterfind("{*}text") if text.get("text-anchor") == anchor]


def test_a_point_lies_at_the_ticks_that_name_it():
    root = ElementTree.fromstring(chart([points([20], [-4])], x_range=(0, 100), y_range=(-10, 0)))
    x, y = map(float, re.findall(r"[\d.]+", root.find("{*}svg/{*}g/{*}path").get("d"))[:2])
    assert {text.text: float(text.get("x")) for text in labels(root, "middle")}["20"] == x
    heights = {text.text: float(text.get("y")) for text in labels(root, "end")}
    assert abs(heights["−4"] - y) <= 4.1  # a label's baseline is a little under its tick
    assert heights["−10"] > heights["0"]


@given(st.lists(st.floats(), max_size=5), st.text())
def test_any_numbers_and_words_give_a_well_formed_chart(values, words):
    marks = [
        line(values, values, label=words),
        band(values, 0, values),
        bars(values, 0, 1),
        points(values, 1),
    ]
    root = ElementTree.fromstring(chart(marks, words, words, words))
    assert not re.search("nan|inf", "".join(value for part in root.iter() for value in part.attrib.values()))


@given(st.sampled_from([0, 1, -1e3, 1e9]), st.integers(-4, 12), st.floats(1, 9))
def test_tick_labels_are_distinct_and_true(offset, power, size):
    values = offset + np.array([0, size * 10.0**power])
    found = labels(ElementTree.fromstring(chart([line([0, 1], values)])), "end")
    numbers = [float(text.text.replace("−", "-").replace(",", "")) for text in found]
    assert len(numbers) >= 2
    np.testing.assert_allclose(np.diff(numbers), numbers[1] - numbers[0], rtol=0.01)
    assert numbers[1] > numbers[0] >= values[0] - 0.05 * np.ptp(values)
