"""Images whose pixels take only a few values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from follmer import ImageFlow, load
from follmer.images.pixels import MAX_LEVELS, learn_pixels

STRIPES = np.concatenate([np.eye(4)[:, :, None].repeat(5, 2), np.eye(5)[:, None].repeat(4, 1)]).astype(int)


class Denoiser(torch.nn.Module):
    """A small network that guesses the clean image, from which `u` follows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        linear, silu = torch.nn.Linear, torch.nn.SiLU
        self.body = torch.nn.Sequential(linear(21, 64), silu(), linear(64, 64), silu(), linear(64, 20))

    def forward(self, z, t, condition):
        clean = self.body(torch.cat([z.flatten(1), t[:, None]], dim=1)).view_as(z)
        t = t.view(-1, 1, 1, 1)
        return (clean - t * z) / (1 - t * t).sqrt().clamp(min=0.2)


def test_black_and_white_stripes_come_out_clean(tmp_path):
    images = STRIPES[np.random.default_rng(0).integers(len(STRIPES), size=2000)]
    model = ImageFlow(field=Denoiser(), max_steps=800, learning_rate=0.01, random_state=0)
    drawn = model.fit(["stripe"] * len(images), images).sample(["stripe"], 900, 0)
    matches = (drawn[0, :, None] == STRIPES).all(axis=(2, 3))
    assert matches.any(axis=1).mean() >= 0.95
    assert matches.sum(axis=0).min() > 40  # of 100 for each stripe
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model", Denoiser()).sample(["stripe"], 900, 0), drawn)


@given(st.lists(st.integers(-(10**6), 10**6), min_size=1, max_size=MAX_LEVELS, unique=True))
def test_any_levels_survive_noise_of_under_half_a_rank(levels):
    rng = np.random.default_rng(0)
    images = np.stack([rng.choice(levels, (30, 4, 4)) / 7, rng.normal(size=(30, 4, 4))], axis=-1)
    pixels = learn_pixels(images, flat=False)
    noise = rng.uniform(-0.49, 0.49, images.shape) / pixels.unit * [1, 0]
    found = pixels.restored(torch.tensor(pixels.standardised(images) + noise)).numpy()
    np.testing.assert_array_equal(found[..., 0], images[..., 0])
    assert found[..., 1] == pytest.approx(images[..., 1], abs=1e-6)
    assert set(pixels.restored(torch.tensor([[-1e9, 0], [1e9, 0]]))[:, 0].tolist()) <= set(images.ravel())
