"""Totals of a table on disk: streamed here, or in parts on a cluster, whose workers send back only sums."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from follmer.engine.laws import FINE_KNOTS, is_stochastic
from follmer.engine.limits import whole_number
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.placement import Work
from follmer.engine.shocks import Grouping
from follmer.engine.totals import add_totals
from follmer.errors import FollmerError, FollmerWarning
from follmer.jobs.cluster import connected
from follmer.jobs.placement import options_here, options_on_cluster
from follmer.jobs.sharding import Stamps, part_batches, stamps_of
from follmer.jobs.streaming import batch_rows, estimated_rows
from follmer.kernels.totals_spec import Terms
from follmer.progress import progress_bar
from follmer.statistics.tally import Tally, TotalsRequest
from follmer.statistics.totals import Totals
from follmer.tables.by_row import is_one_value
from follmer.tables.dataset import Part, open_dataset, read_part
from follmer.tables.notices import Notices
from follmer.tables.reader import explained, open_table

_PART_DRAWS = 1 << 30  # a few seconds of one core
_ROW_COST = 1024  # in draws


@dataclass(frozen=True, eq=False)
class _Job:
    model: Model
    request: TotalsRequest
    options: Options

    def estimate(self, rows: float) -> Work:
        return Work.of(self.model, self.options, rows, self._empty().shape[-1], 0)

    def rehearse(self, options: Options) -> None:
        model = self.model
        one = np.ones(1)
        features, first = np.zeros((1, model.encoder.width), np.float32), np.zeros(1, np.int64)
        # More scenarios than any model has knots choose no other method.
        *shape, scenarios = self._empty().shape[1:]
        sums = np.zeros((1, *shape, min(scenarios, FINE_KNOTS)))
        add_totals(model, features, Terms(first, one, one, one, 0.0), None, sums, 0, options)
        related = model.group_correlation is not None or model.period_correlation is not None
        if related and not is_stochastic(model, options):
            add_totals(
                model, features, Terms(first, one, one, one, 0.0), Grouping(first, first), sums, 0, options
            )

    def _empty(self) -> np.ndarray:
        return Tally.empty(self.model, self.request, self.options).sums

    def run(
        self,
        batches: Iterable[pa.Table],
        first_row: int = 0,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> tuple[Tally, Notices]:
        tally = Tally.empty(self.model, self.request, self.options)
        notices = Notices()
        for batch in batches:
            features = self.model.encoder.encode(batch, notices, first_row)
            tally.add(self.model, batch, features, self.request, self.options, first_row)
            first_row += len(batch)
            advance(first_row)
        return tally, notices


def file_totals(
    model: Model,
    path: str,
    request: TotalsRequest,
    options: Options,
    client: Any = None,
    part_rows: int | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    bar: bool = False,
) -> Totals:
    """`client` is a Dask client or a scheduler's address, and the table is then Parquet."""
    for name, given in request.by_row().items():
        if not is_one_value(given):
            raise FollmerError(f"for a table on disk, {name} must be a column's name, not one value a row")
    job = _Job(model, request, options)
    with progress_bar(bar) as progress:
        if client is not None:
            tally, messages = _on_cluster(
                job, path, client, part_rows, lambda share: progress("parts", share)
            )
        elif part_rows is not None:
            raise FollmerError("only a run on a cluster has parts")
        else:
            with open_table(path, encoding, model.encoder.used, sheet) as table:
                job = replace(job, options=options_here(job, lambda: estimated_rows(path, table)))
                total = max(estimated_rows(path, table), 1) if bar else 1
                with closing(table.batches(batch_rows(model))) as batches:
                    tally, notices = job.run(
                        batches, 0, lambda rows: progress("rows", min(rows / total, 1.0))
                    )
            messages = table.blank_row_notices() + notices.messages()
    for message in messages:
        warnings.warn(message, FollmerWarning, stacklevel=3)
    return tally.result(model, request)


def _on_cluster(
    job: _Job, path: str, client: Any, part_rows: int | None, progress: Callable[[float], None]
) -> tuple[Tally, list[str]]:
    with explained(path):
        dataset = open_dataset(os.path.abspath(path))
    # The job on no rows finds a wrong column before any worker starts. A client need not have their GPU.
    here = replace(job, options=replace(job.options, backend="cpu"))
    tally, notices = here.run(read_part(replace(next(dataset.parts(1)), rows=range(0)), dataset.schema, 1))
    usual = max(
        1, _PART_DRAWS // (job.request.scenarios * job.model.targets + _ROW_COST * job.model.replicates)
    )
    size = whole_number("the rows in a part", usual if part_rows is None else part_rows, 1, 2**62)
    count = sum(1 for _ in dataset.parts(size))
    with connected(client) as cluster:
        options = options_on_cluster(job, sum(dataset.files.values()), cluster)
        sent = replace(job, options=replace(options, threads=cluster.threads(options.threads)))
        results = cluster.map(_sum_part, (sent, dataset.schema, stamps_of(dataset)), dataset.parts(size))
        for done, (_, (own, heard)) in enumerate(results, 1):
            tally.absorb(own)
            notices.absorb(heard)
            progress(done / count)
    return tally, notices.messages()


def _sum_part(shared: tuple[_Job, pa.Schema, Stamps], part: Part) -> tuple[Tally, Notices]:
    job, schema, stamps = shared
    return job.run(part_batches(job.model, part, schema, stamps), part.first_row)
