"""What the readers of each format share."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import pyarrow as pa

BATCH_CELLS = 2_000_000

# A format's names, row count, batches of columns and metadata.
Source = tuple[list[str], int | None, Callable[[int], Iterator[list[pa.Array]]], dict[bytes, bytes]]
