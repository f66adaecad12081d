"""Every answer about a hand-built law, against the others and against its draws."""

import numpy as np
import pytest
from scipy.stats import norm

from follmer.engine import laws, sampling
from follmer.engine.options import Options
from follmer.engine.sampling import moments, sample
from follmer.statistics.probabilities import cdf, cdf_limits, exceedance, log_prob
from follmer.statistics.summaries import mean, quantiles
from tests.export.models import with_generator
from tests.kernels.law_cases import SUPPORTS
from tests.statistics.laws import built, column

ROW, LEVELS = column(0.25), (np.arange(4000) + 0.5) / 4000
CHANCES = [0.2, 0.1, 0.3]


def law(name, **shape):
    support = SUPPORTS[name]
    chances = CHANCES[: len(support.masses)]
    return built([(0.5, 0.3)], unit=0.6, tail=3.5, support=support, chances=chances, **{"knots": 17} | shape)


def along(statistic, model, y):
    return statistic(model, ROW.repeat(len(y), axis=0), y[:, None])[0].squeeze()


@pytest.fixture(params=[(name, source) for name in SUPPORTS for source in ("flow", "generator")], ids=str)
def model(request):
    name, source = request.param
    return law(name) if source == "flow" else with_generator(law(name))


def test_the_cdf_inverts_the_quantiles_whose_average_is_the_mean(model):
    y = quantiles(model, ROW, LEVELS).ravel()
    under, up_to = along(cdf_limits, model, y).T
    assert (under - 2e-5 <= LEVELS).all() and (up_to + 2e-5 >= LEVELS).all()
    np.testing.assert_allclose(along(cdf, model, y), up_to, atol=1e-12)
    np.testing.assert_allclose(along(exceedance, model, y), 1 - up_to, atol=1e-12)
    assert mean(model, ROW).item() == pytest.approx(y.mean(), abs=0.005 * max(y.std(), 0.5))


def test_log_prob_is_the_jump_of_the_cdf_or_else_its_slope(model):
    y = np.unique(quantiles(model, ROW, LEVELS[7::40]))
    jumps, found = np.diff(along(cdf_limits, model, y)).ravel(), np.exp(along(log_prob, model, y))
    slopes = (along(cdf, model, y + 1e-9 * y) - along(cdf, model, y - 1e-9 * y)) / np.where(y, 2e-9 * y, 1)
    np.testing.assert_allclose(found, np.where(jumps > 0, jumps, slopes), rtol=1e-3)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_seeded_draws_follow_the_cdf(model, precision):
    options = Options(precision=precision)
    draws = np.sort(sample(model, ROW, 40_000, 0, options).ravel())
    y = draws[200::400]
    truth = cdf(model, ROW.repeat(len(y), axis=0), y[:, None], options).ravel()
    assert np.abs(draws.searchsorted(y, "right") / len(draws) - truth).max() < 1.63 / 200  # KS at 1%


def test_a_hurdle_law_has_its_closed_form():
    """With its softness far beyond the latent values, the link is exponential: a log-normal body."""
    model = built(offset=-40.0, unit=1.0, support=SUPPORTS["zeros"], chances=[0.7], knots=17)
    centre, y = np.log(2) - 39.75 / 2, 2 * np.exp(np.array([-22, -20, -19.3]))
    scores = (np.log(y) - centre) / 0.5
    np.testing.assert_allclose(along(cdf, model, y), 0.7 + 0.3 * norm.cdf(scores), rtol=1e-6)
    np.testing.assert_allclose(
        along(log_prob, model, y), np.log(0.3 * norm.pdf(scores) / (0.5 * y)), rtol=1e-6
    )
    np.testing.assert_allclose(np.exp(along(log_prob, model, np.array([-1.0, 0]))), [0, 0.7], rtol=1e-6)
    assert mean(model, ROW).item() == pytest.approx(0.3 * np.exp(centre + 0.125), rel=1e-5, abs=0)
    np.testing.assert_allclose(quantiles(model, ROW, [0.69, 0.85]).ravel(), [0, np.exp(centre)], rtol=1e-5)


@pytest.mark.parametrize("draws", [5, 203])
@pytest.mark.parametrize("shape", [{}, {"knots": None}, {"knots": None, "targets": 2}], ids=str)
@pytest.mark.parametrize("name", ["positive", "inner masses"])
def test_a_seeds_draws_do_not_depend_on_the_chunk_the_threads_or_the_batch(monkeypatch, name, shape, draws):
    model, X = law(name, **shape), np.linspace(-1, 1, 11, dtype=np.float32)[:, None]
    whole = sample(model, X, draws, 3, Options(threads=1))
    np.testing.assert_array_equal(sample(model, X[4:7], draws, 3, first_row=4), whole[:, 4:7])
    for size in (6, 150, 1000):
        for module in (laws, sampling):
            monkeypatch.setattr(module, "CHUNK_VALUES", size)
        np.testing.assert_array_equal(sample(model, X, draws, 3, Options(threads=3)), whole)
        found = moments(model, X, draws, 3)
        np.testing.assert_allclose(found, np.stack([whole.mean(axis=2), whole.var(axis=2)], 3), atol=1e-12)
