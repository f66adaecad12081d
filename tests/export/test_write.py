"""Written files, run by ONNX Runtime alone, against the engine."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from follmer.engine.laws import reads_knots
from follmer.engine.model import Solver
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.engine.solvers import SOLVERS, generator_table
from follmer.errors import FollmerError
from follmer.export import graphs
from follmer.export.write import export_onnx
from follmer.kernels.reference import forward
from follmer.tables.notices import Notices
from follmer.tables.training import prepare
from follmer.train.fit import fit_model
from follmer.train.settings import Settings
from tests.export.models import (
    as_bootstrap,
    awkward,
    awkward_table,
    discrete,
    fitted,
    lively,
    plain,
    with_generator,
)
from tests.kernels.law_cases import SUPPORTS
from tests.statistics.laws import built


def opened(path, model, *graph, **options):
    export_onnx(model, path / "model.onnx", *graph, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path / "model.onnx", settings)
    return session, json.loads(session.get_modelmeta().custom_metadata_map["follmer"])


def raw_inputs(model, X):
    features, categories = model.encoder.raw(X)
    return {"features": features} | ({"categories": categories} if categories.shape[1] else {})


def both(session, about, model, X, draws=40, **options):
    """The graph's draws and the engine's, from the same noise."""
    rng, encoded = np.random.default_rng(5), model.encoder.encode(X, Notices())
    noises = {"noise": rng.standard_normal((len(X), draws, model.targets), np.float32)}
    if about["noisy_steps"]:
        noises["step_noise"] = rng.standard_normal((about["noisy_steps"], *noises["noise"].shape), np.float32)
    columns = {"encoded": encoded} if about["fixed"] else raw_inputs(model, X)
    precision = "auto" if reads_knots(model, Options(**options), 1) else "float32"
    engine = sample(model, encoded, draws, 0, Options(precision=precision, **options), **noises)[0]
    return session.run(["samples"], columns | noises)[0], engine


def assert_close(drawn, engine):
    assert drawn.shape == engine.shape and drawn.dtype == np.float64
    assert (np.abs(drawn - engine) <= 1e-3 * engine.std(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("form", ["auto", "loop", "unrolled"])
def test_every_solver_matches_the_engine(tmp_path, form, solver, rows):
    shape = {"rows": rows, "draws": 40} if form == "unrolled" else {}
    session, about = opened(tmp_path, awkward(), solver=solver, steps=5, form=form, **shape)
    assert_close(*both(session, about, awkward(), awkward_table(rows, 1)[0], solver=solver, steps=5))


@pytest.mark.parametrize(
    ("form", "steps", "loops"), [("auto", 16, False), ("auto", 40, True), ("loop", 2, True)]
)
def test_only_a_long_solver_or_a_request_gives_a_loop(tmp_path, form, steps, loops):
    opened(tmp_path, awkward(), solver="multistep", steps=steps, form=form)
    assert any(node.op_type == "Loop" for node in onnx.load(tmp_path / "model.onnx").graph.node) == loops


@pytest.mark.parametrize("form", ["auto", "loop"])
@pytest.mark.parametrize("closing_step", [True, False])
def test_several_targets_without_a_location_network(tmp_path, closing_step, form):
    options = {"solver": "exponential", "steps": 7, "closing_step": closing_step}
    session, about = opened(tmp_path, plain(), form=form, **options)
    assert len(about["table"]) == 7 + closing_step and about["noisy_steps"] == 7
    assert_close(*both(session, about, plain(), np.random.default_rng(0).normal(size=(9, 2)), **options))


def test_the_inputs_and_the_metadata_are_as_documented(tmp_path):
    session, about = opened(tmp_path, awkward(), solver="euler-maruyama", steps=3)
    assert {port.name: (port.type, port.shape) for port in session.get_inputs() + session.get_outputs()} == {
        "features": ("tensor(double)", ["rows", 4]),
        "categories": ("tensor(string)", ["rows", 1]),
        "noise": ("tensor(float)", ["rows", "draws", 1]),
        "step_noise": ("tensor(float)", [3, "rows", "draws", 1]),
        "samples": ("tensor(double)", ["rows", "draws", 1]),
        "unseen": ("tensor(bool)", ["rows"]),
    }
    assert about["features"] == ["offset", "gappy", "constant", "when"] and about["categories"] == ["shop"]
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)


@pytest.mark.parametrize(
    "make",
    [
        awkward,
        discrete,
        plain,
        lambda: with_generator(awkward()),
        lambda: built(support=SUPPORTS["inner masses"], chances=[0.1] * 3, tail=2.0, knots=17),
    ],
)
def test_the_unrolled_form_suits_a_cuda_graph(tmp_path, make):
    opened(tmp_path, make(), form="unrolled", rows=3, draws=8)
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert not {node.op_type for node in graph.node} & {"Loop", "If", "LabelEncoder", "Shape"}
    assert all(size.dim_value for port in graph.input for size in port.type.tensor_type.shape.dim)


def test_bounds_whole_numbers_and_point_masses_are_kept(tmp_path):
    X = np.random.default_rng(0).normal(size=(50, 2))
    drawn, engine = both(*opened(tmp_path, discrete()), discrete(), X, 200)
    counts, claims, shares = drawn.T
    assert (counts == counts.round()).all() and counts.max() > 3 and drawn.min() == 0
    assert 0 < shares.min() < 0.01 and 0.99 < shares.max() < 1
    assert 0.2 < (claims == 0).mean() < 0.9
    assert (drawn[..., 0] != engine[..., 0]).mean() < 1e-3  # a tie may round either way
    np.testing.assert_allclose(drawn[..., 1:], engine[..., 1:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("source", ["flow", "generated knots", "two targets"])
@pytest.mark.parametrize("name", SUPPORTS)
def test_every_kind_of_support_matches_the_engine(tmp_path, name, source):
    support, X = SUPPORTS[name], np.linspace(-2, 2, 9)[:, None]
    shape = {"targets": 2} if source == "two targets" else {"knots": 17}
    chances = [0.2, 0.1, 0.3][: len(support.masses)]
    model = built([(0.5, 0.7)], offset=0.5, tail=2.0, support=support, chances=chances, **shape)
    model = with_generator(model) if source == "generated knots" else model
    drawn, engine = both(*opened(tmp_path, model), model, X, 300)
    # A tie may fall either way.
    assert (~np.isclose(drawn, engine, rtol=1e-4, atol=0 if support.step else 2e-5)).sum() <= 1
    assert np.isin(support.masses, drawn).all() and not np.isin(drawn, support.masses).all()


@pytest.mark.parametrize("form", ["auto", "unrolled"])
def test_generated_knots_stand_for_the_flow_unless_a_solver_is_named(tmp_path, form):
    model, X = with_generator(awkward()), awkward_table(20, 1)[0]
    shape = {"rows": 20, "draws": 40} if form == "unrolled" else {}
    drawn, engine = both(*opened(tmp_path, model, form=form, **shape), model, X)
    assert_close(drawn, engine)
    flowed, engine = both(*opened(tmp_path, model, form=form, steps=6, **shape), model, X, steps=6)
    assert_close(flowed, engine)
    assert np.abs(drawn - flowed).mean() > 0.1


@pytest.mark.parametrize("solver", [None, "euler", "exponential"])
def test_an_exposure_sets_the_chance_of_zero_and_the_size_of_the_rest(tmp_path, exposed, solver):
    X = np.column_stack([np.zeros(6), [0, 1e-3, 0.5, 2, 10, 300]])
    drawn, engine = both(*opened(tmp_path, exposed, solver=solver), exposed, X, 500, solver=solver)
    np.testing.assert_allclose(drawn, engine, rtol=2e-3)
    assert not drawn[0].any() and (np.diff(drawn.mean(axis=1).ravel()[1:]) > 0).all() and drawn[-1].all()


@pytest.mark.parametrize("solver", [None, "exponential"])
def test_the_step_graph_of_point_masses_stays_still_and_reads_the_whole_law(tmp_path, exposed, solver):
    X, z = np.array([[0.3, 1.0], [-1, 0.4]]), np.random.default_rng(0).standard_normal((2, 50, 1), np.float32)
    session, _ = opened(tmp_path, exposed, "step", solver=solver)
    u, drawn = session.run(["u", "samples"], {"features": X, "z": z, "t": np.array(0.5)})
    assert not u.any()
    np.testing.assert_allclose(
        drawn, sample(exposed, exposed.encoder.encode(X), 50, 0, noise=z)[0], rtol=2e-3
    )


@pytest.fixture(scope="module")
def exposed():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=600), rng.uniform(0.1, 2, 600)])
    y = rng.gamma(2 * rng.poisson(X[:, 1] * np.exp(X[:, 0] / 2)))
    return with_generator(lively(fit_model(prepare(X, y, exposure=1), Settings(max_steps=100, threads=1), 0)))


def test_any_number_of_rows_and_draws_and_any_value(tmp_path):
    session, about = opened(tmp_path, awkward())
    table = awkward_table(40, 2)[0]

    @settings(max_examples=20)
    @given(st.integers(1, 40), st.floats(), st.sampled_from(["North", "SOUTH", "zürich", "Mars", None]))
    def check(rows, value, shop):
        X = table[:rows].copy()
        X.loc[0, ["gappy", "constant", "shop"]] = value, value, shop
        assert_close(*both(session, about, awkward(), X, 20 + rows))

    check()


def test_the_graph_itself_knows_other_letter_cases(tmp_path):
    session, _ = opened(tmp_path, awkward())
    inputs = {
        "features": np.tile([1e9, 0, 7, 1.65e9], (4, 1)),
        "categories": np.array([["Zürich"], ["ZÜRICH"], ["zürich"], ["North"]], object),
        "noise": np.zeros((4, 1, 1), np.float32),
    }
    exact, upper, lower, other = session.run(["samples"], inputs)[0].ravel()
    assert upper == pytest.approx(exact, abs=1e-4) and lower == pytest.approx(exact, abs=1e-4)
    assert abs(other - exact) > 0.1


def test_no_rows_and_noise_for_other_rows(tmp_path):
    session, _ = opened(tmp_path, discrete())

    def run(rows, noise_rows):
        return session.run(
            None, {"features": np.zeros((rows, 2)), "noise": np.zeros((noise_rows, 5, 3), "f")}
        )

    assert run(0, 0)[0].shape == (0, 5, 3)
    for rows, noise_rows in [(4, 1), (4, 3)]:
        with pytest.raises(Exception, match="Gemm"):
            run(rows, noise_rows)


@pytest.mark.parametrize("case", ["only a category", "a constant target", "no noise", "17 targets"])
def test_unusual_tables(tmp_path, case):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1))
    y = {"a constant target": np.full(200, 5000.0), "no noise": 100 * X[:, 0]}.get(case, rng.normal(size=200))
    if case == "only a category":
        X = pd.DataFrame({"town": rng.integers(40, size=200).astype(str).astype(object) + "th"})
    if case == "17 targets":
        y = rng.normal(size=(200, 17))
    model = fitted(X, y) if case == "no noise" else lively(fitted(X, y))
    assert_close(*both(*opened(tmp_path, model), model, X[:20]))


def test_a_heavy_tailed_mean_is_bent_as_in_the_engine(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 1))
    model = fitted(X, np.exp(2 * X[:, 0] + 0.3 * rng.normal(size=1000)), bounds=None)
    assert model.conditioner.reach[0] > 0
    assert_close(*both(*opened(tmp_path, model), model, np.linspace(0, 5, 30)[:, None]))


@pytest.mark.parametrize("t", [0.0, 0.6, 0.9999])
def test_the_step_graph_gives_the_field_velocity_and_score(tmp_path, t):
    model, X = awkward(), awkward_table(6, 3)[0]
    session, about = opened(tmp_path, model, "step")
    z, sigma = np.random.default_rng(0).standard_normal((6, 9, 1), np.float32), (1 - t * t) ** 0.5
    given = raw_inputs(model, X) | {"z": z, "t": np.array(t)}
    u, velocity, score = session.run(["u", "velocity", "score"], given)

    conditions = model.conditioner(model.encoder.encode(X), model.response).conditions[0].repeat(9, axis=0)
    inputs = torch.tensor(
        np.column_stack([z.ravel(), np.tile([t, sigma], (54, 1)), conditions])[None]
    ).float()
    weights, biases = ([*map(torch.tensor, part)] for part in (model.field.weights, model.field.biases))
    wanted = forward(weights, biases, inputs).numpy().reshape(z.shape)
    np.testing.assert_allclose(u, wanted, atol=1e-4)
    np.testing.assert_allclose(velocity, wanted / sigma, atol=1e-4 / sigma)
    np.testing.assert_allclose(score, t * wanted / sigma - z, atol=1e-4 / sigma)
    assert np.array_equal(about["table"], model.solver.table)


def test_a_generator_has_the_same_names_and_no_solver_to_choose(tmp_path):
    model = replace(awkward(), kind="generator", solver=Solver("generator", 1, generator_table(), False, 0.0))
    assert_close(*both(*opened(tmp_path, model), model, awkward_table(30, 1)[0]))
    assert [port.name for port in opened(tmp_path, model, "step")[0].get_outputs()] == ["u", "samples"]
    with pytest.raises(FollmerError, match="one step"):
        export_onnx(model, tmp_path / "other.onnx", steps=4)


def test_a_bootstrap_exports_its_fit_to_the_real_data(tmp_path):
    assert_close(*both(*opened(tmp_path, as_bootstrap(awkward())), awkward(), awkward_table(30, 1)[0]))


@pytest.mark.parametrize("graph", ["sampler", "step"])
def test_a_graph_that_disagrees_leaves_the_earlier_file(tmp_path, monkeypatch, graph):
    path, right = tmp_path / "model.onnx", graphs.respond
    path.write_text("earlier")
    monkeypatch.setattr(
        graphs, "respond", lambda g, law, z, hits: right(g, law, g("Mul", z, np.float32(1.005)), hits)
    )
    with pytest.raises(FollmerError, match="disagrees"):
        export_onnx(awkward(), path, graph)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": "flow"}, "unknown graph"),
        ({"form": "scan"}, "unknown form"),
        ({"solver": "heun"}, "unknown solver"),
        ({"steps": 0}, "steps"),
        ({"rows": 4}, "only for the unrolled"),
        ({"form": "unrolled", "rows": 4}, "rows and draws"),
        ({"form": "unrolled", "rows": 10**6, "draws": 10**6}, "draws"),
        ({"graph": "step", "form": "unrolled"}, "only the sampler"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(FollmerError, match=message):
        export_onnx(plain(), tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_package_says_what_to_install(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(FollmerError, match=f"`pip install {package}`"):
        export_onnx(plain(), tmp_path / "model.onnx")
