"""What `evaluate` finds, with a model whose law is x + N and outcomes that depart from it in known ways."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom, gamma, norm

from follmer import FollmerError, Predictor
from follmer.statistics.chance import share_range, simulated_range
from follmer.statistics.scores import featureless_crps
from follmer.statistics.segments import segments_of
from tests.statistics.laws import built, fitted, simulate


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1, 1, count), rng.normal(size=count)


def evaluated(model, x, y, **more):
    return Predictor(model).evaluate(x[:, None], y, n_samples=200, levels=[0.9], threads=1, **more)


def kinds_off(found):
    return {check.kind for check in found.checks[0] if check.off}


@pytest.mark.parametrize(
    ("model", "outcomes", "kind", "words"),
    [
        ({}, lambda x, e: x + e + 0.2, "total", "The total is"),
        ({}, lambda x, e: 0.6 * x + e, "fifth", "lowest fifth"),
        ({}, lambda x, e: x + 1.2 * e, "coverage", "90% interval"),
        ({}, lambda x, e: x + np.where(e > 2, 2 * e, e), "tail", "above the 99.9% quantile"),
        ({}, lambda x, e: np.minimum(x + e, 2.25), "mass", "equal to 2.25"),
        ({}, lambda x, e: np.tanh((x + e) / 3) * 3, "extreme", "above the largest"),
        ({}, lambda x, e: np.round(x + e, 2), "values", "other rows also take"),
        ({"lower": 0.0}, lambda x, e: np.abs(x + e), "mass", "equal to 0 is 0.0%"),
        ({"lower": 0.0}, lambda x, e: np.where(x + e > 0.2, x + e, 0), "mass", "equal to 0 is 5"),
    ],
)
def test_each_kind_of_fault_is_found(model, outcomes, kind, words):
    x, noise = rows(2000)
    found = evaluated(built(**model), x, outcomes(x, noise))
    assert kind in kinds_off(found)
    assert words in " ".join(found.summary()["findings"])


def test_a_right_model_rarely_raises_a_finding_however_many_checks_there_are():
    alarms = 0
    for seed in range(30):
        x, noise = rows(300, seed)
        model, y = [(built(), x + noise), (built(whole=True, lower=0.0), np.round(x + noise).clip(0))][
            seed % 2
        ]
        weights = np.exp(x) if seed % 3 else None
        alarms += bool(evaluated(model, x, y, by=np.arange(300) % 12, sample_weight=weights).findings)
    assert alarms <= 3


def test_ranges_of_chance_match_exact_ones():
    assert share_range(0.01, np.ones(2000), 0.002) == pytest.approx(
        binom.ppf([0.001, 0.999], 2000, 0.01) / 2000
    )
    law, rng = gamma(3), np.random.default_rng(0)
    low, high = np.array([simulated_range(law.rvs(500, rng), 0.002) for _ in range(200)]).T
    assert 0.0002 < np.mean(law.cdf(low) + law.sf(high)) < 0.002


def test_skill_and_pinball_loss_have_their_closed_forms():
    x, noise = rows(2000)
    y = x + noise
    scores = evaluated(built(), x, y).summary()["targets"]["y0"]
    featureless = np.abs(y[:, None] - y).sum() / (2 * 2000 * 1999)
    assert featureless_crps(y[:, None], np.ones(2000)).mean() == pytest.approx(featureless)
    assert scores["skill"] == pytest.approx(1 - scores["crps"] / featureless)
    for own in scores["quantiles"]:
        errors = noise - norm.ppf(level := own["level"])
        assert own["pinball"] == pytest.approx(
            np.maximum(level * errors, (level - 1) * errors).mean(), rel=1e-3
        )
    assert "no features" in evaluated(built(), x, noise - x).findings[0]


def test_a_weight_counts_as_that_many_rows():
    x, noise = rows(200)
    y, weights = x + noise * (1 + (x > 0)), np.where(x > 0, 4, 1) * (x > -0.9)
    weighted = evaluated(built(), x, y, sample_weight=weights)
    repeated = evaluated(built(), x.repeat(weights), y.repeat(weights))
    assert weighted.rows == np.count_nonzero(weights)
    assert weighted.crps == pytest.approx(repeated.crps, rel=0.02)
    for name in ("rmse", "pinball", "log_score"):
        assert getattr(weighted, name) == pytest.approx(getattr(repeated, name))
    assert weighted.intervals["coverage"] == pytest.approx(repeated.intervals["coverage"])
    assert weighted.checks[0][0].observed == pytest.approx(weights @ y)
    np.testing.assert_allclose(weighted.pit_counts * repeated.rows / weighted.rows, repeated.pit_counts)


def test_by_scores_each_segment_and_names_the_one_that_is_off():
    x, noise = rows(900)
    shop = np.array(["b", "a", "<c>"]).repeat(300)
    y = x + noise + (shop == "b") / 2
    found = evaluated(built(), x, y, by=pd.Series(shop, name="shop"))
    segments = json.loads(json.dumps(found.summary(), allow_nan=False))["targets"]["y0"]["segments"]
    assert [own["segment"] for own in segments] == ["<c>", "a", "b"]
    assert segments[2]["rmse"] == pytest.approx(np.sqrt(np.mean((y - x)[:300] ** 2)), rel=1e-3)
    assert [check.subject for check in found.checks[0] if check.off and check.kind == "segment mean"] == [
        "The mean where shop is b"
    ]


def test_numbers_of_many_values_are_cut_in_ranges():
    table = pd.DataFrame({"age": [*range(100), np.nan], "floor": [10, 9, -1] * 33 + [9, np.nan]})
    assert segments_of(table, "floor").labels == ("-1", "9", "10", "missing")
    found = segments_of(table, "Age")
    assert found.labels == ("0 to 19", "20 to 39", "40 to 59", "60 to 79", "80 to 99", "missing")
    assert np.bincount(found.codes).tolist() == [20] * 5 + [1]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sample_weight": [1, -1, 1]}, "row 2"),
        ({"sample_weight": [1, np.nan, 1]}, "row 2"),
        ({"sample_weight": [0, 0, 0]}, "zero"),
        ({"sample_weight": [1, 1]}, "rows"),
        ({"by": "region"}, "no column"),
        ({"by": 0.5}, "one value a row"),
    ],
)
def test_bad_weights_and_segments_are_refused(given, words):
    with pytest.raises(FollmerError, match=words):
        evaluated(built(), *rows(3), **given)


def test_drivers_tell_the_middle_from_the_spread():
    (own,) = evaluated(built(), *rows(1000)).summary()["targets"]["y0"]["drivers"]
    assert own == pytest.approx({"column": "x0", "middle": 2 / 3, "spread": 0, "tail": 0}, abs=0.04)
    found = Predictor(fitted("counts")).evaluate(*simulate("counts", 300, 1), n_samples=200, threads=1)
    assert (found.drivers["x0"] > 3 * found.drivers["x1"]).all()
