import io
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from follmer.engine.model import Model
from follmer.engine.modelfile import load_model, save_model
from follmer.loading import load
from tests.cli.running import people, read_csv, true_mean


@pytest.fixture(params=[1 << 20, 50, 4], ids=["whole", "pieces", "parts of a row"])
def any_pieces(request, monkeypatch):
    monkeypatch.setattr("follmer.jobs.work.PIECE_VALUES", request.param)
    monkeypatch.setattr("follmer.jobs.streaming._BATCH_ROWS", min(request.param * 4, 65_536))


@pytest.fixture
def replicated(folder):
    """`boot` has three replicates of `pair`, whose locations and fields differ."""
    model = load_model("pair")

    def shifted(step):
        biases = (*model.field.biases[:-1], model.field.biases[-1] + step)
        conditioner = replace(model.conditioner, bias=model.conditioner.bias + step)
        return replace(
            model, field=replace(model.field, biases=biases), conditioner=conditioner, flow_map=None
        )

    save_model(Model.join([shifted(np.float32(0.2 * at)) for at in range(3)]), "boot")


def test_draws_follow_each_rows_true_law(follmer):
    result = follmer("sample model rows.csv -n 2000 -o d.npy --seed 1 --backend cpu")
    residuals = np.load("d.npy") - true_mean(read_csv("rows.csv"))[:, None]
    assert residuals.shape == (40, 2000)
    assert np.abs(residuals.mean(axis=1)).max() < 0.4
    assert residuals.std() == pytest.approx(1, abs=0.1)
    assert result.out == ""
    assert "cpu fused" in result.err


def test_every_format_holds_the_librarys_draws(follmer, any_pieces):
    expected = load("model").sample(read_csv("rows.csv"), 7, 1)
    for name in ("d.npy", "d.parquet", "d.csv", "d.tsv"):
        follmer("sample model rows.csv -n 7 --seed 1 -o", name)
    piped = follmer("sample model rows.csv -n 7 --seed 1 -o - --quiet")
    assert piped.err == ""
    tabbed = pd.read_csv("d.tsv", sep="\t")
    np.testing.assert_array_equal(np.load("d.npy"), expected)
    for table in (pd.read_parquet("d.parquet"), read_csv("d.csv"), tabbed, read_csv(io.StringIO(piped.out))):
        assert list(table) == [f"y_{draw}" for draw in range(7)]
        np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("model", ["pair", "boot"])
def test_targets_and_replicates_keep_their_order(follmer, any_pieces, replicated, model):
    rows = read_csv("rows.csv")
    expected = load(model).sample(rows, 5, 1)
    if model == "boot":
        expected = np.concatenate(list(expected), axis=1)
    count = expected.shape[1]
    follmer(f"sample {model} rows.csv -n 5 --seed 1 -o d.npy")
    np.testing.assert_array_equal(np.load("d.npy"), expected)

    follmer(f"sample {model} rows.csv -n 5 --seed 1 -o d.csv --long --keep ID --keep region")
    table = read_csv("d.csv")
    assert list(table) == ["row", "id", "region", "draw", "y", "z"]
    assert table["row"].tolist() == [row for row in range(40) for _ in range(count)]
    assert table["draw"].tolist() == list(range(count)) * 40
    assert table["id"].tolist() == rows["id"].repeat(count).tolist()
    np.testing.assert_array_equal(table[["y", "z"]], expected.reshape(-1, 2))


def test_predict_takes_a_bootstraps_own_fit(follmer, replicated):
    assert follmer("predict boot rows.csv").out == follmer("predict pair rows.csv").out


def test_a_table_of_no_rows_gives_no_rows(follmer, any_pieces):
    read_csv("rows.csv")[:0].to_parquet("none.parquet")
    follmer("sample model none.parquet -n 7 -o d.npy")
    assert np.load("d.npy").shape == (0, 7)
    assert follmer("sample model none.parquet -n 7 -o - --long --keep id").out == "row,id,draw,y\n"
    assert (
        follmer("predict model none.parquet --mean --interval 0.5").out == "y_mean,y_lower_0.5,y_upper_0.5\n"
    )


@pytest.mark.parametrize(("rows", "draws"), [(1, 8_000_000), (8000, 1000)])
def test_memory_is_bounded_for_many_draws_and_for_many_rows(follmer, monkeypatch, rows, draws):
    monkeypatch.setattr("follmer.jobs.work.PIECE_VALUES", 1 << 17)
    people(rows, 0).to_parquet("t.parquet")
    follmer("sample model t.parquet -n 1 -o d.npy")  # imports are not what is weighed
    tracemalloc.start()
    try:
        follmer(f"sample model t.parquet -n {draws} -o d.npy --steps 1")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    written = np.load("d.npy", mmap_mode="r")
    assert written.shape == (rows, draws)
    assert peak < written.nbytes / 5


@pytest.mark.parametrize(
    ("given", "keywords", "said"),
    [
        ("--solver euler --steps 5", {"solver": "euler", "steps": 5}, "6 evaluations"),
        (
            "--solver exponential --steps 5 --no-closing-step",
            {"solver": "exponential", "steps": 5, "closing_step": False},
            "5 evaluations",
        ),
        (
            "--backend cpu --precision float32 --threads 3",
            {"backend": "cpu", "precision": "float32"},
            "cpu fused float32",
        ),
        ("--backend torch", {"backend": "torch"}, "(torch "),
    ],
)
def test_options_reach_the_engine(follmer, given, keywords, said):
    assert said in follmer(f"sample model rows.csv -n 3 --seed 1 -o d.npy {given}").err
    np.testing.assert_array_equal(
        np.load("d.npy"), load("model").sample(read_csv("rows.csv"), 3, 1, **keywords)
    )


def test_without_a_seed_runs_differ_and_can_be_repeated(follmer):
    first, second = (follmer("sample model rows.csv -n 2 -o -") for _ in range(2))
    assert first.out != second.out
    assert (
        follmer("sample model rows.csv -n 2 -o - --seed", re.search(r"seed (\d+)", first.err)[1]).out
        == first.out
    )
