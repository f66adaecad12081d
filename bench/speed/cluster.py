"""Sharded sampling on one machine: one worker, two, and a local run."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.common.problems import simulate
from bench.common.report import Record, judged, markdown, publish
from bench.speed.commands import FOLLMER, WEIGH, run
from follmer import FollmerRegressor
from tests.local_cluster import local_cluster

# Many steps make the job long without filling a disk.
ROWS, DRAWS, STEPS, PART_ROWS = 1_000_000, 40, 100, 10_000


def main() -> None:
    rng, records = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as scratch, local_cluster(folder := Path(scratch)) as cluster:
        train, out = simulate("M1", 5000, rng), folder / "out.parquet"
        FollmerRegressor(random_state=0).fit(train.X, train.y).save(folder / "model")
        for rows in (ROWS, 10 * ROWS):
            columns = {f"x{at}": column for at, column in enumerate(simulate("M1", rows, rng).X.T)}
            pq.write_table(pa.table(columns), folder / f"{rows}.parquet", row_group_size=100_000)

        def measure(name: str, workers: int, rows: int, *options: object) -> np.ndarray:
            """Returns the last draw of every row."""
            cluster.resize(workers)
            where = ["--scheduler", cluster.address] if workers else ["--threads", 2]
            line = ["sample", folder / "model", folder / f"{rows}.parquet", "-o", out, "--seed", 0, "-q"]
            start = time.perf_counter()
            peak = int(run(sys.executable, "-c", WEIGH, *FOLLMER, *line, *where, *options))
            records.append(
                {"run": name, "rows": rows, "seconds": time.perf_counter() - start, "mb": peak / 1e6}
            )
            last = pq.read_table(out, columns=pq.ParquetDataset(out).schema.names[-1:])[0].to_numpy()
            shutil.rmtree(out) if workers else out.unlink()
            return last

        long, parts = ("-n", DRAWS, "--steps", STEPS), ("--part-rows", PART_ROWS)
        local = measure("local, two threads", 0, ROWS, *long)
        for workers, name in ((1, "one worker"), (2, "two workers")):
            np.testing.assert_array_equal(measure(name, workers, ROWS, *long, *parts), local)
        for rows in (ROWS, 10 * ROWS):
            measure("one draw a row", 2, rows, "-n", 1, *parts)
        measure("the default solver, 1,000 draws a row", 2, ROWS, "-n", 1000)
    publish("speed-cluster", records, tables(records))


def tables(records: list[Record]) -> str:
    local, one, two, few, many, usual = records
    ratios = {
        "two workers' speed over one's": judged(one["seconds"] / two["seconds"], "{:.2f}×", least=1.8),
        "two workers' time over the local run's": judged(
            two["seconds"] / local["seconds"], "{:.2f}×", most=1.15
        ),
        "the client's memory at ten times the rows": judged(many["mb"] / few["mb"], "{:.2f}×", most=1.1),
        "draws a second a worker, in the last run": f"{usual['rows'] * 1000 / usual['seconds'] / 2:.2e}",
    }
    runs = (
        {
            "run": r["run"],
            "rows": f"{r['rows']:,}",
            "seconds": f"{r['seconds']:.1f}",
            "client's peak MB": f"{r['mb']:.0f}",
        }
        for r in records
    )
    return markdown("Whole commands:", runs) + markdown(
        "From those:", ({"figure": name, "value": value} for name, value in ratios.items())
    )


if __name__ == "__main__":
    main()
