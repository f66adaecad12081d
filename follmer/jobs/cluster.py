"""Dask's workers, behind the little that follmer needs of them."""

import json
import logging
import os
import pickle
import pkgutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from follmer import __version__
from follmer.errors import FollmerError, FollmerWarning
from follmer.workers import IN_TURN, Workers

_CONNECT_SECONDS = 5
# Tasks in flight. They keep every worker busy, and the client's memory does not grow with the job.
_TASKS_A_THREAD, _LEAST_TASKS = 4, 16
_RECOUNT_EVERY = 8  # results, since workers come and go


def workers_of(client: Any) -> AbstractContextManager[Workers]:
    """This process alone, if there is no client."""
    return nullcontext(IN_TURN) if client is None else connected(client)


@contextmanager
def connected(client: Any) -> Iterator["Cluster"]:
    """From a Dask client, which stays open, or from a scheduler's address or its scheduler file."""
    try:
        import distributed
    except ImportError:
        raise FollmerError("running on a cluster needs Dask; run `pip install distributed`") from None
    with ExitStack() as stack:
        if isinstance(client, str | os.PathLike):
            client = stack.enter_context(_own_client(os.fspath(client)))
        elif not isinstance(client, distributed.Client):
            raise FollmerError(f"client must be a Dask client or an address, not a {type(client).__name__}")
        if client.status != "running":
            raise FollmerError(f"the Dask client is {client.status}")
        try:
            yield Cluster(client)
        except distributed.KilledWorker:
            raise FollmerError("one task killed several workers in turn; they may lack memory") from None
        except (CancelledError, distributed.comm.CommClosedError):
            raise FollmerError("the connection to the Dask scheduler was lost; run again to resume") from None


@contextmanager
def _own_client(address: str) -> Iterator[Any]:
    from distributed import Client

    if not address.strip():
        raise FollmerError("the Dask scheduler's address is empty")  # Dask would start a cluster of its own
    logger = logging.getLogger("distributed")  # it logs a traceback for each failure that is reported here
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        try:
            # Dask's own reading of a scheduler file fails badly on any other file.
            found = json.loads(Path(address).read_bytes())["address"] if os.path.isfile(address) else address
            client = Client(str(found), timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise FollmerError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        with client:
            yield client
    finally:
        logger.setLevel(level)


class Cluster:
    """The `Workers` of a scheduler."""

    def __init__(self, client: Any) -> None:
        self.client = client
        # The question is a function of Python's own, which a machine without follmer can answer too.
        question = pkgutil.resolve_name, "follmer:__version__"
        versions = {
            f"the worker {name}": found for name, found in client.run(*question, on_error="return").items()
        }
        if not versions:
            warnings.warn("the scheduler has no workers yet; waiting for one", FollmerWarning, stacklevel=2)
        versions["the scheduler"] = None
        with suppress(ImportError):
            versions["the scheduler"] = client.run_on_scheduler(*question)
        for who, version in versions.items():
            _check_version(who, version, __version__)

    @property
    def slots(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def threads(self, asked: int | None) -> int | None:
        """A worker runs a task on each of its threads, so a task takes one unless more are asked for."""
        return asked or 1

    def map(
        self, work: Callable[[Any, Any], Any], shared: Any, items: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        from distributed import as_completed

        name = f"{work.__name__.strip('_')}-{uuid.uuid4().hex}"
        numbers = count()
        waiting = iter(items)
        # As a task's input, it stays with the scheduler, so it outlives any worker and goes with the client.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            sent = self.client.submit(pickle.loads, pickle.dumps(shared), key=f"shared-{name}")
        flying: dict[Any, Any] = {}
        finished = as_completed(loop=self.client.loop)
        task = partial(_run_task, __version__, work)
        try:
            for results in count():
                if not results % _RECOUNT_EVERY:
                    room = max(_LEAST_TASKS, _TASKS_A_THREAD * self.slots)
                if more := list(islice(waiting, max(0, room - len(flying)))):
                    keys = [(name, next(numbers)) for _ in more]
                    futures = self.client.map(task, list(map(pickle.dumps, more)), key=keys, shared=sent)
                    flying |= zip(futures, more, strict=True)
                    finished.update(futures)
                if not flying:
                    return
                future = next(finished)
                yield flying.pop(future), future.result()
                future.release()
        finally:
            for future in (*flying, sent):
                future.release()


def _run_task(version: str, work: Callable[[Any, Any], Any], item: bytes, shared: Any) -> Any:
    """A worker may have joined since the versions were asked for."""
    _check_version("a worker", __version__, version)
    return work(shared, pickle.loads(item))


def _check_version(who: str, version: object, wanted: str) -> None:
    if version != wanted:
        has = f"has follmer {version}" if isinstance(version, str) else "cannot import follmer"
        raise FollmerError(f"{who} {has}, and the client has {wanted}; install the same version everywhere")
