import pytest
import torch

from follmer.images.muon import Muon


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-6), (torch.float32, 3e-3)])
def test_the_steps_are_those_of_torchs_muon(dtype, tolerance):
    rng = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=rng) for shape in ((8, 24), (24, 8))]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    optimisers = Muon(ours, 0.1, dtype), torch.optim.Muon(theirs, 0.02, 0.1, adjust_lr_fn="match_rms_adamw")
    optimisers[0].param_groups[0]["lr"] = 0.02
    for _ in range(5):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn(own.shape, generator=rng)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    assert (ours[0] - start[0]).abs().max() > 0.03
