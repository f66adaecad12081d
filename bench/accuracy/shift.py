"""Coverage of the 90% interval on rows unlike the training rows.

Each case is fitted with default settings, once for each seed, and scored on fresh rows from its known law.
`width` is the median interval's, over that of an oracle who knows the law but not the future or a new
group's effect. With a data folder, bike_hour.csv is also fitted before July 2012 and scored after.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.common.report import markdown, publish
from follmer import FollmerRegressor, FollmerWarning

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
WIDTH = 2 * 1.6449  # of a standard normal's 90% interval
QUERIES = 2000
Rng = np.random.Generator


@dataclass(frozen=True)
class Case:
    X: Any
    y: np.ndarray
    X_new: Any
    y_new: np.ndarray
    spread: float | np.ndarray = 1.0  # the oracle's standard deviation


def line(rng: Rng, rows: int) -> Case:
    x = rng.normal(size=(rows + QUERIES, 1))
    y = 10 + 2 * x[:, 0] + rng.normal(size=len(x))
    return Case(x[:rows], y[:rows], x[rows:], y[rows:])


def copies(rng: Rng, times: int, resampled: bool = False, jitter: float = 0.0) -> Case:
    case = line(rng, 300)
    rows = rng.integers(300, size=300 * times) if resampled else np.tile(np.arange(300), times)
    return Case(case.X[rows] + jitter * rng.normal(size=(len(rows), 1)), case.y[rows], case.X_new, case.y_new)


def beyond(rng: Rng, mean: Callable[[np.ndarray], np.ndarray], reach: float) -> Case:
    x = np.concatenate([rng.uniform(0, 10, 1000), rng.uniform(10, reach, QUERIES)])
    y = mean(x) + rng.normal(size=len(x))
    return Case(x[:1000, None], y[:1000], x[1000:, None], y[1000:])


def new_sites(rng: Rng, sites: int, rows: int, described: bool = False) -> Case:
    """`described` adds a number that identifies each site but says nothing about it."""
    site = np.concatenate([np.repeat(np.arange(sites), rows), sites + np.arange(QUERIES)])
    X = pd.DataFrame({"x": rng.normal(size=len(site)), "site": [f"s{number}" for number in site]})
    if described:
        X["altitude"] = rng.normal(size=sites + QUERIES)[site]
    y = X["x"].to_numpy() + 3 * rng.normal(size=sites + QUERIES)[site] + rng.normal(size=len(site))
    return Case(X[: sites * rows], y[: sites * rows], X[sites * rows :], y[sites * rows :], 10**0.5)


def dated(days: np.ndarray, **columns: Any) -> pd.DataFrame:
    return pd.DataFrame({"date": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), **columns})


def trend(rng: Rng) -> Case:
    days = np.concatenate([np.arange(300), rng.integers(400, 1000, QUERIES)])
    X, y = dated(days), 0.1 * days + 2 * rng.normal(size=len(days))
    return Case(X[:300], y[:300], X[300:], y[300:], 2.0)


def random_walk(rng: Rng, days: int = 1000, horizon: int = 200) -> Case:
    """Each query has a future of its own, which measures one fit's coverage far more closely."""
    walk, ahead = rng.normal(size=days).cumsum(), rng.integers(1, horizon + 1, QUERIES)
    future = walk[-1] + ahead**0.5 * rng.normal(size=QUERIES)
    return Case(dated(np.arange(days)), walk, dated(days - 1 + ahead), future, ahead**0.5)


def shops(rng: Rng, days: int = 200) -> Case:
    """Six series, each with a level and a trend of its own, and one weekly pattern."""
    day, shop = (grid.ravel() for grid in np.meshgrid(np.arange(days * 3 // 2), np.arange(6)))
    mean = rng.normal(0, 5, 6)[shop] + rng.normal(0, 0.05, 6)[shop] * day + 2 * np.sin(2 * np.pi * day / 7)
    X, y, past = (
        dated(day, shop=[f"s{number}" for number in shop]),
        mean + rng.normal(size=len(day)),
        day < days,
    )
    return Case(X[past], y[past], X[~past], y[~past])


def gap(rng: Rng) -> Case:
    """Asked inside a stretch of the range that holds no training row."""
    x = np.concatenate([rng.uniform(0, 3, 500), rng.uniform(7, 10, 500), rng.uniform(3, 7, QUERIES)])
    y = 3 * np.sin(x) + rng.normal(size=len(x))
    return Case(x[:1000, None], y[:1000], x[1000:, None], y[1000:])


def new_combinations(rng: Rng) -> Case:
    """Two features that moved together in training, and no longer do."""
    x = rng.normal(size=(1000 + QUERIES, 2))
    x[:1000, 1] = 0.98 * x[:1000, 0] + 0.2 * x[:1000, 1]
    y = 2 * x[:, 0] + x[:, 1] + rng.normal(size=len(x))
    return Case(x[:1000], y[:1000], x[1000:], y[1000:])


def moved_features(rng: Rng) -> Case:
    """Five features, all moved up by one and a half standard deviations."""
    x = rng.normal(size=(1000 + QUERIES, 5))
    x[1000:] += 1.5
    y = 2 * x[:, 0] + np.sin(2 * x[:, 1]) + 0.5 * x[:, 2] * x[:, 3] + rng.normal(size=len(x))
    return Case(x[:1000], y[:1000], x[1000:], y[1000:])


CASES: dict[str, Callable[[Rng], Case]] = {
    "a gap in the range": gap,
    "new combinations": new_combinations,
    "moved features": moved_features,
    "a trend, 100 to 700 days on": trend,
    "a random walk, up to 200 days on": random_walk,
    "six shops, up to 100 days on": shops,
    "five copies": partial(copies, times=5),
    "resampled and jittered": partial(copies, times=2, resampled=True, jitter=1e-6),
    **{f"{rows} rows": partial(line, rows=rows) for rows in (5, 10, 20, 50, 100)},
    "a line, to five times the range": partial(beyond, mean=lambda x: 5 * x, reach=50),
    "a parabola, to 1.5 times the range": partial(beyond, mean=lambda x: x**2 / 2, reach=15),
    "new sites, after 150": partial(new_sites, sites=150, rows=15),
    "new sites, after 20": partial(new_sites, sites=20, rows=40),
    "new sites with a column of their own": partial(new_sites, sites=60, rows=20, described=True),
}


# Where one fit's coverage is mostly luck, a case takes at least this many seeds.
LEAST_SEEDS = {"a random walk, up to 200 days on": 20} | {f"{rows} rows": 5 for rows in (5, 10, 20, 50)}


def bike_hour(folder: Path) -> Case:
    table = pd.read_csv(folder / "bike_hour.csv")
    y, past = table.pop("cnt").to_numpy(), table["dteday"] < "2012-07"
    return Case(table[past], y[past], table[~past], y[~past], np.nan)


def scores(model: FollmerRegressor, case: Case) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore", category=FollmerWarning):
        quantiles = model.predict_quantiles(case.X_new, LEVELS)
    errors = case.y_new[:, None] - quantiles
    widths = (quantiles[:, -1] - quantiles[:, 0]) / (WIDTH * case.spread)
    return {
        "coverage": float(np.mean((errors[:, 0] >= 0) & (errors[:, -1] <= 0))),
        "width": float(np.median(widths)),
        "least_width": float(widths.min()),
        "pinball": float(np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="the folder that holds bike_hour.csv")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument(
        "--cases", nargs="*", default=[""], help="parts of their names; nothing is then saved"
    )
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    cases = CASES | ({"bike_hour": lambda rng: bike_hour(args.data)} if args.data else {})
    records, rows = [], []
    for name in (name for name in cases if any(part in name for part in args.cases)):
        seeds = 1 if name == "bike_hour" else max(args.seeds, LEAST_SEEDS.get(name, 1))
        for seed in range(args.first_seed, args.first_seed + seeds):
            case = cases[name](np.random.default_rng(seed))
            with warnings.catch_warnings(action="ignore", category=FollmerWarning):
                model = FollmerRegressor(random_state=seed, threads=args.threads).fit(case.X, case.y)
            records.append({"case": name, "seed": seed, **scores(model, case)})
        own = pd.DataFrame(records[-seeds:])
        rows.append(
            {
                "case": name,
                "seeds": seeds,
                "coverage": f"{own['coverage'].mean():.1%}",
                "worst seed": f"{own['coverage'].min():.1%}",
                "width": f"{own['width'].median():.2f}".replace("nan", ""),
                "least width": f"{own['least_width'].min():.2f}".replace("nan", ""),
                "pinball": f"{own['pinball'].mean():.3g}",
            }
        )
        print(rows[-1], file=sys.stderr)
    table = markdown("The 90% interval, and the pinball loss at five levels.", rows)
    if args.cases == [""]:
        publish("accuracy-shift", records, table)
    else:
        print(table)


if __name__ == "__main__":
    main()
