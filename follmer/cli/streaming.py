"""Conditions in and results out, a piece at a time, so that memory does not grow with the table."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from follmer.cli import terminal
from follmer.cli.reading import warn_of_blank_rows
from follmer.engine.model import Model
from follmer.engine.sampling import rows_per_chunk
from follmer.progress import progress_bar
from follmer.tables.frames import find_columns
from follmer.tables.notices import Notices
from follmer.tables.reader import TableStream, open_table

_BATCH_ROWS = 65_536
_PROBE_BYTES = 1 << 18


@dataclass(frozen=True)
class Piece:
    first_row: int
    features: np.ndarray  # (rows, width)
    kept: pa.Table | None

    def __len__(self) -> int:
        return len(self.features)

    def cut(self, start: int, stop: int) -> "Piece":
        kept = None if self.kept is None else self.kept[start:stop]
        return Piece(self.first_row + start, self.features[start:stop], kept)


@contextmanager
def read_conditions(
    model: Model, path: str, encoding: str, keep: Sequence[str] | None, rows_per_piece: int, bar: bool
) -> Iterator[tuple[Iterator[Piece], Callable[[float], None]]]:
    """The encoded rows, in one piece or more, and a function that moves the bar to a count of rows done.

    What was odd about the rows is told at the end, once.
    """
    notices = Notices()
    with open_table(path, encoding, model.encoder.used) as table, progress_bar(bar) as progress:
        kept = list(dict.fromkeys(find_columns(table.names, keep or ())))
        total = max(table.rows or _estimated_rows(path, table), 1) if bar else 1

        def pieces() -> Generator[Piece, None, None]:
            done = 0
            for batch in table.batches(min(_BATCH_ROWS, rows_per_chunk(model, 1))):
                features = model.encoder.encode(batch, notices, done)
                whole = Piece(done, features, batch.select(kept) if kept else None)
                for start in range(0, max(len(whole), 1), rows_per_piece):
                    yield whole.cut(start, start + rows_per_piece)
                done += len(whole)

        with closing(pieces()) as stream:
            yield stream, lambda rows: progress("rows", min(rows / total, 1.0))
        progress("rows", 1.0)
    warn_of_blank_rows(table)
    for message in notices.messages():
        terminal.warn(message)


def _estimated_rows(path: str, table: TableStream) -> float:
    """For plain text, from the length of the first lines. It only scales a progress bar."""
    if not (os.path.isfile(path) and path.lower().endswith((".csv", ".tsv", ".txt"))):
        return sum(map(len, table.batches(_BATCH_ROWS)))
    with open(path, "rb") as file:
        return file.read(_PROBE_BYTES).count(b"\n") * os.path.getsize(path) / file.tell()


@contextmanager
def writing_behind(output: str) -> Iterator[Callable[..., None]]:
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
