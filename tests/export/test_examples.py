"""The examples, run as a user runs them, against the engine's own quantiles."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from follmer import FollmerRegressor
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.export.runtime import open_session
from follmer.export.write import export_onnx
from tests.export.models import awkward, awkward_table, plain

EXAMPLES = Path(__file__).parents[2] / "examples"
# Runs a script that can import only the standard library, numpy and onnxruntime.
ISOLATED = """
import runpy, sys
allowed = {"numpy", "onnxruntime", *sys.stdlib_module_names}
class Gate:
    def find_spec(self, name, *rest):
        if name.partition(".")[0] not in allowed and name[0] != "_":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Gate())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(params=["a table", "two targets and a stochastic solver"])
def case(request, tmp_path):
    """The model, its solver and encoded rows. The raw rows are written to conditions.json."""
    if request.param == "a table":
        model, solver, X = awkward(), {}, awkward_table(3, 1)[0].assign(gappy=[0.5, np.nan, -1])
        rows = X.assign(when=model.encoder.raw(X)[0][:, -1]).replace({np.nan: None}).to_dict("records")
    else:
        model, solver, X = plain(), {"solver": "exponential", "steps": 5}, np.array([[0, 1], [-1, 0.5]])
        rows = [dict(zip(model.encoder.names, row, strict=True)) for row in X.tolist()]
    (tmp_path / "conditions.json").write_text(json.dumps(rows, ensure_ascii=False), encoding="utf-8")
    return model, solver, model.encoder.encode(X)


def assert_prints_the_quantiles(command, model, solver, encoded, **options):
    lines = subprocess.check_output(command, text=True, **options).splitlines()
    points = np.array([[json.loads(line)[name] for name in model.response.names] for line in lines])
    draws = sample(model, encoded, 50_000, 0, Options(**solver))[0]
    assert len(lines) == len(encoded)
    # The share of the engine's draws below each point has a standard error of at most 0.0083.
    assert np.abs((draws[..., None] < points[:, None]).mean(axis=1) - [0.05, 0.5, 0.95]).max() < 0.045


@pytest.mark.parametrize("example", ["sampler", "step", "unrolled"])
def test_python_examples_need_only_numpy_and_onnxruntime(tmp_path, case, example):
    model, solver, encoded = case
    options = {"form": "unrolled", "rows": 2, "draws": 4000} if example == "unrolled" else {"graph": example}
    export_onnx(model, tmp_path / "model.onnx", **solver, **options)
    np.save(tmp_path / "encoded.npy", encoded)
    rows = "encoded.npy" if example == "unrolled" else "conditions.json"
    command = [sys.executable, "-c", ISOLATED, EXAMPLES / f"{example}.py", "model.onnx", rows]
    assert_prints_the_quantiles(command, *case, cwd=tmp_path)


@pytest.fixture(scope="module")
def node_modules(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("needs node and npm")
    folder = tmp_path_factory.mktemp("node")
    # The package holds the CPU runtime. Its install script would only fetch GPU libraries.
    quiet = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--no-update-notifier"]
    command = ["npm", "install", *quiet, "--prefer-offline", "--prefix", folder, "onnxruntime-node@1"]
    subprocess.run(command, check=True, timeout=300)
    yield folder / "node_modules"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    """A graph whose answer is 10 times the grade, plus 100 in the north, and rows that misspell both."""
    folder, rng = tmp_path_factory.mktemp("graded"), np.random.default_rng(0)
    X = {"grade": rng.integers(1, 4, 300), "region": rng.choice(["Far North", "south"], 300)}
    y = 10 * X["grade"] + 100 * (X["region"] == "Far North") + rng.normal(size=300)
    model = FollmerRegressor(categorical=["grade"], max_steps=300, threads=1, random_state=0).fit(X, y)
    model.export_onnx(folder / "model.onnx")
    cells = [(3.0, "Far North "), (" 1.00", "far  NORTH"), (3, "SOUTH"), (2, "east")]
    rows = [{"grade": grade, "region": region} for grade, region in cells]
    (folder / "conditions.json").write_text(json.dumps(rows))
    return folder


def assert_normalises_and_flags(command, folder, **options):
    done = subprocess.run(
        [*command, "model.onnx", "conditions.json"], cwd=folder, capture_output=True, **options
    )
    medians = [json.loads(line)["y"][1] for line in done.stdout.splitlines()]
    np.testing.assert_allclose(medians[:3], [130, 110, 30], atol=2)
    assert done.stderr.decode().splitlines() == ["warning: row 4 has a category not seen in training"]


def test_the_python_example_normalises_categories(graded):
    assert_normalises_and_flags([sys.executable, EXAMPLES / "sampler.py"], graded)


def test_the_node_example_normalises_categories(graded, node_modules):
    env = os.environ | {"NODE_PATH": str(node_modules)}
    assert_normalises_and_flags(["node", EXAMPLES / "sampler.cjs"], graded, env=env)


def test_the_raw_graph_flags_what_it_cannot_match(graded):
    categories = np.array([["2", "south"], ["2.0", "south"], ["2", "south "], ["4", "south"]], object)
    feed = {"features": np.empty((4, 0)), "categories": categories, "noise": np.zeros((4, 1, 1), np.float32)}
    samples, unseen = open_session(graded / "model.onnx", "cpu", 1).run(None, feed)
    assert unseen.tolist() == [False, False, True, True] and samples[0] == samples[1]


def test_the_node_example(tmp_path, case, node_modules):
    model, solver, _ = case
    export_onnx(model, tmp_path / "model.onnx", **solver)
    command = ["node", EXAMPLES / "sampler.cjs", "model.onnx", "conditions.json"]
    assert_prints_the_quantiles(
        command, *case, cwd=tmp_path, env=os.environ | {"NODE_PATH": str(node_modules)}
    )
