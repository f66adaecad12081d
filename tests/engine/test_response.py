from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from follmer.engine.response import inwards, latent_interval, link_stretch, unlinked
from follmer.kernels.law_reference import onto_support
from follmer.kernels.law_spec import Support
from tests.kernels.law_cases import SUPPORTS


def respond(support, latent, gain=1.0):
    return onto_support(torch.tensor(latent), support, gain).numpy()


@given(st.sets(st.integers(-5, 5), max_size=3), st.booleans(), st.floats(0.01, 0.99))
def test_any_point_of_a_latent_interval_maps_back_to_its_response(atoms, whole, place):
    support = Support(
        step=float(whole), plateaus=np.reshape([(atom, 0.7) for atom in sorted(atoms)], (-1, 2))
    )
    y = np.arange(-7, 8, 1 if whole else 0.25, dtype=float)
    low, high = latent_interval(support, y)
    np.testing.assert_allclose(respond(support, low + place * (high - low)), y, atol=1e-9)
    assert (low[1:] >= high[:-1]).all()


@pytest.mark.parametrize("name", SUPPORTS)
def test_a_latent_value_lies_in_the_interval_of_its_own_response(name):
    support, gain = SUPPORTS[name], 2.3 if name in ("zeros", "counts") else 1.0
    latent = np.random.default_rng(0).uniform(-4, 4, 500)
    y = respond(support, latent, gain)
    low, high = latent_interval(support, y, gain)
    assert ((low - 1e-6 <= latent) & (latent <= high + 1e-6)).all()
    others = y != y[:, None]
    assert not (others & (low + 1e-6 < latent[:, None]) & (latent[:, None] < high - 1e-6)).any()


@pytest.mark.parametrize("name", ["positive", "capped", "share"])
def test_the_links_stretch_is_the_derivative_of_its_inverse(name):
    support, y = SUPPORTS[name], np.array([0.1001, 0.15, 0.25, 0.299])
    rise = unlinked(support, y + 1e-8) - unlinked(support, y - 1e-8)
    np.testing.assert_allclose(link_stretch(support, y), rise / 2e-8, rtol=1e-6)


def test_an_interval_moves_in_to_the_values_that_it_holds():
    low, high = np.array([-5, 0.05, 0.5]), np.array([0.2, 1.5, 60])
    assert np.transpose(inwards(SUPPORTS["list"], low, high)).tolist() == [[-4, 0.1], [0.1, 1], [1, 50]]
    grid = replace(SUPPORTS["decimals"], masses=np.array([0.07]))
    assert np.transpose(inwards(grid, low[1:2], high[1:2])).tolist() == [[0.07, 1.35]]
