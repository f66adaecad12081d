import json

import numpy as np
import pytest
from scipy.stats import norm

from follmer import FollmerError
from follmer.engine.options import Options
from follmer.statistics.evaluation import SHOWN_ROWS, evaluate
from follmer.statistics.intervals import calibrate
from follmer.statistics.scores import crps, energy_score
from tests.statistics.laws import JUMP, built, fitted, simulate, stacked


def normal_crps(error):
    return error * (2 * norm.cdf(error) - 1) + 2 * norm.pdf(error) - np.pi**-0.5


def normal_rows(rows, targets=1):
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (rows, 1)).astype(np.float32)
    return features, features + rng.normal(size=(rows, targets))


@pytest.mark.parametrize("count", [2, 3, 20])
def test_scores_are_unbiased_with_few_draws(count):
    draws = np.random.default_rng(0).normal(size=(100_000, 2, count))
    assert crps(draws, np.full((100_000, 2), 0.7)).mean() == pytest.approx(normal_crps(0.7), abs=0.004)
    # At the centre of a standard normal plane, both distances have Rayleigh laws.
    truth = np.sqrt(np.pi / 2) - np.sqrt(np.pi) / 2
    assert energy_score(draws, np.zeros((100_000, 2))).mean() == pytest.approx(truth, abs=0.004)


def test_a_normal_model_gets_its_closed_form_scores():
    features, y = normal_rows(1000)
    y[::10] = np.nan
    summary = json.loads(json.dumps(evaluate(built(), features, y, levels=[0.9]).summary(), allow_nan=False))
    errors, half = (y - features)[~np.isnan(y)], norm.ppf(0.95)
    assert (summary["rows"], summary["rows_without_target"]) == (900, 100)
    assert summary["log_score"] == pytest.approx(-norm.logpdf(errors).mean(), abs=1e-4)
    scores = summary["targets"]["y0"]
    assert scores["crps"] == pytest.approx(normal_crps(errors).mean(), abs=0.004)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-5)
    expected = {"level": 0.9, "coverage": np.mean(np.abs(errors) <= half), "width": 2 * half}
    assert scores["intervals"] == [pytest.approx(expected)]


def test_ties_inflate_coverage_but_not_pit_coverage():
    features, y = normal_rows(4000)
    summary = evaluate(built(whole=True), features, np.round(y), levels=[0.5], draws=2).summary()
    (found,) = summary["targets"]["y0"]["intervals"]
    assert found["coverage"] > 0.7
    assert found["pit_coverage"] == pytest.approx(0.5, abs=0.025)


def test_chunks_change_nothing(monkeypatch):
    features, y = normal_rows(500, 2)
    y[100:130, 1] = np.nan
    model = built(JUMP, targets=2, whole=True)
    whole = evaluate(model, features, y, draws=20)
    monkeypatch.setattr("follmer.statistics.row_scores.rows_per_chunk", lambda *_: 77)
    parts = evaluate(model, features, y, draws=20)
    for ours, theirs in zip(parts.checks[0], whole.checks[0], strict=True):
        assert vars(ours) == pytest.approx(vars(theirs))
    assert parts.energy_score == pytest.approx(whole.energy_score, rel=1e-12)
    np.testing.assert_allclose(parts.crps, whole.crps, rtol=1e-12)
    np.testing.assert_array_equal(parts.pit_counts, whole.pit_counts)
    np.testing.assert_array_equal(parts.shown_y, whole.shown_y)
    assert len(whole.shown_y) == SHOWN_ROWS


def test_conformal_coverage_is_given_at_the_levels_that_calibration_supports():
    features, y = normal_rows(49)
    model = calibrate(built(unit=0.2), features, y)
    low, high = evaluate(model, features, y, levels=[0.8, 0.99]).summary()["targets"]["y0"]["intervals"]
    assert low["conformal_coverage"] == 40 / 49
    assert "conformal_coverage" not in high


def test_a_stochastic_solver_is_scored_from_its_draws():
    model, (table, y) = fitted("heavy"), simulate("heavy", 300, 1)
    given = model, model.encoder.encode(table), y[:, None]
    ode, sde = evaluate(*given), evaluate(*given, Options(solver="exponential", steps=30))
    assert sde.log_score is None
    assert sde.crps == pytest.approx(ode.crps, rel=0.02)
    np.testing.assert_allclose(sde.intervals["coverage"], ode.intervals["coverage"], atol=0.05)


def test_a_bootstrap_is_scored_by_its_fit_to_the_real_data():
    given, first = normal_rows(20), built([(0.0, 0.0)])
    assert (
        evaluate(stacked([first, built([(0.0, 5.0)])]), *given).summary() == evaluate(first, *given).summary()
    )


def test_an_impossible_outcome_still_gives_valid_json():
    assert evaluate(built(lower=0.0), *normal_rows(20)).summary()["log_score"] is None


@pytest.mark.parametrize("rows", [0, 3])
def test_no_usable_row_is_refused(rows):
    with pytest.raises(FollmerError, match="nothing to evaluate"):
        evaluate(built(), np.zeros((rows, 1), np.float32), np.full((rows, 1), np.nan))
