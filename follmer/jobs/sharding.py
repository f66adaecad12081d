"""A job on a cluster: each worker reads its own parts of a Parquet data set, and writes their results."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import pyarrow as pa

from follmer import __version__
from follmer.engine.limits import whole_number
from follmer.engine.model import Model
from follmer.engine.modelfile import model_bytes
from follmer.engine.sampling import resolve_seed
from follmer.errors import FollmerError
from follmer.jobs.cluster import Cluster, connected
from follmer.jobs.folder import Folder
from follmer.jobs.placement import options_on_cluster
from follmer.jobs.streaming import batch_rows
from follmer.jobs.work import Job
from follmer.phrases import counted
from follmer.tables.dataset import Dataset, Part, open_dataset, read_part
from follmer.tables.notices import Notices
from follmer.tables.reader import explained

# About 128 MB and a second of one core, beside which a task's overhead is small and a lost one is cheap.
_PART_VALUES = 1 << 24
_OPTIONS = "solver or back end"
_ROW_COST = 64  # reading a row and its location and scale take as long as about this many draws

Stamps = dict[Path, tuple[int, int]]  # each file's size and time of change


def run_sharded(
    job: Job,
    conditions: str,
    output: str,
    part_rows: int | None,
    any_seed: bool,
    client: Any,
    progress: Callable[[float], None],
) -> tuple[int, int, str, list[str]]:
    """The rows, the seed, where it ran, and notices. With `any_seed`, an earlier run's seed is taken up."""
    folder = Folder.named(output, conditions)
    with explained(conditions):
        dataset = open_dataset(conditions)
    if any_seed:
        job = replace(job, seed=resolve_seed((folder.record() or {}).get("seed", job.seed)))
    size = max(1, _PART_VALUES // (job.values_a_row + _ROW_COST)) if part_rows is None else part_rows
    size = whole_number("the rows in a part", size, 1, 2**62)
    stamps = stamps_of(dataset)
    _rehearse(job, dataset, folder.suffix)
    count = sum(1 for _ in dataset.parts(size))

    def missing() -> Iterator[tuple[Part, Path]]:
        # On NFS, `exists` can repeat a cached miss. Listing the folder asks the server.
        written = set(os.listdir(folder.path))
        named = ((part, folder.part(number, count)) for number, part in enumerate(dataset.parts(size)))
        return ((part, file) for part, file in named if file.name not in written)

    notices = Notices()
    paths = set()
    with connected(client) as cluster:
        earlier = (folder.record() or {}).get(_OPTIONS, {}).get("backend")
        job = replace(job, options=options_on_cluster(job, sum(dataset.files.values()), cluster, earlier))
        folder.claim(_record(job, dataset, size, cluster))
        finished = skipped = count - sum(1 for _ in missing())
        if skipped < count:
            folder.mark_unfinished()
        sent = replace(job, options=replace(job.options, threads=cluster.threads(job.options.threads)))
        try:
            for _, (heard, path) in cluster.map(_write_part, (sent, dataset.schema, stamps), missing()):
                notices.absorb(heard)
                paths.add(path)
                progress((finished := finished + 1) / count)
        except FollmerError:
            folder.remove_if_unused()
            raise
    if any(missing()):
        raise FollmerError(
            f"the workers' parts are not all in {folder.path}; is it on a disk that they share?"
        )
    folder.mark_finished()
    where = " and ".join(sorted(paths)) or "nothing left to do"
    where += f", {counted(count, 'part')}" + f", {skipped:,} from an earlier run" * (skipped > 0)
    return sum(dataset.files.values()), job.seed, where, notices.messages()


def _rehearse(job: Job, dataset: Dataset, suffix: str) -> None:
    """The job on no rows, so that a wrong column or format is found before the folder is claimed."""
    empty = replace(next(dataset.parts(1)), rows=range(0))
    with tempfile.TemporaryDirectory(prefix="follmer-") as scratch:
        here = replace(job, options=replace(job.options, backend="cpu"))
        here.run(read_part(empty, dataset.schema, 1), os.path.join(scratch, f"empty{suffix}"))


def _record(job: Job, dataset: Dataset, size: int, cluster: Cluster) -> dict[str, Any]:
    """All that decides a part's contents, by the names that a refusal uses."""
    digests = dict(cluster.map(_digest, None, dataset.files))
    listing = "".join(f"{file.relative_to(dataset.root)} {digests[file]}\n" for file in dataset.files)
    return {
        "version of follmer": __version__,
        "model": sha256(model_bytes(job.model)).hexdigest(),
        "input": sha256(os.fsencode(listing)).hexdigest(),
        "seed": job.seed,
        "request": asdict(job.work) | {"keep": job.keep},
        _OPTIONS: asdict(replace(job.options, threads=None)),
        "size of part": size,
    }


def stamps_of(dataset: Dataset) -> Stamps:
    return {file: _stamp(file) for file in dataset.files}


def _stamp(file: Path) -> tuple[int, int]:
    status = _visible(file).stat()
    return status.st_size, status.st_mtime_ns


def _visible(path: Path) -> Path:
    if not path.exists():
        raise FollmerError(f"{socket.gethostname()} cannot see {path}; workers need it under that same path")
    return path


def _digest(_: None, file: Path) -> str:
    with explained(str(file)), open(_visible(file), "rb") as stored:
        return file_digest(stored, "sha256").hexdigest()


def part_batches(model: Model, part: Part, schema: pa.Schema, stamps: Stamps) -> Iterator[pa.Table]:
    with explained(str(part.file)):
        yield from read_part(part, schema, batch_rows(model))
        if _stamp(part.file) != stamps[part.file]:
            raise FollmerError("it changed while the job ran.")


def _write_part(shared: tuple[Job, pa.Schema, Stamps], task: tuple[Part, Path]) -> tuple[Notices, str]:
    (job, schema, stamps), (part, file) = shared, task
    _visible(file.parent)
    return job.run(part_batches(job.model, part, schema, stamps), str(file), part.first_row), job.path()
