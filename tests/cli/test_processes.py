"""What only a real process shows: signals, limits, pipes, terminals, imports and the kernel cache."""

import os
import pty
import resource
import signal
import time
from contextlib import suppress

import numpy as np
import pytest

from follmer.loading import load
from tests.cli.running import assert_one_error, finish, read_csv, start

SAMPLE = ["sample", "model", "rows.csv", "--seed", "1", "--quiet"]
SLOW = [*SAMPLE, "-n", "16000", "--steps", "10000", "--backend", "cpu"]


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stop(process, number):
    process.send_signal(number)
    try:
        process.wait(2)
    finally:
        result = finish(process)
    assert result.status == -number
    return result


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_the_earlier_file(folder, number):
    (folder / "out.npy").write_text("earlier")
    before = set(folder.iterdir())
    process = start(*SLOW, "-o", "out.npy")
    wait_until(lambda: set(folder.iterdir()) != before, process)
    time.sleep(0.3)
    result = stop(process, number)
    assert (folder / "out.npy").read_text() == "earlier"
    if number != signal.SIGKILL:  # which no program can tidy up after
        assert_one_error(result, number.name)
        assert set(folder.iterdir()) == before


def test_sigterm_stops_an_interval_from_two_billion_draws(follmer, folder):
    line = "predict model rows.csv --interval 0.9 --method student-t -o out.csv -n"
    follmer(f"{line} 2")  # warms the cache
    before = set(folder.iterdir())
    process = start(*line.split(), 2_000_000_000)
    wait_until(lambda: set(folder.iterdir()) != before, process)
    time.sleep(1.5)
    assert_one_error(stop(process, signal.SIGTERM), "SIGTERM")


def test_ctrl_c_stops_a_fit(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    process = start(
        "fit", "train.csv", "--target", "y", "--drop", "id", "-o", "model", "--hidden", "256,256,256"
    )
    assert process.stderr.readline().startswith("Using")
    time.sleep(0.3)
    assert "Traceback" not in stop(process, signal.SIGINT).err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_job_blocked_on_a_pipe_stops_and_removes_its_copy_of_standard_input(folder, tmp_path):
    (spool := tmp_path / "spool").mkdir()
    with open("test.csv") as rows:
        process = start("sample", "model", "-", "-o", "-", stdin=rows, env={"TMPDIR": str(spool)})
    assert process.stdout.readline().startswith("y_0,y_1")
    assert list(spool.iterdir())
    assert stop(process, signal.SIGTERM).err == "error: stopped by SIGTERM\n"
    assert not list(spool.iterdir())


def test_a_closed_pipe_gets_one_message(folder):
    process = start(*SAMPLE, "-o", "-")
    process.stdout.read(10)
    process.stdout.close()
    assert process.stderr.read() == "error: cannot write the results: standard output was closed early\n"
    assert process.wait() == 1


@pytest.mark.parametrize(
    "arguments",
    [
        *([*SAMPLE, "-o", name] for name in ("out.parquet", "out.csv", "out.npy", "-")),
        ["calibrate", "model", "test.csv", "-o", "pair"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_a_full_disk_gets_one_message_and_loses_nothing(folder, tmp_path, arguments):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    before = {path: path.read_bytes() for path in folder.iterdir()}
    with open(tmp_path / "redirected", "w") as out:
        result = finish(start(*arguments, stdout=out, preexec_fn=small_disk, env={"PYTHONUNBUFFERED": "1"}))
    assert_one_error(result, "cannot write the results: File too large")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_terminal_gets_a_progress_bar(folder):
    screen, terminal = pty.openpty()
    process = start("sample", "model", "rows.csv", "-o", "out.npy", stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as file:
        while part := file.read(4096):
            shown += part
    assert finish(process).status == 0
    assert b"100%" in shown
    assert shown.endswith(b").\r\n")


@pytest.mark.parametrize(
    "line",
    [
        "fit train.csv --target y -o m --max-steps 20",
        "sample model rows.csv -n 3 --keep id -o out.csv",
        "sample model rows.csv -n 3 --long -o out.parquet",
        "predict model rows.csv --mean --interval 0.9 --exceed 0",
    ],
)
def test_no_heavy_library_is_imported(follmer, line):
    follmer(line)  # warms the cache
    result = finish(start(*line.split(), env={"PYTHONPROFILEIMPORTTIME": "1", "CUDA_VISIBLE_DEVICES": ""}))
    imported = {row.rpartition("|")[2].strip() for row in result.err.splitlines()}
    assert result.status == 0
    assert "numpy" in imported
    assert not imported & {"torch", "numba", "pandas", "sklearn", "scipy"}


@pytest.fixture
def sample_at_once(follmer):
    """Checks the draws of several jobs. A plain field needs the fewest kernels to be compiled."""
    follmer("fit train.csv --target y --drop id -o model --no-location-scale --max-steps 50")
    expected = load("model").sample(read_csv("rows.csv"), 5, 1, backend="cpu")

    def run(jobs, **env):
        processes = [
            start(*SAMPLE, "-n", 5, "--backend", "cpu", "-o", f"{at}.npy", env=env) for at in range(jobs)
        ]
        assert [(result.status, result.err) for result in map(finish, processes)] == [(0, "")] * jobs
        for at in range(jobs):
            np.testing.assert_array_equal(np.load(f"{at}.npy"), expected)

    return run


def test_eight_jobs_share_a_folder_and_an_empty_cache_and_one_mends_it(sample_at_once, folder, tmp_path):
    cache, before = tmp_path / "cache", set(folder.iterdir())
    sample_at_once(8, FOLLMER_CACHE_DIR=str(cache))
    assert {path.name for path in set(folder.iterdir()) - before} == {f"{at}.npy" for at in range(8)}

    [kernel] = cache.glob("draw_laws-*")
    os.truncate(kernel, half := kernel.stat().st_size // 2)
    sample_at_once(1, FOLLMER_CACHE_DIR=str(cache))
    assert kernel.stat().st_size > half


def test_a_home_and_cache_that_cannot_be_written(sample_at_once, folder):
    home = folder / "rows.csv" / "home"  # under a file, where even root can make no folder
    sample_at_once(1, HOME=str(home), XDG_CACHE_HOME="", FOLLMER_CACHE_DIR="")
