"""The manual's speed figures, on four real tables. It rewrites docs/figures.md.

Each default model is fitted on at most 10,000 rows. It is then timed through its public methods on a data
frame of those rows, drawn with replacement, so reading and encoding the frame count. Every call has one
thread, and the fastest of several rounds counts. The calls take turns.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from bench.common.figures import write_figures
from bench.common.report import Record, markdown, publish
from bench.common.timing import fastest
from follmer import FollmerRegressor, FollmerWarning
from follmer.export.runtime import OnnxSampler

TABLES = ("california", "ames", "nmes_visits", "motorcycle_claims")
TRAINING_ROWS = 10_000


def measure(file: Path, folder: Path, rounds: int) -> Record:
    """Nanoseconds for a draw, or for a row where a call gives answers."""
    table = pd.read_csv(file, keep_default_na=False, na_values=["", "NA"]).sample(frac=1, random_state=0)
    table = table[:TRAINING_ROWS]
    start = time.perf_counter()
    model = FollmerRegressor(random_state=0, threads=1).fit(table.iloc[:, :-1], table.iloc[:, -1])
    record = {"table": file.name.partition(".")[0], "rows": len(table), "fit": time.perf_counter() - start}
    model.export_onnx(folder / "model.onnx")
    graph = OnnxSampler(folder / "model.onnx", threads=1)
    X = table.iloc[:, :-1].sample(100_000, replace=True, random_state=0).reset_index(drop=True)
    some, few = X[:10_000], X[:1000]
    rng = np.random.default_rng(0)
    calls = {
        "numpy": (1e7, lambda: rng.standard_normal((10_000, 1000))),
        "1,000 draws a row": (1e7, lambda: model.sample(some, 1000, 0)),
        "100 draws a row": (1e7, lambda: model.sample(X, 100, 0)),
        "1 draw a row": (1e5, lambda: model.sample(X, 1, 0)),
        "totals": (1e8, lambda: model.totals(some, 10_000)),
        "ONNX": (1e6, lambda: graph.sample(few, 1000, 0)),
        "mean": (1e5, lambda: model.predict(X)),
        "three quantiles": (1e5, lambda: model.predict_quantiles(X, [0.05, 0.5, 0.95])),
    }
    seconds = fastest({name: call for name, (_, call) in calls.items()}, rounds)
    return record | {name: 1e9 * seconds[name] / count for name, (count, _) in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tables/")
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    warnings.simplefilter("ignore", FollmerWarning)
    FollmerRegressor(max_steps=5).fit(np.eye(50), np.arange(50.0) ** 0.5)  # so that no timed fit compiles
    with tempfile.TemporaryDirectory() as folder:
        files = (given.data / "tables" / f"{name}.csv.gz" for name in given.tables)
        records = [measure(file, Path(folder), given.rounds) for file in files]
    rows = (
        {name: f"{value:,.1f}" if isinstance(value, float) else value for name, value in record.items()}
        for record in records
    )
    title = "Seconds for the fit. Nanoseconds a row for the mean and quantiles, and a draw for the rest:"
    publish("speed-headline", records, markdown(title, rows))
    write_figures()


if __name__ == "__main__":
    main()
