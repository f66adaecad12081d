"""Round trips, and mutated files. Run as a script, this is the capped process that opens the mutations."""

import io
import json
import resource
import signal
import subprocess
import sys
import warnings
from collections import Counter
from contextlib import redirect_stdout, suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from follmer.cli.info import info
from follmer.engine.container import FORMAT_VERSION, checksum
from follmer.engine.model import Model, Solver
from follmer.engine.modelfile import load_model, save_model
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.engine.solvers import generator_table
from follmer.errors import FollmerError
from follmer.kernels.law_spec import RULES, Curve
from follmer.statistics.probabilities import cdf
from follmer.statistics.summaries import mean
from follmer.tables.training import prepare
from follmer.train.fit import fit_model
from follmer.train.settings import Settings
from tests.export.models import with_generator

KINDS = ("calibrated", "plain", "generator", "bootstrap", "exposed")
FORMAT_1 = Path(__file__).parents[1] / "saved" / "format-1" / "flow.follmer"
MUTATIONS = 2000
ONE_THREAD = Options(backend="cpu", threads=1)
ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 3, 1025, 2**31, 2**64, 10**400, 0.5, -0.0, 1e308, float("nan"), float("inf")),
    *("", "7", "y", "\ud800", "[/bold]", "flow", "generator", "bootstrap", "euler", "date", "boolean"),
    *([], [[]], [0], [1, 0], ["y", "y"], {}, {"y": 1}),
]
ODD_NUMBERS = [0, -1, 1, 2, 0.5, 1e-45, 1e9, -1e9, 3e38, 1e308, np.nan, np.inf, -np.inf]


def table(rows):
    rng = np.random.default_rng(0)
    return {
        "x": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(1e9, 1, rows)),
        "dose": rng.random(rows),
        "fixed": np.ones(rows),
        "day": np.datetime64("2020-01-01") + rng.integers(800, size=rows),
        "région": rng.choice(["a", "b", "ç"], rows),
    }


@pytest.fixture(scope="module")
def models():
    rng, X = np.random.default_rng(1), table(300)
    y = np.maximum(np.floor(8 * X["dose"]) % 2 + rng.normal(size=300), 0)
    settings = Settings(hidden=(8, 6), max_steps=50, threads=1)
    single = fit_model(prepare(X, y), settings, 0)
    pair = {"y": y, "n": rng.choice([1, 2, 5, 10], 300, p=[0.1, 0.4, 0.4, 0.1])}
    plain = fit_model(prepare(X, pair), replace(settings, location_scale=False), 0)
    plain = replace(plain, margins=Curve(np.float32([[[-4, 0.1, 4], [-3, 0, 5]]]), 4.0))
    exposed = fit_model(prepare(X, rng.poisson(3 * X["dose"]), exposure="dose"), settings, 0)
    assert len(plain.response.supports[0].masses) and len(plain.response.supports[1].values)
    return {
        "calibrated": replace(single, conformal_scores=np.sort(rng.random((30, 1)), axis=0)),
        "plain": plain,
        "generator": replace(
            single, kind="generator", solver=Solver("generator", 1, generator_table(), True, 0.01)
        ),
        "bootstrap": Model.join([plain] * 3),
        "exposed": with_generator(exposed, 5),
    }


@pytest.fixture
def saved(models, tmp_path):
    save_model(models["calibrated"], path := tmp_path / "model")
    return path


def write(models, kind, folder):
    if kind == "format-1":
        (folder / kind).write_bytes(FORMAT_1.read_bytes())
    else:
        save_model(models[kind], folder / kind)
    return folder / kind


def assert_same(found, expected):
    if is_dataclass(expected):
        for part in fields(expected):
            assert_same(getattr(found, part.name), getattr(expected, part.name))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == json.loads(json.dumps(expected))


def unpack(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["follmer"]), load_file(path)


def repack(path, description, arrays):
    """With a checksum that matches, so that only the checks of content stand in the way."""
    text, arrays = (
        json.dumps(description),
        {name: np.array(array, order="C") for name, array in arrays.items()},
    )
    arrays = {name: array for name, array in arrays.items() if name != "sha256"}
    save_file(arrays | {"sha256": checksum(text, arrays)}, path, {"follmer": text})


@pytest.mark.parametrize("kind", KINDS)
def test_a_round_trip_changes_nothing(models, tmp_path, kind):
    save_model(models[kind], tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert_same(loaded, models[kind])
    draws = [sample(model, model.encoder.encode(table(9)), 5, 0) for model in (loaded, models[kind])]
    np.testing.assert_array_equal(*draws)


def test_one_changed_bit_of_a_weight_is_noticed(saved):
    content = bytearray(saved.read_bytes())
    content[len(content) // 2] ^= 1
    saved.write_bytes(content)
    with pytest.raises(FollmerError, match="wrong checksum"):
        load_model(saved)


@pytest.mark.parametrize("kept", [0, 7, 100, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(FollmerError, match="truncated"):
        load_model(saved)


def test_newer_and_foreign_files_are_told_apart(saved):
    repack(saved, {"format": FORMAT_VERSION + 1}, {})
    with pytest.raises(FollmerError, match="upgrade follmer"):
        load_model(saved)
    save_file({"weight": np.zeros(3)}, saved)
    with pytest.raises(FollmerError, match="not written by follmer"):
        load_model(saved)


@pytest.mark.parametrize(
    ("kind", "described", "arrays"),
    [
        ("plain", {"targets": ["y", "y"]}, {}),
        ("plain", {"targets": "yn"}, {}),
        ("plain", {"targets": ["y", "\ud800"]}, {}),
        ("plain", {"kind": "generator"}, {}),
        ("generator", {"kind": "flow"}, {}),
        ("format-1", {}, {"transform.lower": np.array([np.inf])}),
        ("format-1", {}, {"transform.whole": np.array([0.5])}),
        ("format-1", {}, {"transform.tail": np.array(-1.0)}),
        ("plain", {"knots": {"count": 5, "error": 0}}, {}),
        ("calibrated", {"knots": {"count": 4, "error": 0}}, {}),
        ("exposed", {"knots": {"count": 7, "error": 0}}, {}),
        ("calibrated", {"folds": []}, {}),
        ("calibrated", {}, {"support.0.masses": np.array([0.0, 1, 2])}),
        ("calibrated", {}, {"support.0.masses": np.array([np.nan])}),
        ("calibrated", {}, {"support.0.plateaus": np.array([[0.0, -1]])}),
        ("calibrated", {}, {"support.0.values": np.array([0.0, 1])}),
        ("plain", {}, {"support.1.values": np.array([1.0, 2])}),
        ("plain", {}, {"support.1.values": np.array([1.0, 5, 2, 10])}),
        ("calibrated", {}, {"residuals.values": np.float32([[[0, 1, 0.5]]])}),
        ("calibrated", {}, {"residuals.values": np.float32([[[0]]])}),
        ("calibrated", {}, {"residuals.reach": np.array(0.0)}),
        ("bootstrap", {}, {"margins.values": np.float32([[[-1, 1], [-1, 1]]])}),
        ("calibrated", {}, {"conditioner.spread": np.zeros((1, 2), np.float32)}),
        ("calibrated", {}, {"conditioner.reach": np.array([1e3])}),
        ("calibrated", {}, {"response.unit": np.array([-1.0])}),
        ("calibrated", {}, {"conformal.scores": np.zeros((0, 1))}),
    ],
)
def test_parts_that_cannot_belong_to_a_model_are_refused(models, tmp_path, kind, described, arrays):
    description, stored = unpack(path := write(models, kind, tmp_path))
    assert described.keys() <= description.keys()
    repack(path, description | described, stored | arrays)
    with pytest.raises(FollmerError, match="cannot load"):
        load_model(path)


@pytest.mark.parametrize(
    ("rule", "value"),
    [
        *((rule, np.nan) for rule in RULES),
        *(("softness", -1), ("step", np.inf), ("origin", -np.inf), ("divisor", 0)),
        *(("floor", np.inf), ("ceiling", -1), ("least", np.inf), ("greatest", -1)),
    ],
)
def test_a_support_out_of_range_is_refused(saved, rule, value):
    description, arrays = unpack(saved)
    arrays["support.rules"][0, RULES.index(rule)] = value
    repack(saved, description, arrays)
    with pytest.raises(FollmerError, match="cannot load"):
        load_model(saved)


def test_mutated_files_load_or_are_refused(models, tmp_path):
    for kind in (*KINDS, "format-1"):
        write(models, kind, tmp_path)
    command = [sys.executable, "-m", "tests.engine.test_modelfile", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, f"{run.stdout.splitlines()[-1:]}\n{run.stderr}"
    outcomes = Counter(json.loads(run.stdout.splitlines()[-1]))
    assert outcomes.total() == MUTATIONS
    assert outcomes["sampled"] > MUTATIONS / 10
    assert outcomes["refused"] > MUTATIONS / 3


def pick(rng, options):
    return options[rng.integers(len(options))]


def mutate_description(rng, node):
    """Replace, remove or repeat one value, at any depth."""
    key = pick(rng, list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
        mutate_description(rng, node[key])
    elif (choice := rng.random()) < 0.15:
        del node[key]
    elif choice < 0.3 and isinstance(node, list):
        node.append(node[key])
    else:
        node[key] = json.loads(json.dumps(pick(rng, ODD_VALUES)))


def resized(array, axis, length):
    return np.resize(array, (*array.shape[:axis], length, *array.shape[axis + 1 :]))


def mutate_arrays(rng, arrays):
    name = pick(rng, sorted(arrays))
    array, choice = arrays[name].copy(), rng.integers(8)
    axis = int(rng.integers(max(array.ndim, 1)))
    if choice == 0:
        del arrays[name]
    elif choice == 1:
        arrays[name] = array.astype(pick(rng, [np.float16, np.float32, np.float64, np.int64, np.uint8, bool]))
    elif choice == 2:
        arrays[name] = pick(
            rng, [array[None], array.T, array.ravel(), np.flip(array), arrays[pick(rng, sorted(arrays))]]
        )
    elif choice < 5 and array.size:
        places = rng.integers(array.size, size=pick(rng, [1, array.size]))
        array.flat[places] = np.array(pick(rng, ODD_NUMBERS)).astype(array.dtype)
        arrays[name] = array
    elif array.ndim:
        old = array.shape[axis]
        new = pick(rng, [0, 1, max(old - 1, 0), old + 1, 2 * old, 67])
        # Resizing that axis in the array's whole family often gives a file whose shapes still agree.
        family = [name] if choice == 5 else [other for other in arrays if other[:5] == name[:5]]
        for other in family:
            for at in np.flatnonzero(np.array(arrays[other].shape) == old):
                arrays[other] = resized(arrays[other], at, new)


def write_mutation(rng, source, path):
    if (choice := rng.random()) < 0.1:
        content = bytearray(source.read_bytes())
        header = 8 + int.from_bytes(content[:8], "little")
        content[rng.integers(pick(rng, [8, header, header, len(content)]))] = pick(rng, b"0129-.,[]{}\0\xff")
        path.write_bytes(content[: pick(rng, [None, None, rng.integers(len(content))])])
        return
    description, arrays = unpack(source)
    for _ in range(pick(rng, [1, 1, 1, 2])):
        mutate_description(rng, description) if choice < 0.45 else mutate_arrays(rng, arrays)
    repack(path, description, arrays)


def open_and_use(path, rows):
    try:
        model = load_model(path)
    except FollmerError:
        return "refused"
    features = np.zeros((3, model.encoder.width), np.float32)
    with suppress(FollmerError):  # a column may have a new name or kind
        features = model.encoder.encode(rows)
    assert sample(model, features, 5, 0, ONE_THREAD).shape == (model.replicates, 3, 5, model.targets)
    if model.targets == 1:
        with suppress(FollmerError):  # the solver may have become stochastic
            assert (
                mean(model, features, ONE_THREAD).shape
                == cdf(model, features, np.ones((3, 1)), ONE_THREAD).shape
            )
    for as_json in (False, True):
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
            info(str(path), as_json)
    return "sampled"


def open_mutations(folder):
    warnings.simplefilter("ignore")
    rows, outcomes = table(3), Counter()
    kinds = (*KINDS, "format-1")
    assert all(open_and_use(folder / kind, rows) == "sampled" for kind in kinds)
    # The data segment, not the address space, in which libraries reserve more on a machine with many cores.
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    for seed in range(MUTATIONS):
        print("mutation", seed, flush=True)
        signal.alarm(30)  # a hang ends the process, even inside a kernel
        write_mutation(np.random.default_rng(seed), folder / kinds[seed % len(kinds)], folder / "mutated")
        outcomes[open_and_use(folder / "mutated", rows)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    open_mutations(Path(sys.argv[1]))
