"""Spreading kernel launches over Python threads, which, unlike numba's pool, survive a `fork`."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Piece = TypeVar("Piece")


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
