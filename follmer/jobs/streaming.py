"""Conditions in and results out, a piece at a time, so that memory does not grow with the table."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from follmer.engine.laws import rows_per_chunk
from follmer.engine.model import Model
from follmer.engine.shocks import Grouping
from follmer.tables.frames import find_columns
from follmer.tables.notices import Notices
from follmer.tables.reader import TableStream

Behind = Callable[..., None]  # calls its first argument on the others, perhaps later

_BATCH_ROWS = 65_536
_PROBE_BYTES = 1 << 18


@dataclass(frozen=True)
class Piece:
    first_row: int
    features: np.ndarray  # (rows, width)
    kept: pa.Table | None
    grouping: Grouping | None = None

    def __len__(self) -> int:
        return len(self.features)

    def cut(self, start: int, stop: int) -> "Piece":
        kept = None if self.kept is None else self.kept[start:stop]
        related = self.grouping and self.grouping[start:stop]
        return Piece(self.first_row + start, self.features[start:stop], kept, related)


def batch_rows(model: Model) -> int:
    return min(_BATCH_ROWS, rows_per_chunk(model, 1))


def encoded_pieces(
    model: Model,
    batches: Iterable[pa.Table],
    keep: Sequence[str],
    size: int,
    notices: Notices,
    first_row: int,
    grouped: Callable[[pa.Table], Grouping | None],
) -> Generator[Piece, None, None]:
    """One piece or more, of at most `size` rows."""
    for batch in batches:
        kept = list(dict.fromkeys(find_columns(batch.column_names, keep)))
        features = model.encoder.encode(batch, notices, first_row)
        whole = Piece(first_row, features, batch.select(kept) if kept else None, grouped(batch))
        for start in range(0, max(len(whole), 1), size):
            yield whole.cut(start, start + size)
        first_row += len(whole)


def estimated_rows(path: str, table: TableStream) -> float:
    """For plain text, from the length of the first lines."""
    if table.rows is not None:
        return table.rows
    if not (os.path.isfile(path) and path.lower().endswith((".csv", ".tsv", ".txt"))):
        return sum(map(len, table.batches(_BATCH_ROWS)))
    with open(path, "rb") as file:
        return file.read(_PROBE_BYTES).count(b"\n") * os.path.getsize(path) / file.tell()


@contextmanager
def writing_behind(output: str) -> Iterator[Behind]:
    """Run each write on another thread, while the next piece is computed.

    Standard output is written directly: a pipe can block for ever, and only the main thread hears Ctrl-C.
    """
    if output == "-":
        yield lambda write, *arguments: write(*arguments)
        return
    pending: list[Future[Any]] = []

    def submit(write: Callable[..., Any], *arguments: Any) -> None:
        if pending:
            pending.pop().result()
        pending.append(thread.submit(write, *arguments))

    with ThreadPoolExecutor(1) as thread:
        yield submit
        if pending:
            pending.pop().result()
