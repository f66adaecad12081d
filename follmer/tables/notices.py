"""Things that the user should hear once, however many batches they occur in."""

from collections.abc import Iterable

import numpy as np

from follmer.phrases import SHOWN, counted, listed, named_rows, quoted

_ABSURD = (
    "is infinite or beyond 1e30 in {}. It is treated as an extreme value there, and no other row is affected."
)
_FAR = "lies far outside its training range in {1} ({0}). The answers there are extrapolated."
_MISSING = "is missing in {}, but never was in training. It is treated as a typical value there."


class Notices:
    """Counts odd cells by column, and keeps a few examples, so its size does not grow with the rows."""

    def __init__(self) -> None:
        # By column: once a batch has shown that days or months come first, it holds for later batches.
        self.day_first: dict[str, bool] = {}
        self.decimal_marks: dict[str, str] = {}  # likewise
        self._unseen: dict[str, tuple[int, list[str]]] = {}
        self._odd: dict[tuple[str, str], tuple[int, list[int]]] = {}  # by message and column

    def unseen(self, column: str, rows: int, values: Iterable[str]) -> None:
        count, examples = self._unseen.get(column, (0, []))
        self._unseen[column] = count + rows, list(dict.fromkeys([*examples, *values]))[:SHOWN]

    def absurd(self, column: str, rows: np.ndarray) -> None:
        self._note(_ABSURD, column, rows)

    def far(self, column: str, rows: np.ndarray) -> None:
        self._note(_FAR, column, rows)

    def missing(self, column: str, rows: np.ndarray) -> None:
        self._note(_MISSING, column, rows)

    def absorb(self, other: "Notices") -> None:
        """Add what was heard in another part of the table."""
        for column, (count, values) in other._unseen.items():
            self.unseen(column, count, values)
        for (message, column), (count, rows) in other._odd.items():
            self._note(message, column, np.array(rows), count)

    def _note(self, message: str, column: str, rows: np.ndarray, total: int | None = None) -> None:
        count, examples = self._odd.get((message, column), (0, []))
        first = sorted([*examples, *rows[:SHOWN].tolist()])[:SHOWN]
        self._odd[message, column] = count + (total or len(rows)), first

    def messages(self) -> list[str]:
        if not (self._unseen or self._odd):
            return []
        return [
            f"Column {name!r} has a category not seen in training in {counted(count, 'row')} (such as "
            f"{listed([quoted(value) for value in values])}). It is treated as an average category."
            for name, (count, values) in self._unseen.items()
        ] + [
            f"Column {name!r} {message.format(named_rows(rows, count), counted(count, 'row'))}"
            for (message, name), (count, rows) in self._odd.items()
        ]
