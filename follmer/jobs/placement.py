"""Settling `auto` before a streamed job starts, so that all its pieces and parts use one back end."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from follmer.engine import backends
from follmer.engine.options import Options
from follmer.engine.placement import Work
from follmer.engine.selfcheck import GpuFailure

if TYPE_CHECKING:
    from follmer.jobs.cluster import Cluster

_ANY_ROWS = 1e18


class Streamed(Protocol):
    @property
    def options(self) -> Options: ...

    def estimate(self, rows: float) -> Work: ...

    def rehearse(self, options: Options) -> None:
        """Launch each kernel that the job will, on a made-up row."""


def options_here(job: Streamed, rows: Callable[[], float]) -> Options:
    """Counting the `rows` may take a reading of the table, so it is asked last."""
    if job.options.backend != "auto":
        return job.options

    def repays(count: float) -> bool:
        return job.estimate(count).repays_a_gpu(job.options.threads)

    if backends.has_gpu_driver() and repays(_ANY_ROWS) and repays(rows()):
        return _settled(job, [_gpu_failure(job)])
    return replace(job.options, backend="cpu")


def options_on_cluster(job: Streamed, rows: int, cluster: "Cluster", earlier: str | None = None) -> Options:
    """The GPUs only if every worker has one that passes. A resumed job keeps its `earlier` back end."""
    if job.options.backend != "auto":
        return job.options
    if earlier in ("cpu", "triton"):
        return replace(job.options, backend=earlier)
    workers = max(1, len(cluster.client.nthreads()))
    threads = max(1, cluster.slots // workers) * (cluster.threads(job.options.threads) or 1)
    repays = job.estimate(rows / workers).repays_a_gpu(threads)
    if repays and any(cluster.client.run(backends.has_gpu_driver).values()):
        return _settled(job, list(cluster.client.run(_gpu_failure, job).values()))
    return replace(job.options, backend="cpu")


def _gpu_failure(job: Streamed) -> GpuFailure | None:
    try:
        job.rehearse(replace(job.options, backend="triton"))
    except GpuFailure as failure:
        return failure
    return None


def _settled(job: Streamed, failures: list[GpuFailure | None]) -> Options:
    if failure := next(filter(None, failures), None):
        backends.warn_of_cpu(failure)
    return replace(job.options, backend="cpu" if failure else "triton")
