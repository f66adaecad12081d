import json

import numpy as np
import pytest
from PIL import Image

from follmer import load
from follmer.cli import main
from tests.cli.running import assert_one_error

QUICK = "--width 4 --max-steps 5 --batch-size 8 --seed 0 --quiet"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    grey, colour = rng.integers(0, 256, (20, 6, 8), np.uint8), rng.random((20, 6, 8, 3))
    np.savez(folder / "grey.npz", pictures=grey, kinds=["cat", "dog"] * 10)
    np.savez_compressed(folder / "colour.npz", pictures=colour, mask=np.indices((6, 8))[0] < 3)
    for name in ("grey", "colour"):
        assert main(f"fit {folder}/{name}.npz --target pictures -o {folder}/{name} {QUICK}".split()) == 0
    assert sorted(path.name for path in folder.iterdir()) == ["colour", "colour.npz", "grey", "grey.npz"]
    return folder


def test_every_input_and_output_holds_the_python_draws(files, follmer, folder):
    expected = load(files / "grey").sample(["dog", "cat", "dog"], 2, 1)
    np.save("labels.npy", ["dog", "cat", "dog"])
    np.savez("labels.npz", labels=["dog", "cat", "dog"], pictures=np.zeros((3, 6, 8)))
    (folder / "labels.csv").write_bytes(b"\xef\xbb\xbfkind\r\ndog\r\ncat \r\ndog\r\n")
    for source, output in (("labels.npy", "a.npy"), ("labels.npz", "b.npz"), ("labels.csv", "c.png")):
        follmer(f"sample {files}/grey {source} -n 2 --seed 1 -o {output}")
    np.testing.assert_array_equal(np.load("a.npy"), expected)
    with np.load("b.npz") as stored:
        np.testing.assert_array_equal(stored["samples"], expected)
    sheet = np.array(Image.open("c.png"))
    assert sheet.shape == (3 * 37 - 1, 2 * 49 - 1)  # each image is enlarged six times
    np.testing.assert_array_equal(sheet[74::6, 49::6], expected[2, 1])


def test_inpainting_finds_its_mask_and_distils(files, follmer):
    follmer(f"distill {files}/colour {files}/colour.npz -o generator --max-steps 2 --seed 0")
    with np.load(files / "colour.npz") as stored:
        pictures = stored["pictures"]
    for model in (files / "colour", "generator"):
        follmer(f"sample {model} {files}/colour.npz -o out.npy")
        drawn = np.load("out.npy")
        assert drawn.shape == (20, 8, 6, 8, 3)
        np.testing.assert_array_equal(drawn[:, 5, :3], pictures[:, :3])
        assert drawn[:, :, 3:].std(axis=1).mean() > 0
    facts = json.loads(follmer("info generator --json").out)
    assert (facts["kind"], facts["shape"], facts["condition"]) == ("image generator", [6, 8, 3], "mask")
    assert "cat, dog" in follmer(f"info {files}/grey").out


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("fit @grey.npz --target photos -o out", "no array called 'photos'; the file has pictures, kinds"),
        ("fit @grey.npz --target kinds -o out", "must hold numbers"),
        ("fit many.npz --target x -o out", "name one of a, b with --given"),
        ("fit pickled.npz --target x -o out", "more than plain arrays"),
        ("fit cut.npz --target x -o out", "damaged"),
        ("fit none.npz --target x -o out", "No such file"),
        ("fit @grey.npz --target pictures -o out --hidden 8", "--hidden is only for tables"),
        ("fit train.csv --target y -o out --width 8", "--width is only for images"),
        ("sample @grey many.npz --given a -o out.npy", "label '0', in rows 1, 2, 3, 4, was not seen"),
        ("sample @grey headless.csv -o out.npy", "needs a header"),
        ("fit @grey.npz --target pictures -o out --checkpoint out", "the same path"),
        ("sample @grey rows.csv -o out.npy", "one column"),
        ("sample @grey @grey.npz -o out.csv", ".npy, .npz or .png"),
        ("sample @grey @grey.npz -o out.png -n 100000", "too large"),
        ("sample @grey @grey.npz -o out.npy --long", "--long is only for tables"),
        ("sample @colour @grey.npz -o out.npy", "6 × 8 × 1, but the model's are 6 × 8 × 3"),
        ("sample model rows.csv -o out.npy --mask m", "--mask is only for images"),
        ("predict @grey rows.csv", "only with tables"),
        ("export @grey -o out --form loop", "--form is only for tables"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(files, attempt, folder, line, phrase):
    np.savez("many.npz", x=np.zeros((4, 6, 8)), a=np.zeros(4), b=np.ones(4))
    (folder / "headless.csv").write_text("cat\ndog\n")
    np.savez("pickled.npz", x=np.array([None]))
    (folder / "cut.npz").write_bytes((folder / "many.npz").read_bytes()[:300])
    assert_one_error(attempt(line.replace("@", f"{files}/")), phrase)
    assert not list(folder.glob("*out*"))
