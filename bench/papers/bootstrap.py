"""The Deep Bootstrap paper's Tables 2 and 3: coverage, MSE and length of 95% intervals for the mean.

    python -m bench papers bootstrap default    # the five problems, with the defaults
    python -m bench papers bootstrap paper      # the paper's own procedure, on 5-D (I)

Tables have the paper's sizes. A run is scored at 2,500 new rows, or at 500 under the paper's procedure, whose
means take 32 draws each. The band must hold at all of them at once. Intervals are order statistics, so with
fewer replicates than the paper's 200 they keep their level but are longer.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench.common.cached import cached_runs
from bench.common.problems import BOOTSTRAP_PROBLEMS
from bench.common.report import Record, judged, markdown, publish
from follmer import DeepBootstrap, FollmerRegressor
from follmer.statistics.confidence import statistic

PAPER_DRAWS = 32
# Training rows, then the paper's coverage, MSE of the estimate, MSE of the replicates and length.
PRINTED = {
    "5-D (I)": (122_500, 0.9480, 0.0007, 0.0011, 0.1166),
    "5-D (II)": (122_500, 0.9452, 0.0137, 0.0542, 0.2895),
    "10-D (I)": (97_500, 0.9464, 0.0006, 0.0011, 0.1185),
    "10-D (II)": (197_500, 0.9380, 0.0015, 0.0019, 0.1581),
    "10-D (III)": (197_500, 0.9424, 0.0054, 0.0092, 0.2777),
}


def measure(name: str, seed: int, replicates: int, procedure: str, threads: int | None) -> Record:
    problem, rows = BOOTSTRAP_PROBLEMS[name], PRINTED[name][0]
    rng = np.random.default_rng([seed, rows])
    paper = procedure == "paper"
    X, y, _ = problem.draw(rows, rng)
    query, _, truth = problem.draw(500 if paper else 2500, rng)
    start = time.process_time()
    estimator = FollmerRegressor(hidden=(48, 48) if paper else (64, 64), threads=threads)
    boot = DeepBootstrap(estimator, replicates, procedure=procedure, random_state=seed).fit(X, y)
    seconds = time.process_time() - start
    found, band = (
        boot.confidence(query, method=method, n_samples=PAPER_DRAWS) for method in ("auto", "band")
    )
    values = statistic(boot.model_, boot.model_.encoder.encode(query), draws=PAPER_DRAWS)[0]
    return {
        "problem": name,
        "seed": seed,
        "replicates": replicates,
        "cpu_seconds": seconds,
        "recipes": list(boot.model_.record["recipes"].values()),
        "coverage": ((found.lower <= truth) & (truth <= found.upper)).mean(),
        "mse": ((found.estimate - truth) ** 2).mean(),
        "replicate_mse": ((values[1:] - values[0]) ** 2).mean(),
        "length": (found.upper - found.lower).mean(),
        "band": bool(((band.lower <= truth) & (truth <= band.upper)).all()),
        "band_length": (band.upper - band.lower).mean(),
    }


def table_row(records: list[Record], name: str) -> Record:
    own = [record for record in records if record["problem"] == name]
    _, coverage, mse, replicate_mse, length = PRINTED[name]

    def mean(key: str) -> float:
        return float(np.mean([record[key] for record in own]))

    return {
        "problem": name,
        "coverage": f"{judged(mean('coverage'), '{:.1%}', 0.92, 0.98)} / {coverage:.1%}",
        "MSE": f"{judged(mean('mse'), '{:.5f}', most=mse)} / {mse}",
        "MSE of replicates": f"{mean('replicate_mse'):.5f} / {replicate_mse}",
        "length": f"{judged(mean('length'), '{:.4f}', most=length)} / {length}",
        "band holds": f"{sum(record['band'] for record in own)} of {len(own)}",
        "band's length": f"{mean('band_length'):.3f}",
        "CPU seconds to fit": f"{mean('cpu_seconds'):.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("procedure", choices=("default", "paper"))
    parser.add_argument("--problem", choices=PRINTED, action="append")
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="a folder for finished runs")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    names = given.problem or list(PRINTED)[: 1 if given.procedure == "paper" else None]
    runs = [(name, seed, given.replicates, given.procedure) for seed in range(given.seeds) for name in names]
    records = cached_runs(partial(measure, threads=given.threads), runs, given.cache)
    title = (
        f"The {given.procedure} procedure, then the paper's printed figure. "
        f"Replicates: {given.replicates}. Seeds: {given.seeds}."
    )
    text = markdown(title, (table_row(records, name) for name in names))
    publish(f"papers-bootstrap-{given.procedure}", records, text)


if __name__ == "__main__":
    main()
