"""A Parquet data set: one file, or a folder of them that is read as one table, whole or in parts."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from follmer.errors import FollmerError
from follmer.tables.arrow import from_strings

# It stands in an output folder until the last part does. It is not Parquet, so other readers fail on it too.
UNFINISHED = "UNFINISHED"
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Part:
    """Some consecutive rows of one file."""

    file: Path
    rows: range  # in the file
    first_row: int  # in the data set
    keys: dict[str, str]  # columns that are spelt in its folders' names, as key=value


@dataclass(frozen=True)
class Dataset:
    root: Path
    files: dict[Path, int]  # each one's rows, in order
    schema: pa.Schema

    def parts(self, most_rows: int) -> Iterator[Part]:
        """A data set of no rows has one empty part."""
        for (file, rows), first in zip(
            self.files.items(), accumulate(self.files.values(), initial=0), strict=False
        ):
            keys = _keys(self.root, file)
            for start in range(0, rows, most_rows):
                yield Part(file, range(start, min(start + most_rows, rows)), first + start, keys)
        if not any(self.files.values()):
            yield Part(file, range(0), 0, keys)


def open_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Only the files' footers are read. Their columns are matched by name."""
    root = Path(path).absolute()
    files: dict[Path, int] = {}
    schemas: list[pa.Schema] = []
    for file in _files(root) if root.is_dir() else [root]:
        try:
            with open_file(file) as stored:
                files[file], schema = stored.metadata.num_rows, stored.schema_arrow
        except pa.ArrowException:
            raise FollmerError(
                f"{file.name} is not Parquet, which a folder or a cluster's input must be."
            ) from None
        fields = [field for field in schema if not is_index(field.name)]
        own = pa.schema(
            fields + [(key, pa.large_string()) for key in _keys(root, file) if key not in schema.names]
        )
        if schemas and sorted(own.names) != sorted(schemas[0].names):
            raise FollmerError(f"{file.name} has other columns than {next(iter(files)).name}.")
        if own not in schemas:
            schemas.append(own)
    if len(schemas) > 1:  # a column may be categorical in only some files
        schemas = [pa.schema(map(_decoded, schema)) for schema in schemas]
    return Dataset(root, files, pa.unify_schemas(schemas, promote_options="permissive"))


def _decoded(field: pa.Field) -> pa.Field:
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def open_file(path: str | Path) -> pq.ParquetFile:
    """It reads a little of each column at a time, so memory does not follow the size of a row group."""
    return pq.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False)


def is_index(name: str) -> bool:
    """Whether a column is only the row labels that pandas saved."""
    return name.startswith("__index_level_")


def read_part(part: Part, schema: pa.Schema, size: int) -> Iterator[pa.Table]:
    """At most `size` rows at a time."""
    if not part.rows:
        yield pa.Table.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)
        return
    with open_file(part.file) as stored:
        lengths = [stored.metadata.row_group(at).num_rows for at in range(stored.num_row_groups)]
        starts = list(accumulate(lengths, initial=0))
        groups = [
            at
            for at in range(len(lengths))
            if starts[at] < part.rows.stop and starts[at + 1] > part.rows.start
        ]
        done = starts[groups[0]]
        for batch in stored.iter_batches(size, groups, use_threads=False):
            wanted = batch[max(part.rows.start - done, 0) : part.rows.stop - done]
            if len(wanted):
                yield pa.Table.from_arrays([_column(wanted, part, field) for field in schema], schema=schema)
            if (done := done + len(batch)) >= part.rows.stop:
                return


def _column(batch: pa.RecordBatch, part: Part, field: pa.Field) -> pa.Array:
    if field.name in batch.schema.names:
        return batch.column(field.name).cast(field.type)
    if part.keys[field.name] == _NO_VALUE:
        return pa.nulls(len(batch), field.type)
    return pa.repeat(from_strings([part.keys[field.name]])[0], len(batch)).cast(field.type)


def _files(root: Path) -> list[Path]:
    """By name, with numbers in numeric order. Names that start with . or _ hold no data, by convention."""

    def order(file: Path) -> list[int | str]:
        pieces = re.split("([0-9]+)", file.relative_to(root).as_posix())
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]

    if any(root.glob(f"{UNFINISHED}.*")):
        raise FollmerError("it is the output of a job that has not finished. Run that job again.")
    found = [
        Path(folder, name)
        for folder, _, names in os.walk(root, followlinks=True)
        for name in names
        if not any(step.startswith((".", "_")) for step in Path(folder, name).relative_to(root).parts)
    ]
    if not found:
        raise FollmerError("it is a folder with no Parquet files.")
    return sorted(sorted(found), key=order)


def _keys(root: Path, file: Path) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in file.relative_to(root).parts[:-1])
    return {unquote(key): unquote(value) for key, equals, value in pairs if equals}
