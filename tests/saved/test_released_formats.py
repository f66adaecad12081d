import json
from pathlib import Path

import numpy as np
import pytest

from follmer import load
from follmer.engine.container import FORMAT_VERSION
from tests.saved.make import answers

FIRST_FORMATS = {
    **dict.fromkeys(["flow", "plain", "generator", "bootstrap", "image-flow", "image-generator"], 1),
    **dict.fromkeys(["exposure", "knots", "several"], 2),
}


@pytest.mark.parametrize(
    ("kind", "version"),
    [
        (kind, version)
        for kind, first in FIRST_FORMATS.items()
        for version in range(first, FORMAT_VERSION + 1)
    ],
)
def test_a_saved_model_gives_the_answers_that_it_gave_when_saved(version, kind):
    folder = Path(__file__).parent / f"format-{version}"
    found = answers(load(folder / f"{kind}.follmer"), version)
    for question, expected in json.loads((folder / f"{kind}.json").read_text()).items():
        np.testing.assert_allclose(found[question], expected, rtol=1e-4, atol=1e-4, err_msg=question)
