"""Speed and memory of reading, encoding and writing tables.

python -m bench.tables speed [ROWS]     CSV → encode → Parquet beside DuckDB's own copy; arrays
python -m bench.tables memory [ROWS]    peak memory of streaming a CSV in and 100 draws a row out
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np

from bench.machine import save_result
from bench.timing import best_seconds
from follmer.tables.encoder import Encoder
from follmer.tables.notices import Notices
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


def speed(folder: Path, rows: int) -> dict[str, float]:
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
    X = np.random.default_rng(0).normal(size=(rows, 20))
    array_encoder = prepare(X, X[:, 0]).encoder
    return {
        "csv_encode_parquet_s": best_seconds(through_follmer),
        "duckdb_copy_s": best_seconds(lambda: duckdb.read_csv(str(source)).write_parquet(str(theirs))),
        "array_prepare_s": best_seconds(lambda: prepare(X, X[:, 0])),
        "array_encode_s": best_seconds(lambda: array_encoder.encode(X)),
        "array_numpy_pass_s": best_seconds(lambda: X - 1),
        "array_encode_one_row_s": best_seconds(lambda: array_encoder.encode(X[:1]), number=2_000),
    }


def memory(folder: Path, rows: int) -> dict[str, float]:
    write_conditions(folder / "in.csv", rows)
    return {
        "peak_mib": float(subprocess.check_output([sys.executable, "-m", "bench.tables", "stream", folder]))
    }


def stream(folder: Path) -> None:
    encoder = fitted_encoder(folder / "in.csv")
    draws = np.random.default_rng(0).normal(size=(BATCH_ROWS, 100, 1))
    with open_table(folder / "in.csv") as table, open_output(folder / "draws.parquet") as output:
        for batch in table.batches(BATCH_ROWS):
            encoder.encode(batch)
            output.write_draws(draws[: len(batch)], ["y"], batch.select([0]))
    # Not getrusage, whose peak includes the parent's at the fork.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(int(peak) // 1024)


if __name__ == "__main__":
    if sys.argv[1:2] == ["stream"]:
        stream(Path(sys.argv[2]))
    elif sys.argv[1:2] in (["speed"], ["memory"]):
        with tempfile.TemporaryDirectory() as scratch:
            job = speed if sys.argv[1] == "speed" else memory
            rows = int(float(sys.argv[2])) if sys.argv[2:] else 1_000_000
            figures = job(Path(scratch), rows)
        print(figures, save_result(f"tables_{sys.argv[1]}_{rows}", figures))
    else:
        sys.exit(__doc__)
