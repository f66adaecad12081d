"""The command line. This module is how any command ends: in success, in one message, or on a signal."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from follmer.cli import terminal
from follmer.errors import FollmerError


def main(arguments: Sequence[str] | None = None) -> int:
    if (stdout := sys.stdout) is sys.__stdout__ and stdout and isinstance(stdout.buffer, io.RawIOBase):
        # Under PYTHONUNBUFFERED, a write that a full disk cuts short would raise nothing.
        sys.stdout = open(stdout.fileno(), "w", encoding=stdout.encoding, closefd=False)  # noqa: SIM115
    try:
        with _stopping_on_signals(), terminal.plain_warnings():
            from follmer.cli.app import run

            status = run(list(sys.argv[1:] if arguments is None else arguments))
            sys.stdout.flush()
            return status
    except FollmerError as error:
        terminal.error(str(error))
    except MemoryError:
        terminal.error("there is not enough memory for this job")
    except OSError as error:
        closed = isinstance(error, BrokenPipeError)
        cause = "standard output was closed early" if closed else error.strerror or str(error)
        terminal.error(
            f"{error.filename}: {cause}" if error.filename else f"cannot write the results: {cause}"
        )
        _discard_unwritten_output()
    return 1


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Unwind, which removes temporary files, then die of the signal, which stops a calling script too."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]  # as by nohup
    earlier = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    finally:
        # Whatever was raised: extension modules turn KeyboardInterrupt into errors of their own.
        if received:
            signal.signal(received[0], signal.SIG_DFL)
            terminal.error(f"stopped by {signal.Signals(received[0]).name}")
            signal.raise_signal(received[0])
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _discard_unwritten_output() -> None:
    """Python would try again as it exits, and print the error a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
