"""The rate of `totals`, against numpy's standard normals.

One thread and 10,000 scenarios, through the public method, so reading and conditioning the rows count.
Times are CPU seconds, the least of several runs that take turns. The target is 5 times numpy's rate, and
more where most draws are a point mass.
"""

import argparse
import time
import timeit
from functools import partial

import numpy as np
import pandas as pd

from bench.common.report import judged, markdown, publish
from follmer import FollmerRegressor

SCENARIOS = 10_000
TARGET = 5


def table(law: str, rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 6))).add_prefix("x")
    x, noise = X["x0"].to_numpy(), rng.normal(size=rows)
    amounts = np.exp(7 + 0.3 * x + noise)
    return X, {
        "normal": x + np.exp(0.3 * X["x1"].to_numpy()) * noise,
        "log-normal": amounts,
        "counts": rng.poisson(np.exp(2 + 0.3 * x)),
        "80% zeros": amounts * (rng.random(rows) < 0.2),
        "99% zeros": amounts * (rng.random(rows) < 0.01),
        "shared shock": x + noise + rng.normal(size=rows)[np.arange(rows) // 24],
    }[law]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rng, buffer = np.random.default_rng(0), np.empty(100 * SCENARIOS)
    records = []
    for law in ("normal", "log-normal", "counts", "80% zeros", "99% zeros", "shared shock"):
        grouped = law == "shared shock"
        model = FollmerRegressor(random_state=0, threads=1)
        model.fit(*table(law, 3000, 0), groups=np.arange(3000) // 24 if grouped else None)
        X, groups = table(law, arguments.rows, 1)[0], np.arange(arguments.rows) // 24 if grouped else None
        runs = (partial(rng.standard_normal, out=buffer), partial(model.totals, X, SCENARIOS, groups=groups))
        times = [
            [timeit.timeit(run, timer=time.process_time, number=1) for run in runs]
            for _ in range(arguments.rounds)
        ]
        numpy, ours = np.array([len(buffer), len(X) * SCENARIOS]) / np.min(times, axis=0)
        records.append({"law": law, "draws_a_second": float(ours), "numpy_draws_a_second": float(numpy)})
    rows = [
        {
            "law": own["law"],
            "million draws a second": f"{own['draws_a_second'] / 1e6:,.0f}",
            "numpy's": f"{own['numpy_draws_a_second'] / 1e6:,.0f}",
            "ratio": judged(own["draws_a_second"] / own["numpy_draws_a_second"], "{:.1f}", least=TARGET),
        }
        for own in records
    ]
    publish("speed-totals", records, markdown(f"{arguments.rows:,} rows, {SCENARIOS:,} scenarios.", rows))


if __name__ == "__main__":
    main()
