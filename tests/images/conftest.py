import numpy as np
import pytest
from sklearn.datasets import load_digits

from follmer import ImageFlow
from tests.images.cases import QUICK, Tiny, blobs


@pytest.fixture(scope="session")
def digits():
    found = load_digits()
    return found.target, found.images


@pytest.fixture(scope="session")
def by_label(digits):
    return ImageFlow(**QUICK).fit(*digits)


@pytest.fixture(scope="session")
def by_mask():
    """Colour images of an odd size, each with a mask of its own. Green has four uneven levels."""
    _, images = blobs(200, 0)
    images[..., 1] = np.array([-1, 0, 0.01, 1])[np.digitize(images[..., 1], [-0.5, 0, 0.5])]
    return ImageFlow(**QUICK).fit(None, images, mask=np.random.default_rng(0).random(images.shape[:3]) < 0.5)


@pytest.fixture(scope="session")
def own_module():
    return ImageFlow(field=Tiny(2, (3, 5, 7)), **QUICK).fit(*blobs(200, 0))
