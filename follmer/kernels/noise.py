"""Counter-based noise: the definition that every back end reproduces.

A (seed, stream, replicate) names a Philox4x32-10 key. Under it, the counter
`(row low word, row high word, draw, slot // 4)` gives four words and so four normals. The starting
noise of target `d` is slot `d`, and the noise of table row `k` is slot `(k + 1)·targets + d`.
"""

from enum import IntEnum
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
WORD = 0xFFFFFFFF


class Stream(IntEnum):
    """Keeps the uses of one seed unrelated."""

    SAMPLING = 0
    TRAINING = 1
    BOOTSTRAP_DATA = 2
    DISTILLATION = 3
    SHOCKS = 8


def philox(key: ArrayLike, *counter: ArrayLike) -> tuple[np.ndarray, ...]:
    """Four 32-bit words, held as uint64, from a 64-bit key and four 32-bit counters. Arguments broadcast."""
    words: list[np.ndarray] = [np.asarray(part, dtype=np.uint64) for part in (key, *counter)]
    wide, c0, c1, c2, c3 = words
    k0 = wide & WORD
    k1 = wide >> 32
    for _ in range(ROUNDS):
        left, right = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0 = (right >> 32) ^ c1 ^ k0
        c1 = right & WORD
        c2 = (left >> 32) ^ c3 ^ k1
        c3 = left & WORD
        k0 = (k0 + KEY_STEPS[0]) & WORD
        k1 = (k1 + KEY_STEPS[1]) & WORD
    return c0, c1, c2, c3


def stream_keys(seed: int, stream: Stream, replicates: ArrayLike) -> np.ndarray:
    """One uint64 key for each replicate number: the first eight bytes of a BLAKE2 hash of the three."""
    numbers = replicates if isinstance(replicates, range) else np.ravel(replicates)
    names = [b"%d,%d,%d" % (seed, stream, number) for number in numbers]
    return np.frombuffer(bytearray().join([blake2b(name, digest_size=8).digest() for name in names]), "<u8")


def uniform(word: np.ndarray) -> np.ndarray:
    """A float32 in (0, 1] from a word's top 31 bits."""
    return (word >> 1).astype(np.float32) * np.float32(2.0**-31) + np.float32(2.0**-32)


def box_muller(radial: np.ndarray, angular: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two normals from two words. The second word, read as signed, spans the angles [−π, π)."""
    radius = np.sqrt(-2 * np.log(uniform(radial)))
    angle = angular.astype(np.uint32).view(np.int32).astype(np.float32) * np.float32(np.pi * 2.0**-31)
    return radius * np.cos(angle), radius * np.sin(angle)


def normals(keys: np.ndarray, rows: range, draws: range, slots: range) -> np.ndarray:
    """Standard normals, (replicates, rows, draws, slots) in float32."""
    row = np.arange(rows.start, rows.stop, dtype=np.uint64)[:, None, None]
    draw = np.arange(draws.start, draws.stop)[:, None]
    group = np.arange(slots.start // 4, (slots.stop + 3) // 4)
    w0, w1, w2, w3 = philox(keys[:, None, None, None], row & WORD, row >> 32, draw, group)
    values = np.stack([*box_muller(w0, w1), *box_muller(w2, w3)], axis=-1)
    values = values.reshape(len(keys), len(rows), len(draws), 4 * len(group))
    return values[..., slots.start % 4 :][..., : len(slots)]
