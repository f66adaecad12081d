import json
import re

import numpy as np
import onnxruntime
import pytest

from follmer import __version__
from follmer.cli.app import COMMANDS
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.loading import load
from tests.cli.running import ROOT, assert_one_error, read_csv, true_mean


def test_the_demo_covers_held_out_rows_and_writes_nothing(follmer, folder):
    before = set(folder.iterdir())
    result = follmer("demo")
    assert 80 <= int(re.search(r"^90% +(\d+)%", result.out, re.MULTILINE)[1]) <= 98
    assert re.search(r"Throughput: [\d.,]+ .*draws/s .*fused", result.out)
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(("solver", "evaluations"), [("midpoint", 6), ("exponential", 4)])
def test_bench_compares_paths_that_agree(follmer, monkeypatch, solver, evaluations):
    monkeypatch.setattr("follmer.cli.bench_jobs.SECONDS", 0)
    line = f"bench pair --rows 9 -n 8 --solver {solver} --steps 3"
    plain, fused, *_ = json.loads(follmer(line, "--json").out)["results"]
    assert plain["path"].startswith("plain torch loop")
    assert fused["path"] == "cpu fused float32"
    assert fused["error"] < 1e-4
    assert fused["row_steps_per_second"] == pytest.approx(evaluations * fused["draws_per_second"])
    assert fused["speed_up"] == pytest.approx(fused["draws_per_second"] / plain["draws_per_second"])
    assert "cpu fused float32" in follmer(line).out


def test_bench_refuses_to_time_a_wrong_kernel(attempt, monkeypatch):
    draw = CpuSampler.draw

    def slightly_off(self, batch, out):
        draw(self, batch, out)
        out += 0.01

    monkeypatch.setattr(CpuSampler, "draw", slightly_off)
    assert_one_error(attempt("bench model --rows 9 -n 8"), "cpu fused float32 disagrees")


def test_a_generator_draws_from_the_true_law_in_one_evaluation(follmer):
    assert (
        "real conditions"
        in follmer("distill model test.csv -o fast --hidden 16 --tolerance 0.05 --seed 0").err
    )
    assert "1 evaluation a draw" in follmer("sample fast rows.csv -n 1000 -o d.npy --seed 0").err
    residuals = np.load("d.npy") - true_mean(read_csv("rows.csv"))[:, None]
    assert (residuals.mean(), residuals.std()) == pytest.approx((0, 1), abs=0.1)
    facts = json.loads(follmer("info fast --json").out)
    assert (facts["kind"], facts["field"]["hidden"]) == ("generator", [16])


def test_the_exported_sampler_runs_in_onnxruntime(follmer):
    follmer("export model --graph sampler --solver euler --steps 3 --no-closing-step -o m.onnx")
    rows, noise = read_csv("rows.csv"), np.random.default_rng(0).standard_normal((40, 5, 1), np.float32)
    inputs = {
        "features": rows[["Body Mass"]].to_numpy(),
        "categories": rows[["region"]].to_numpy(),
        "noise": noise,
    }
    [samples] = onnxruntime.InferenceSession("m.onnx").run(["samples"], inputs)
    options = {"solver": "euler", "steps": 3, "closing_step": False, "precision": "float32"}
    np.testing.assert_allclose(samples[..., 0], load("model").sample(rows, noise=noise, **options), atol=1e-3)


def test_export_writes_the_other_graphs(follmer):
    follmer("export model --graph step -o step.onnx")
    follmer("export model --form unrolled --rows 3 --draws 4 -o fixed.onnx")
    assert "velocity" in [output.name for output in onnxruntime.InferenceSession("step.onnx").get_outputs()]
    assert onnxruntime.InferenceSession("fixed.onnx").get_outputs()[0].shape == [3, 4, 1]


def test_help_and_version(follmer):
    assert follmer("--version").out == f"follmer {__version__}\n"
    overview = follmer("").out
    assert all(name in overview for name in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_names_every_option(follmer, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "200")
    shown = re.sub(r"\x1b\[[\d;]*m", "", follmer(f"{command} --help").out)
    options = {name.replace("--no-", "--") for name in re.findall(r"--[a-z-]+", shown)}
    manual = (ROOT / "docs" / "cli.md").read_text().replace("--no-", "--")
    assert f"follmer {command}" in manual
    assert options - set(re.findall(r"--[a-z-]+", manual)) == set()
