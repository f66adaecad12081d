"""Default fits on 13 mixed tables and seven UCI sets: the CRPS, coverage, point masses and totals.

A mixed table's rows are permuted by `default_rng(0)`. The first quarter, at most 3,000 rows, is the test set,
and the next 10,000 at most are the training set. A UCI set uses its first standard split. The CRPS is twice
the mean pinball loss at the 100 levels `(k + 0.5)/100`. Shares and totals are those of the training rows.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.common.cached import cached_runs
from bench.common.problems import UCI, uci_split
from bench.common.report import Record, markdown, publish
from follmer import FollmerRegressor, FollmerWarning

LEVELS = (np.arange(100) + 0.5) / 100


def split(data: Path, name: str) -> tuple[Any, ...]:
    if name in UCI:
        return uci_split(str(data), name)
    table = pd.read_csv(data / "tables" / f"{name}.csv.gz", keep_default_na=False, na_values=["", "NA"])
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    held = min(len(table) // 4, 3000)
    train, test = table[held : held + 10_000], table[:held]
    return (
        train.iloc[:, :-1],
        train.iloc[:, -1].to_numpy(float),
        test.iloc[:, :-1],
        test.iloc[:, -1].to_numpy(float),
    )


def measure(data: Path, models: Path | None, name: str, seed: int) -> Record:
    X, y, rows, outcomes = split(data, name)
    start = time.process_time()
    model = FollmerRegressor(random_state=seed, threads=1).fit(X, y)
    seconds = time.process_time() - start
    if models:
        model.save(models / f"{name}-{seed}.follmer")
    errors = outcomes[:, None] - model.predict_quantiles(rows, LEVELS)
    (scores,) = model.evaluate(rows, outcomes, levels=[0.9]).summary()["targets"].values()
    means, draws = model.predict(X), model.sample(X, 100, 0)
    masses = model.model_.response.supports[0].masses
    return {
        "table": name,
        "crps": float(2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()),
        "coverage": scores["intervals"][0].get("pit_coverage", scores["intervals"][0]["coverage"]),
        "total": float(means.sum() / y.sum()),
        "total_error": float((y - means).std() * len(y) ** 0.5 / abs(y.sum())),
        "masses": len(masses),
        "mass_error": float(
            max((abs((draws == mass).mean() - (y == mass).mean()) for mass in masses), default=0)
        ),
        "seconds": seconds,
    }


def row(found: Record) -> Record:
    return {
        "table": found["table"],
        "CRPS": f"{found['crps']:.5g}",
        "90% coverage": f"{found['coverage']:.1%}",
        "total, over the observed": f"{found['total']:.3f}",
        "its standard error": f"{found['total_error']:.3f}",
        "point masses": found["masses"],
        "worst share's error": f"{found['mass_error']:.2%}",
        "fit, CPU seconds": f"{found['seconds']:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tables/ and the UCI sets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="an existing folder that keeps each result and model")
    given = parser.parse_args()
    warnings.simplefilter("ignore", FollmerWarning)
    FollmerRegressor(max_steps=5).fit(np.eye(50), np.arange(50.0) ** 0.5)  # so that no timed fit compiles
    names = [*sorted(file.name.partition(".")[0] for file in (given.data / "tables").glob("*.csv.gz")), *UCI]
    runs = ((name, given.seed) for name in names)
    records = cached_runs(partial(measure, given.data, given.cache), runs, given.cache)
    publish("accuracy-tables", records, markdown("One seed, on one thread:", map(row, records)))


if __name__ == "__main__":
    main()
