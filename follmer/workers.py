"""Where independent pieces of work run: in turn in this process, or on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol


class Workers(Protocol):
    @property
    def slots(self) -> int:
        """The pieces that can run at once."""

    def threads(self, asked: int | None) -> int | None:
        """The threads that one piece may use."""

    def map(
        self, work: Callable[[Any, Any], Any], shared: Any, items: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Each item with `work(shared, item)`, in any order. `shared` is sent once."""


class InTurn:
    slots = 1

    def threads(self, asked: int | None) -> int | None:
        return asked

    def map(
        self, work: Callable[[Any, Any], Any], shared: Any, items: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        return ((item, work(shared, item)) for item in items)


IN_TURN = InTurn()
