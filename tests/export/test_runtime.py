import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest

from follmer.engine.backends import has_gpu_driver
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.errors import FollmerError, FollmerWarning
from follmer.export.runtime import OnnxSampler
from follmer.export.write import export_onnx
from tests.export.models import awkward, awkward_table, plain

SOLVER = {"solver": "exponential", "steps": 4}
FORMS = {"loop": {}, "step": {"graph": "step"}, "unrolled": {"form": "unrolled", "rows": 16, "draws": 50}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    for name, options in FORMS.items():
        export_onnx(awkward(), folder / name, **SOLVER, **options)
    export_onnx(plain(), folder / "plain")
    return folder


@pytest.mark.parametrize(("rows", "draws"), [(1, 5000), (1000, 30)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chunks_match_the_engine(files, device, form, rows, draws):
    if device == "cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    X = awkward_table(rows, 1)[0]
    noise, *steps = np.random.default_rng(0).standard_normal((5, rows, draws, 1), np.float32)
    given, options = {"noise": noise, "step_noise": np.array(steps)}, Options(precision="float32", **SOLVER)
    engine = sample(awkward(), awkward().encoder.encode(X), draws, 0, options, **given)[0]
    drawn = OnnxSampler(files / form, device, threads=1).sample(X[X.columns[::-1]], **given)
    assert (np.abs(drawn - engine) <= 1e-3 * engine.std(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("form", FORMS)
def test_its_own_noise_gives_the_models_law(files, form):
    X = awkward_table(1, 1)[0].iloc[[0, 0]]
    drawn = OnnxSampler(files / form, threads=1).sample(X, 8000, 0)[..., 0]
    engine = sample(awkward(), awkward().encoder.encode(X), 8000, 0, Options(**SOLVER))[0, ..., 0]
    levels = np.linspace(0.1, 0.9, 9)
    assert np.abs((drawn[0, :, None] < np.quantile(engine, levels)).mean(axis=0) - levels).max() < 0.025
    assert abs(np.corrcoef(drawn)[0, 1]) < 0.05


def test_a_seed_gives_the_same_draws_in_any_chunks(files):
    X, graph = awkward_table(7, 1)[0], OnnxSampler(files / "loop", threads=1)
    whole = graph.sample(X, 33, 4)
    for graph.chunk in (10, 70):
        np.testing.assert_allclose(graph.sample(X, 33, 4), whole, rtol=0, atol=1e-3)
    assert not np.isin(graph.sample(X, 33), graph.sample(X, 33)).all()


def test_threads_may_share_bound_buffers(files):
    X, graph = awkward_table(40, 1)[0], OnnxSampler(files / "unrolled", threads=1)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: graph.sample(X, 100, seed), range(8)))
    assert np.array_equal(together, [graph.sample(X, 100, seed) for seed in range(8)])


def test_an_unseen_category_gets_a_notice(files):
    with pytest.warns(FollmerWarning, match="Mars"):
        OnnxSampler(files / "loop", threads=1).sample(awkward_table(3)[0].assign(shop="Mars"), 2)


def test_arrays_of_any_layout(files):
    graph, X = OnnxSampler(files / "plain", threads=1), np.arange(12.0).reshape(6, 2) / 8
    wanted = graph.sample(X, 3, 0)
    for same in (np.asfortranarray(X), X.astype(np.float32), X.tolist(), X.repeat(2, axis=0)[::2]):
        assert np.array_equal(graph.sample(same, 3, 0), wanted)
    assert graph.sample(X[:0], 3).shape == (0, 3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.zeros((2, 3))}, "3 features"),
        ({"n_samples": 0}, "n_samples"),
        ({"random_state": -1}, "seed"),
        ({"noise": np.zeros((3, 4, 2))}, "noise must"),
        ({"noise": np.full((2, 4, 2), np.nan)}, "finite"),
        ({"step_noise": np.zeros((1, 2, 1000, 2))}, "stochastic"),
        ({"X": np.zeros((10**4, 2)), "n_samples": 10**9}, "GB"),
    ],
)
def test_bad_arguments_are_refused(files, arguments, message):
    with pytest.raises(FollmerError, match=message):
        OnnxSampler(files / "plain", threads=1).sample(**{"X": np.zeros((2, 2))} | arguments)


def test_bad_files_are_refused(files, tmp_path):
    (tmp_path / "cut").write_bytes((files / "loop").read_bytes()[:5000])
    foreign = onnx.load(files / "plain")
    foreign.ClearField("metadata_props")
    onnx.save(foreign, tmp_path / "foreign")
    for name, message in [("absent", "no ONNX file"), ("cut", "cannot load"), ("foreign", "not exported")]:
        with pytest.raises(FollmerError, match=message):
            OnnxSampler(tmp_path / name)


@pytest.mark.skipif(has_gpu_driver(), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_is_never_quietly_the_cpu(files, monkeypatch):
    with pytest.raises(FollmerError, match="CUDA was asked for"):
        OnnxSampler(files / "plain", "cuda")
    # onnxruntime-gpu lists CUDA on any machine, and then falls back.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload := Mock())
    with pytest.raises(FollmerError, match="could not start it"):
        OnnxSampler(files / "plain", "cuda")
    preload.assert_called_once()


def test_one_thread_runs_a_cuda_graph_for_all_callers(files, monkeypatch):
    X, graph, threads = awkward_table(40, 1)[0], OnnxSampler(files / "unrolled", threads=1), set()
    expected, run = graph.sample(X, 10, 0), graph.session.run_with_iobinding
    on_cpu = onnxruntime.OrtValue.ortvalue_from_shape_and_type
    monkeypatch.setattr(
        onnxruntime.OrtValue, "ortvalue_from_shape_and_type", lambda *given: on_cpu(*given[:2])
    )
    graph.session.run_with_iobinding = lambda binding: (threads.add(threading.get_ident()), run(binding))
    graph._bound = type(graph._bound)(graph.session, "cuda")
    with ThreadPoolExecutor(2) as pool:
        for drawn in (graph.sample(X, 10, 0), *pool.map(lambda _: graph.sample(X, 10, 0), range(2))):
            np.testing.assert_array_equal(drawn, expected)
    assert len(threads) == 1


def test_it_imports_nothing_heavy_and_turns_telemetry_off(files):
    code = f"""
import os, sys, numpy
del os.environ["ORT_DISABLE_TELEMETRY"]
from follmer.export.runtime import OnnxSampler
assert "onnxruntime" not in sys.modules
OnnxSampler({str(files / "plain")!r}).sample(numpy.zeros((1, 2)))
heavy = {{"torch", "onnx", "numba", "llvmlite", "pandas", "sklearn"}} & set(sys.modules)
print(os.environ["ORT_DISABLE_TELEMETRY"], *heavy)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1"]
