"""Sizes past which a request or a model file is refused at once. All lie well above real use."""

import functools
import operator
import os
from collections.abc import Collection
from typing import Any

from follmer.errors import FollmerError

MAX_STEPS = 10_000
MAX_DRAWS = 2**31 - 1  # a row's draws are numbered by one 32-bit noise counter
MAX_WIDTH = 4096
MAX_LAYERS = 16
MAX_TARGETS = 1024
MAX_THREADS = 4096


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise FollmerError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")
    return number


def draw_count(value: Any, least: int = 1) -> int:
    return whole_number("the number of draws", value, least, MAX_DRAWS)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise FollmerError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value


def layer_widths(name: str, widths: Any) -> tuple[int, ...]:
    if not isinstance(widths, tuple | list) or not 1 <= len(widths) <= MAX_LAYERS:
        raise FollmerError(
            f"{name} must list 1 to {MAX_LAYERS} layer widths, such as (64, 64), not {widths!r}"
        )
    return tuple(whole_number(f"each width in {name}", width, 1, MAX_WIDTH) for width in widths)


@functools.cache
def _installed_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


_STREAM = "stream it to a file with `follmer sample`, or sample some rows at a time with `first_row=`"


def require_memory(values: int, advice: str = _STREAM) -> None:
    """Refuse an in-memory result of float64 values that would take most of the machine's memory."""
    needed = 8 * values
    installed = _installed_bytes()
    if needed > 0.75 * installed:
        raise FollmerError(
            f"the result would take {needed / 1e9:,.0f} GB, and this machine has {installed / 1e9:,.0f} GB; "
            + advice
        )
