"""Every feature through every interface.

    python -m bench speed matrix [--cache FOLDER] [--again PATTERN]

Models, tables and finished cells are kept in --cache. --again measures the cells whose names match once more.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.common.report import Record, publish
from bench.speed.matrix.cells import SHAPES, TRAINING_ROWS, Cell, cells, stored, table
from bench.speed.matrix.tables import matrix_tables
from follmer import FollmerRegressor, load


def prepare(cell: Cell, folder: Path) -> None:
    shape, model = SHAPES[cell.model], folder / f"{cell.model}.follmer"
    if not (file := stored(folder, cell.model, cell.rows, ".parquet")).exists():
        X, y = table(shape, cell.rows)
        np.save(stored(folder, cell.model, cell.rows, ".X.npy"), X)
        np.save(stored(folder, cell.model, cell.rows, ".y.npy"), y)
        columns = {
            f"{stem}{at}": column for stem, part in (("x", X), ("y", y)) for at, column in enumerate(part.T)
        }
        pq.write_table(pa.table(columns), file, row_group_size=65_536, use_dictionary=False, compression=None)
    if not model.exists():
        fresh = FollmerRegressor(hidden=(shape.width,) * 2, random_state=0, threads=1)
        fresh.fit(*table(shape, TRAINING_ROWS)).save(model)
    load(model).sample(table(shape, 1)[0], 1000)  # compiles any kernel that a fit does not use
    if cell.interface == "ONNX" and not model.with_suffix(".onnx").exists():
        subprocess.run(
            [sys.executable, "-m", "follmer", "export", model, "-qo", model.with_suffix(".onnx")], check=True
        )


def measured(cell: Cell, folder: Path, again: str | None) -> Record:
    file = folder / f"{cell.name}.json"
    if not file.exists() or (again and re.search(again, cell.name)):
        prepare(cell, folder)
        command = [
            sys.executable,
            "-m",
            "bench.speed.matrix.cell",
            json.dumps(vars(cell)),
            folder,
            str(time.time()),
        ]
        done = subprocess.run(
            command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True
        )
        file.write_bytes(done.stdout.splitlines()[-1])
        print(cell.name, file.read_text(), flush=True)
    return vars(cell) | json.loads(file.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--again")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.cache or Path(scratch)
        folder.mkdir(exist_ok=True)
        records = [measured(cell, folder, given.again) for cell in cells()]
    publish("speed-matrix", records, matrix_tables(records))


if __name__ == "__main__":
    main()
