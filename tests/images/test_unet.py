import pytest
import torch

from follmer.images.unet import Dense


@pytest.mark.parametrize("sides", [(9, 1), (5, 1), (9, 2), (1, 9)])
def test_a_thin_images_bfloat16_gradient_is_the_float32_one(sides):
    rng = torch.Generator().manual_seed(0)
    layer, x = Dense(32, 32, rng, 3, 2), torch.randn(32, *sides, 32, generator=rng).permute(0, 3, 1, 2)
    filters = layer.weight.view(32, 3, 3, 32).permute(0, 3, 1, 2)
    (expected,) = torch.autograd.grad(torch.conv2d(x, filters, None, 2, 1).square().mean(), layer.weight)
    for _ in range(10):
        stale = [torch.full((4**power,), torch.nan) for power in range(3, 9) for _ in range(30)]
        del stale
        with torch.autocast("cpu", torch.bfloat16):
            loss = layer(x).float().square().mean()
        (found,) = torch.autograd.grad(loss, layer.weight)
        torch.testing.assert_close(found, expected, atol=0.02 * float(expected.abs().max()), rtol=0)
