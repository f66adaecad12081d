"""A total's 99.5% point on known laws, and the coverage of group totals on held-out real rows.

Known laws: a default fit to 20,000 rows, and the total of 1,000 fresh rows, against 40,000 scenarios of the
true law. Real rows: whole groups are held out, and each one's total is set against its 90% interval, with
the shared shock and without.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from bench.common.report import Record, judged, markdown, publish
from follmer import FollmerRegressor, FollmerWarning

LAWS = ("gamma amounts", "overdispersed counts", "claims on 30% of rows", "groups of 25")
BOOK, SCENARIOS = 1000, 40_000


def outcomes(law: str, X: np.ndarray, scenarios: int, rng: np.random.Generator) -> np.ndarray:
    """(scenarios, rows)."""
    shape, mean = (scenarios, len(X)), np.exp(0.4 * X[:, 0] + 0.2 * X[:, 1] ** 2 / (1 + X[:, 1] ** 2))
    if law == "gamma amounts":
        return rng.gamma(2, 50 * mean, shape)
    if law == "overdispersed counts":
        return rng.poisson(rng.gamma(3, mean, shape))
    if law == "claims on 30% of rows":
        return (rng.random(shape) < 0.3 * mean / (0.7 + 0.3 * mean)) * rng.lognormal(
            7 + 0.2 * X[:, 2], 0.7, shape
        )
    shared = rng.normal(size=(scenarios, len(X) // 25)).repeat(25, axis=1)
    return mean * np.exp(0.25 * shared + 0.4 * rng.normal(size=shape))


def known(law: str, rows: int, seed: int) -> Record:
    rng = np.random.default_rng([seed, LAWS.index(law)])
    X, book = rng.normal(size=(rows, 4)), rng.normal(size=(BOOK, 4))
    groups = [np.arange(count) // 25 if law == "groups of 25" else None for count in (rows, BOOK)]
    model = FollmerRegressor(random_state=seed, threads=1).fit(
        X, outcomes(law, X, 1, rng)[0], groups=groups[0]
    )
    found = model.totals(book, SCENARIOS, groups=groups[1])
    truth = np.concatenate([outcomes(law, book, 1000, rng).sum(axis=1) for _ in range(SCENARIOS // 1000)])
    point, true_point = found.quantile(0.995)[0], np.quantile(truth, 0.995)
    return {
        "law": law,
        "seed": seed,
        "point_error": point / true_point - 1,
        "margin_error": (point - found.mean()[0]) / (true_point - truth.mean()) - 1,
    }


def real_cases(data: Path, seed: int) -> Iterator[tuple[str, pd.DataFrame, pd.Series, np.ndarray, bool]]:
    """A name, a table ending with its target, groups, the rows held out, and whether to fit by group."""

    def some(groups: pd.Series) -> np.ndarray:
        codes = pd.factorize(groups)[0]
        return (np.random.default_rng(seed).random(codes.max() + 1) < 0.3)[codes]

    bikes = pd.read_csv(data / "bike_hour.csv")
    days = bikes["dteday"]
    yield "bike_hour, days from July 2012 on", bikes, days, (days >= "2012-07").to_numpy(), False
    yield "bike_hour, random days", bikes, days, some(days), False
    flights = pd.read_csv(data / "tables/flight_delay.csv.gz")[:20_000]
    days = 100 * flights["month"] + flights["day"]
    yield "flight_delay, random days", flights, days, some(days), True
    hotels = pd.read_csv(data / "tables/hotel_rates.csv.gz")
    days = hotels["arrival_date_num"]
    yield "hotel_rates, random days of arrival", hotels, days, some(days), True


def real(name: str, table: pd.DataFrame, groups: pd.Series, held: np.ndarray, by_group: bool) -> Record:
    X, y = table.iloc[:, :-1], table.iloc[:, -1]
    model = FollmerRegressor(random_state=0, threads=1)
    model.fit(X[~held], y[~held], groups=groups[~held].to_numpy() if by_group else None)
    observed = y[held].groupby(groups[held]).sum()
    record: Record = {"table": name, "groups": len(observed)}
    for key, shared in (("shared", groups[held] if by_group else None), ("independent", False)):
        found = model.totals(X[held], 2000, by=groups[held], groups=shared)
        low, high = found.quantile([0.05, 0.95]).T
        record[key] = float(observed[found.segments].between(low, high).mean())
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds bike_hour.csv and tables/")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FollmerWarning)
    laws = [known(law, arguments.rows, seed) for law in LAWS for seed in range(arguments.seeds)]
    tables = [real(*case) for case in real_cases(arguments.data, 0)]
    by_law = (
        {
            "law": own["law"],
            "seed": own["seed"],
            "error of the 99.5% point": judged(abs(own["point_error"]), "{:.1%}", most=0.03),
            "of its distance from the mean": f"{own['margin_error']:+.1%}",
        }
        for own in laws
    )
    by_table = (
        {
            "held out": own["table"],
            "groups": own["groups"],
            "with the shock": judged(own["shared"], "{:.0%}", least=0.8),
            "independent rows": f"{own['independent']:.0%}",
        }
        for own in tables
    )
    text = markdown(f"Known laws, fitted on {arguments.rows:,} rows.", by_law)
    publish(
        "accuracy-totals", laws + tables, text + markdown("Coverage of 90% intervals for totals.", by_table)
    )


if __name__ == "__main__":
    main()
