from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import kstest, norm

from follmer import FollmerError
from follmer.engine.laws import RowLaws
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.statistics.probabilities import cdf, cdf_limits, exceedance, law_log_prob, log_prob, randomised
from follmer.statistics.summaries import quantiles
from tests.statistics.laws import built, fitted, kinked, simulate


def along(statistic, model, y, row=None):
    """One row's statistic at many values."""
    y = np.asarray(y, float).reshape(-1, 1)
    row = np.zeros((1, 1), np.float32) if row is None else row
    return statistic(model, np.repeat(row, len(y), axis=0), y).ravel()


def test_a_normal_law_far_into_both_tails():
    model, scores = built(offset=1e9, unit=2.0), np.array([-200, -35, -20.3, -1, 0, 0.77, 9.1, 30, 35, 200])
    y = 1e9 + 2 * scores
    np.testing.assert_allclose(along(cdf, model, y), norm.cdf(scores), rtol=1e-4)
    np.testing.assert_allclose(along(exceedance, model, y), norm.sf(scores), rtol=1e-4)
    np.testing.assert_allclose(along(log_prob, model, y), norm.logpdf(y, 1e9, 2), rtol=1e-6)


def test_a_kinked_map_with_stretched_tails():
    kinks, scores = [(0.25, 9.0), (0.5, -9.5)], np.array([-5.1, -1.3, 0.1, 0.4, 0.9, 4.2])
    state, slope = kinked(kinks, scores), np.array([1, 1, 1, 10, 0.5, 0.5])
    excess = np.maximum(np.abs(state) - 3, 0)
    y, model = state.clip(-3, 3) + np.sign(state) * np.expm1(excess), built(kinks, tail=3.0)
    np.testing.assert_allclose(along(cdf, model, y), norm.cdf(scores), rtol=1e-4)
    np.testing.assert_allclose(
        along(log_prob, model, y), norm.logpdf(scores) - np.log(slope) - excess, atol=2e-3
    )


def test_whole_numbers_have_masses_and_bounds_take_the_tails():
    model = built(offset=2.0, unit=1.5, whole=True, lower=0.0, upper=4.0)
    steps = norm.cdf([0.5, 1.5, 2.5, 3.5, np.inf], 2, 1.5)
    np.testing.assert_allclose(np.exp(along(log_prob, model, range(5))), np.diff(steps, prepend=0), rtol=1e-5)
    np.testing.assert_allclose(along(cdf, model, [-0.1, 0, 1.9, 4, 77]), [0, *steps[:2], 1, 1], rtol=1e-5)
    assert (along(log_prob, model, [-1, 0.5, 2.01, 5, np.inf, -np.inf]) == -np.inf).all()


@pytest.mark.parametrize("unit", [1e3, 1e8, 1e14])
def test_a_wide_law_of_whole_numbers_keeps_its_tiny_masses(unit):
    y = np.array([-2, 0.3, 1]) * unit
    np.testing.assert_allclose(
        along(log_prob, built(unit=unit, whole=True), y), norm.logpdf(y, 0, unit), atol=1e-4
    )


def test_point_masses_within_a_continuous_law():
    model, y = built(atoms=[(-1, 0.5), (0, 1.0)], upper=1.0), [-2, -1, -0.5, 0, 0.5, 1, 1.1]
    np.testing.assert_allclose(
        along(cdf, model, y), norm.cdf([-2, -0.5, 0, 1.5, 2, np.inf, np.inf]), rtol=1e-5
    )
    between = norm.cdf([-0.5, 1.5]) - norm.cdf([-1, 0.5])
    expected = [norm.pdf(-2), between[0], norm.pdf(0), between[1], norm.pdf(2), norm.sf(2.5), 0]
    np.testing.assert_allclose(np.exp(along(log_prob, model, y)), expected, rtol=1e-4)


@pytest.mark.parametrize(("value", "whole"), [(5000.0, True), (0.1, False)])
def test_a_constant_is_one_point_mass(value, whole):
    model, y = built(offset=value, unit=0.0, whole=whole), value + np.array([-1, -0.01, 0, 0.01, 1])
    assert along(cdf, model, y).tolist() == [0, 0, 1, 1, 1]
    assert np.exp(along(log_prob, model, y)).tolist() == [0, 0, 1, 0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("whole", [False, True])
def test_missing_and_extreme_values(whole):
    model, y = built(tail=3.0, whole=whole), [np.nan, -np.inf, np.inf, 1e300, -1e300]
    np.testing.assert_array_equal(along(cdf, model, y), [np.nan, 0, 1, 1, 0])
    found = along(log_prob, model, y)
    np.testing.assert_array_equal(found[:3], [np.nan, -np.inf, -np.inf])
    assert (found[3:] < -1000).all()


def test_the_cdf_rises_even_where_the_map_turns_back():
    found = along(cdf, built([(1.2, -3.0), (1.7, 3.0), (6.0, -2.0)]), np.linspace(-3, 9, 2000))
    assert (np.diff(found) >= 0).all()
    assert found[-1] == 1


@pytest.mark.parametrize("law", ["bimodal", "heavy"])
def test_a_fitted_density_integrates_to_its_cdf_which_inverts_its_quantiles(law):
    model, levels = fitted(law), np.array([1e-4, 0.1, 0.5, 0.8, 1 - 1e-4])
    row = model.encoder.encode(np.array([[0.2, -0.4]]))
    points = quantiles(model, row, levels).ravel()
    np.testing.assert_allclose(norm.ppf(along(cdf, model, points, row)), norm.ppf(levels), atol=2e-3)
    edges = np.linspace(points[0], points[-1], 40_001)
    # The row's knots are found once, and not for each of its copies.
    laws = RowLaws.of(model, row, Options()).marginal()
    laws = replace(laws, location=laws.location.repeat(40_000, 1), scale=laws.scale.repeat(40_000, 1))
    masses = np.exp(law_log_prob(laws, (edges[1:] + edges[:-1]) / 2)[0]) * np.diff(edges)
    np.testing.assert_allclose(
        1e-4 + np.cumsum(masses)[::40], along(cdf, model, edges[1::40], row), atol=5e-4
    )
    assert masses.sum() == pytest.approx(1, abs=1e-3)


def test_fitted_masses_match_the_frequencies_of_draws():
    model = fitted("counts")
    row = model.encoder.encode(np.array([[0.2, -0.4]]))
    counts = np.bincount(sample(model, row, 200_000, 0, Options(precision="float32")).astype(int).ravel())
    masses = np.exp(along(log_prob, model, range(len(counts)), row))
    np.testing.assert_allclose(masses, counts / counts.sum(), atol=4e-3)
    assert masses.sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("law", ["bimodal", "counts", "zeros", "pair"])
def test_the_pit_of_the_models_own_draws_is_uniform(law):
    model = fitted(law)
    features = model.encoder.encode(simulate(law, 1500, 1)[0])
    y = sample(model, features, 1, 5)[0, :, 0]
    found = randomised(cdf_limits(model, features, y), 5, 0)[
        0
    ]  # the draws' own seed, which must not tie the two together
    assert all(kstest(target, "uniform").pvalue > 0.001 for target in found.T)
    np.testing.assert_array_equal(
        randomised(cdf_limits(model, features[1400:], y[1400:]), 5, 1400)[0], found[1400:]
    )


def test_several_targets_have_marginal_probabilities_and_a_generator_has_no_density():
    model, features = built(targets=2), np.zeros((2, 1), np.float32)
    y = np.array([[-1.0, 0.5], [np.nan, 2.0]])
    np.testing.assert_allclose(cdf(model, features, y)[0], norm.cdf(y), atol=1e-3)
    np.testing.assert_allclose(exceedance(model, features, y)[0], norm.sf(y), atol=1e-3)
    with pytest.raises(FollmerError, match="no density"):
        log_prob(model, features, y)
