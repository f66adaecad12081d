"""Settling `auto` before a streamed job starts, so that all its pieces and parts use one back end."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from follmer.engine import backends
from follmer.engine.selfcheck import GpuFailure
from follmer.jobs.work import Job

if TYPE_CHECKING:
    from follmer.jobs.cluster import Cluster

_ANY_ROWS = 1e18


def placed_here(job: Job, rows: Callable[[], float]) -> Job:
    """Counting the `rows` may take a reading of the table, so it is asked last."""
    if job.options.backend != "auto":
        return job
    threads = job.options.threads
    if (
        backends.has_gpu_driver()
        and job.repays_a_gpu(_ANY_ROWS, threads)
        and job.repays_a_gpu(rows(), threads)
    ):
        return _placed(job, [job.gpu_failure()])
    return job.on("cpu")


def placed_on_cluster(job: Job, rows: int, cluster: "Cluster", earlier: str | None) -> Job:
    """The GPUs only if every worker has one that passes. A resumed job keeps its `earlier` back end."""
    if job.options.backend != "auto":
        return job
    if earlier in ("cpu", "triton"):
        return job.on(earlier)
    workers = max(1, len(cluster.client.nthreads()))
    threads = max(1, cluster.slots // workers) * (cluster.threads(job.options.threads) or 1)
    if job.repays_a_gpu(rows / workers, threads) and any(cluster.client.run(_has_driver).values()):
        return _placed(job, list(cluster.client.run(Job.gpu_failure, job).values()))
    return job.on("cpu")


def _has_driver() -> bool:
    return backends.has_gpu_driver()


def _placed(job: Job, failures: list[GpuFailure | None]) -> Job:
    if failure := next(filter(None, failures), None):
        backends.warn_of_cpu(failure)
    return job.on("cpu" if failure else "triton")
