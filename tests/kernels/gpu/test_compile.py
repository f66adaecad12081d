"""The interpreter accepts much that a GPU refuses, so the kernels are also compiled for real chips."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from itertools import chain

import pytest

from follmer.kernels.gpu.discovery import SHARED_LIMITS
from follmer.kernels.gpu.layout import Layout
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import random_flow
from tests.kernels.gpu import compiling

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


@pytest.fixture(scope="module")
def offline():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, compiling.leave_the_interpreter) as worker:
        yield lambda *args, **shape: worker.submit(compiling.resources, *args, **shape).result()


@pytest.mark.parametrize(
    ("capability", "variant"),
    [(90, {}), (80, {"stochastic": True}), (89, {"stochastic": True, "given_noise": True})],
    ids=str,
)
def test_the_default_field_runs_on_tensor_cores_without_spills(offline, capability, variant):
    (used,) = offline(capability, compiling.field, **variant)
    assert used.tensor_cores and not used.spill_bytes
    assert used.shared_bytes <= Layout.of(random_flow().field, True).shared_bytes <= SHARED_LIMITS[capability]


@pytest.mark.parametrize(
    ("capability", "half_precision", "shape"),
    [
        (90, True, {"hidden": (256, 256, 80), "features": 44}),
        (90, False, {"hidden": (96, 40), "features": 300, "targets": 17, "stochastic": True}),
        (89, True, {"hidden": (128, 128, 128), "features": 12}),
    ],
    ids=str,
)
def test_a_field_that_the_rule_admits_fits_the_chip(offline, capability, half_precision, shape):
    layout = Layout.of(random_flow(**shape).field, half_precision)
    assert layout.fits(SHARED_LIMITS[capability])
    (used,) = offline(capability, compiling.field, half_precision=half_precision, **shape)
    assert used.shared_bytes <= layout.shared_bytes


@pytest.mark.parametrize(
    ("capability", "sizes"), [(90, (64, 64, 64, 64, 2)), (80, (64, 64, 33)), (89, (64, 64, 128))], ids=str
)
def test_an_ensemble_that_the_rule_admits_fits_the_chip(offline, capability, sizes):
    (used,) = offline(capability, compiling.ensemble, sizes=sizes)
    assert used.tensor_cores and used.shared_bytes <= SHARED_LIMITS[capability]


@pytest.mark.parametrize("capability", [*SHARED_LIMITS, 100])
def test_the_kernels_without_products_compile_without_spills(offline, capability):
    for used in chain(
        *(offline(capability, case) for case in (compiling.laws, compiling.totals, compiling.update))
    ):
        assert not used.spill_bytes and used.shared_bytes <= 48 * 1024  # what every chip has


@pytest.mark.parametrize(
    ("capability", "shape"),
    [
        (90, {}),
        (80, {"loss": Loss.EVENT, "judge": True}),
        (89, {"loss": Loss.CRPS, "hidden": (64,) * 3, "targets": 16, "features": 800}),
    ],
    ids=str,
)
def test_the_trainer_fits_the_chip_and_uses_tensor_cores(offline, capability, shape):
    (used,) = offline(capability, compiling.trainer, **shape)
    # Two programs share one of Hopper's processors, so that one computes while the other waits.
    assert used.shared_bytes <= SHARED_LIMITS[capability] // (2 if capability == 90 else 1)
    assert used.tensor_cores and used.spill_bytes < 1024


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        (compiling.field, {"replicates": 3, "steps": 16, "rows": 16, "draws": 1, "first_row": 2**40}),
        (compiling.ensemble, {"rows": 64}),
        (compiling.laws, {"rows": 16, "draws": 1, "first": 1}),
        (compiling.totals, {"rows": 16, "draws": 1, "first": 1}),
        (compiling.trainer, {"members": 3, "features": 0, "batch": 512, "rows": 304, "steps": range(1, 17)}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_jobs_sizes_cause_no_compilation(offline, case, sizes):
    """So the self-check, on a few rows, runs the very code that the job will."""
    assert [used.hash for used in offline(90, case, **sizes)] == [used.hash for used in offline(90, case)]
