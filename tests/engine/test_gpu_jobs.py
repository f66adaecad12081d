"""Whole jobs on a GPU, or in Triton's interpreter where there is none, and the way back to the CPU."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from follmer import FollmerError, FollmerWarning
from follmer.engine import backends, gpu_jobs, placement, selfcheck
from follmer.engine.options import Options
from follmer.engine.placement import Work
from follmer.jobs import work
from follmer.jobs.placement import options_on_cluster
from follmer.kernels.gpu import discovery, transfers
from follmer.kernels.gpu.device import Launch
from follmer.kernels.sampling_spec import BackendUnavailable
from follmer.statistics import summaries
from tests.engine.gpu_models import MODELS, X, predictor

checked = cache(predictor)
ROWS = np.array([[0.2, 0.1, 1], [-0.5, 0.9, 2], [1.2, -0.3, 0.5], [30, -40, 9], [0, 0, -0.5]])
GROUPS = ["p", "q", None, "p", "q"]
pytestmark = pytest.mark.filterwarnings("ignore:.*outside:follmer.FollmerWarning")


def assert_agree(answer):
    found, expected = (answer(backend=backend) for backend in ("triton", "cpu"))
    assert found.dtype == expected.dtype and len(np.unique(expected)) > 3
    assert_allclose(found, expected, 2e-4, 2e-4)


@pytest.fixture(autouse=True)
def short_checks(monkeypatch):
    """The interpreter pays for each draw."""
    monkeypatch.setattr(selfcheck, "DRAWS", 6)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched."""
    names, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda launch: (names.append(launch.kernel.__name__), run(launch)))
    return names


@pytest.fixture
def eager(monkeypatch):
    """A machine with a GPU that costs nothing, so that `auto` takes it for any job."""
    monkeypatch.setattr(backends, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(placement, "RATES", placement.Rates(1, 1, start_seconds=0))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        ("replicates", {"n_samples": 2}),  # a trajectory each, with knots only to place the mass
        ("generator", {"solver": "exponential", "steps": 2, "dtype": "float32"}),
    ],
    ids=str,
)
def test_draws_match_the_cpu(name, options):
    options = {"n_samples": 9, "random_state": 1, "first_row": 2**33} | options
    assert_agree(lambda backend: checked(name).sample(ROWS, backend=backend, **options))


@pytest.mark.parametrize("name", ["generator", "several"])
def test_groups_share_the_cpus_shocks(name):
    assert_agree(lambda backend: checked(name).sample(ROWS, 4, 0, groups=GROUPS, backend=backend))


@pytest.mark.parametrize(("name", "groups"), [("generator", GROUPS), ("one shape", None), ("several", None)])
def test_totals_match_the_cpu(name, groups, monkeypatch):
    request = {
        "by": list("xyxzx"),
        "weights": [1, 2, -1, 0.5, 3],
        "deductible": 0.1,
        "limit": 6,
        "groups": groups,
    }
    monkeypatch.setattr(gpu_jobs, "_PIECE_ROWS", 3)
    assert_agree(lambda backend: checked(name).totals(ROWS, 4, 0, backend=backend, **request).draws)


def test_totals_that_fail_midway_count_no_row_twice(eager, monkeypatch, launches):
    model, run = checked("one shape"), Launch.run
    model.totals(X[:1], 2, backend="triton")
    launches.clear()
    monkeypatch.setattr(gpu_jobs, "_PIECE_ROWS", 2)
    monkeypatch.setattr(
        Launch, "run", lambda launch: (lacks_resources if "add_runs" in launches else run)(launch)
    )
    with pytest.warns(FollmerWarning, match="using the CPU"):
        assert_array_equal(model.totals(X[:4], 9, 0).draws, model.totals(X[:4], 9, 0, backend="cpu").draws)


def test_totals_of_a_file_are_checked_before_they_start(eager, monkeypatch, tmp_path):
    model, rows = predictor("generator"), tmp_path / "rows.csv"
    pd.DataFrame(X, columns=model.model_.encoder.names).to_csv(rows, index=False)
    break_kernel(monkeypatch, "add_runs", writes_nothing)
    with pytest.warns(FollmerWarning, match="using the CPU.*summing differs"):
        assert_array_equal(model.totals(rows, 9, 0).draws, model.totals(rows, 9, 0, backend="cpu").draws)


def test_rows_are_held_as_on_the_cpu():
    from follmer.engine.gpu_laws import GpuRowLaws

    model = checked("several").model_
    features = np.random.default_rng(0).uniform(-8, 8, (140, 3)).astype(np.float32)
    features[::3, 2] = features[::4, 0] = 0
    found = GpuRowLaws.of(model, discovery.find_device().tensor(features, torch.float32), Options())
    held, terms = model.conditioner.extrapolation(features)
    assert_array_equal(found.features.cpu(), held)
    assert_allclose(found.terms.cpu().permute(2, 0, 1), terms, 1e-11)


def test_given_noise_is_used_in_every_piece(monkeypatch):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 20)
    noise, *steps = np.random.default_rng(0).normal(1, 1, (3, 2, 3, 1))
    options = {
        "noise": noise,
        "step_noise": steps,
        "solver": "exponential",
        "steps": 2,
        "closing_step": False,
    }
    assert_agree(lambda backend: checked("plain").sample(X[:2], backend=backend, **options))


def test_pieces_change_no_bit(monkeypatch):
    whole = checked("generator").sample(X[:3], 10, 0, backend="triton")
    monkeypatch.setattr(transfers, "PIECE_BYTES", 48)
    assert_array_equal(checked("generator").sample(X[:3], 10, 0, backend="triton"), whole)


@pytest.mark.parametrize("name", ["generator", "several"])
def test_only_features_go_up_and_only_quantiles_come_back(name, monkeypatch):
    monkeypatch.setattr(summaries, "LAW_DRAWS", 7)
    monkeypatch.setattr(summaries, "MEAN_DRAWS", 3)
    model, levels = checked(name), [0.9, 0.5, 0.7]
    assert_agree(lambda backend: model.predict_quantiles(ROWS, levels, backend=backend))
    assert_agree(lambda backend: model.predict(ROWS, backend=backend))

    moved, upload, download = [], transfers.Channel.upload, transfers.Channel.download
    for method in (upload, download):

        def watched(channel, values, other, method=method):
            moved.append(tuple(values.shape))
            return method(channel, values, other)

        monkeypatch.setattr(transfers.Channel, method.__name__, watched)
    monkeypatch.setattr(type(model.model_.conditioner), "outputs", None)
    answer = model.predict_quantiles(ROWS, levels, backend="triton")
    assert [np.prod(shape) for shape in moved if len(ROWS) in shape] == [ROWS.size, answer.size]


def test_other_answers_integrate_the_flow_on_the_gpu(launches):
    assert_agree(lambda backend: checked("replicates").cdf(ROWS, 1.0, backend=backend))
    assert set(launches) == {"run_trajectories"}


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_a_device_takes_and_returns_tensors(backend, launches):
    model, device = checked("generator"), discovery.find_device().device
    rows = torch.tensor(X[:4], device=device, requires_grad=True)
    noise = torch.randn(4, 5, 1, device=device, generator=torch.Generator(device).manual_seed(0))
    drawn = model.sample(rows, noise=noise, dtype="float32", device="cuda", backend=backend)
    assert (drawn.device, drawn.dtype, bool(launches)) == (device, torch.float32, backend == "auto")
    assert_allclose(drawn.cpu(), model.sample(X[:4], noise=noise.cpu().numpy(), device="cpu"), 1e-4)
    assert model.sample(X[:0], 3, device="cuda").shape == (0, 3, 1)


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "must be"), ("cuda:", "must be"), ("cuda:99", "finds")]
)
def test_a_wrong_device_is_named(device, message, monkeypatch):
    monkeypatch.setattr("follmer.engine.tensors.interpreting", lambda: False)
    with pytest.raises(FollmerError, match=message):
        checked("generator").sample(X, device=device)


def writes_nothing(launch):
    pass


def lacks_resources(launch):
    raise OutOfResources(300_000, 232_448, "shared memory")


def miscompiled(launch):
    launch.arguments["out"].mul_(0).nan_to_num_(1.0)


def break_kernel(monkeypatch, name, fault):
    run = Launch.run
    monkeypatch.setattr(
        Launch, "run", lambda launch: (fault if launch.kernel.__name__ == name else run)(launch)
    )


@pytest.mark.parametrize(
    ("kernel", "fault", "cause"),
    [
        ("draw_laws", writes_nothing, "unwritten"),
        ("average_folds", lacks_resources, "shared memory"),
        ("raise_knots", miscompiled, "differs from the CPU"),
    ],
)
def test_after_a_fault_triton_gives_the_cause_and_auto_uses_the_cpu(eager, monkeypatch, kernel, fault, cause):
    model = predictor("generator")
    break_kernel(monkeypatch, kernel, fault)
    with pytest.raises(FollmerError, match=f"triton back end cannot run.*{cause}"):
        model.sample(X, 4, 0, backend="triton")
    with pytest.warns(FollmerWarning, match=f"using the CPU.*{cause}"):
        assert_array_equal(model.sample(X, 4, 0, device="cuda").cpu(), model.sample(X, 4, 0, backend="cpu"))


def test_the_field_alone_is_checked_too(eager, monkeypatch):
    model = predictor("replicates")
    break_kernel(monkeypatch, "run_trajectories", writes_nothing)
    with pytest.warns(FollmerWarning, match="sampler left values unwritten"):
        assert_array_equal(model.cdf(X, 1.0), model.cdf(X, 1.0, backend="cpu"))


def test_each_kind_of_job_is_checked_once(launches):
    model = predictor("generator")
    for draws, dtype in ((3, "float64"), (5, "float64"), (5, "float32")):
        model.sample(X[:draws], draws, dtype=dtype, backend="triton")
    assert launches.count("draw_laws") == 3 + 2


def test_a_forked_child_does_not_use_its_parents_sampler(monkeypatch):
    model, options = checked("several").model_, Options(backend="triton")
    sampler, card = backends.get_sampler(model, options)[1], discovery.find_device()
    monkeypatch.setattr(discovery, "find_device", lambda: replace(card, processors=7))
    assert backends.get_sampler(model, options)[1] is not sampler

    def forked():
        raise BackendUnavailable("Cannot re-initialize CUDA in forked subprocess")

    monkeypatch.setattr(discovery, "find_device", forked)
    with pytest.raises(FollmerError, match="forked"):
        backends.get_sampler(model, options)


@pytest.mark.parametrize(
    ("name", "rows", "threads", "on_gpu"),
    [
        ("several", 1000, 1, False),
        ("several", 1e9, 1, True),
        ("several", 1e8, 64, False),
        ("generator", 1e9, 4, False),  # copying the draws takes longer than making them
    ],
)
def test_auto_weighs_a_jobs_work(name, rows, threads, on_gpu):
    model = checked(name).model_
    assert Work.of(model, Options(), rows, 1000, 8000 * model.targets).repays_a_gpu(threads) == on_gpu


def test_a_small_job_never_starts_the_gpu(monkeypatch):
    monkeypatch.setattr(backends, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(discovery, "find_device", None)
    assert_array_equal(
        checked("several").sample(X, 100, 0), checked("several").sample(X, 100, 0, backend="cpu")
    )


@pytest.mark.parametrize("fault", [None, writes_nothing])
def test_a_streamed_jobs_pieces_share_one_back_end(eager, monkeypatch, tmp_path, fault, recwarn):
    model, rows, out = predictor("generator"), tmp_path / "rows.csv", tmp_path / "out.npy"
    pd.DataFrame(X[:5], columns=model.model_.encoder.names).to_csv(rows, index=False)
    # Only the whole job repays the GPU.
    seconds = Work.of(model.model_, Options(), 4, 3, 0).multiply_adds
    monkeypatch.setattr(placement, "RATES", replace(placement.RATES, start_seconds=seconds))
    monkeypatch.setattr(work, "PIECE_VALUES", 6)
    if fault:
        break_kernel(monkeypatch, "draw_laws", fault)
    model.sample_to(rows, out, 3, 0, threads=1)
    assert sum("using the CPU" in str(warning.message) for warning in recwarn) == bool(fault)
    expected = model.sample(X[:5], 3, 0, backend="cpu" if fault else "triton")
    assert_array_equal(np.load(out).ravel(), expected.ravel())


@pytest.mark.parametrize(
    ("second_works", "earlier", "backend"),
    [(True, None, "triton"), (False, None, "cpu"), (True, "cpu", "cpu")],
)
@pytest.mark.filterwarnings("ignore:using the CPU")
def test_a_cluster_takes_its_gpus_only_if_all_work(eager, monkeypatch, second_works, earlier, backend):
    def run(function, *arguments):
        first = function(*arguments)
        with monkeypatch.context() as second:
            if not second_works:
                break_kernel(second, "draw_laws", lacks_resources)
            return {"first": first, "second": function(*arguments)}

    client = SimpleNamespace(nthreads=lambda: {"first": 1, "second": 1}, run=run)
    cluster = SimpleNamespace(client=client, slots=2, threads=lambda asked: 1)
    job = work.Job(checked("generator").model_, work.Draws(4), 0, Options(), (), 4)
    assert options_on_cluster(job, 100, cluster, earlier).backend == backend
