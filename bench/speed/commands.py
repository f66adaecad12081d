"""Whole commands' time and memory."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from pyarrow import csv

from bench.common.machine import RESULTS, save_result
from follmer.loading import load

FEATURES = [f"x{at}" for at in range(10)]
FOLLMER = [sys.executable, "-m", "follmer"]
# A child inherits its parent's peak memory, so a small process stands between this one and the command.
WEIGH = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "unit = 1 if sys.platform == 'darwin' else 1024; "
    "print(unit * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def write_table(path: Path, rows: int, target: bool = False) -> Path:
    """Ten uniform features to five decimals, and a skewed response."""
    rng = np.random.default_rng([rows, target])
    columns = {name: rng.random(rows).round(5) for name in FEATURES}
    if target:
        columns["y"] = np.sin(6 * columns["x0"]) + (0.2 + columns["x1"]) * rng.exponential(size=rows)
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def sample_command(model: Path, conditions: Path, draws: int, output: Path) -> list[object]:
    return [*FOLLMER, "sample", model, conditions, "-n", draws, "-o", output, "--seed", 0, "--quiet"]


def median_seconds(jobs: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The jobs take turns, so that other load on the machine falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return {name: round(statistics.median(times), 3) for name, times in seconds.items()}


def startup(model: Path, rows: int) -> dict[str, float]:
    """Seconds for 100 rows × 100 draws from CSV, with a warm cache."""
    conditions = write_table(model.with_name("small.csv"), 100)
    commands = {"import torch": [sys.executable, "-c", "import torch"]} | {
        f"sample to {suffix}": sample_command(model, conditions, 100, model.with_name(f"out.{suffix}"))
        for suffix in ("csv", "parquet")
    }
    return median_seconds({name: lambda given=given: run(*given) for name, given in commands.items()}, 7)


def memory(model: Path, rows: int) -> list[dict[str, float]]:
    """The peak resident memory for 100 draws a row from CSV to Parquet, and for ten times the rows."""
    results, output = [], model.with_name("large.parquet")
    for count in (rows, 10 * rows):
        conditions, start = write_table(model.with_name("large.csv"), count), time.perf_counter()
        peak = int(run(sys.executable, "-c", WEIGH, *sample_command(model, conditions, 100, output)))
        seconds, written = time.perf_counter() - start, pq.read_metadata(output)
        assert (written.num_rows, written.num_columns) == (count, 100)
        results.append({"rows": count, "peak_mb": round(peak / 1e6), "seconds": round(seconds, 1)})
        conditions.unlink()
        output.unlink()
    return results


def pipeline(model: Path, rows: int) -> list[dict[str, float]]:
    """CSV to Parquet. The command's time includes starting Python; the library's does not."""
    conditions, predictor = write_table(model.with_name("rows.csv"), rows), load(model)
    ours, theirs = model.with_name("ours.parquet"), model.with_name("theirs.parquet")

    def in_memory(draws: int) -> None:
        drawn = predictor.sample(csv.read_csv(conditions), draws, random_state=0)
        pq.write_table(pa.table({f"y_{at}": column for at, column in enumerate(drawn.T.copy())}), theirs)

    results = []
    for draws in (1, 10):  # with few draws, reading weighs most
        jobs: dict[str, Callable[[], object]] = {
            "command": lambda draws=draws: run(*sample_command(model, conditions, draws, ours)),
            "pyarrow_in_memory": lambda draws=draws: in_memory(draws),
        }
        seconds = median_seconds(jobs, 3)
        last = [f"y_{draws - 1}"]
        np.testing.assert_array_equal(*(pq.read_table(file, columns=last)[0] for file in (ours, theirs)))
        ratio = round(seconds["command"] / seconds["pyarrow_in_memory"], 2)
        results.append({"rows": rows, "draws": draws, **seconds, "ratio": ratio})
    return results


MEASURES: dict[str, Callable[[Path, int], Any]] = {"startup": startup, "memory": memory, "pipeline": pipeline}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="?", choices=list(MEASURES), help="default: all")
    parser.add_argument("--rows", type=int, default=1_000_000, help="memory needs 9 kB of disk for each")
    parser.add_argument("--no-save", action="store_true", help=f"leave bench/{RESULTS.name}/ alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, train = (
            Path(folder, "model.follmer"),
            write_table(Path(folder, "train.csv"), 5000, target=True),
        )
        run(*FOLLMER, "fit", train, "--target", "y", "-o", model, "--seed", 0, "--quiet")
        facts = json.loads(run(*FOLLMER, "info", model, "--json"))
        described = {name: facts[name] for name in ("field", "location_scale", "solver")}
        for name in [arguments.measure] if arguments.measure else MEASURES:
            measured = MEASURES[name](model, arguments.rows)
            print(name, json.dumps(measured, indent=1))
            if not arguments.no_save:
                save_result(f"speed-commands-{name}", {"model": described, "measured": measured})


if __name__ == "__main__":
    main()
