"""The interpreter accepts much that a card refuses, so the kernels are also compiled for real chips."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest

from follmer.kernels.gpu.discovery import SHARED_LIMITS
from follmer.kernels.gpu.layout import Layout
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import random_flow
from tests.kernels.gpu import compiling

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
every_chip = pytest.mark.parametrize("capability", SHARED_LIMITS)


@pytest.fixture(scope="module")
def offline():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, compiling.leave_the_interpreter) as worker:
        yield lambda job, *args, **options: worker.submit(job, *args, **options).result()


def count(resources, opcodes):
    return sum(bool(re.search(rf"\b({opcodes})\b", instruction)) for instruction in resources.step_loop)


def layout_of(half_precision, **shape):
    return Layout.of(random_flow(**shape).field, half_precision)


@every_chip
@pytest.mark.parametrize("variant", [{}, {"moments": True}, {"stochastic": True}], ids=str)
def test_the_default_field_runs_on_tensor_cores_without_spills(offline, capability, variant):
    used = offline(compiling.fused_resources, capability, features=10, **variant)
    assert used.spill_bytes == 0
    assert used.shared_bytes <= layout_of(True, features=10).shared_bytes <= SHARED_LIMITS[capability]
    assert count(used, "HGMMA" if capability == 90 else "HMMA") > 0


def test_a_step_on_hopper_keeps_its_activations_in_registers(offline):
    used = offline(compiling.fused_resources, 90, hidden=(64, 64, 64), features=10)
    # One for the inputs, five for each layer between, bias included, and four for the output.
    assert count(used, "HGMMA") == 15
    assert count(used, "LDS|STS|LDSM|STSM|LDL|STL") == 0
    assert len(used.step_loop) < 200


@pytest.mark.parametrize(
    ("capability", "half_precision", "shape"),
    [
        (90, True, {"hidden": (256, 256, 80), "features": 44}),
        (90, False, {"hidden": (128, 128, 128, 96), "features": 3, "stochastic": True}),
        (90, False, {"hidden": (96, 40), "features": 300, "targets": 17, "stochastic": True}),
        (90, True, {"hidden": (64, 64), "features": 0, "targets": 65}),
        (80, False, {"hidden": (128, 128, 48), "features": 300, "targets": 3, "stochastic": True}),
        (89, True, {"hidden": (128, 128, 128), "features": 12}),
        (89, False, {"hidden": (16,), "features": 60, "targets": 33}),
    ],
    ids=str,
)
def test_a_field_that_the_rule_admits_fits_the_chip(offline, capability, half_precision, shape):
    layout = layout_of(half_precision, **shape)
    assert layout.fits(SHARED_LIMITS[capability])
    used = offline(compiling.fused_resources, capability, half_precision, moments=True, **shape)
    assert used.shared_bytes <= layout.shared_bytes


def test_a_field_that_the_rule_refuses_would_not_fit(offline):
    assert not layout_of(True, hidden=(256, 256, 256)).fits(SHARED_LIMITS[90])
    assert offline(compiling.fused_resources, 90, hidden=(256, 256, 256)).shared_bytes > SHARED_LIMITS[90]


def test_float32_with_given_noise_takes_three_products_for_one(offline):
    used = offline(compiling.fused_resources, 90, half_precision=False, given_noise=True, stochastic=True)
    assert count(used, "HGMMA") == 3 * (1 + 4 + 4) + 1


def test_sizes_seeds_and_steps_share_one_kernel(offline):
    assert len(offline(compiling.kernels_for_many_sizes)) == 1


@pytest.mark.parametrize(("capability", "targets"), [(80, 1), (89, 3), (90, 784)])
def test_the_update_kernels_compile_without_spills(offline, capability, targets):
    for used in offline(compiling.update_resources, capability, targets):
        assert used.spill_bytes == 0
        assert used.shared_bytes <= SHARED_LIMITS[capability]


@pytest.mark.parametrize(
    ("capability", "loss", "layers", "targets", "features"),
    [
        (90, Loss.FIELD, 2, 1, 10),
        (90, Loss.CRPS, 4, 1, 800),
        (80, Loss.SQUARED, 2, 3, 20),
        (89, Loss.CRPS, 3, 16, 800),
    ],
)
def test_the_trainer_fits_the_chip_and_uses_tensor_cores(
    offline, capability, loss, layers, targets, features
):
    for used in offline(compiling.trainer_resources, capability, loss, layers, targets, features):
        # Two programs share one of Hopper's processors, so that one computes while the other waits.
        assert used.shared_bytes <= SHARED_LIMITS[capability] // (2 if capability == 90 else 1)
        assert used.spill_bytes < 1024
        assert count(used, "HGMMA" if capability == 90 else "HMMA") > 0


def test_members_rows_batches_and_steps_share_one_trainer(offline):
    assert len(offline(compiling.trainer_kernels_for_many_sizes)) == 1
