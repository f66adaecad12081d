"""A real scheduler and two worker processes. The tests share them, and so run in one process."""

import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from follmer import DeepBootstrap, FollmerError, FollmerRegressor, FollmerWarning, load
from follmer.cli import main
from tests.cli.running import Result, assert_one_error, finish, people, start
from tests.local_cluster import local_cluster, wait_until

ROWS = people(1200, 1).drop(columns="y")
SLOW = "-n 50 --steps 1000 --part-rows 30 --seed 3"  # 40 parts, of some hundredths of a second each
BOOTSTRAP = "bootstrap train.csv --target y --drop id --max-steps 100 --replicates 60 --seed 0 --at rows -q"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("dask")) as found:
        yield found


@pytest.fixture
def cluster(running):
    running.resize(2)
    return running


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, train = tmp_path_factory.mktemp("source"), people(600, 0)
    train.to_csv(folder / "train.csv", index=False)
    for seed, name in enumerate(("model", "other")):
        model = FollmerRegressor(max_steps=100, random_state=seed).fit(
            train[["Body Mass", "region"]], train["y"]
        )
        model.save(folder / name)
    (folder / "rows").mkdir()
    for number, rows in ((2, ROWS[:510]), (3, ROWS[:0]), (10, ROWS[510:])):
        rows.to_parquet(folder / "rows" / f"part.{number}.parquet", row_group_size=200)
    return folder


@pytest.fixture
def run(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "work"))

    def run(line, status=0):
        capsys.readouterr()
        result = Result(main(line.split()), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


def parts(folder="out"):
    """When each finished part was written."""
    found = os.scandir(folder) if os.path.isdir(folder) else ()
    return {
        file.name: file.stat().st_mtime_ns for file in found if file.name.startswith(("part", "replicate"))
    }


def assert_slow_draws():
    expected = load("model").sample(ROWS, 50, 3, steps=1000)
    np.testing.assert_array_equal(pd.read_parquet("out").to_numpy(), expected)
    assert os.path.exists("out/_SUCCESS")
    assert len(os.listdir("out")) == 40 + 2


@pytest.mark.parametrize(
    "request_",
    [
        "sample model rows -n 7 --seed 1 --keep id",
        "sample model rows -n 3 --seed 1 --keep id --long --solver exponential --steps 4",
        "predict model rows --mean --quantiles 0.1,0.9 --exceed 2 --keep id",
        "predict model rows --interval 0.9 --method student-t -n 20",
    ],
)
def test_the_parts_together_are_the_local_result(cluster, run, request_):
    run(f"{request_} -o local.parquet")
    result = run(f"{request_} -o out --scheduler {cluster.address} --part-rows 170")
    assert "1,200 rows" in result.err
    assert len(parts()) == 3 + 5
    pd.testing.assert_frame_equal(pd.read_parquet("out"), pd.read_parquet("local.parquet"), check_exact=True)


def test_python_takes_a_client_and_leaves_it_open(cluster, run):
    model, odd = load("model"), ROWS.assign(region=["north", "west", "south"] * 400)
    odd.to_parquet("odd.parquet")
    with pytest.warns(FollmerWarning, match="not seen in training in 400 rows"):
        model.sample_to("odd.parquet", "out.npy", 4, 9, client=cluster.client, part_rows=500)
        expected = model.sample(odd, 4, 9)
    np.testing.assert_array_equal(
        np.vstack([np.load(f"out.npy/{name}") for name in sorted(parts("out.npy"))]), expected
    )
    model.predict_to("rows", "ends", interval=0.8, client=cluster.client)
    np.testing.assert_array_equal(pd.read_parquet("ends").to_numpy(), model.predict_interval(ROWS, 0.8))
    wait_until(lambda: not any(cluster.client.has_what().values()))  # no model is left on the workers


def test_a_cached_miss_does_not_hide_a_finished_part(cluster, run, monkeypatch):
    exists = Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: not path.name.startswith("part-") and exists(path))
    run(f"sample model rows -n 1 -o out --scheduler {cluster.address}")
    assert os.path.exists("out/_SUCCESS")


def test_a_killed_worker_changes_nothing(cluster, run):
    client = start(*f"sample model rows -o out {SLOW} --scheduler {cluster.address}".split())
    wait_until(lambda: len(parts()) >= 4)
    cluster.workers[0].kill()
    cluster.workers[0].wait()
    assert len(parts()) < 36
    assert finish(client).status == 0
    assert_slow_draws()


def test_a_killed_client_resumes_and_until_then_readers_refuse_the_output(cluster, run):
    line = f"sample model rows -o out {SLOW} --scheduler {cluster.address}"
    client = start(*line.split())
    wait_until(lambda: len(parts()) >= 4)
    client.kill()
    finish(client)
    before = parts()
    assert len(before) < 36 and not os.path.exists("out/_SUCCESS")
    with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
        pd.read_parquet("out")
    assert_one_error(run("sample model out -o next.npy", 1), "has not finished")
    assert "from an earlier run" in run(line.replace(" --seed 3", "")).err  # the seed is found in the folder
    assert parts().items() >= before.items()
    assert_slow_draws()


def test_another_job_is_refused_and_the_same_one_does_nothing(cluster, run):
    line = f"sample model rows -n 5 --seed 1 -o out --scheduler {cluster.address}"
    run(line)
    before = parts()
    changes = {"model": ("model", "other"), "seed": ("seed 1", "seed 2"), "request": ("-n 5", "-n 6")}
    for name, change in (changes | {"solver": ("-n 5", "-n 5 --steps 9")}).items():
        assert_one_error(run(line.replace(*change), 1), f"another {name}")
    os.utime("rows/part.2.parquet")
    assert "nothing left to do" in run(line).err
    ROWS[:510][::-1].to_parquet("rows/part.2.parquet", row_group_size=200)
    assert_one_error(run(line, 1), "another input")
    assert parts() == before and os.path.exists("out/_SUCCESS")


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("sample model train.csv -o out", "not Parquet"),
        ("sample model rows -o out --keep name", "'name'"),
        ("sample model rows -o out -n 20000", "Use --long"),
        ("sample model rows -o rows/out", "its own input"),
        ("sample model rows -o train.csv", "not a folder"),
        ("sample model rows -o .", "holds other files"),
        ("predict model rows", "not a folder"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(cluster, run, line, phrase):
    before = sorted(os.listdir())
    assert_one_error(run(f"{line} --scheduler {cluster.address}", 1), phrase)
    assert sorted(os.listdir()) == before


def test_a_workers_error_names_the_row_in_the_whole_table(cluster, run):
    ROWS.astype(str).assign(**{"Body Mass": ["1"] * 999 + ["heavy"] + ["1"] * 200}).to_parquet("bad.parquet")
    result = run(f"sample model bad.parquet -n 1 -o out --part-rows 300 --scheduler {cluster.address}", 1)
    assert_one_error(result, "row 1000", "'heavy'")
    assert not os.path.exists("out/_SUCCESS")


def test_a_failure_before_any_part_frees_the_folder(cluster, run):
    ROWS.astype(str).assign(**{"Body Mass": "heavy"}).to_parquet("bad.parquet")
    assert_one_error(run(f"sample model bad.parquet -n 1 -o out --scheduler {cluster.address}", 1), "'heavy'")
    run(f"sample model rows -n 1 -o out --scheduler {cluster.folder}/scheduler.json")


def test_intervals_are_the_local_ones_though_a_client_and_then_a_worker_is_killed(cluster, run):
    run(f"{BOOTSTRAP} -o local.csv")
    line = f"{BOOTSTRAP} -o out.csv --scheduler {cluster.address}".split()
    client = start(*line)
    wait_until(lambda: parts("out.csv.parts"))
    client.kill()
    finish(client)
    done, client = len(parts("out.csv.parts")), start(*line)
    wait_until(lambda: len(parts("out.csv.parts")) > done)
    cluster.workers[1].kill()
    cluster.workers[1].wait()
    assert len(parts("out.csv.parts")) < 60
    assert finish(client).status == 0
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), pd.read_csv("local.csv"), check_exact=True)


def test_the_estimator_takes_a_client(cluster):
    train = people(300, 0)
    X, boot = train[["Body Mass"]], DeepBootstrap(FollmerRegressor(max_steps=50), 19, random_state=0)
    local = boot.fit(X, train["y"]).confidence_interval(X)
    np.testing.assert_array_equal(
        boot.fit(X, train["y"], client=cluster.client).confidence_interval(X), local
    )


def test_a_worker_of_another_version_is_named(cluster, run, tmp_path):
    (tmp_path / "follmer").mkdir()
    (tmp_path / "follmer" / "__init__.py").write_text('__version__ = "0.0.1"')
    cluster.resize(3, source=tmp_path)
    assert_one_error(run(f"sample model rows -o out --scheduler {cluster.address}", 1), "has follmer 0.0.1")
    assert not os.path.exists("out")


def test_an_unreachable_scheduler_is_one_error(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert_one_error(
            finish(start(*f"sample model rows -o out --scheduler {address}".split())), "cannot reach"
        )
    assert not os.path.exists("out")
    for client, message in (
        ("", "empty"),
        (3, "must be a Dask client"),
        ("ftp://127.0.0.1:1", "cannot reach"),
        ("train.csv", "cannot reach"),
    ):
        with pytest.raises(FollmerError, match=message):
            load("model").sample_to("rows", "out", client=client)


def test_totals_on_a_cluster_are_the_local_ones_to_the_bit(cluster, run):
    line = "totals model rows -n 300 --seed 1 --by region --deductible 1"
    run(f"{line} --draws-to local.npy")
    run(f"{line} --draws-to parts.npy --scheduler {cluster.address} --part-rows 170")
    np.testing.assert_array_equal(np.load("parts.npy"), np.load("local.npy"))
    assert np.load("local.npy").shape == (ROWS["region"].nunique(), 300)
    assert "no column" in run(f"{line} --weight nothing --scheduler {cluster.address}", status=1).err
