from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from follmer import Predictor
from follmer.reports import write_report
from follmer.statistics.evaluation import evaluate
from tests.statistics.laws import built, fitted, simulate

TAGS = "html head meta title style body h1 h2 h3 p ul li table tr th td div"
TAGS += " svg g rect path polyline polygon text"
MARKUP = '<script>alert("x")</script> & <img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(tmp_path):
    def write(model, y=(0.0, 1.0, 2.0)):
        y = np.tile(np.array(y)[:, None], model.targets)
        write_report(evaluate(model, np.zeros((len(y), 1), np.float32), y), model, tmp_path / "report.html")
        return Page(tmp_path / "report.html")

    return write


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("law", "words"),
    [("bimodal", "density"), ("counts", "probability"), ("zeros", "PIT coverage"), ("pair", "Energy score")],
)
def test_the_page_holds_the_scores_and_every_chart_and_fetches_nothing(law, words, tmp_path):
    found = Predictor(fitted(law)).evaluate(*simulate(law, 40, 1), report=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    charts = {"Calibration", "PIT histogram", "Intervals against outcomes", "outcome", "held-out loss"}
    assert {words, f"{found.crps[0]:#.4g}", *charts} <= set(page.texts)
    assert page.tags <= set(TAGS.split())
    assert not page.attributes & {"src", "href"}


def test_a_point_mass_is_labelled_with_its_probability(report):
    assert "50% at 0" in report(built(lower=0.0)).texts


def test_names_and_the_record_stay_text(report):
    model = built()
    response = replace(model.response, names=(MARKUP,))
    page = report(
        replace(model, response=response, record={"curves": {MARKUP + "\ud800": [[0, 1], [9, 0.5]]}})
    )
    assert page.tags <= set(TAGS.split())
    assert {MARKUP, MARKUP + "\ufffd"} <= set(page.texts)


@pytest.mark.parametrize(
    "curves",
    [
        None,
        "text",
        [1],
        {"a": None},
        {"a": []},
        {"a": [1, 2]},
        {"a": [[0, "x"]]},
        {"a": [[10**999, 1]]},
        {"a": {}},
    ],
)
def test_odd_curves_are_passed_over(curves, report):
    assert "Training" not in report(replace(built(), record={"curves": curves})).texts


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (built(offset=0.25, unit=0.0), [0.25]),
        (built(offset=5000.0, unit=0.0, whole=True), [5000.0]),
        (built(offset=1e9, unit=1e-6), [1e9, 1e9]),
        (built(tail=3.0, lower=0.0), [-5.0, 1e29]),
        (built(unit=1e6, whole=True), [3.0, 1e6]),
        (built(targets=17), [0.0, 1.0]),
    ],
)
def test_awkward_laws_still_make_a_page(model, y, report):
    assert {"outcome", model.response.names[-1]} <= set(report(model, y).texts)
