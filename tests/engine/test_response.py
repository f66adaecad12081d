import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from follmer.engine.response import compress_tails, latent_interval
from follmer.kernels.reference import to_response
from follmer.kernels.sampling_spec import Transform


@given(st.sets(st.integers(-5, 5), max_size=3), st.booleans(), st.floats(0.01, 0.99))
def test_any_point_of_a_latent_interval_maps_back_to_its_response(atoms, whole, place):
    atoms = np.array([sorted(atoms)], float)
    unbounded = np.array([np.inf])
    transform = Transform(3.0, atoms, 0.7 + 0 * atoms, np.array([float(whole)]), -unbounded, unbounded)
    y = np.arange(-7, 8, 1 if whole else 0.25, dtype=float)[:, None]
    low, high = latent_interval(transform, y)
    state = compress_tails((low + place * (high - low) - 1) / 0.5, transform.tail)
    np.testing.assert_allclose(
        to_response(torch.tensor(state), torch.tensor(1.0), torch.tensor(0.5), transform), y, atol=1e-9
    )
    assert (low[1:] >= high[:-1]).all()
