import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from follmer import FollmerError
from follmer.engine import laws
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.statistics.probabilities import cdf, log_prob
from follmer.statistics.summaries import mean, quantiles
from tests.statistics.laws import JUMP, built, column, fitted, kinked, simulate, stacked

X = column(-1.5, -0.25, 0, 0.875)


def hinge(at):
    """E max(w − at, 0) for a standard normal w."""
    return norm.pdf(at) - at * norm.sf(at)


def test_quantiles_are_exact_and_in_the_order_given():
    levels = np.array([0.9, 0.1, 0.5, 1e-9, 0.63, 0.9])
    found = quantiles(built(JUMP, offset=1e9, unit=3.0), X, levels)[0, :, :, 0]
    np.testing.assert_allclose(found - 1e9, 3 * (X + kinked(JUMP, norm.ppf(levels))), atol=1e-4)


@given(st.lists(st.floats(1e-12, 1 - 1e-12), min_size=2, max_size=9))
def test_quantiles_never_cross_even_where_the_map_turns_back(levels):
    found = quantiles(built([(1.0, -3.0), (-30.0, -1.0), (-30.0, 1.0)]), X, levels)[0, :, :, 0]
    assert (np.diff(found[:, np.argsort(levels)]) >= 0).all()


@pytest.mark.parametrize("levels", [[95], [0.5, 0], 1, [np.nan], [], "median", [[0.5]], None])
def test_a_level_outside_0_and_1_is_refused(levels):
    with pytest.raises(FollmerError, match="level"):
        quantiles(built(), X, levels)


@given(st.floats(-2, 2), st.floats(0.01, 1), st.floats(0, 8))
def test_the_mean_of_two_modes(at, width, rise):
    kinks = [(at, rise / width), (at + width, -rise / width)]
    truth = X + sum(slope * hinge(place) for place, slope in kinks)
    spread = kinked(kinks, norm.ppf(np.linspace(0.001, 0.999, 999))).std()
    np.testing.assert_allclose(mean(built(kinks), X)[0], truth, atol=0.005 * spread)


def test_the_mean_of_a_heavy_tail():
    def stretch(centre):  # E[exp(e) − 1 − e] for e = max(centre + w − 1, 0)
        return np.exp(centre - 0.5) * norm.cdf(centre) - norm.cdf(centre - 1) - hinge(1 - centre)

    np.testing.assert_allclose(mean(built(tail=1.0), X)[0], X + stretch(X) - stretch(-X), atol=3e-3)


def test_the_mean_with_a_point_mass_or_a_bound():
    np.testing.assert_allclose(mean(built(lower=0.0), X)[0], hinge(-X), atol=2e-3)
    np.testing.assert_allclose(mean(built(atoms=[(0, 1.5)]), X)[0], hinge(1.5 - X) - hinge(X), atol=3e-3)


@pytest.mark.parametrize("unit", [0.02, 0.3, 1.0, 7.0, 1e6])
def test_the_mean_of_whole_numbers(unit):
    centres = 5.49 + unit * X.astype(float)
    truth = norm.sf(np.arange(200) + 0.5, centres, unit).sum(axis=1, keepdims=True)
    if unit > 100:
        truth = unit * hinge(-centres / unit)
    found = mean(built(offset=5.49, unit=unit, whole=True, lower=0.0), X)[0]
    np.testing.assert_allclose(found, truth, atol=3e-3 * max(unit, 0.5))


@pytest.mark.parametrize("targets", [1, 2])
@pytest.mark.parametrize(("value", "whole"), [(5000.0, True), (0.1, False)])
def test_a_constant_comes_back_exactly(value, whole, targets):
    model = built(JUMP, offset=value, unit=0.0, whole=whole, targets=targets)
    assert (mean(model, X) == value).all()
    assert (quantiles(model, X, [0.01, 0.99]) == value).all()


@pytest.mark.parametrize("law", ["bimodal", "heavy", "counts", "zeros", "pair"])
def test_a_fitted_model_agrees_with_many_of_its_draws(law):
    model = fitted(law)
    features = model.encoder.encode(simulate(law, 6, 1)[0])
    draws = sample(model, features, 100_000, 2, Options(precision="float32"))[0]
    assert (np.abs(mean(model, features)[0] - draws.mean(axis=1)) < 0.015 * draws.std(axis=1)).all()
    levels = np.array([0.05, 0.5, 0.8])
    found, slack = quantiles(model, features, levels)[0][:, :, None], 0.006 if model.targets == 1 else 0.02
    assert ((draws[:, None] < found).mean(axis=2) < levels[:, None] + slack).all()
    assert ((draws[:, None] <= found).mean(axis=2) > levels[:, None] - slack).all()


@pytest.mark.parametrize("law", ["bimodal", "counts", "pair"])
def test_no_result_depends_on_the_chunk_the_threads_or_the_order_of_rows(law, monkeypatch):
    model, (table, y) = fitted(law), simulate(law, 70, 1)
    features, y = model.encoder.encode(table), y.reshape(70, -1).astype(float)

    def results(order, options):
        given = model, features[order]
        found = [
            mean(*given, options),
            quantiles(*given, [0.2, 0.7], options),
            cdf(*given, y[order], options),
        ]
        return found + ([log_prob(*given, y[order], options)] if model.targets == 1 else [])

    order = np.random.default_rng(0).permutation(70)
    whole = results(slice(None), Options(threads=1))
    monkeypatch.setattr(laws, "CHUNK_VALUES", 700)
    for expected, found in zip(whole, results(order, Options(threads=8)), strict=True):
        np.testing.assert_array_equal(found, expected[:, order])


def test_each_replicate_gets_the_result_that_it_would_alone():
    models = [built([(at, slope), (at + 0.05, -slope)]) for at, slope in [(0, 0), (0.3, 80), (-2, 5)]]
    y = np.array([[-9.0], [0.1], [3.0], [1.0]])
    for statistic, extra in [(mean, ()), (quantiles, ([0.1, 0.9],)), (cdf, (y,)), (log_prob, (y,))]:
        alone = np.concatenate([statistic(model, X, *extra) for model in models])
        np.testing.assert_array_equal(statistic(stacked(models), X, *extra), alone)


def test_several_targets_get_their_marginals():
    model, levels = built([(0.0, 1.0)], targets=3), np.array([0.9, 0.5, 0.025])
    np.testing.assert_allclose(mean(model, X)[0], np.tile(X + hinge(0), 3), atol=1e-3)
    truth = X + kinked([(0.0, 1.0)], norm.ppf(levels))
    np.testing.assert_allclose(quantiles(model, X, levels)[0], np.dstack([truth] * 3), atol=5e-3)
    with pytest.raises(FollmerError, match="several targets"):
        quantiles(model, X, [1e-5])


def test_a_stochastic_solver_is_refused():
    model = fitted("heavy")
    with pytest.raises(FollmerError, match="exponential solver is stochastic"):
        mean(model, np.zeros((1, model.encoder.width), np.float32), Options(solver="exponential"))


def test_a_million_rows_need_little_more_memory_than_their_result():
    features = np.zeros((1_000_000, 1), np.float32)
    tracemalloc.start()
    found = quantiles(built(), features, [0.05, 0.5, 0.95])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < found.nbytes + 100e6
    np.testing.assert_allclose(found[0, -1, :, 0], norm.ppf([0.05, 0.5, 0.95]), atol=1e-6)
