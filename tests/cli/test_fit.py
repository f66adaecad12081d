import json
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

from follmer.cli.training import Training
from follmer.errors import FollmerError
from follmer.loading import load
from follmer.train.settings import Settings
from tests.cli.running import assert_one_error, people

QUICK = "--max-steps 50 --no-location-scale --hidden 8 --seed 0"


def test_it_shows_how_it_read_each_column(follmer):
    table = people(200, 0).assign(
        code=np.arange(200) % 3, smokes=["yes", " no"] * 100, w=1.0, family=np.arange(200) // 4, note="x"
    )
    table.loc[:6, "y"] = np.nan
    table.to_csv("t.csv", index=False)
    result = follmer(
        f"fit t.csv --target Y --categorical code --weight w --group family --drop note -o m {QUICK}"
    )
    assert result.out == ""
    lines = [" ".join(line.split()) for line in result.err.splitlines()]
    assert lines[:10] == [
        "Using 193 of 200 rows.",
        "id left out: an id",
        "Body Mass number",
        "region category, 3 levels",
        "code category, 3 levels",
        "smokes yes/no",
        "y target",
        "w weight",
        "family group",
        "note dropped",
    ]
    assert lines.count("warning: Left out 7 rows with no target.") == 1
    assert f"Solver: {load('m').model_.solver.name}, " in result.err


def test_quiet_leaves_only_warnings(follmer):
    [line] = follmer(f"fit train.csv --target y -o m --quiet {QUICK}").err.splitlines()
    assert line.startswith("warning: Column 'id' is not used")


def test_every_setting_reaches_the_fit(attempt, monkeypatch):
    assert {field.name for field in fields(Settings)} <= {field.name for field in fields(Training)}
    calls = []

    def record(data, settings, seed, progress):
        calls.append((settings, seed))
        raise FollmerError("far enough")

    monkeypatch.setattr("follmer.fitter.fit_model", record)
    attempt(
        "fit pair.csv --target y --target z -o m --hidden 8,4 --objective score --no-location-scale "
        "--no-discrete --learning-rate 0.5 --max-steps 7 --backend cpu --threads 3 --seed 9 "
        "--bounds Z=,99 --bounds -50,"
    )
    bounds = {0: (-50, None), 1: (None, 99)}
    assert calls == [(Settings((8, 4), "score", False, bounds, False, 0.5, 7, "cpu", 3), 9)]


@pytest.mark.parametrize(
    ("given", "bounds"), [("", (0, 1)), ("--bounds none", (None, None)), ("--bounds p=0,", (0, None))]
)
def test_bounds_are_learnt_lifted_or_declared(follmer, given, bounds):
    rng = np.random.default_rng(0)
    pd.DataFrame({"x": rng.random(300), "p": rng.random(300)}).to_csv("t.csv", index=False)
    follmer(f"fit t.csv --target p -o m {QUICK} {given}")
    [target] = json.loads(follmer("info m --json").out)["targets"]
    assert (target["lower"], target["upper"]) == bounds
    draws = load("m").sample({"x": [0.5]}, 5000, 0)
    assert (draws.min() < 0, draws.max() > 1) == (bounds[0] is None, bounds[1] is None)


def test_weights_count(follmer):
    rng, first = np.random.default_rng(0), np.arange(1000) % 2
    table = {"x": rng.random(1000), "y": 10 * first + rng.normal(0, 1, 1000), "w": np.where(first, 9, 1)}
    pd.DataFrame(table).to_parquet("t.parquet")
    follmer("fit t.parquet --target y --weight w -o m --seed 0 --no-location-scale --max-steps 1500")
    assert np.mean(load("m").sample({"x": [0.5]}, 5000, 0) > 5) == pytest.approx(0.9, abs=0.06)


def test_a_seed_fixes_the_model_whatever_the_format(follmer):
    table = people(200, 0).drop(columns="id").rename(columns={"region": "région"})
    table.to_parquet("t.parquet")
    table.to_csv("t.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    follmer(f"fit t.parquet --target y -o a {QUICK}")
    follmer(f"fit t.csv --target y -o b --encoding cp1252 {QUICK}")
    draws = [load(name).sample(table, 3, 0) for name in "ab"]
    assert draws[0].shape == (200, 3)
    np.testing.assert_array_equal(*draws)


def test_divergence_leaves_no_model(attempt, folder):
    result = attempt(
        "fit train.csv --target y --drop id -o m -q --learning-rate 1e3 --max-steps 200 --seed 0"
    )
    assert_one_error(result, "diverged")
    assert not (folder / "m").exists()


def test_info_describes_the_model(follmer):
    facts = json.loads(follmer("info pair --json").out, parse_constant=pytest.fail)
    assert [column["name"] for column in facts["columns"]] == ["Body Mass", "region"]
    assert [(target["name"], target["whole"]) for target in facts["targets"]] == [("y", False), ("z", True)]
    assert (facts["kind"], facts["record"]["rows"], facts["record"]["seed"]) == ("flow", 3000, 0)
    lines = [" ".join(line.split()) for line in follmer("info pair").out.splitlines()]
    assert {"rows 3000", "region category, 3 levels"} <= set(lines)
    assert any(line.startswith("z target: whole numbers,") for line in lines)


def test_names_are_never_markup_or_terminal_codes(follmer, attempt):
    name = "[/bold] [red]:smile:\x1b[2J"
    people(100, 0).drop(columns="id").rename(columns={"y": name}).to_csv("t.csv", index=False)
    shown = "[/bold] [red]:smile:\\x1b[2J"
    assert shown in follmer(f"fit t.csv -o m {QUICK} --target", name).err
    assert shown in follmer("info m").out
    assert shown in follmer("evaluate m t.csv -n 10").out
    assert_one_error(attempt("info", name), shown)
    assert_one_error(attempt("info m", name), shown)
