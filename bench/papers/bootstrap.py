"""Coverage of the bootstrap's confidence intervals.

    python -m bench papers bootstrap tables      # the paper's Tables 2 and 3, with the defaults
    python -m bench papers bootstrap paper       # its own procedure, on 5-D (I)
    python -m bench papers bootstrap coverage    # smaller tables, with uneven, skewed and discrete noise

Each run is kept in --cache as it ends, so a command can be stopped and run again, or shared by processes.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.common.problems import BOOTSTRAP_PROBLEMS, COVERAGE_PROBLEMS
from bench.common.report import Record, judged, markdown, publish
from follmer import DeepBootstrap, FollmerRegressor
from follmer.statistics.confidence import band_peaks, margins, statistic
from follmer.statistics.intervals import order_statistic

LEVEL, TEST_ROWS, SEEDS = 0.95, 2500, 3
METHODS = ("bias-aware", "symmetric", "percentile", "reflected")
SIZES, SMALL_SEEDS, SMALL_REPLICATES = (500, 2000, 10_000), 20, 39
# Training rows, then the paper's coverage, MSE of the estimate, MSE of the replicates and length.
PRINTED = {
    "5-D (I)": (122_500, 0.9480, 0.0007, 0.0011, 0.1166),
    "5-D (II)": (122_500, 0.9452, 0.0137, 0.0542, 0.2895),
    "10-D (I)": (97_500, 0.9464, 0.0006, 0.0011, 0.1185),
    "10-D (II)": (197_500, 0.9380, 0.0015, 0.0019, 0.1581),
    "10-D (III)": (197_500, 0.9424, 0.0054, 0.0092, 0.2777),
}


def measure(name: str, rows: int, seed: int, replicates: int, procedure: str, threads: int | None) -> Record:
    problem, rng = (BOOTSTRAP_PROBLEMS | COVERAGE_PROBLEMS)[name], np.random.default_rng([seed, rows])
    paper = procedure == "paper"
    (X, y, _), (query, _, truth) = (
        problem.draw(rows, rng),
        problem.draw(TEST_ROWS // (10 if paper else 1), rng),
    )
    start = time.process_time()
    estimator = FollmerRegressor(hidden=(48, 48) if paper else (64, 64), threads=threads)
    boot = DeepBootstrap(estimator, replicates, procedure=procedure, random_state=seed).fit(X, y)
    options = boot._default_options()
    values = statistic(boot.model_, boot.model_.encoder.encode(query), options=options, draws=4000)[0][..., 0]
    return {
        "problem": name,
        "rows": rows,
        "seed": seed,
        "replicates": replicates,
        "cpu_seconds": time.process_time() - start,
        "recipes": list(boot.model_.record["recipes"].values()),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "error": (truth - values[0]).tolist(),
        "departures": (values[1:] - values[0]).tolist(),
    }


def scored(run: Record) -> Record:
    error, departures = np.array(run.pop("error")), np.array(run.pop("departures"))
    run |= {"mse": (error**2).mean(), "replicate_mse": (departures**2).mean()}
    for method in (*METHODS, "band"):
        below, above = margins(departures, LEVEL, method)
        factor = order_statistic(band_peaks(departures), LEVEL) if method == "band" else 1
        inside = (-factor * below <= error) & (error <= factor * above)
        run[method] = float(inside.all()) if method == "band" else inside.mean()
        run[f"{method} length"] = factor * (below + above).mean()
    return run


def _mean(records: list[Record], key: str) -> float:
    return float(np.mean([record[key] for record in records]))


def paper_tables(records: list[Record], method: str) -> str:
    def row(name: str) -> Record:
        own, (_, *printed) = [record for record in records if record["problem"] == name], PRINTED[name]
        spread = np.std([record[method] for record in own], ddof=1) / len(own) ** 0.5 if len(own) > 1 else 0
        room = max(0.02, 2 * spread)
        cells = [
            judged(_mean(own, method), "{:.1%}", LEVEL - room, LEVEL + room)
            + f" ± {spread:.1%}" * (len(own) > 1),
            judged(_mean(own, "mse"), "{:.5f}", most=printed[1]),
            f"{_mean(own, 'replicate_mse'):.5f}",
            judged(_mean(own, f"{method} length"), "{:.4f}", most=printed[3]),
        ]
        shown = [f"{printed[0]:.1%}", *(f"{value:.4f}" for value in printed[1:])]
        headings = ("coverage", "MSE", "MSE of replicates", "length")
        return (
            {"problem": name}
            | {
                heading: f"{cell} / {paper}"
                for heading, cell, paper in zip(headings, cells, shown, strict=True)
            }
            | {"CPU seconds": f"{_mean(own, 'cpu_seconds'):.0f}"}
        )

    peak = max(record["peak_megabytes"] for record in records)
    title = f"The {method} interval, then the paper's printed figure. Memory peaked at {peak:,.0f} MB."
    return markdown(title, map(row, dict.fromkeys(record["problem"] for record in records)))


def by_method(records: list[Record], key: str, methods: tuple[str, ...] = METHODS) -> str:
    def row(value: object) -> Record:
        own = [record for record in records if record[key] == value]
        cells = {method: f"{_mean(own, method):.1%}" for method in methods}
        return (
            {key: value}
            | cells
            | {"band, all rows at once": f"{sum(r['band'] for r in own):.0f} of {len(own)}"}
        )

    return markdown(
        f"Coverage by {key} and method:", map(row, dict.fromkeys(record[key] for record in records))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("tables", "paper", "coverage"))
    parser.add_argument("--cache", type=Path, default=Path(tempfile.mkdtemp()))
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    laws = list(COVERAGE_PROBLEMS)
    runs = {
        "tables": [
            (name, PRINTED[name][0], seed, 200, "default") for seed in range(SEEDS) for name in PRINTED
        ],
        "paper": [("5-D (I)", PRINTED["5-D (I)"][0], 0, 200, "paper")],
        "coverage": [
            (laws[seed % len(laws)], rows, seed, SMALL_REPLICATES, "default")
            for rows in SIZES
            for seed in range(SMALL_SEEDS)
        ],
    }[given.study]
    files = [given.cache / f"{' '.join(map(str, run))}.json" for run in runs]
    for run, file in zip(runs, files, strict=True):
        if not file.exists():
            file.touch()  # claims the run; an empty file left by a stopped command must be deleted
            file.write_text(json.dumps(measure(*run, given.threads)))
            print(scored(json.loads(file.read_text())), flush=True)
    if all(file.stat().st_size for file in files):
        records = [scored(json.loads(file.read_text())) for file in files]
        if given.study == "coverage":
            text = by_method(records, "rows") + by_method(records, "problem")
        elif given.study == "tables":
            text = paper_tables(records, METHODS[0]) + by_method(records, "problem", METHODS[:2])
        else:
            text = paper_tables(records, "reflected")
        publish(f"papers-bootstrap-{given.study}", records, text)


if __name__ == "__main__":
    main()
