"""Totals against numpy's sums of `sample`'s draws, and shared shocks against the laws that made the data."""

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest, norm

from follmer import FollmerError, FollmerRegressor, Predictor, load
from follmer.cli import main
from follmer.engine.model import Model
from follmer.kernels.law_spec import Support
from follmer.replicates import Replicates
from follmer.statistics.totals import Totals
from follmer.train.shocks import correlations
from tests.export.models import with_generator
from tests.statistics.laws import JUMP, built, fitted, simulate

ZEROS = Support(floor=0.0, softness=2.0, least=0.0, masses=np.zeros(1))


def with_shock(model, correlation=0.4):
    return replace(model, group_correlation=np.full(model.targets, correlation))


def sites(count, seed):
    """Each site's rows share 64% of their noise's variance."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=10 * count), "site": np.arange(10 * count) // 10})
    noise = 0.8 * rng.normal(size=count)[table["site"]] + 0.6 * rng.normal(size=10 * count)
    return table.assign(y=table["x"] + noise)


@functools.cache
def fitted_by_site():
    table = sites(200, 0)
    return FollmerRegressor(max_steps=200, random_state=0, threads=1).fit(
        table[["x"]], table["y"], groups=table["site"]
    )


LAWS = {
    "plain": built(knots=17),
    "format 1": built(lower=0.0),
    "generated counts": with_generator(built(knots=17, whole=True, unit=3.0)),
    "mostly zeros": built(knots=17, support=ZEROS, chances=[0.9]),
    "an inner mass": built(knots=17, support=Support(masses=np.array([0.0, 1.0])), chances=[0.7, 0.1]),
    "pair": built(JUMP, targets=2),
}


@pytest.mark.parametrize("law", LAWS)
@given(
    rows=st.integers(0, 70),
    scenarios=st.sampled_from([1, 7, 130, 601, 4999]),
    layered=st.booleans(),
    grouped=st.booleans(),
    seed=st.integers(0, 2**64 - 1),
)
def test_totals_are_the_sums_of_samples_draws(law, rows, scenarios, layered, grouped, seed):
    model, rng = Predictor(with_shock(LAWS[law])), np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows, 1))
    by, weights, groups = rng.integers(0, 3, rows), rng.normal(size=rows), rng.integers(0, 9, rows)
    groups = groups if grouped else None
    layer = {"deductible": rng.normal(size=rows), "limit": 2.5} if layered else {}
    found = model.totals(X, scenarios, seed, by=by, weights=weights, groups=groups, **layer)
    draws = model.sample(X, scenarios, seed, groups=groups).T
    terms = weights * (np.clip(draws - layer["deductible"], 0, 2.5) if layered else draws)
    assert found.segments.tolist() == sorted(set(by))
    assert found.draws.shape == (len(set(by)), scenarios, *[2] * (law == "pair"))
    for segment, sums, count in zip(found.segments, found.draws, found.rows, strict=True):
        np.testing.assert_allclose(sums, terms[..., by == segment].sum(axis=-1).T, rtol=1e-12, atol=1e-11)
        assert count == np.sum(by == segment)


@pytest.mark.parametrize("options", [{"precision": "float32"}, {"solver": "exponential", "steps": 5}])
def test_integrated_draws_are_summed_too(options):
    model, X = Predictor(fitted("zeros")), simulate("zeros", 20, 1)[0]
    np.testing.assert_allclose(
        model.totals(X, 50, **options).draws[0], model.sample(X, 50, 0, **options).sum(0)
    )


@pytest.mark.parametrize("groups", [None, "site"])
def test_chunks_threads_and_files_change_no_bit(groups, tmp_path, monkeypatch):
    model = Predictor(with_shock(fitted("zeros")))
    table = pd.DataFrame(simulate("zeros", 500, 1)[0]).add_prefix("x")
    table = table.assign(
        zone=np.arange(500) // 45 % 11, site=np.arange(500) % 37, w=np.geomspace(1e-3, 1e3, 500)
    )
    table.to_csv(tmp_path / "rows.csv", index=False)
    ask = functools.partial(model.totals, n_samples=2000, by="zone", weights="w", groups=groups)
    whole = ask(table, threads=1)
    np.testing.assert_array_equal(ask(table, threads=3).draws, whole.draws)
    monkeypatch.setattr("follmer.jobs.totals.batch_rows", lambda model: 37)
    streamed = ask(tmp_path / "rows.csv")
    np.testing.assert_array_equal(streamed.draws, whole.draws)
    assert streamed.segments.tolist() == list(range(11))


def test_a_bootstraps_scenarios_come_from_each_replicate_in_turn():
    shifted = [built([(-100.0, slope)]) for slope in (9.0, 0.0, 1.0, 2.0)]
    boot, X = Replicates(Model.join(shifted)), np.zeros((5, 1))
    found = boot.totals(X, 899)
    expected = boot.sample(X, 300, 0)[1:].sum(axis=1).T.ravel()[:899]
    np.testing.assert_allclose(found.draws[0], expected)
    # Three replicates, 500 apart, pin the mean down no better than three values would.
    assert found.summary()["y0_mean_error"] == pytest.approx(500 / np.sqrt(3), rel=0.02)


def test_measures_and_their_errors_match_repeated_simulation():
    draws = np.random.default_rng(0).normal(size=(300, 4000))
    found = Totals(np.arange(300), draws, np.ones(300), ("y",), "run", None, 0)
    summary = found.summary([0.5, 0.99, 0.9999], [0.95])
    truths = {
        "mean": 0,
        "q0.5": 0,
        "q0.99": norm.ppf(0.99),
        "shortfall_0.95": norm.pdf(norm.ppf(0.95)) / 0.05,
    }
    for name, truth in truths.items():
        assert summary[f"y_{name}"].mean() == pytest.approx(truth, abs=0.015)
        assert summary[f"y_{name}_error"].mean() == pytest.approx(summary[f"y_{name}"].std(), rel=0.12)
    assert np.isnan(summary["y_q0.9999_error"]).all()
    np.testing.assert_allclose(found.expected_shortfall(0.99), np.sort(draws)[:, -40:].mean(axis=1))
    assert found.quantile([0.9, 0.1]).shape == (300, 2)
    assert "and 280 more" in repr(found)


@pytest.mark.parametrize(
    ("by", "segments"),
    [
        (["b", None, "007", "b"], ["007", "b", ""]),
        (pd.Categorical([10, 9, 10, -1]), [-1, 9, 10]),
        ([0.5, 2, np.nan, 2], [0.5, 2, np.nan]),
        ([True, False, True, True], [False, True]),
        (
            np.array(["2024-02-01", "2024-01-01"] * 2, "M8[s]"),
            np.array(["2024-01-01", "2024-02-01"], "M8[D]"),
        ),
    ],
)
def test_segments_keep_their_values(by, segments):
    np.testing.assert_array_equal(Predictor(built()).totals(np.zeros((4, 1)), 2, by=by).segments, segments)


def test_a_shock_correlates_a_groups_rows_and_leaves_each_rows_law():
    model = Predictor(with_shock(built(targets=2)))
    draws = model.sample(np.zeros((5, 1)), 20_000, 0, groups=["a", "b", "a", None, None])
    expected = np.eye(10)
    expected[[0, 1, 4, 5], [4, 5, 0, 1]] = 0.4
    columns = draws.transpose(0, 2, 1).reshape(10, -1)
    np.testing.assert_allclose(np.corrcoef(columns), expected, atol=0.025)
    assert min(kstest(column, "norm").pvalue for column in columns) > 0.001
    np.testing.assert_array_equal(
        model.sample(np.zeros((2, 1)), 20_000, 0, groups=["a", None], first_row=2), draws[2:4]
    )


@pytest.mark.parametrize(("zeros", "slack"), [(0.0, 0.02), (0.7, 0.035), (0.97, 0.07)])
@pytest.mark.parametrize(("group", "period"), [(0.0, 0.0), (0.3, 0.0), (0.15, 0.35)])
def test_correlations_are_recovered_even_from_point_masses(zeros, slack, group, period):
    rng = np.random.default_rng(1)
    groups, periods = np.arange(60_000) // 20, rng.integers(0, 3000, 60_000)
    parts = rng.normal(size=(3, 60_000))
    scores = np.sqrt([group, period, 1 - group - period]) @ [parts[0][groups], parts[1][periods], parts[2]]
    u = norm.cdf(scores)
    limits, weights = (np.where(u < zeros, 0, u), np.maximum(u, zeros)), np.ones(60_000)
    found = correlations(limits, weights, groups, periods, limits, weights)
    assert found == pytest.approx((group, period), abs=slack)


def test_a_fit_by_group_covers_new_groups_totals_by_default(tmp_path):
    fitted_by_site().save(tmp_path / "model")
    model, table = load(tmp_path / "model"), sites(300, 1)
    observed = table.groupby("site")["y"].sum()

    def coverage(**more):
        return observed.between(*model.totals(table, 1000, by="site", **more).quantile([0.05, 0.95]).T).mean()

    assert 0.85 < coverage() < 0.95
    assert coverage(groups=False) < 0.6
    assert model.totals(table[["x"]], 10).shared is None


def test_a_new_days_hours_share_a_shock_and_a_forecasts_days_share_its_drift():
    """Random folds let the fit learn its own days' levels, so their residuals show almost no correlation."""
    table = sites(300, 2)
    table["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(24 * table["site"] + table.index % 10, "h")
    seen, new = table[table["site"] % 3 != 1], table[table["site"] % 3 == 1]
    model = FollmerRegressor(max_steps=200, random_state=0, threads=1).fit(seen[["x", "when"]], seen["y"])
    found = model.totals(new, 4000, by="site")
    assert new.groupby("site")["y"].sum().between(*found.quantile([0.05, 0.95]).T).mean() >= 0.7
    assert found.draws.std(axis=1).mean() == pytest.approx(np.sqrt(100 * 0.64 + 10 * 0.36), rel=0.25)
    assert abs(np.corrcoef(found.draws[:2])[0, 1]) < 0.05
    draws = model.sample(new[:50], 4000, 0, groups="when")
    np.testing.assert_allclose(found.draws[:5], draws.reshape(5, 10, 4000).sum(axis=1))
    later = model.totals(table[-20:].assign(when=table["when"] + pd.Timedelta(days=20)), 4000, by="site")
    assert np.corrcoef(later.draws)[0, 1] > 0.2


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"weights": [1, np.nan, 1]}, "weight is missing or infinite in row 2"),
        ({"limit": -1}, "limit is missing or negative."),
        ({"deductible": np.inf}, "deductible"),
        ({"by": [1, 2]}, "rows"),
        ({"by": "zone"}, "no column"),
        ({"groups": [1, 1, 2]}, "learnt no shock"),
        ({"n_samples": 0}, "whole number"),
        ({"n_samples": 2**31 - 1, "by": [1, 2, 3], "X": np.zeros((3, 1))}, "fewer segments or scenarios"),
        ({"X": "rows.csv", "weights": [1, 2]}, "must be a column's name"),
        ({"client": "tcp://127.0.0.1:1"}, "on disk"),
    ],
)
def test_mistakes_are_refused(given, words):
    with pytest.raises(FollmerError, match=words):
        Predictor(built()).totals(**{"X": np.zeros((3, 1))} | given)


def test_the_commands_give_what_python_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, table = fitted_by_site(), sites(6, 3).assign(zone=["<i>", "=1+1", "007"] * 20, cap=2)
    model.save("model")
    table.to_csv("rows.csv", index=False)
    line = "totals model rows.csv -n 500 --by zone --weight x --deductible 0.5 --limit cap --seed 4"
    assert main(f"{line} -o summary.parquet --draws-to draws.npy --report r.html".split()) == 0
    assert "shocks shared by site" in capsys.readouterr().err
    found = model.totals(table, 500, 4, by="zone", weights="x", deductible=0.5, limit=2)
    np.testing.assert_allclose(np.load("draws.npy"), found.draws)
    written = pd.read_parquet("summary.parquet")
    assert written["segment"].tolist() == ["007", "<i>", "=1+1"]
    np.testing.assert_allclose(written["y_q0.995"], found.quantile(0.995))
    page = (tmp_path / "r.html").read_text()
    assert all(words in page for words in ("Upper tail", "&lt;i&gt;", "Monte Carlo error"))
    assert main(f"{line} -o same.csv --draws-to same.csv".split()) == 1

    assert (
        main(["sample", "model", "rows.csv", "-n", "50", "--group", "site", "--seed", "4", "-o", "draws.npy"])
        == 0
    )
    np.testing.assert_array_equal(np.load("draws.npy"), model.sample(table, 50, 4, groups="site"))


def test_a_bootstraps_long_rows_keep_their_shocks(tmp_path, monkeypatch):
    monkeypatch.setattr("follmer.jobs.work.PIECE_VALUES", 7)
    boot, table = (
        Replicates(with_shock(Model.join([built(knots=17)] * 2))),
        pd.DataFrame({"x0": [0, 1], "g": 5}),
    )
    table.to_csv(tmp_path / "rows.csv", index=False)
    boot.sample_to(tmp_path / "rows.csv", tmp_path / "draws.npy", 30, 0, groups="g")
    expected = boot.sample(table, 30, 0, groups="g").swapaxes(0, 1).reshape(2, 60)
    np.testing.assert_array_equal(np.load(tmp_path / "draws.npy"), expected)


@pytest.mark.parametrize("change", [{"group_correlation": np.ones(1)}, {"period_correlation": np.zeros(1)}])
def test_a_file_with_impossible_shocks_is_refused(change, tmp_path):
    Predictor(replace(built(), **change)).save(tmp_path / "model")
    with pytest.raises(FollmerError, match="shocks are out of range"):
        load(tmp_path / "model")
