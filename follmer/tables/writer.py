"""Results to Parquet, CSV, TSV or .npy, batch by batch. The file takes its name only once it is whole."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from follmer.atomic import atomic_write
from follmer.errors import FollmerError
from follmer.tables.arrow import from_numpy, whole
from follmer.tables.limits import MAX_OUTPUT_COLUMNS
from follmer.tables.sinks import PIECE_CELLS, delimited_sink, named_columns, npy_sink, parquet_sink

SUFFIXES = (".parquet", ".csv", ".tsv", ".npy")

PathLike = str | os.PathLike[str]


def check_output_path(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of `inputs` under any name."""
    if os.fspath(path) == "-":
        return
    folder = Path(path).parent
    if not folder.is_dir():
        raise FollmerError(f"Cannot write {path}: there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise FollmerError(f"Cannot write {path}: the folder {folder} is read-only.")
    if os.path.exists(Path(path)) and not os.path.isfile(path):
        raise FollmerError(f"Cannot write {path}: it is a folder or a device, not a file.")
    for source in inputs:
        # A file inside a Parquet data set is a part of it.
        same = os.path.isdir(source) and Path(path).resolve().is_relative_to(Path(source).resolve())
        with suppress(OSError):
            same |= os.path.samestat(os.stat(path), os.stat(0 if os.fspath(source) == "-" else source))
        if same:
            raise FollmerError(
                f"The output {path} is also an input, and would be overwritten. Choose another."
            )


def check_table_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """As `check_output_path`, and refuse a name that gives no table format."""
    if os.fspath(path) != "-" and Path(path).suffix.lower() not in SUFFIXES:
        raise FollmerError(f"Cannot tell the format of {path}. End its name with {', '.join(SUFFIXES)}.")
    check_output_path(path, inputs)


@contextmanager
def open_output(path: PathLike, first_row: int = 0) -> Iterator[Output]:
    """The format follows the suffix. "-" is CSV on standard output. The long form counts from `first_row`."""
    if os.fspath(path) == "-":
        sys.stdout.flush()
        with delimited_sink(sys.stdout.buffer, ",") as append:
            yield Output(append, False, first_row)
        return
    check_table_output(path)
    suffix = Path(path).suffix.lower()
    with atomic_write(path) as file:
        if suffix == ".npy":
            sink = npy_sink(file)
        elif suffix == ".parquet":
            sink = parquet_sink(file)
        else:
            sink = delimited_sink(file, "\t" if suffix == ".tsv" else ",")
        with sink as append:
            yield Output(append, suffix == ".npy", first_row)


class Output:
    """Takes consecutive batches of rows. The caller may reuse its arrays once a call returns."""

    def __init__(self, append: Callable[[Any], None], bare_array: bool, first_row: int) -> None:
        self._append, self.bare_array, self._rows = append, bare_array, first_row

    def write(self, columns: Mapping[str, np.ndarray], kept: pa.Table | None = None) -> None:
        """The kept columns, then `columns`, each (rows,). A .npy file is (rows, columns)."""
        if self.bare_array:
            self._write_array(np.column_stack(list(columns.values())), kept)
        else:
            results = [(name, from_numpy(np.array(values))) for name, values in columns.items()]
            self._write_table(named_columns(kept) + results)

    def write_draws(
        self, draws: np.ndarray, target_names: Sequence[str], kept: pa.Table | None = None, long: bool = False
    ) -> None:
        """(rows, draws, targets) as one row for each input row, or with `long` one for each draw."""
        rows, count, targets = draws.shape
        if self.bare_array and long:
            raise FollmerError("A .npy file has no long form. Leave out --long, or write Parquet or CSV.")
        if self.bare_array:
            self._write_array(draws[:, :, 0] if targets == 1 else draws, kept)
        elif long:
            self._write_long(draws, target_names, kept)
        elif (width := count * targets + len(named_columns(kept))) > MAX_OUTPUT_COLUMNS:
            raise FollmerError(
                f"The table would have {width:,} columns, and the limit is {MAX_OUTPUT_COLUMNS:,}. "
                "Use --long for one row a draw, or write a .npy file."
            )
        else:
            columns = np.empty((targets, count, rows), draws.dtype)
            for start in range(0, rows, 256):  # transposing in strips stays in cache
                columns[:, :, start : start + 256] = draws[start : start + 256].T
            names = [f"{name}_{draw}" for name in target_names for draw in range(count)]
            results = map(from_numpy, columns.reshape(len(names), rows))
            self._write_table(named_columns(kept) + list(zip(names, results, strict=True)))
        self._rows += rows

    def write_part(
        self, part: np.ndarray, first: int, count: int, target_names: Sequence[str], kept: pa.Table | None
    ) -> None:
        """(draws, targets) from draw `first` on, of a row whose `count` draws are too many to hold.

        A table gets the long form. A .npy file takes its shape from an earlier `write_draws`, of no rows.
        """
        if self.bare_array:
            self._write_array(part, kept)
        else:
            self._write_long(part[None], target_names, kept, first)
        self._rows += first + len(part) == count

    def _write_long(
        self, draws: np.ndarray, target_names: Sequence[str], kept: pa.Table | None, first_draw: int = 0
    ) -> None:
        rows, count, targets = draws.shape
        flat = draws.reshape(rows * count, targets)
        step = PIECE_CELLS // (targets + 3)
        carried = [(name, whole(column)) for name, column in named_columns(kept)]
        for start in range(0, max(len(flat), 1), step):
            piece = flat[start : start + step]
            row, draw = np.divmod(np.arange(start, start + len(piece)), count)
            self._write_table(
                [("row", from_numpy(self._rows + row))]
                + [(name, column.take(from_numpy(row))) for name, column in carried]
                + [("draw", from_numpy(first_draw + draw))]
                + [(name, from_numpy(piece[:, at].copy())) for at, name in enumerate(target_names)]
            )

    def _write_array(self, array: np.ndarray, kept: pa.Table | None) -> None:
        if named_columns(kept):
            raise FollmerError(
                "A .npy file cannot hold kept columns. Leave out --keep, or write Parquet or CSV."
            )
        self._append(array)

    def _write_table(self, columns: list[tuple[str, Any]]) -> None:
        names = [name for name, _ in columns]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise FollmerError(
                f"The output would have two columns called {name!r}. Rename or do not keep it."
            )
        self._append(pa.Table.from_arrays([column for _, column in columns], names))
