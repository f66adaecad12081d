"""Joint densities against closed forms, and the fused divergence against autograd."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg, stats

from follmer import FollmerError, Predictor
from follmer.engine.density import state_log_density
from follmer.engine.model import Solver
from follmer.engine.options import Options
from follmer.engine.solvers import solver_table
from follmer.kernels.law_spec import Curve, Support
from follmer.kernels.sampling_spec import TIME_INPUTS, Network
from tests.kernels.cases import random_network
from tests.statistics.laws import built


def linear_flow(targets, **marginals):
    """A model whose field is `u = z·A`, and the Gaussian law of its final state."""
    rates = np.random.default_rng(targets).normal(size=(targets, targets)) * 0.4 / targets**0.5
    first = np.eye(targets + TIME_INPUTS + 1, targets)
    weights = (np.hstack([first, -first]), np.vstack([rates, -rates]))
    biases = tuple(np.zeros((1, weight.shape[1]), np.float32) for weight in weights)
    field = Network(tuple(weight[None].astype(np.float32) for weight in weights), biases)
    solver = Solver("midpoint", 16, solver_table("midpoint", 16), False, 0.0)
    model = replace(built(targets=targets, **marginals), kind="flow", field=field, solver=solver)
    jump = linalg.expm(rates * np.pi / 2)
    return model, stats.multivariate_normal(cov=jump.T @ jump, seed=0)


@pytest.mark.parametrize(
    ("targets", "features", "hidden"),
    [(2, 3, (64, 64)), (5, 0, (7,)), (1, 9, (10, 33, 6)), (24, 4, (16, 16, 16))],
)
def test_the_kernel_agrees_with_autograd(targets, features, hidden):
    field, rng = (
        random_network(1, [targets + TIME_INPUTS + features, *hidden, targets]),
        np.random.default_rng(0),
    )
    rows = rng.normal(size=(71, features)), rng.normal(size=(71, targets))
    fused, reference = (
        state_log_density(field, (0, 1), 3, *rows, Options(backend=name)) for name in ("cpu", "torch")
    )
    np.testing.assert_allclose(fused, reference, atol=1e-4)


@pytest.mark.parametrize("targets", [2, 10])
def test_a_linear_flow_has_its_gaussian_density(targets):
    model, law = linear_flow(targets, offset=5.0, unit=3.0)
    states = law.rvs(50).clip(-5, 5)
    found = Predictor(model).log_prob(np.zeros((50, 1)), 5 + 3 * states)
    np.testing.assert_allclose(found, law.logpdf(states) - targets * np.log(3), atol=5e-3)


def test_the_map_from_states_to_scores_is_in_the_density():
    model, law = linear_flow(2)
    model, states = replace(model, margins=Curve(Curve.identity(1, 2).values / 2, 1.0)), law.rvs(20)
    found = Predictor(model).log_prob(np.zeros((20, 1)), states / 2)
    np.testing.assert_allclose(found, law.logpdf(states) + 2 * np.log(2), atol=5e-3)


def test_whole_numbers_get_the_mass_of_their_cell():
    model, law = linear_flow(2, whole=True)
    y = np.array([[0, 0], [1, 0], [-1, 1], [1, 1], [0, -1.0]])
    found = Predictor(model).log_prob(np.zeros((6, 1)), np.vstack([y, [0.5, 0]]))
    np.testing.assert_allclose(found[:5], np.log(law.cdf(y + 0.5, lower_limit=y - 0.5)), atol=0.03)
    assert found[5] == -np.inf


def test_impossible_and_missing_outcomes():
    model = linear_flow(2, support=Support(floor=0.0, softness=1.0, least=0.0))[0]
    found = Predictor(model).log_prob(np.zeros((3, 1)), [[1, 1], [-1, 1], [np.nan, 1]])
    assert np.isfinite(found[0])
    np.testing.assert_array_equal(found[1:], [-np.inf, np.nan])


@pytest.mark.parametrize(
    ("model", "words"), [(built(targets=2), "generator"), (linear_flow(4, whole=True)[0], "has 4")]
)
def test_a_model_without_a_density_says_why_and_is_still_evaluated(model, words):
    X, y = np.zeros((20, 1)), np.zeros((20, model.targets))
    with pytest.raises(FollmerError, match=words):
        Predictor(model).log_prob(X, y)
    assert Predictor(model).evaluate(X, y).log_score is None
