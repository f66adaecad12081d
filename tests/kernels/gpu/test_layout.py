import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from follmer.kernels.gpu.layout import balance, panels
from follmer.kernels.reference import forward
from tests.kernels.cases import random_network


@given(st.integers(1, 300))
def test_panels_are_legal_tiles_with_little_to_spare(width):
    assert set(panels(width)) <= {16, 32, 64, 128}
    assert width <= sum(panels(width)) < width + 16


@given(st.lists(st.integers(1, 40), min_size=3, max_size=6), st.integers(-4, 4))
def test_balancing_changes_no_bit_of_the_output(sizes, magnitude):
    network = random_network(2, sizes)
    for weight in network.weights:
        weight *= 10.0**magnitude
    inputs = torch.randn(2, 5, sizes[0], generator=torch.Generator().manual_seed(0))

    def output(stack):
        return forward([*map(torch.tensor, stack.weights)], [*map(torch.tensor, stack.biases)], inputs)

    balanced = balance(network)
    assert torch.equal(output(balanced), output(network))
    for weight, bias in zip(balanced.weights[:-1], balanced.biases[:-1], strict=True):
        norm = np.hypot(np.linalg.norm(weight, axis=1), bias)
        assert ((norm > 0.499) & (norm < 1.001)).all()
