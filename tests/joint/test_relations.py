"""Exact relations among targets: which are found, and that every draw keeps them."""

import numpy as np
import pytest
import torch
from scipy import stats

import follmer
from follmer import FollmerRegressor
from follmer.export.runtime import OnnxSampler
from follmer.tables.training import prepare
from follmer.train.relations import learn_relations
from follmer.train.response import learn_supports
from follmer.train.settings import Settings

ROWS = 800


def learnt(y):
    data = prepare(np.arange(len(y))[:, None] * 1.0, y)
    return learn_relations(data, [own[0] for own in learn_supports(data, Settings())])


def shares(rng):
    return rng.dirichlet([0.7, 2, 3, 1], ROWS)


def with_total(parts):
    return np.column_stack([parts[:, 0], parts[:, :2].sum(axis=1), parts[:, 1], parts[:, 2]])


def on_simplex(y):
    return (np.abs(y.sum(axis=1) - 1) < 1e-12) & (y >= 0).all(axis=1)


def rising(y):
    return (np.diff(y) >= 0).all(axis=1)


CASES = {
    "shares": (shares, on_simplex),
    "float32 shares": (lambda rng: shares(rng).astype(np.float32), on_simplex),
    "rounded shares": (lambda rng: shares(rng).round(2), on_simplex),
    "ordered shares": (
        lambda rng: np.sort(shares(rng)),
        lambda y: on_simplex(y) & (np.diff(y) > -1e-12).all(axis=1),
    ),
    "counts of 20": (
        lambda rng: rng.multinomial(20, [0.6, 0.3, 0.1], ROWS),
        lambda y: (y.sum(axis=1) == 20) & ((y >= 0) & (y % 1 == 0)).all(axis=1),
    ),
    "a total": (
        lambda rng: with_total(rng.lognormal(8, 1, (ROWS, 3))),
        lambda y: np.isclose(y[:, 0] + y[:, 2], y[:, 1], rtol=1e-12) & (y >= 0).all(axis=1),
    ),
    "two equalities": (
        lambda rng: rng.normal(size=(ROWS, 2)) @ [[1, 0, 1 / 3, 2], [0, 1, 1 / 3, -1]] + [0, 0, 0, 7],
        lambda y: (
            np.isclose(y[:, 2], y[:, :2].sum(axis=1) / 3) & np.isclose(y[:, 3], 7 + 2 * y[:, 0] - y[:, 1])
        ),
    ),
    "a chain": (lambda rng: np.sort(rng.normal(size=(ROWS, 6))), rising),
    "a chain under a bound": (
        lambda rng: np.sort(rng.random((ROWS, 3))),
        lambda y: rising(y) & (y[:, -1] <= 1),
    ),
    "days": (lambda rng: rng.integers(1, 9, (ROWS, 2)).cumsum(axis=1), lambda y: y[:, 1] - y[:, 0] >= 1),
}


@pytest.mark.parametrize("case", CASES)
def test_any_values_are_moved_onto_the_relations_and_the_data_stay(case):
    (make, holds), rng = CASES[case], np.random.default_rng(0)
    y = make(rng).astype(np.float64)
    relations, words = learnt(y)
    assert words
    assert not relations.broken(y).any()
    shuffled = rng.permuted(y, axis=0)
    assert relations.broken(shuffled).mean() > 0.1
    tensor = torch.tensor(shuffled)
    relations.enforce(shuffled)
    relations.enforce(tensor)
    assert holds(shuffled).all()
    np.testing.assert_allclose(tensor, shuffled, atol=1e-12)


def test_a_strict_ordering_gains_no_ties():
    rng = np.random.default_rng(1)
    relations, words = learnt(np.sort(rng.normal(size=(ROWS, 2))))
    relations.enforce(draws := rng.normal(size=(1000, 2)))
    assert len(words) == 1
    assert (draws[:, 0] < draws[:, 1]).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: rng.normal(size=(ROWS, 5)),
        lambda rng: rng.normal(size=(ROWS, 1)) + 0.003 * rng.normal(size=(ROWS, 3)),  # close is not exact
        lambda rng: rng.integers(100, size=(ROWS, 1)) + rng.integers(2, size=(ROWS, 2)),
        lambda rng: rng.normal([0, 100], size=(ROWS, 2)),  # ordered only because they are far apart
        lambda rng: np.eye(ROWS)[:, [0, 0, 1]],  # one row proves nothing
        lambda rng: rng.dirichlet([1, 1, 1], 10),
    ],
)
def test_no_relation_is_made_up(make):
    assert learnt(make(np.random.default_rng(2)))[0] is None


def test_a_fit_keeps_them_on_every_back_end(tmp_path):
    rng = np.random.default_rng(3)
    X, y = rng.random((1400, 2)), rng.dirichlet([2, 3, 4], 1400)
    FollmerRegressor(random_state=0, max_steps=400).fit(X[:900], y[:900]).save(tmp_path / "model.follmer")
    model, X, y = follmer.load(tmp_path / "model.follmer"), X[900:], y[900:]
    model.export_onnx(tmp_path / "model.onnx")
    noise = 2 * rng.standard_normal((10, 200, 3), np.float32)
    drawn = model.sample(X[:10], noise=noise)
    for other in (
        model.sample(X[:10], noise=noise, backend="torch"),
        OnnxSampler(tmp_path / "model.onnx").sample(X[:10], noise=noise),
    ):
        np.testing.assert_allclose(other, drawn, atol=1e-3)
        assert on_simplex(other.reshape(-1, 3)).all()
    assert on_simplex(drawn.reshape(-1, 3)).all()
    np.testing.assert_allclose(model.sample(X, 20, 0).std(axis=(0, 1)), y.std(axis=0), rtol=0.12)
    # The density is that of the two shares that are free.
    assert abs((model.log_prob(X, y) - stats.dirichlet([2, 3, 4]).logpdf(y.T)).mean()) < 0.1
    assert model.log_prob(X[:1], [[0.3, 0.3, 0.3]]) == -np.inf
