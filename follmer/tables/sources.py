"""What the readers of each format share."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

BATCH_CELLS = 2_000_000

# A format's names, row count, batches of columns and metadata.
Source = tuple[list[str], int | None, Callable[[int], Iterator[list[pa.Array]]], dict[bytes, bytes]]


def duckdb_batches(method: str, path: str, size: int, **options: Any) -> Iterator[list[pa.Array]]:
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "enable_external_file_cache": False,
        "temp_directory": "",
        "threads": min(4, os.cpu_count() or 1),  # each holds buffers of its own
    }
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            # A path is a pattern to DuckDB, and folders called key=value would become columns.
            relation = getattr(connection, method)(glob.escape(path), hive_partitioning=False, **options)
            stream = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
            for batch in stream(size):
                yield batch.columns
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        raise Refused(str(error)) from None
    except RuntimeError as error:  # how DuckDB passes on Ctrl-C
        raise (KeyboardInterrupt() if "interrupted" in str(error) else error) from None


class Refused(ValueError):
    """DuckDB cannot read the file."""
