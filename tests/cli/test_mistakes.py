"""Each mistake gets one message, and leaves the folder as it was."""

import os

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import follmer.reports.figures  # noqa: F401  (imported later, it would keep the patched `sample` for good)
from tests.cli.running import assert_one_error

MISTAKES = {
    "sampel": "'sample'",
    "fit train.csv -o out": "--target",
    "fit absent.csv --target y -o out": "absent.csv",
    "fit train.csv --target regoin -o out": "Did you mean 'region'",
    "fit train.csv --target y --drop nope -o out": "'nope'",
    "fit train.csv --target y --weight y -o out": "another role",
    "fit train.csv --target region -o out": "not a number",
    "fit train.csv --target y -o train.csv": "also an input",
    "fit train.csv --target y -o link.csv": "also an input",
    "fit train.csv --target y -o absent/out": "no folder",
    "fit train.csv --target y -o .": "folder",
    "fit train.csv --target y -o -": "name a file",
    "fit train.csv --target y -o out --hidden 64x2": "--hidden",
    "fit train.csv --target y -o out --hidden 99999": "4,096",
    "fit train.csv --target y -o out --bounds 5": "LOW,HIGH",
    "fit train.csv --target y -o out --bounds q=0,1": "'q'",
    "fit train.csv --target y -o out --objective best": "angle",
    "fit train.csv --target y -o out --encoding klingon": "klingon",
    "fit train.csv --target y -o out --seed -1": "seed",
    "sample absent rows.csv -o out.csv": "no model file",
    "sample rows.csv model -o out.csv": "not a model file",
    "sample truncated rows.csv -o out.csv": "truncated",
    "sample newer rows.csv -o out.csv": "upgrade follmer",
    "sample model absent.csv -o out.csv": "absent.csv",
    "sample model narrow.csv -o -": "'region'",
    "sample model narrow.csv -o - --long -n 9000000": "'region'",
    "sample model rows.csv -o rows.csv": "also an input",
    "sample model rows.csv -o out.doc": ".parquet",
    "sample model rows.csv -o out.csv -n many": "'-n'",
    "sample model rows.csv -o out.csv -n 0": "number of draws",
    "sample model rows.csv -o out.csv -n 2000000000": "--long",
    "sample model rows.csv -o out.npy -n 2000000000 --keep id": "--keep",
    "sample model rows.csv -o out.npy -n 2000000000 --long": "--long",
    "sample model rows.csv -o out.csv --keep nope": "'nope'",
    "sample model rows.csv -o out.csv --solver rk4": "midpoint",
    "sample model rows.csv -o out.csv --steps 0": "steps",
    "sample model rows.csv -o out.csv --backend gpu": "triton",
    "sample model rows.csv -o out.csv --threads 0": "threads",
    "sample model rows.csv -o out.csv --colour": "--colour",
    "predict model rows.csv --quantiles 95": "give 0.95",
    "predict model rows.csv --quantiles 5%": "'5%'",
    "predict model rows.csv --interval 0.9 --method conformal": "calibrated",
    "predict model rows.csv --interval 0.9 --method best": "student-t",
    "predict model rows.csv --method quantile": "--interval",
    "predict model rows.csv --exceed nan": "finite",
    "predict model rows.csv --exceed z=1": "'z'",
    "predict model test.csv -o test.csv": "also an input",
    "evaluate model rows.csv": "'y'",
    "evaluate model test.csv --levels 90": "give 0.9",
    "evaluate pair pair.csv --target y": "2 targets",
    "evaluate model test.csv --report model": "also an input",
    "calibrate model test.csv -o model": "also an input",
    "calibrate model rows.csv -o out": "'y'",
    "distill model -o model": "also an input",
    "distill model -o out --tolerance 0": "tolerance",
    "export model -o model": "also an input",
    "export model -o out --graph all": "sampler",
    "bench model --rows 0": "--rows",
    "info truncated": "truncated",
}


@pytest.mark.parametrize(("line", "phrase"), MISTAKES.items())
def test_a_mistake(attempt, folder, monkeypatch, line, phrase):
    for work in ("fitter.fit_model", "engine.sampling.sample"):
        monkeypatch.setattr(f"follmer.{work}", lambda *_, **__: pytest.fail("the long work began"))
    (folder / "truncated").write_bytes((folder / "model").read_bytes()[:-100])
    with safe_open("model", "numpy") as file:
        metadata = {name: text.replace('"format": ', '"format": 9') for name, text in file.metadata().items()}
    save_file(load_file("model"), "newer", metadata)
    (folder / "narrow.csv").write_text("id,Body Mass\n1,0.5\n")
    (folder / "out.csv").write_text("earlier")
    os.symlink("train.csv", "link.csv")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert_one_error(attempt(line, *["--quiet"] * (not line.startswith("info"))), phrase)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
