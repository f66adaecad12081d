"""Sums across rows, against exact sums of the torch reference's draws."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("triton")

from follmer.kernels.gpu.discovery import find_device
from follmer.kernels.gpu.laws import totals
from follmer.kernels.gpu.laws.totals import DeviceShock, DeviceTerms
from follmer.kernels.law_reference import ReferenceLawSampler, made_scores
from follmer.kernels.law_spec import Counters
from follmer.kernels.noise import Stream, stream_keys
from tests.kernels.gpu.law_cases import laws_on, random_terms, scores_on
from tests.kernels.law_cases import SUPPORTS, random_laws

ROWS, DRAWS, FIRST = 9, 22, 3


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(totals, "RUN", 2)


def exact_sums(draws, terms):
    layers = (draws - terms.deductibles[:, None]).clip(terms.floor, terms.limits[:, None]) * terms.weights[
        :, None
    ]
    return np.array([np.apply_along_axis(math.fsum, 1, layers[:, terms.segments == own]) for own in range(4)])


def added(terms, summed, times=1):
    """Into the middle of longer totals, whose ends must stay as they are."""
    card = find_device()
    own = DeviceTerms(terms, card.tensor)
    sums = summed(own)
    out = torch.zeros(4, len(sums), 2, sums.shape[3] + 2, dtype=torch.float64, device=card.device)
    for _ in range(times):
        own.add(sums, out[..., 1:-1])
    assert not out[..., [0, -1]].any()
    return out[..., 1:-1].sum(dim=2).cpu().numpy()


def random_shock():
    """A shock, and its scores. One factor is unused."""
    rng, card = np.random.default_rng(0), find_device()
    keys = stream_keys(0, Stream.SHOCKS, range(6)).reshape(2, 3)
    groups = np.column_stack([np.arange(ROWS), np.zeros(ROWS, int), rng.choice([5, 2**62 + 1], ROWS)])
    loadings = np.sqrt(np.insert(rng.dirichlet([1, 1], (2, ROWS)), 1, 0, axis=2))
    normals = [
        [
            made_scores(Counters(keys[:, factor], int(group), FIRST), 1, DRAWS)[:, 0]
            for factor, group in enumerate(own)
        ]
        for own in groups
    ]
    tensors = card.tensor(keys.view(np.int64), torch.int64), card.tensor(groups, torch.int64)
    shock = DeviceShock(*tensors, card.tensor(loadings, torch.float32), (True, False, True))
    return shock, np.einsum("rnf,nfrd->rnd", loadings, normals)


@pytest.mark.parametrize(
    ("support", "source"), [("inner masses", "packed"), ("free", "plain"), ("zeros", "shock")]
)
def test_sums_of_laws(support, source):
    card, laws, terms = find_device(), random_laws(SUPPORTS[support], rows=ROWS), random_terms(ROWS)
    counters = Counters(stream_keys(0, Stream.SAMPLING, range(2)), 2**32 - 2, FIRST, source != "plain")
    shock, scores = random_shock() if source == "shock" else (None, counters)
    ReferenceLawSampler().draw(laws, scores, draws := np.empty((2, ROWS, DRAWS)))
    found = added(
        terms, lambda own: own.sum_laws(laws_on(card, laws), scores_on(card, counters), shock, DRAWS)
    )
    assert np.count_nonzero(found) > 2 * DRAWS
    assert_allclose(found, exact_sums(draws, terms), 0, 1e-4)


def test_a_shocks_scores():
    shock, scores = random_shock()
    out = torch.full((2, ROWS, DRAWS, 2), np.nan, device=find_device().device)
    shock.scores(FIRST, out[..., 1])
    assert out[..., 0].isnan().all()
    assert_allclose(out[..., 1].cpu(), scores, 0, 1e-5)


def test_sums_of_stored_draws_lose_no_digit():
    draws = np.random.default_rng(0).normal(size=(2, ROWS, 3, 2)) * 10.0 ** np.arange(ROWS)[:, None, None]
    terms = replace(random_terms(ROWS, -np.inf), limits=np.full(ROWS, np.inf))
    stored = find_device().tensor(draws, torch.float64)[..., 1]
    assert_array_equal(
        added(terms, lambda own: own.sum_draws(stored), 2), 2 * exact_sums(draws[..., 1], terms)
    )
