"""Speed and memory of reading, encoding and writing tables.

python bench/tables.py speed [ROWS]     CSV → encode → Parquet beside DuckDB's own copy; arrays
python bench/tables.py memory [ROWS]    peak memory of streaming a CSV in and 100 draws a row out
"""

import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np

from follmer.tables.encoder import Encoder, Notices
from follmer.tables.reader import open_table
from follmer.tables.training import prepare
from follmer.tables.writer import open_output

BATCH_ROWS = 32_768


def write_conditions(path: Path, rows: int) -> None:
    """An id, 17 numbers, a number with gaps, a category and a date."""
    numbers = ", ".join(f"round(100 * random(), 4) AS x{at}" for at in range(17))
    duckdb.sql(
        f"SELECT range AS id, {numbers}, if(random() < 0.1, NULL, round(random(), 4)) AS gappy, "
        "'region ' || range % 7 AS region, DATE '2020-01-01' + (range % 900)::INT AS day "
        f"FROM range({rows})"
    ).write_csv(str(path))


def fitted_encoder(path: Path) -> Encoder:
    with open_table(path) as table:
        first = next(table.batches(2_000))
    return prepare(first, np.arange(len(first)) % 5).encoder


def best_seconds(job: Callable[[], object], number: int = 1) -> float:
    return min(timeit.repeat(job, number=number, repeat=3)) / number


def speed(folder: Path, rows: int) -> None:
    source, ours, theirs = folder / "in.csv", folder / "ours.parquet", folder / "theirs.parquet"
    write_conditions(source, rows)
    encoder = fitted_encoder(source)

    def through_follmer() -> None:
        with open_table(source) as table, open_output(ours) as output:
            for batch in table.batches(BATCH_ROWS):
                features = encoder.encode(batch, Notices())
                output.write({f"f{at}": features[:, at].astype(float) for at in range(20)}, batch.select([0]))

    through_follmer()
    ids = duckdb.read_parquet(str(ours)).select("id::BIGINT AS id").fetchnumpy()["id"]
    assert np.array_equal(ids, np.arange(rows))
    follmer = best_seconds(through_follmer)
    library = best_seconds(lambda: duckdb.read_csv(str(source)).write_parquet(str(theirs)))
    print(f"CSV → encode → Parquet {follmer:.2f} s, DuckDB's copy {library:.2f} s: {follmer / library:.2f}×")

    X = np.random.default_rng(0).normal(size=(rows, 20))
    encoder = prepare(X, X[:, 0]).encoder
    print(f"prepare, 20 columns {best_seconds(lambda: prepare(X, X[:, 0])):.2f} s")
    print(f"encode, all rows {best_seconds(lambda: encoder.encode(X)):.3f} s")
    print(f"one numpy pass over them {best_seconds(lambda: X - 1):.3f} s")
    print(f"encode, one row {1e6 * best_seconds(lambda: encoder.encode(X[:1]), 2_000):.0f} µs")


def memory(folder: Path, rows: int) -> None:
    write_conditions(folder / "in.csv", rows)
    subprocess.run([sys.executable, __file__, "stream", folder], check=True)


def stream(folder: Path) -> None:
    encoder = fitted_encoder(folder / "in.csv")
    draws = np.random.default_rng(0).normal(size=(BATCH_ROWS, 100, 1))
    with open_table(folder / "in.csv") as table, open_output(folder / "draws.parquet") as output:
        for batch in table.batches(BATCH_ROWS):
            encoder.encode(batch)
            output.write_draws(draws[: len(batch)], ["y"], batch.select([0]))
    # Not getrusage, whose peak includes the parent's at the fork.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"peak memory {int(peak) / 1024:.0f} MiB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["stream"]:
        stream(Path(sys.argv[2]))
    elif sys.argv[1:2] in (["speed"], ["memory"]):
        with tempfile.TemporaryDirectory() as scratch:
            job = speed if sys.argv[1] == "speed" else memory
            job(Path(scratch), int(float(sys.argv[2])) if sys.argv[2:] else 1_000_000)
    else:
        sys.exit(__doc__)
