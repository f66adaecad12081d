"""Draws a second on the UCI sets, beside other libraries with their own models.

python -m bench speed libraries DATA [--sets NAME ...]

It needs quantile-forest and diffgbm.
"""

import argparse
import os
import subprocess
import sys
from functools import partial

from matplotlib.figure import Figure

from bench.common.libraries import SPEED_DRAWS
from bench.common.machine import RESULTS
from bench.common.problems import UCI, uci_split
from bench.common.report import Record, judged, markdown, publish
from bench.common.timing import best_seconds
from follmer import FollmerRegressor

TARGETS = {"quantile-forest": 2, "diffgbm": 1000}


def measure(folder: str, name: str) -> Record:
    X, y, rows, _ = uci_split(folder, name)
    model = FollmerRegressor(random_state=0, threads=1).fit(X, y)
    found = {"set": name, "rows": len(rows), "evaluations": len(model.model_.solver.table)}
    for peer in TARGETS:
        command = [sys.executable, "-m", "bench.common.libraries", folder, peer, name, "speed"]
        printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        found[peer] = float(printed.splitlines()[-1])
    found["follmer"] = len(rows) * SPEED_DRAWS / best_seconds(partial(model.sample, rows, SPEED_DRAWS, 0), 5)
    print(found, flush=True)
    return found


def row(found: Record) -> Record:
    cells = {key: found[key] for key in ("set", "rows", "evaluations")}
    cells |= {name: f"{found[name]:,.0f}" for name in ("follmer", *TARGETS)}
    gains = {
        name: judged(found["follmer"] / found[name], "{:,.1f}×", least) for name, least in TARGETS.items()
    }
    return cells | {f"gain on {name}": gain for name, gain in gains.items()}


def draw_plot(records: list[Record]) -> None:
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    for name in ("follmer", *TARGETS):
        axes.plot([found[name] for found in records], [found["set"] for found in records], "o", label=name)
    axes.set(xscale="log", xlabel="draws a second on one core")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(RESULTS / "speed-libraries.png", dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--sets", nargs="+", default=UCI)
    given = parser.parse_args()
    records = [measure(given.data, name) for name in given.sets]
    draw_plot(records)
    publish("speed-libraries", records, markdown("Draws a second, on one thread:", map(row, records)))
