from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from follmer.engine.modelfile import load_model, save_model
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.engine.solvers import solver_table
from follmer.errors import FollmerError
from follmer.kernels.reference import forward
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import Member
from follmer.train import distill as distillation
from follmer.train.distill import Attempt, describe, distill
from follmer.train.loop import fresh_network
from tests.export.models import as_bootstrap, awkward, awkward_table, discrete, fitted, shaken

FLOAT32 = Options(precision="float32")


@pytest.fixture(autouse=True)
def few_pairs(monkeypatch):
    monkeypatch.setattr("follmer.train.pairs._PAIRS", 1 << 17)


def attempts(monkeypatch, *ladder):
    monkeypatch.setattr(distillation, "_attempts", lambda field: list(ladder))


@cache
def two_modes():
    """y = ±(1 + x) + 0.15·noise, for x in [0, 1]."""
    rng = np.random.default_rng(0)
    X = rng.random((4000, 1))
    return fitted(X, rng.choice([-1, 1], 4000) * (1 + X[:, 0]) + 0.15 * rng.normal(size=4000), max_steps=2500)


@cache
def generator():
    return distill(two_modes(), None, 0, threads=1)


def distance(teacher, student, features):
    ours, theirs = (sample(model, features, 300, 7, FLOAT32)[0] for model in (student, teacher))
    return (np.abs(ours - theirs).mean(axis=1) / theirs.std(axis=1)).mean(axis=0).max()


def test_without_data_it_keeps_two_modes_apart():
    x = np.linspace(0.05, 0.95, 10)[:, None]
    features = two_modes().encoder.encode(x)
    draws, teachers = (sample(model, features, 4000, 1)[0, ..., 0] for model in (generator(), two_modes()))
    assert 0.45 < (draws > 0).mean() < 0.55
    assert np.abs(np.median(np.abs(draws), axis=1) - 1 - x[:, 0]).max() < 0.1
    assert (np.abs(draws) < 0.5).mean() < (np.abs(teachers) < 0.5).mean() + 0.005 < 0.03


def test_the_reported_distance_holds_on_new_real_rows():
    features = two_modes().encoder.encode(np.random.default_rng(1).random((200, 1)))
    report = generator().record["distillation"]
    assert distance(two_modes(), generator(), features) == pytest.approx(report["distance"], rel=0.3)
    assert report["conditions"] == "made-up" and f"{report['distance']:.3f}" in describe(generator())


def test_its_map_rises_with_the_noise():
    features = two_modes().encoder.encode(np.linspace(0, 1, 9)[:, None])
    noise = np.tile(np.linspace(-3, 3, 25)[:, None], (9, 1, 1))
    assert np.diff(sample(generator(), features, 25, 0, FLOAT32, noise=noise), axis=2).min() > -0.02


def test_it_is_an_ordinary_model(tmp_path):
    save_model(generator(), tmp_path / "generator")
    loaded, features = load_model(tmp_path / "generator"), np.float32([[-1], [0.5]])
    assert (loaded.kind, len(loaded.solver.table)) == ("generator", 1)
    assert describe(loaded) == describe(generator())
    on_torch = sample(loaded, features, 50, 3, Options(backend="torch"))
    np.testing.assert_allclose(on_torch, sample(generator(), features, 50, 3, FLOAT32), atol=2e-3)


def test_real_conditions_and_a_bootstrap(monkeypatch):
    attempts(monkeypatch, Attempt((32, 32), 4000, 256))
    real, new = (awkward().encoder.encode(awkward_table(300, seed)[0]) for seed in (1, 2))
    student = distill(as_bootstrap(awkward()), real, 0, threads=1)
    assert student.replicates == 1 and student.record["distillation"]["conditions"] == "real"
    assert distance(awkward(), student, new) < 0.05
    again, other = (distill(awkward(), real, seed, threads=2) for seed in (0, 1))
    assert np.array_equal(again.field.weights[0], student.field.weights[0])
    assert not np.array_equal(other.field.weights[0], student.field.weights[0])


def test_several_discrete_targets(monkeypatch):
    attempts(monkeypatch, Attempt((64, 64, 64), 3000, 256))
    features = np.random.default_rng(0).standard_normal((100, 2), np.float32)
    student = distill(discrete(), None, 0, threads=1)
    ours, theirs = (sample(model, features, 200, 1)[0] for model in (student, discrete()))
    assert (
        (ours[..., 0] == theirs[..., 0]).mean() > 0.93 and ours.min() == 0 and 0.99 < ours[..., 2].max() < 1
    )
    assert ((ours[..., 1] == 0) == (theirs[..., 1] == 0)).mean() > 0.98


def test_it_grows_past_a_poor_network_or_refuses(monkeypatch):
    poor, stages = Attempt((2,), 500, 64, aim=0.5), []
    attempts(monkeypatch, poor, Attempt((32, 32, 32), 15_000, 256), Attempt((128,), 10, 64))
    student = distill(two_modes(), None, 0, threads=1, progress=lambda stage, done: stages.append(stage))
    assert student.field.hidden == (32, 32, 32)
    assert list(dict.fromkeys(stages)) == ["pairs", "generator 2", "generator 32×32×32"]
    attempts(monkeypatch, poor)
    with pytest.raises(FollmerError, match=r"no generator came close.*real conditions"):
        distill(two_modes(), None, 0, threads=1)
    assert distill(two_modes(), None, 0, hidden=(3,), tolerance=20, threads=1).field.hidden == (3,)


def test_a_map_that_runs_backwards_is_refused(monkeypatch):
    """The teacher here is y = −noise, which is easy to learn and has no usable quantiles."""
    attempts(monkeypatch, Attempt((16, 16), 2000, 64))
    table = np.array([[0, 1, -1, 0, 0, 0, 0, 0.0]])
    with pytest.raises(FollmerError, match=r"was 0\.0.*out of order by [5-9]"):
        distill(replace(awkward(), solver=replace(awkward().solver, table=table)), None, 0, threads=1)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.integers(0, 2),
    st.integers(0, 5),
    st.integers(1, 3),
)
def test_a_grown_network_starts_as_the_teachers_field_at_time_zero(hidden, deeper, wider, targets):
    rng, member = np.random.default_rng(0), [Member(0, 1, np.arange(1), np.arange(1))]
    teacher = shaken(fresh_network(member, [targets + 2 + 3, *hidden, targets]), 1, rng)
    widths = [width + wider for width in hidden + hidden[-1:] * deeper]
    grown = distillation._inherit(fresh_network(member, [targets + 3, *widths, targets]), teacher)

    def run(network: Network, inputs):
        return forward(
            [*map(torch.tensor, network.weights)], [*map(torch.tensor, network.biases)], torch.tensor(inputs)
        )

    inputs = rng.standard_normal((1, 20, targets + 3), np.float32)
    timed = np.insert(inputs, [targets] * 2, [0, 1], axis=2)
    np.testing.assert_allclose(run(grown, inputs), run(teacher, timed), atol=1e-4)


def test_bad_requests_are_refused():
    model = awkward()
    noisy = replace(model, solver=replace(model.solver, table=solver_table("exponential", 4)))
    for teacher, features, options, message in [
        (replace(model, kind="generator"), None, {}, "already"),
        (noisy, None, {}, "stochastic"),
        (replace(model, feature_summary=None), None, {}, "no outline"),
        (model, np.zeros((60, 1)), {}, "encoded"),
        (model, np.full((60, model.encoder.width), np.nan), {}, "finite"),
        (model, None, {"tolerance": 0}, "tolerance"),
        (model, None, {"hidden": ()}, "hidden"),
    ]:
        with pytest.raises(FollmerError, match=message):
            distill(teacher, features, 0, **options)
