import json

import numpy as np
import pytest
from safetensors import safe_open
from torch import nn

from follmer import FollmerError, ImageFlow, load
from follmer.engine.container import packed
from follmer.engine.modelfile import load_model
from tests.images.cases import QUICK, Tiny, blobs

IMAGES, LABELS = np.random.default_rng(0).random((6, 8, 8)), np.arange(6) % 2
LEFT = np.indices((8, 8))[1] < 4


@pytest.mark.parametrize(
    ("X", "y", "mask", "message"),
    [
        (LABELS, IMAGES.reshape(6, 64), None, r"must have shape \(rows, height, width\)"),
        (LABELS, np.zeros((6, 3, 8, 8)), None, "channels first"),
        (LABELS[:2], [np.zeros((8, 8)), np.zeros((8, 9))], None, "one size"),
        (LABELS, IMAGES.astype(str), None, "must hold numbers"),
        (LABELS, np.where(IMAGES[4, 0, 0] == IMAGES, np.inf, IMAGES), None, "NaN or infinity, in row 5"),
        (LABELS[:1], IMAGES[:1], None, "at least 2"),
        (LABELS[:5], IMAGES, None, "6 images, but"),
        ([0, 1, np.nan, 1, 0, 1], IMAGES, None, "no label in row 3"),
        (["a", None, "b", "a", "a", "b"], IMAGES, None, "no label in row 2"),
        (None, IMAGES, None, "label or vector"),
        (LABELS, IMAGES, LEFT, "not on two"),
        (IMAGES, IMAGES, None, "no pixel is hidden"),
        (None, IMAGES, LEFT[:4], r"mask has shape \(4, 8\)"),
        (None, IMAGES, [[1], [1, 0]], "one shape"),
        (None, IMAGES, LEFT * 255, "only true or 1"),
        (IMAGES[::-1], IMAGES, LEFT, "row 1 differ"),
        (IMAGES, np.where(LEFT, IMAGES, np.nan), None, "NaN or infinity"),
    ],
)
def test_a_wrong_fit_names_its_cause(X, y, mask, message):
    with pytest.raises(FollmerError, match=message):
        ImageFlow(**QUICK).fit(X, y, mask)


class WrongShape(nn.Linear):
    def forward(self, z, t, condition):
        return z.flatten(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 0}, "width"),
        ({"precision": "half"}, "unknown precision"),
        ({"field": nn.ReLU()}, "parameters to train"),
        ({"field": WrongShape(1, 1)}, r"shaped as z, \(32, 1, 8, 8\), not \(32, 64\)"),
    ],
)
def test_a_wrong_setting_names_its_cause(settings, message):
    with pytest.raises(FollmerError, match=message):
        ImageFlow(**QUICK | settings).fit(LABELS, IMAGES)


def test_a_wrong_condition_names_its_cause(by_label, by_mask, own_module):
    images, mask = blobs(3, 0)[1], np.eye(5, 7)
    cases = [
        (by_label, [1, 12, 3], {}, "label '12', in row 2, was not seen in training; the labels are 0, 1"),
        (by_label, [1.5], {}, "label '1.5'"),
        (by_label, np.eye(10), {}, "a list with one for each row"),
        (by_label, [1], {"mask": LEFT}, "takes no mask"),
        (by_label, [1], {"noise": np.zeros((1, 2, 64))}, r"noise must have shape \(1, 2, 8, 8\)"),
        (by_mask, images, {}, "no pixel is hidden"),
        (by_mask, images[..., 0], {"mask": mask}, "5 × 7 × 1, but the model's are 5 × 7 × 3"),
        (by_mask, images * 255, {"mask": mask}, "far outside"),
        (own_module, [[1, 2], [3]], {}, "one shape"),
        (own_module, np.zeros((2, 5)), {}, "5"),
    ]
    for model, X, more, message in cases:
        with pytest.raises(FollmerError, match=message):
            model.sample(X, **more)
    with pytest.raises(FollmerError, match="give the conditions"):
        by_mask.distill()


def test_a_file_needs_the_right_kind_of_field(by_label, own_module, tmp_path):
    own_module.save(tmp_path / "own")
    by_label.save(tmp_path / "unet")
    for name, field, message in (
        ("own", None, "field=module"),
        ("own", Tiny(3, (3, 5, 7)), "do not fit"),
        ("unet", Tiny(2, (3, 5, 7)), "own U-Net"),
    ):
        with pytest.raises(FollmerError, match=message):
            load(tmp_path / name, field)
    with pytest.raises(FollmerError, match="only with tables"):
        load_model(tmp_path / "unet")


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [10**6, 8, 1]},
        {"shape": [8, 8, 3]},
        {"shape": [1024, 1024, 1], "width": 512},
        {"width": 9},
        {"width": "wide"},
        {"condition": "mask"},
        {"condition": "vector"},
        {"labels": {"a": 1}},
        {"labels": ["a"]},
        {"kind": "image generator"},
    ],
)
def test_a_file_that_contradicts_itself_is_refused(by_label, tmp_path, change):
    by_label.save(path := tmp_path / "model")
    with safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["follmer"])
        arrays = {name: file.get_tensor(name) for name in set(file.keys()) - {"sha256"}}
    (tmp_path / "changed").write_bytes(packed(description | change, arrays))
    with pytest.raises(FollmerError, match="cannot load the model"):
        load(tmp_path / "changed")
