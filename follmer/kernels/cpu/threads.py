"""Spreading kernel launches over Python threads, which, unlike numba's pool, survive a `fork`."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

Piece = TypeVar("Piece")


def available_threads() -> int:
    """The cores that the process may use, by its affinity, its container's quota and `OMP_NUM_THREADS`.

    joblib and Dask set that variable in their workers.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list gives nested levels
    return min(cores, _quota() or cores, (int(asked) if asked.isdecimal() else 0) or cores)


@functools.cache
def _quota(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota, in cores, of the process's control groups and those above them."""
    quotas = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / controllers / group
                with suppress(OSError, ValueError):  # no limit is "max" or −1, or a missing file
                    quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                    quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas, default=None)


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    """Hold torch to `threads` for a while. None lowers its own setting to the cores available."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, available_threads()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_pieces(work: Callable[[Piece], None], pieces: Iterable[Piece], threads: int | None) -> None:
    """Call `work` on every piece. After an error or Ctrl-C, no new piece starts."""
    if threads == 1:
        for piece in pieces:
            work(piece)
        return
    queue = deque(pieces)
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                piece = queue.popleft()
            except IndexError:
                return
            try:
                work(piece)
            except BaseException as error:
                errors.append(error)

    count = min(threads or available_threads(), len(queue))
    others = [threading.Thread(target=drain) for _ in range(count - 1)]
    try:
        for thread in others:
            thread.start()
        drain()
    finally:
        queue.clear()
        for thread in others:
            if thread.is_alive():
                thread.join()
    if errors:
        raise errors[0]
