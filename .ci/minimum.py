"""The main job, at the declared minimum versions and without pandas. `make minimum` runs it."""

import contextlib
import csv
import tempfile
import tomllib
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet as pq
from packaging.requirements import Requirement
from packaging.version import Version

from follmer import FollmerRegressor, ImageFlow
from follmer.cli import main
from follmer.export.runtime import OnnxSampler

ROWS = 400


def check_versions():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["onnx"]):
        if wanted.marker is None or wanted.marker.evaluate():
            (least,) = (part.version for part in wanted.specifier if part.operator == ">=")
            found = Version(version(wanted.name))
            assert Version(found.base_version) == Version(least), f"{wanted} gave {found}"
    assert find_spec("pandas") is None


def run(line):
    assert main(line.split()) == 0, line


def tables():
    rng = np.random.default_rng(0)
    x, shift = rng.uniform(-1, 1, ROWS), rng.integers(3, size=ROWS)
    mean = 5 * x + 3 * shift
    columns = {
        "x": [f"${2000 + 1000 * value:,.2f}" for value in x],
        "shop": [f"shop {number}" for number in shift],
        "open": rng.choice(["yes", "no", ""], ROWS).tolist(),
        "day": (np.datetime64("2024-01-01") + rng.integers(90, size=ROWS)).astype(str).tolist(),
        "y": (mean + rng.standard_normal(ROWS)).tolist(),
    }
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save("rows.xlsx")

    run("fit rows.csv --target y -o model --seed 0 -q")
    run("sample model rows.csv -n 200 --keep x --keep shop --keep open --keep day -o draws.parquet -q")
    run("predict model draws.parquet -o means.npy -q")
    run("predict model rows.xlsx --mean --interval 0.9 -o answers.csv -q")
    run("evaluate model rows.csv --report report.html -q")
    run("export model -o model.onnx -q")
    assert main(["fit", "--no-such-option"]) == 2
    draws = [column.to_pylist() for column in pq.read_table("draws.parquet").columns[4:]]
    estimator = FollmerRegressor(random_state=0).fit(np.column_stack([x, shift]), columns["y"])
    for found in (
        np.mean(draws, axis=0),
        np.load("means.npy")[:, 0],
        np.loadtxt("answers.csv", delimiter=",", skiprows=1)[:, 0],
        OnnxSampler("model.onnx").sample(columns, 200, 0).mean(axis=(1, 2)),
        estimator.predict(np.column_stack([x, shift])),
    ):
        assert np.abs(found - mean).mean() < 0.6


def images():
    labels = np.arange(32) % 2
    pictures = labels[:, None, None] + np.random.default_rng(0).normal(size=(32, 8, 8))
    flow = ImageFlow(width=8, max_steps=5, batch_size=16, random_state=0).fit(labels, pictures)
    assert np.isfinite(flow.sample([0, 1], 2)).all()
    flow.export_onnx("images.onnx")  # which checks the graph against the engine


if __name__ == "__main__":
    check_versions()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tables()
        images()
    print("The main job runs at the minimum versions.")
