import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from follmer import load
from follmer.train import bootstrap as driver
from tests.cli.running import assert_one_error, read_csv

RUN = "bootstrap train.csv --target y --drop id --max-steps 60 --replicates 9 --level 0.8 --seed 0"


def test_intervals_are_those_of_the_saved_replicates(follmer):
    follmer(f"{RUN} --at rows.csv --keep id -o ci.csv --save boot --report band.html")
    found, rows = (
        pd.read_csv("ci.csv", dtype={"id": str}),
        pd.read_csv("rows.csv", dtype={"id": str}, keep_default_na=False),
    )
    expected = load("boot").confidence(rows, 0.8)
    assert list(found) == ["id", "y_mean", "y_mean_se", "y_mean_ci_lower", "y_mean_ci_upper"]
    assert list(found["id"]) == list(rows["id"])
    np.testing.assert_allclose(found.iloc[:, 1:].T, list(vars(expected).values())[:4], rtol=1e-9)
    with open("band.html", encoding="utf-8") as page:
        assert page.read().count("<polygon") == 2
    assert not os.path.exists("ci.csv.parts")

    follmer("confidence boot rows.csv --level 0.8 --quantile 0.9 -o q.csv")
    np.testing.assert_allclose(pd.read_csv("q.csv")["y_q0.9"], load("boot").predict(rows, quantile=0.9))
    follmer("sample boot rows.csv -n 3 --seed 1 -o draws.npy")
    np.testing.assert_array_equal(np.load("draws.npy"), np.hstack(load("boot").sample(rows, 3, 1)))


def test_a_failed_run_keeps_its_replicates_for_the_next(follmer, attempt, monkeypatch):
    whole, retrain, asked = follmer(f"{RUN} --at rows.csv").out, driver.retrain, []

    def failing(*arguments):
        asked.extend(arguments[4])
        if asked == [*range(1, 9)]:
            raise MemoryError
        return retrain(*arguments)

    monkeypatch.setattr(driver, "retrain", failing)
    monkeypatch.setattr(driver, "_group_size", lambda *_: 4)
    assert attempt(f"{RUN} --at rows.csv -o ci.csv").status == 1 and not os.path.exists("ci.csv")
    assert "bounds" in attempt(f"{RUN} --at rows.csv -o ci.csv --bounds 0,1").err
    follmer(f"{RUN} --at rows.csv -o ci.csv")
    with open("ci.csv") as file:
        assert file.read() == whole and asked[8:] == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "more, cause",
    [
        ("", "--at"),
        ("--at rows.csv --level 0.99 -o ci.csv", "99 replicates"),
        ("--at rows.csv -o rows.csv", "also an input"),
        ("--at rows.csv -o ci.txt", "format"),
        ("--at rows.csv -o ci.csv --save ci.csv", "same path"),
        ("--at rows.csv -o ci.csv --keep absent", "absent"),
        ("--at rows.csv -o ci.csv --report r.html --along absent", "absent"),
        ("--at rows.csv -o ci.csv --group id --procedure paper", "independently"),
    ],
)
def test_mistakes_show_before_any_training(attempt, monkeypatch, more, cause):
    monkeypatch.setattr(driver, "fit_stages", None)
    before, result = set(os.listdir()), attempt(f"{RUN} {more}")
    assert result.status == 1 and cause in result.err and set(os.listdir()) == before


def test_effects_are_those_of_the_saved_replicates(follmer, attempt):
    pd.read_csv("train.csv").assign(clinic=np.arange(3000) % 50).to_csv("train.csv", index=False)
    follmer(f"{RUN} --max-steps 20 --group clinic --save boot")
    boot, rows = load("boot"), read_csv("rows.csv")
    assert boot.model_.debiasing.groups == pytest.approx(50)

    follmer("effect boot rows.csv --set region=south --versus region=NA -o effect.csv --report effect.html")
    found = read_csv("effect.csv")
    expected = boot.effect(rows.assign(region="south"), rows.assign(region="NA"))
    assert list(found) == ["rows", "y_effect", "y_effect_se", "y_effect_ci_lower", "y_effect_ci_upper"]
    np.testing.assert_allclose(found.iloc[0, 1:].astype(float), list(vars(expected).values()), rtol=1e-9)
    assert expected.estimate == pytest.approx(6, abs=0.3)

    follmer("effect boot rows.csv --along body_mass -o curve.csv --report curve.html")
    found, expected = read_csv("curve.csv"), boot.partial_dependence(rows, "Body Mass")
    np.testing.assert_allclose(found[["Body Mass", "y_average"]].T, [expected.values, expected.estimate])
    assert Path("curve.html").read_text("utf-8").count("<polygon") == 1
    follmer("effect boot rows.csv --along body_mass --value 0.5 -o one.npy")
    follmer("effect boot rows.csv --set body_mass=0.5 -o same.npy")
    np.testing.assert_allclose(np.load("one.npy"), np.load("same.npy"))

    mistakes = {
        "--set region": "COL=VALUE",
        "--set region=soth": "no level",
        "--set body_mass=heavy": "heavy",
        "--set region=south --set region=north": "twice",
        "--set region=south --along region": "either",
        "--value 1": "--along",
        "--weight absent": "absent",
        "--report rows.csv": "also an input",
    }
    for more, cause in mistakes.items():
        assert_one_error(attempt(f"effect boot rows.csv {more}"), cause)


def test_a_single_fit_has_no_confidence_intervals(attempt):
    assert "single fit" in attempt("confidence model rows.csv").err
