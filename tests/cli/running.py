"""Running commands, and the table that most of their tests share."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[2]
SHIFTS = {"north": 0.0, "south": 3.0, "NA": -3.0}


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str


def people(rows, seed):
    """y is normal, with the mean of `true_mean` and a standard deviation of 1."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"{row:05}" for row in range(rows)],
            "Body Mass": rng.uniform(-1, 1, rows).round(4),
            "region": rng.choice(list(SHIFTS), rows),
        }
    )
    return frame.assign(y=(true_mean(frame) + rng.standard_normal(rows)).round(4))


def true_mean(frame):
    return (5 * frame["Body Mass"] + frame["region"].map(SHIFTS)).to_numpy()


def read_csv(source):
    return pd.read_csv(source, dtype={"id": str}, keep_default_na=False)


def start(*arguments, env=None, **settings):
    """A real process, with its output piped."""
    return subprocess.Popen(
        [sys.executable, "-m", "follmer", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | (env or {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | settings,
    )


def finish(process, given=None):
    try:
        out, err = process.communicate(given, timeout=240)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def assert_one_error(result, *phrases):
    assert result.status != 0
    assert not result.out
    [message] = result.err.splitlines()
    assert message.startswith("error: ")
    for phrase in phrases:
        assert phrase in message
