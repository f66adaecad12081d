"""Running a job on a table: here, to one file, or on a cluster, to a folder of parts."""

import os
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from follmer.engine.model import Model
from follmer.engine.options import Options, table_for
from follmer.engine.sampling import resolve_seed
from follmer.errors import FollmerError, FollmerWarning
from follmer.jobs.placement import options_here
from follmer.jobs.streaming import batch_rows, estimated_rows
from follmer.jobs.work import Draws, Job, PredictRequest
from follmer.progress import progress_bar
from follmer.tables.frames import find_columns
from follmer.tables.reader import open_table
from follmer.tables.writer import check_table_output


@dataclass(frozen=True)
class Files:
    conditions: str
    output: str
    keep: Sequence[str] = ()
    encoding: str = "utf-8"
    sheet: str | None = None
    part_rows: int | None = None  # on a cluster


@dataclass(frozen=True)
class Done:
    rows: int
    seed: int
    where: str  # it ran, for the user


def run_job(
    model: Model,
    work: Draws | PredictRequest,
    files: Files,
    options: Options,
    random_state: Any,
    client: Any = None,
    bar: bool = False,
) -> Done:
    """`client` is a Dask client or a scheduler's address. Odd rows are warned of once, at the end."""
    table_for(model, options)
    keep = (files.keep,) if isinstance(files.keep, str) else tuple(files.keep or ())
    job = Job(model, work, resolve_seed(random_state), options, keep, work.values_a_row(model))
    if client is None:
        if files.part_rows is not None:
            raise FollmerError("only a run on a cluster has parts")
        check_table_output(files.output, [files.conditions])
        done, messages = _run_here(job, files, bar)
    else:
        if files.sheet is not None:
            raise FollmerError("a cluster's input is Parquet, which has no sheets")
        from follmer.jobs.sharding import run_sharded

        with progress_bar(bar) as progress:
            rows, seed, where, messages = run_sharded(
                job,
                os.path.abspath(files.conditions),
                files.output,
                files.part_rows,
                random_state is None,
                client,
                lambda share: progress("parts", share),
            )
        done = Done(rows, seed, where)
    for message in messages:
        warnings.warn(message, FollmerWarning, stacklevel=3)
    return done


def _run_here(job: Job, files: Files, bar: bool) -> tuple[Done, list[str]]:
    reached = 0.0
    with (
        open_table(files.conditions, files.encoding, job.model.encoder.used, files.sheet) as table,
        progress_bar(bar) as progress,
    ):
        find_columns(table.names, job.keep)
        job = replace(job, options=options_here(job, lambda: estimated_rows(files.conditions, table)))
        path = job.path()
        total = max(estimated_rows(files.conditions, table), 1) if bar else 1

        def advance(rows: float) -> None:
            nonlocal reached
            progress("rows", min((reached := rows) / total, 1.0))

        with closing(table.batches(batch_rows(job.model))) as batches:
            notices = job.run(batches, files.output, 0, advance)
        progress("rows", 1.0)
    return Done(round(reached), job.seed, path), table.blank_row_notices() + notices.messages()
