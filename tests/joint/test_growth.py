"""A field grows where held-out rows gain, and a flow map stands in for its solver."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import follmer
from follmer import FollmerRegressor
from follmer.engine.density import state_log_density
from follmer.engine.options import Options
from follmer.export.runtime import OnnxSampler
from follmer.progress import silent
from follmer.train import field, fit, growth, soap
from follmer.train.examples import Examples
from follmer.train.policy import Rung
from follmer.train.settings import Settings
from tests.kernels.cases import random_network

ROWS = 2000


def ring(rng, rows):
    points = rng.normal(1.4, 0.04, rows) * np.exp(2j * np.pi * rng.random(rows))
    return np.column_stack([points.real, points.imag])


def fitted_field(y, grow, hidden=(16, 16)):
    nothing, y = np.zeros((ROWS, 0), np.float32), y[None].astype(np.float32)
    examples = Examples(nothing, y, 0 * y, np.ones(ROWS, np.float32), None, 0)
    return field.fit_field(examples, nothing[None], Settings(hidden=hidden), silent, grow)


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(field, "FIELDS", replace(field.FIELDS, steps=600, hidden=(16, 16)))
    rungs = (Rung((16, 16, 16), 300), Rung((32, 32, 32), 900))
    monkeypatch.setattr(growth, "GROWTH", replace(growth.GROWTH, rungs=rungs, batch=256))


@pytest.mark.parametrize(("hidden", "expected"), [(None, (32, 32, 32)), ((24, 20), (24, 20))])
def test_a_thin_ring_is_sharpened(short_runs, hidden, expected):
    rng = np.random.default_rng(0)
    y, fresh = ring(rng, ROWS), ring(rng, 1000)
    first, grown = (fitted_field(y, grow, hidden).trained.network for grow in (False, True))
    before, after = (
        state_log_density(own, (0, 1), 24, fresh[:, :0], fresh, Options()).mean() for own in (first, grown)
    )
    truth = -stats.norm(scale=0.04).entropy() - np.log(2 * np.pi * 1.4)
    assert grown.hidden == expected
    assert before + 0.3 < after < truth + 0.05


def test_a_gaussian_costs_no_more_training(short_runs, monkeypatch):
    monkeypatch.setattr(growth, "minimise", None)
    y = np.random.default_rng(1).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], ROWS)
    assert not fitted_field(y, grow=True).grown


def test_a_lone_target_may_keep_one_location_and_scale(short_runs, monkeypatch):
    """Both fields are trained and scored, and the second is made to win."""
    scores, score = [], fit.held_out_score
    monkeypatch.setattr(fit, "shape_dominates", lambda *given: True)
    monkeypatch.setattr(fit, "held_out_score", lambda *given: scores.append(score(*given)) or len(scores))
    X, y = np.split(ring(np.random.default_rng(6), 2200), 2, axis=1)
    model = FollmerRegressor(random_state=0).fit(X[:1200], y[:1200, 0])
    rows = model.model_.conditioner(model.model_.encoder.encode(X[:1200]), model.model_.response)
    assert np.ptp(rows.location_and_scale(0), axis=-1).max() < 1e-3
    assert model.log_prob(X[1200:], y[1200:, 0]).mean() == pytest.approx(scores[1], abs=0.3)
    assert np.median(np.abs(np.hypot(X, model.sample(X, 1, 0)) - 1.4)) < 0.1


def outputs(layers, inputs):
    for layer in layers[:-1]:
        inputs = (inputs @ layer[:-1] + layer[-1]).clip(min=0)
    return inputs @ layers[-1][:-1] + layers[-1][-1]


def as_layers(network):
    return [
        np.vstack([weight[0], bias]) for weight, bias in zip(network.weights, network.biases, strict=True)
    ]


@pytest.mark.parametrize("bend", [None, 0.3])
def test_the_gradient_is_autograds(bend):
    layers, rng = as_layers(random_network(1, [5, 9, 7, 3])), np.random.default_rng(2)
    batch = [rng.random((20, width), np.float32) for width in (5, 3, 1)]
    leaves, (inputs, wanted, weights) = (
        [torch.tensor(layer, requires_grad=True) for layer in layers],
        map(torch.tensor, batch),
    )
    squares = (outputs(leaves, inputs) - wanted) ** 2
    ((squares / 2 if bend is None else (squares + bend**2).sqrt()) * weights).sum(1).mean().backward()
    for found, leaf in zip(soap.gradients(layers, *batch, bend), leaves, strict=True):
        np.testing.assert_allclose(found, leaf.grad, atol=1e-6)


def test_an_enlarged_network_computes_the_same():
    small, inputs = random_network(1, [4, 6, 5, 2]), np.random.default_rng(3).normal(size=(30, 4))
    large = soap.enlarged(small, random_network(1, [4, 8, 9, 7, 9, 2], seed=1))
    np.testing.assert_allclose(
        outputs(as_layers(large), inputs), outputs(as_layers(small), inputs), atol=1e-6
    )


@pytest.fixture(scope="module")
def correlated(tmp_path_factory):
    rng, law = np.random.default_rng(4), stats.multivariate_normal(cov=[[1, 1.6], [1.6, 4]], seed=4)
    X, noise = rng.normal(size=(5000, 1)), law.rvs(5000)
    path = tmp_path_factory.mktemp("joint") / "model.follmer"
    FollmerRegressor(random_state=0).fit(X[:4000], (X + noise)[:4000]).save(path)
    return follmer.load(path), X[4000:], (X + noise)[4000:], law.logpdf(noise[4000:])


def test_a_fitted_density_is_near_the_truth_and_is_the_log_score(correlated):
    model, X, y, truth = correlated
    found = model.log_prob(X, y)
    assert abs((found - truth).mean()) < 0.03
    assert model.evaluate(X[:100], y[:100]).log_score == pytest.approx(-found[:100].mean())


def test_the_flow_map_makes_the_default_draws_everywhere(correlated, tmp_path):
    model, X = correlated[0], correlated[1][:40]
    assert len(model.model_.flow_map.solver.table) < len(model.model_.solver.table)
    noise = np.random.default_rng(5).standard_normal((40, 100, 2), np.float32)
    drawn, fine = model.sample(X, noise=noise), model.sample(X, noise=noise, solver="midpoint", steps=64)
    errors = np.abs(drawn - fine) / [1, 2]
    assert 1e-4 < errors.mean() < 0.01
    assert errors.max() < 0.15

    flow = model.sample(X, noise=noise, precision="float32")
    solver = {"solver": model.model_.solver.name, "steps": model.model_.solver.steps}
    np.testing.assert_array_equal(flow, model.sample(X, noise=noise, precision="float32", **solver))
    mapped = model.sample(X, noise=noise, backend="torch")
    np.testing.assert_allclose(mapped, drawn, atol=0.03)  # a chip may take 16-bit products
    for name, chosen, expected in (("map", {}, mapped), ("flow", solver, flow)):
        model.export_onnx(path := tmp_path / f"{name}.onnx", **chosen)
        np.testing.assert_allclose(OnnxSampler(path).sample(X, noise=noise), expected, atol=2e-4)
    assert np.abs(mapped - flow).max() > 1e-3
