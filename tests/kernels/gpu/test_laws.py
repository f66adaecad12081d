"""The conditioner's networks and the rows' laws, against their torch references."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("triton")

from follmer.kernels.gpu.discovery import find_device
from follmer.kernels.gpu.laws.device_laws import rising_knots
from follmer.kernels.gpu.laws.ensemble import FusedEnsemble, TorchEnsemble, gpu_ensemble
from follmer.kernels.law_reference import ReferenceLawSampler
from follmer.kernels.law_spec import LEAST_SLOPE, Counters
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.training_spec import Loss
from tests.kernels.cases import random_network, random_problem
from tests.kernels.gpu.law_cases import laws_on, scores_on
from tests.kernels.law_cases import SUPPORTS, bounded, random_laws

KEYS = stream_keys(0, Stream.SAMPLING, range(2))
SCORES = {
    "packed": Counters(KEYS, 2**32 - 2, 2**31 - 70),
    "plain": Counters(KEYS, 3, 5, packed=False),
    "given": np.linspace(-7, 7, 45, dtype=np.float32)[None, None],
}


def drawn(laws, scores, draws, dtype=torch.float64, states=None, method="draw"):
    """Into every other place of a poisoned tensor, whose other places must stay as they are."""
    card = find_device()
    guarded = torch.full((*laws.shape, draws + 2, 2), np.nan, dtype=dtype, device=card.device)
    given = () if states is None else (card.tensor(states, torch.float32),)
    getattr(laws_on(card, laws), method)(scores_on(card, scores), guarded[..., 1:-1, 1], *given)
    assert guarded[..., 0].isnan().all() and guarded[..., [0, -1], :].isnan().all()
    return guarded[..., 1:-1, 1].cpu().numpy()


def expected(laws, scores, draws, *states, method="draw"):
    getattr(ReferenceLawSampler(), method)(laws, scores, out := np.empty((*laws.shape, draws)), *states)
    return out


@pytest.mark.parametrize(("support", "source"), list(zip(SUPPORTS, cycle(SCORES))))
def test_draws_match_the_reference(support, source):
    laws = random_laws(SUPPORTS[support], rows=5, shared=source == "plain", gain=support == "zeros")
    found, truth = drawn(laws, SCORES[source], 45), expected(laws, SCORES[source], 45)
    # Near a soft bound the error is relative, since a draw's logarithm may be what is used.
    assert_allclose(found, truth, 3e-4, 0 if laws.support.floor == 0 else 5e-5)
    for value in (*laws.support.masses, *laws.support.plateaus[:, 0]):
        assert (truth == value).any()
        assert_array_equal(found == value, truth == value)


def test_states_stand_for_the_knots_and_body_scores_come_before_them():
    laws, scores = random_laws(SUPPORTS["inner masses"], rows=5), SCORES["packed"]
    states = np.random.default_rng(0).standard_normal((2, 5, 7), np.float32)
    assert_allclose(drawn(laws, scores, 7, states=states), expected(laws, scores, 7, states), 0, 3e-5)
    body = drawn(laws, scores, 7, torch.float32, method="body_scores")
    assert_allclose(body, expected(laws, scores, 7, method="body_scores"), 0, 3e-5)


def test_float32_stays_inside_the_support():
    laws = random_laws(bounded(0.0, softness=1e-20))
    narrow, wide = (drawn(laws, SCORES["given"], 45, dtype) for dtype in (torch.float32, torch.float64))
    assert narrow.min() > 0 == wide.astype(np.float32).min()
    assert_allclose(narrow, wide, 1e-7, 1e-44)


def test_tiles_and_chunks_change_no_bit():
    laws = random_laws(SUPPORTS["zeros"], 1, 70, shared=True, gain=True)
    parts = {name: getattr(laws, name)[:, 68:] for name in ("location", "scale", "gain", "chances")}
    whole = drawn(laws, Counters(KEYS[:1]), 16)
    long = drawn(replace(laws, **parts), Counters(KEYS[:1], 68, 3), 1100)
    assert_array_equal(long[..., :13], whole[:, 68:, 3:])
    assert_allclose(long, expected(replace(laws, **parts), Counters(KEYS[:1], 68, 3), 1100), 3e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_row_and_is_not_clipped_to_a_bound():
    laws = random_laws(SUPPORTS["decimals"], rows=5)
    laws.knots.values[0, 1] = laws.location[1, 3] = np.nan
    lost = np.isnan(drawn(laws, SCORES["packed"], 6))
    assert lost[[0, 1], [1, 3]].all() and lost.sum() == 12


@pytest.mark.parametrize("count", [3, 23, 257])
def test_knots_rise_outwards_from_the_middle(count):
    shifts = np.random.default_rng(0).normal(0, 6 / count, (2, 9, count))
    steps = np.maximum(np.diff(shifts) + 8 / (count - 1), LEAST_SLOPE * 8 / (count - 1))
    knots = rising_knots(find_device().tensor(shifts, torch.float32), 4.0).values.cpu().numpy()
    assert_allclose(np.diff(knots), steps, 0, 2e-6)
    assert_allclose(knots[..., count // 2], shifts[..., count // 2], 1e-7)


@pytest.mark.parametrize(
    ("features", "ramps", "sizes", "folds", "rows"),
    [(61, True, (64, 40, 64, 2), 3, 70), (0, False, (5, 1), 1, 3), (4, True, (128, 20, 65), 1, 9)],
)
def test_an_ensemble_matches_torch(features, ramps, sizes, folds, rows):
    card, ramps = find_device(), random_problem(Loss.CRPS, ramps=ramps)[0].ramps
    case = random_network(2 * folds, [features + len(ramps), *sizes]), folds, ramps, card
    inputs = card.tensor(np.random.default_rng(0).normal(0, 2, (rows, features)), torch.float32)
    found, truth = torch.full((2, 2, rows, sizes[-1] + 2), np.nan, device=card.device)
    FusedEnsemble(*case)(inputs, found[..., 1:-1])
    TorchEnsemble(*case)(inputs, truth[..., 1:-1])
    assert truth[..., 1:-1].isfinite().all()
    assert_allclose(found.cpu(), truth.cpu(), 0, 5e-6)


def test_torch_stands_in_for_an_ensemble_that_does_not_fit():
    card, ramps = find_device(), random_problem(Loss.CRPS)[0].ramps
    cases = [(64, card), (129, card), (64, replace(card, fused_products=False))]
    kinds = [type(gpu_ensemble(random_network(1, [3, width, 2]), 1, ramps, on)) for width, on in cases]
    assert kinds == [FusedEnsemble, TorchEnsemble, TorchEnsemble]
