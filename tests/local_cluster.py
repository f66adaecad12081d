"""A real Dask scheduler and worker processes on 127.0.0.1, for benchmarks and tests."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from distributed import Client

ROOT = Path(__file__).parent.parent
_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@dataclass
class LocalCluster:
    folder: Path
    client: Client
    workers: list[subprocess.Popen] = field(default_factory=list)

    @property
    def address(self) -> str:
        return self.client.scheduler.address

    def resize(self, count: int, source: Path = ROOT) -> None:
        """Have this many one-thread workers, which nothing restarts. New ones import from `source`."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) > count:
            _stop(self.workers.pop())
        while len(self.workers) < count:
            options = (
                "--nthreads",
                "1",
                "--no-nanny",
                "--memory-limit",
                "0",
                "--local-directory",
                self.folder,
            )
            self.workers.append(_dask(self.folder, source, "worker", self.address, *options))
        wait_until(lambda: len(self.client.nthreads()) == count)


def wait_until(condition, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


@contextmanager
def local_cluster(folder: Path) -> Iterator[LocalCluster]:
    file = folder / "scheduler.json"
    scheduler = _dask(folder, ROOT, "scheduler", "--port", "0", "--scheduler-file", file)
    try:
        with Client(scheduler_file=str(file), set_as_default=False, timeout=120) as client:
            cluster = LocalCluster(folder, client)
            try:
                yield cluster
            finally:
                cluster.resize(0)
    finally:
        _stop(scheduler)


def _dask(folder: Path, source: Path, *arguments: object) -> subprocess.Popen:
    with open(folder / "dask.log", "ab") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "dask", *map(str, arguments), *_LOOPBACK],
            env=os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"},
            cwd=folder,
            stdout=log,
            stderr=log,
        )


def _stop(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()
