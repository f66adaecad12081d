"""Default fits on the seven UCI sets, beside other libraries.

python -m bench accuracy uci DATA                                  # follmer, five folds
python -m bench accuracy uci DATA --peer NGBoost [--python PATH]   # one peer, fold 0
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.common.libraries import DRAWS, PEERS
from bench.common.machine import RESULTS
from bench.common.problems import UCI, UCI_FOLDS, uci_split
from bench.common.report import Record, judged, markdown, publish
from follmer import FollmerRegressor
from follmer.statistics.scores import crps

LEVEL = 0.9


def scored(draws: np.ndarray, y: np.ndarray) -> Record:
    """Coverage is by the randomised PIT, which for a continuous target is the plain coverage."""
    below, reached = ((draws < y[:, None]).sum(axis=1), (draws <= y[:, None]).sum(axis=1))
    rank = below + (reached - below + 1) * np.random.default_rng(0).random(len(y))
    covered = np.abs(rank / (draws.shape[1] + 1) - 0.5) < LEVEL / 2
    return {"rows": len(y), "crps": float(crps(draws, y).mean()), "coverage": float(covered.mean())}


def run_follmer(folder: str, name: str, fold: int) -> Record:
    X, y, test_rows, outcomes = uci_split(folder, name, fold)
    start = time.process_time()
    model = FollmerRegressor(random_state=0, threads=1).fit(X, y)
    seconds = time.process_time() - start
    return scored(model.sample(test_rows, DRAWS, 0), outcomes) | {
        "seconds": seconds,
        "evaluations": len(model.model_.solver.table),
        "recipes": list(model.model_.record["recipes"].values()),
    }


def run_peer(folder: str, name: str, peer: str, python: str) -> Record:
    with tempfile.TemporaryDirectory() as scratch:
        out, one_thread = Path(scratch, "draws.npz"), os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(
            [python, "-m", "bench.common.libraries", folder, peer, name, out], check=True, env=one_thread
        )
        with np.load(out) as found:
            return scored(found["draws"], uci_split(folder, name)[3]) | {"seconds": float(found["seconds"])}


def tables(records: list[Record], folder: str) -> str:
    first = {(r["method"], r["set"]): r for r in records if r["fold"] == 0}
    # A peer that has not been run here is quoted from the measurements that come with the data.
    with open(Path(folder, "peer-results.csv"), newline="") as file:
        quoted = {(row["peer"], row["dataset"]): float(row["crps"]) for row in csv.DictReader(file)}

    def crps_of(method: str, name: str) -> tuple[float, str]:
        if (method, name) in first:
            return first[method, name]["crps"], ""
        spelt = method.lower().replace("-", "")
        return min(
            v
            for (peer, own), v in quoted.items()
            if own == name and spelt in peer.replace("_", "").replace("-", "")
        ), "†"

    def comparison(method: str) -> Record:
        found = {name: crps_of(method, name) for name in UCI}
        ratio = np.exp(np.mean([np.log(found[name][0] / crps_of("Treeffuser", name)[0]) for name in UCI]))
        cells = {
            name: f"{value * (1e3 if name == 'naval' else 1):#.3g}{mark}"
            for name, (value, mark) in found.items()
        }
        return {
            "": method,
            **cells,
            "÷ Treeffuser": judged(ratio, "{:.2f}", most=0.65 if method == "follmer" else None),
        }

    def folds(name: str) -> Record:
        own = [r for r in records if (r["method"], r["set"]) == ("follmer", name)]
        rows, coverage = sum(r["rows"] for r in own), np.mean([r["coverage"] for r in own])
        room = max(0.03, 2.5 * np.sqrt(LEVEL * (1 - LEVEL) / rows))
        return {
            "set": name,
            "CRPS": f"{np.mean([r['crps'] for r in own]):#.3g}",
            "90% coverage": judged(coverage, "{:.1%}", LEVEL - room, LEVEL + room),
            "allowed": f"± {room:.1%}",
            "the solver's evaluations": ", ".join(str(r["evaluations"]) for r in own),
        }

    methods = ["follmer", *PEERS]
    seconds = (
        {"": method}
        | {name: f"{first[method, name]['seconds']:.1f}" if (method, name) in first else "" for name in UCI}
        for method in methods
        if any(method == own for own, _ in first)
    )
    return (
        markdown("CRPS on fold 0, lower being better (naval × 1,000):", map(comparison, methods))
        + markdown("follmer over the five folds:", map(folds, UCI))
        + markdown("CPU seconds to fit fold 0, on one thread:", seconds)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--peer", choices=PEERS)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has the peer installed")
    parser.add_argument("--sets", nargs="+", choices=UCI, default=UCI)
    given = parser.parse_args()
    method, fresh = given.peer or "follmer", []
    if not given.peer:  # compiles the kernels, so that no timed fit does
        FollmerRegressor(max_steps=1).fit(np.eye(9), np.arange(9.0))
    for name in given.sets:
        for fold in range(1 if given.peer else UCI_FOLDS):
            found = (
                run_peer(given.data, name, method, given.python)
                if given.peer
                else run_follmer(given.data, name, fold)
            )
            fresh.append({"method": method, "set": name, "fold": fold} | found)
            print(fresh[-1], flush=True)
    saved = RESULTS / "accuracy-uci.json"
    earlier = json.loads(saved.read_text())["data"] if saved.exists() else []
    records = [r for r in earlier if r["method"] != method or r["set"] not in given.sets] + fresh
    publish("accuracy-uci", records, tables(records, given.data))


if __name__ == "__main__":
    main()
