"""Coverage of the bootstrap's 95% intervals for means, averages and effects, with and without clusters.

Five laws, none of which was used to choose a constant. Seeds take tables of 700, 1,400 and 2,800 rows in
turn. With clusters, rows fall at random into 50 of uneven size. Each run is scored on 200 new rows:

- means: every row's interval, and the band over all of them at once;
- averages: over all the rows, and over each third of them by `a`;
- effects: of `treated`, over all the rows, and over each half of them by `b`;
- curves: the partial dependence on `a`, at three values.

One run's intervals are not independent, so ± is the standard error over runs.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from bench.common.cached import cached_runs
from bench.common.report import Record, judged, markdown, publish
from follmer import DeepBootstrap, FollmerRegressor

SIZES, CLUSTERS, QUERY_ROWS, VALUES = (700, 1400, 2800), 50, 200, (-1.0, 0.0, 1.0)
QUESTIONS = ("means", "averages", "effects", "curves")
Generator = np.random.Generator


@dataclass(frozen=True)
class Law:
    """`draw` takes the rows, their means and their clusters. Without clusters, each row is its own."""

    mean: Callable[[pd.DataFrame], pd.Series]
    draw: Callable[[pd.DataFrame, np.ndarray, np.ndarray, Generator], np.ndarray]
    treated: str  # "at random", "by cluster", or "confounded" with a and b
    idle_columns: int = 0


def _shared(cluster: np.ndarray, rng: Generator) -> np.ndarray:
    return rng.normal(size=cluster.max() + 1)[cluster]


def _random_slope(X: pd.DataFrame, mean: np.ndarray, cluster: np.ndarray, rng: Generator) -> np.ndarray:
    shared = 0.3 * _shared(cluster, rng) + 0.6 * (X.treated - 0.5) * _shared(cluster, rng)
    return mean + shared + (0.5 + expit(X.a)) * rng.normal(size=len(X))


def _heavy(X: pd.DataFrame, mean: np.ndarray, cluster: np.ndarray, rng: Generator) -> np.ndarray:
    return mean + 0.4 * _shared(cluster, rng) + 0.8 * rng.standard_t(5, len(X))


def _counts(X: pd.DataFrame, mean: np.ndarray, cluster: np.ndarray, rng: Generator) -> np.ndarray:
    return rng.poisson(mean * rng.gamma(10, 0.1, cluster.max() + 1)[cluster])


def _yes_or_no(X: pd.DataFrame, mean: np.ndarray, cluster: np.ndarray, rng: Generator) -> np.ndarray:
    return 1.0 * (0.4 * _shared(cluster, rng) + 0.84**0.5 * rng.normal(size=len(X)) < ndtri(mean))


def _spending(X: pd.DataFrame, mean: np.ndarray, cluster: np.ndarray, rng: Generator) -> np.ndarray:
    chance = expit(0.6 + 0.7 * X.a)
    sizes = np.exp(0.25 * _shared(cluster, rng) + 0.6 * rng.normal(size=len(X)) - (0.25**2 + 0.6**2) / 2)
    return (rng.random(len(X)) < chance) * mean / chance * sizes


def _site(X: pd.DataFrame) -> pd.Series:
    return X.site.map({"city": 0.3, "town": 0.0, "coast": -0.2, "hills": 0.1})


LAWS = {
    "confounded": Law(
        lambda X: np.tanh(1.5 * X.a) + 0.4 * X.b**2 + 0.3 * X.a * X.c + X.treated * (0.3 + 0.15 * X.b),
        _random_slope,
        "confounded",
    ),
    "weak effect, t noise": Law(
        lambda X: np.abs(X.a) + 0.5 * X.b + _site(X) + 0.15 * X.treated, _heavy, "by cluster", idle_columns=6
    ),
    "counts": Law(
        lambda X: np.exp(0.8 + 0.4 * np.sin(X.a) - 0.2 * X.b + _site(X) + 0.15 * X.treated),
        _counts,
        "confounded",
    ),
    "yes or no": Law(
        lambda X: ndtr(-0.4 + 0.5 * X.a - 0.2 * X.c**2 + _site(X) + 0.3 * X.treated), _yes_or_no, "by cluster"
    ),
    "spending with zeros": Law(
        lambda X: expit(0.6 + 0.7 * X.a) * np.exp(4 + 0.3 * X.b + 0.3 * np.cos(X.c) + 0.2 * X.treated),
        _spending,
        "at random",
    ),
}


def features(law: Law, cluster: np.ndarray, rng: Generator) -> pd.DataFrame:
    names = ["a", "b", "c", *(f"idle {number}" for number in range(law.idle_columns))]
    X = pd.DataFrame(rng.normal(size=(len(cluster), len(names))), columns=names)
    chance = expit(0.7 * X.a + 0.5 * X.b) if law.treated == "confounded" else 0.5
    treated = cluster % 2 if law.treated == "by cluster" else 1 * (rng.random(len(X)) < chance)
    return X.assign(treated=treated, site=rng.choice(["city", "town", "coast", "hills"], len(X)))


def measure(name: str, clustered: bool, seed: int, replicates: int, threads: int | None) -> Record:
    law, rows = LAWS[name], SIZES[(seed + list(LAWS).index(name)) % len(SIZES)]
    rng = np.random.default_rng([seed, clustered, list(LAWS).index(name)])
    cluster = rng.choice(CLUSTERS, rows, p=rng.dirichlet([6] * CLUSTERS)) if clustered else np.arange(rows)
    X, query = features(law, cluster, rng), features(law, np.arange(QUERY_ROWS), rng)
    y = law.draw(X, law.mean(X).to_numpy(), cluster, rng)
    start = time.process_time()
    boot = DeepBootstrap(FollmerRegressor(threads=threads), replicates, random_state=seed)
    boot.fit(X, y, groups=cluster if clustered else None)

    thirds = [query, *(part for _, part in query.groupby(pd.qcut(query.a, 3), observed=True))]
    arms = [
        (part.assign(treated=1), part.assign(treated=0))
        for part in (query, query[query.b < 0], query[query.b >= 0])
    ]
    curve = [law.mean(query.assign(a=value)).mean() for value in VALUES]
    answers = {
        "means": [(boot.confidence(query), law.mean(query))],
        "band": [(boot.confidence(query, method="band"), law.mean(query))],
        "averages": [(boot.average(part), law.mean(part).mean()) for part in thirds],
        "effects": [
            (boot.effect(one, other), (law.mean(one) - law.mean(other)).mean()) for one, other in arms
        ],
        "curves": [(boot.partial_dependence(query, "a", VALUES), np.array(curve))],
    }
    record: Record = {
        "law": name,
        "clusters": clustered,
        "seed": seed,
        "rows": rows,
        "replicates": replicates,
    }
    for question, own in answers.items():
        inside = np.hstack([(found.lower <= truth) & (truth <= found.upper) for found, truth in own])
        scores = np.hstack([(found.estimate - truth) / found.standard_error for found, truth in own])
        record[question] = float(inside.all() if question == "band" else inside.mean())
        record[f"{question}: mean squared score"] = np.mean(scores**2)
        record[f"{question}: length"] = np.mean([found.upper - found.lower for found, _ in own])
    found, truth = answers["effects"][0]
    plain = (boot.predict(arms[0][0]) - boot.predict(arms[0][1])).mean()
    return record | {
        "effect": found.estimate / truth,
        "plain effect": plain / truth,
        "cpu_seconds": time.process_time() - start,
    }


def table_row(label: str, records: list[Record]) -> Record:
    def coverage(question: str) -> str:
        shares = [record[question] for record in records]
        error = np.std(shares) / max(len(shares) - 1, 1) ** 0.5
        return f"{judged(float(np.mean(shares)), '{:.1%}', 0.92, 0.98)} ± {error:.1%}"

    ratios = (np.mean([record[key] for record in records]) for key in ("effect", "plain effect"))
    return (
        {"runs of": label}
        | {question: coverage(question) for question in QUESTIONS}
        | {"band holds": f"{sum(record['band'] for record in records):.0f} of {len(records)}"}
        | {"effect over the truth, and without debiasing": "{:.2f}, {:.2f}".format(*ratios)}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=99)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cache", type=Path, help="a folder for finished runs")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    runs = [
        (name, clustered, seed, given.replicates)
        for seed in range(given.seeds)
        for name in LAWS
        for clustered in (False, True)
    ]
    records = cached_runs(partial(measure, threads=given.threads), runs, given.cache)
    parts = {
        "independent rows": [record for record in records if not record["clusters"]],
        "clustered rows": [record for record in records if record["clusters"]],
    } | {name: [record for record in records if record["law"] == name] for name in LAWS}
    title = f"Coverage of 95% intervals. Replicates: {given.replicates}. Seeds: {given.seeds}."
    publish("accuracy-effects", records, markdown(title, (table_row(*part) for part in parts.items())))


if __name__ == "__main__":
    main()
