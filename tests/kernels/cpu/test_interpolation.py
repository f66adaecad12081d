"""Interpolated draws, against the torch reference integrating each one from the same noise."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from follmer import FollmerRegressor
from follmer.engine.backends import get_sampler
from follmer.engine.options import Options
from follmer.engine.solvers import generator_table, solver_table
from follmer.kernels.cpu import interpolation
from follmer.kernels.cpu.interpolation import InterpolatingSampler, nodes_for
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.reference import ReferenceSampler
from follmer.kernels.sampling_spec import Batch, Flow, Network, Transform
from tests.kernels.cases import random_batch, random_flow


def both(flow, batch, threads=1):
    drawn, exact = np.full((2, len(batch.keys), batch.rows, batch.draws, 1), np.nan)
    InterpolatingSampler(flow, CpuSampler(flow, False, threads), nodes_for(batch.draws)).draw(batch, drawn)
    ReferenceSampler(flow).draw(batch, exact)
    return drawn, exact


@given(
    st.floats(-3.7, 3.7),
    st.floats(0.01, 8),
    st.sampled_from([np.inf, 2.0]),
    st.sampled_from([128, 700, 5000]),
)
def test_a_gap_anywhere_stays_a_gap(place, gap, tail, draws):
    """The map is the noise plus a jump, which rises over a thousandth of a unit."""
    first, bias = np.zeros((1, 4, 2), np.float32), np.float32([[-place, -place - 1e-3]])
    first[0, 0] = 1
    field = Network((first, np.float32([[[1e3 * gap], [-1e3 * gap]]])), (bias, np.zeros((1, 1), np.float32)))
    rows = 40_000 // draws
    batch = Batch(
        np.zeros((1, rows, 1), np.float32),
        np.zeros((1, rows, 1)),
        np.ones((1, rows, 1)),
        draws,
        np.uint64([7]),
    )
    drawn, exact = both(Flow(field, generator_table(), Transform.identity(1, tail)), batch)
    np.testing.assert_allclose(drawn, exact, atol=0.02 * exact.std(), rtol=5e-3)
    assert np.abs(drawn - exact).mean() < 0.002 * exact.std()


@pytest.mark.parametrize("draws", [128, 1001, 4097])
def test_replicates_and_far_rows_keep_their_own_noise_in_any_pieces(monkeypatch, draws):
    flow = replace(random_flow(3, (24, 24)), table=solver_table("multistep", 4))
    batch = replace(random_batch(flow, 5, draws), first_row=2**32 - 2, first_draw=77)
    drawn, exact = both(flow, batch)
    assert (np.abs(drawn - exact) < 0.01 * exact.std(axis=2, keepdims=True)).all()
    monkeypatch.setattr(interpolation, "_PIECE_DRAWS", 300)
    np.testing.assert_array_equal(both(flow, batch, threads=2)[0], drawn)


LAWS = {
    "bimodal": lambda x, rng: x + rng.choice([-3, 3], len(x)) + 0.3 * rng.standard_normal(len(x)),
    "heavy-tailed": lambda x, rng: np.exp(x + rng.standard_normal(len(x))),
    "zeros": lambda x, rng: (rng.random(len(x)) < 0.4) * np.exp(x + 0.5 * rng.standard_normal(len(x))),
}


@pytest.mark.parametrize("law", LAWS)
def test_a_fitted_model_stays_within_one_percent(law):
    rng = np.random.default_rng(0)
    X = rng.random((2000, 1))
    model = FollmerRegressor(max_steps=600, random_state=0).fit(X, LAWS[law](X[:, 0], rng))
    model.model_ = replace(model.model_, solver=replace(model.model_.solver, reduced_precision=False))
    assert get_sampler(model.model_, Options(backend="cpu"), draws=2000)[1].path.endswith("interpolated")
    drawn, exact = (
        model.sample(X[:50], 2000, 0, backend="cpu", precision=name) for name in ("auto", "float32")
    )
    errors = np.abs(drawn - exact) / exact.std(axis=1, keepdims=True)
    assert 0 < errors.mean() < 0.001
    assert np.quantile(errors, 0.9999) < 0.01
