"""predict, evaluate and calibrate, against the normal law that made the data."""

import io
import json

import numpy as np
import pytest
from scipy.stats import norm

from follmer.loading import load
from tests.cli.running import people, read_csv, true_mean


def table(result):
    return read_csv(io.StringIO(result.out))


def test_the_mean_is_the_default(follmer):
    found = table(follmer("predict model rows.csv"))
    assert list(found) == ["y_mean"]
    np.testing.assert_allclose(found["y_mean"], true_mean(read_csv("rows.csv")), atol=0.4)


def test_each_column_holds_what_its_label_says(follmer):
    follmer(
        "predict model rows.csv --quantiles 0.9,0.1,0.5 --interval 0.9,0.5 --exceed -1,2.5 --keep id -o o.csv"
    )
    found, rows = read_csv("o.csv"), read_csv("rows.csv")
    truth = norm(true_mean(rows))
    levels = {"q0.9": 0.9, "q0.1": 0.1, "q0.5": 0.5}
    levels |= {"lower_0.9": 0.05, "upper_0.9": 0.95, "lower_0.5": 0.25, "upper_0.5": 0.75}
    assert list(found) == ["id", *(f"y_{label}" for label in levels), "y_p_above_-1", "y_p_above_2.5"]
    assert found["id"].tolist() == rows["id"].tolist()
    for label, level in levels.items():
        assert np.abs(found[f"y_{label}"] - truth.ppf(level)).mean() < 0.15
    for value in (-1, 2.5):
        np.testing.assert_allclose(found[f"y_p_above_{value}"], truth.sf(value), atol=0.12)


def test_a_threshold_can_be_for_one_target(follmer):
    found = table(follmer("predict pair rows.csv --exceed 1 --exceed Z=4"))
    assert list(found) == ["y_p_above_1", "z_p_above_1", "z_p_above_4"]
    truth = norm(true_mean(read_csv("rows.csv")))
    for name, y in zip(found, (1, 0.75, 2.25), strict=True):
        assert np.abs(found[name] - truth.sf(y)).mean() < 0.03


def test_student_t_intervals_do_not_depend_on_the_pieces(follmer, monkeypatch):
    monkeypatch.setattr("follmer.jobs.work._PIECE_ROWS", 7)
    found = table(follmer("predict model rows.csv --interval 0.8 --method student-t -n 50 --seed 3"))
    expected = load("model").predict_interval(
        read_csv("rows.csv"), 0.8, "student-t", n_samples=50, random_state=3
    )
    np.testing.assert_array_equal(found, expected)


def test_scores_are_near_those_of_the_true_law(follmer, folder):
    test = read_csv("test.csv")
    errors = test["y"] - true_mean(test)
    scores = json.loads(follmer("evaluate model test.csv --json --levels 0.9,0.5 --report r.html").out)
    found = scores["targets"]["y"]
    crps = errors * (2 * norm.cdf(errors) - 1) + 2 * norm.pdf(errors) - 1 / np.sqrt(np.pi)
    assert scores["rows"] == 1000
    assert found["crps"] == pytest.approx(crps.mean(), rel=0.03)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.03)
    for interval, level in zip(found["intervals"], (0.9, 0.5), strict=True):
        assert interval["coverage"] == pytest.approx(level, abs=0.05)
        assert interval["width"] == pytest.approx(2 * norm.ppf((1 + level) / 2), rel=0.1)
    assert "<svg" in (folder / "r.html").read_text()
    text = follmer("evaluate model test.csv --levels 0.9,0.5").out
    assert f" {found['crps']:#.4g} " in text
    assert f"{found['intervals'][0]['coverage']:.1%}" in text


def test_outcomes_may_be_missing_or_under_another_name(follmer):
    test = read_csv("pair.csv")[:50].rename(columns={"y": "seen"})
    test.loc[:2, "seen"] = np.nan
    test.to_csv("t.csv", index=False)
    result = follmer("evaluate pair t.csv --target seen --target z --quiet")
    assert "47 rows" in result.out.splitlines()[0]
    assert "Energy score" in result.out
    assert result.err == "warning: Left out 3 rows with no target.\n"


def test_calibration_restores_coverage_when_the_noise_triples(follmer):
    for name, seed in (("held.csv", 3), ("later.csv", 4)):
        rows = people(1500, seed)
        rows.assign(y=3 * rows["y"] - 2 * true_mean(rows)).to_csv(name, index=False)
    follmer("calibrate model held.csv -o calibrated")

    def coverage(line):
        low, high = table(follmer(f"predict {line} later.csv --interval 0.9")).to_numpy().T
        return read_csv("later.csv")["y"].between(low, high).mean()

    assert coverage("calibrated") == pytest.approx(0.9, abs=0.035)
    assert coverage("calibrated --method quantile") == coverage("model") < 0.5


def test_evaluate_opens_with_what_is_off_and_takes_weights_and_segments(follmer):
    rows = people(600, 5).assign(shop=np.arange(600) % 2)
    rows.assign(y=rows["y"] + 3 * rows["shop"], w=1 - rows["shop"]).to_csv("shops.csv", index=False)
    lines = follmer("evaluate model shops.csv --by shop -n 200").out.splitlines()
    assert lines[0] == "What is off, on 600 rows:"
    assert any(line.startswith("- The mean where shop is 1 is") for line in lines)
    weighted = json.loads(follmer("evaluate model shops.csv --weight w -n 200 --json").out)
    assert weighted["targets"]["y"]["rmse"] == pytest.approx(1, abs=0.15)
