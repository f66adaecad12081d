"""How commands show things. Results go to standard output, and everything else to standard error.

Text is printed as it is, never as markup, and characters that would steer a terminal are escaped.
"""

import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from follmer.errors import FollmerWarning
from follmer.phrases import aligned, printable


def say(text: str, quiet: bool = False) -> None:
    if not quiet:
        with suppress(OSError):  # the job goes on if nobody is listening
            print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def error(text: str) -> None:
    say(f"error: {text}")


def print_table(rows: Sequence[Sequence[object]], numeric: bool = False) -> None:
    print(*aligned(rows, numeric), sep="\n")


def print_json(value: Any) -> None:
    """Strict JSON, with null for numbers that are not finite."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def per_second(rate: float) -> str:
    size, word = next(step for step in ((1e9, " billion"), (1e6, " million"), (0, "")) if rate >= step[0])
    return f"{rate / size:.3g}{word}" if size else f"{rate:,.0f}"


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning once, without the line of source that raised it."""
    shown: set[str] = set()

    def show(message: Warning | str, *place: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            warn(str(message))

    with warnings.catch_warnings(action="always", category=FollmerWarning):
        warnings.showwarning = show
        yield


def shows_progress(quiet: bool, output: str | None = None) -> bool:
    """Only on a terminal, and not on the one that the results are streaming to."""
    return not quiet and sys.stderr.isatty() and not (output == "-" and sys.stdout.isatty())
