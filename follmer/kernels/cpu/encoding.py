"""The kernels that turn a table's columns into features: scaling numbers, and looking up categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from follmer.kernels.cpu.compiled import Kernel, address

ENCODE = Kernel("encoding", "encode_rows")
FIND = Kernel("encoding", "find_texts")
_IN_PLACE = (np.dtype(np.float64), np.dtype(np.int64))


@dataclass(frozen=True, eq=False)
class RowEncoder:
    scaling: np.ndarray  # float64 (numeric, 4): centre, spread, and the least and most that are ordinary
    flags: np.ndarray  # int64 (numeric,): the feature that flags a missing value, or 0 for none
    tables: Sequence[np.ndarray]  # each category's features by level, contiguous float32
    places: Sequence[int]  # the first feature of each category

    def encode(
        self, numbers: np.ndarray | list[np.ndarray], levels: list[np.ndarray], out: np.ndarray
    ) -> np.ndarray:
        """Fill `out`, and return the numeric columns that hold something out of the ordinary.

        `numbers` is (rows, numeric), or a list of columns. `levels` has each table's int32 rows, or none.
        """
        if isinstance(numbers, np.ndarray):
            numbers = _readable(numbers)
            columns = np.empty((numbers.shape[1], 3), np.int64)
            columns[:] = address(numbers), numbers.strides[0], numbers.dtype.kind == "i"
            columns[:, 0] += np.arange(len(columns)) * numbers.strides[1]
        else:
            numbers = list(map(_readable, numbers))
            columns = np.array([(address(c), c.strides[0], c.dtype.kind == "i") for c in numbers], np.int64)
        tables = [
            (address(table), table.shape[1], place)
            for table, place, _ in zip(self.tables, self.places, levels, strict=False)
        ]
        odd = np.zeros(len(columns), np.int64)
        ENCODE(
            columns, self.scaling, self.flags, len(columns),
            np.array(list(map(address, levels)), np.int64), np.array(tables, np.int64), len(levels),
            len(out), out.shape[1], out, odd,
        )  # fmt: skip
        return odd.nonzero()[0]


class TextIndex:
    """A hash table with linear probing, from texts to their positions. Texts come as Arrow large_string."""

    def __init__(self, texts: Any) -> None:
        self._texts = texts  # the slots point into it
        # A slot is a position or −1, the text's length, its first and last 8 bytes, and its address.
        self._slots = np.full((max(256, 2 << len(texts).bit_length()), 5), -1, np.int64)
        self._run(texts, insert=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return TextIndex, (self._texts,)  # addresses mean nothing in a copy

    def find(self, texts: Any) -> np.ndarray:
        """int32 (texts,), with −1 for those that are absent. A null is the empty text."""
        return self._run(texts, insert=False)

    def _run(self, texts: Any, insert: bool) -> np.ndarray:
        out = np.empty(len(texts), np.int32)
        if len(texts):
            valid, offsets, text = texts.buffers()
            FIND(
                np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset),
                text.address if text else 0, valid.address if texts.null_count else 0,
                texts.offset, len(texts), self._slots, len(self._slots) - 1, int(insert), out,
            )  # fmt: skip
        return out


def _readable(values: np.ndarray) -> np.ndarray:
    return values if values.dtype in _IN_PLACE else values.astype(np.float64)
