"""Launching the kernels that sum across rows. Threads take different scenarios, so they share no sum."""

from collections.abc import Callable

import numpy as np

from follmer.kernels.cpu.chip import LANES, SPAN
from follmer.kernels.cpu.compiled import Argument, Kernel, aligned_zeros, scratch
from follmer.kernels.cpu.law import law_arguments, workspace
from follmer.kernels.cpu.threads import available_threads, run_pieces
from follmer.kernels.law_spec import Counters, Laws
from follmer.kernels.totals_spec import Shock, Terms

SUM_LAWS = Kernel("totals", "sum_laws")
SUM_DRAWS = Kernel("totals", "sum_draws")
SCORES = Kernel("totals", "shocked_scores")

_WIDTH = 8 * SPAN  # scenarios in a launch, whose sums stay in the second cache
_SMALL_JOB = 1 << 18  # draws, below which threads cost more than they save
_ABSENT = np.zeros(1)


class CpuReducer:
    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads

    def add_laws(
        self, laws: Laws, counters: Counters, shock: Shock | None, terms: Terms, sums: np.ndarray
    ) -> None:
        order = np.argsort(terms.segments, kind="stable") if shock is None else _by_group(shock)

        def launch(replicate: int, start: int, stop: int) -> None:
            SUM_LAWS(
                *law_arguments(laws, replicate), order, len(order),
                int(counters.packed), counters.keys.item(replicate), counters.first_row,
                counters.first_draw + start, stop - start, *_shock_arguments(shock, replicate),
                *_sum_arguments(terms, sums[:, replicate, :, start:]), *workspace(laws), _spare(shock),
            )  # fmt: skip

        self._in_pieces(launch, (*laws.shape, sums.shape[-1]), _WIDTH if shock is None else SPAN)

    def add_draws(self, draws: np.ndarray, terms: Terms, sums: np.ndarray) -> None:
        def launch(replicate: int, start: int, stop: int) -> None:
            own = draws[replicate, :, start:]
            into = _sum_arguments(terms, sums[:, replicate, :, start:])
            SUM_DRAWS(own, *_strides(own), len(own), stop - start, *into)

        self._in_pieces(launch, draws.shape, _WIDTH)

    def scores(self, shock: Shock, first_draw: int, out: np.ndarray) -> None:
        order = _by_group(shock)

        def launch(replicate: int, start: int, stop: int) -> None:
            own = out[replicate, :, start:]
            SCORES(
                order, len(order), first_draw + start, stop - start, *_shock_arguments(shock, replicate),
                own, *_strides(own), scratch(4 * SPAN), _spare(shock),
            )  # fmt: skip

        self._in_pieces(launch, out.shape, SPAN)

    def _in_pieces(
        self, launch: Callable[[int, int, int], None], shape: tuple[int, ...], widest: int
    ) -> None:
        replicates, rows, draws = shape
        threads = 1 if replicates * rows * draws < _SMALL_JOB else self.threads or available_threads()
        shares = max(threads // replicates, 1)
        count = shares * -(-draws // (widest * shares))
        width = min(widest, 4 * LANES * -(-draws // (4 * LANES * count)))
        pieces = (
            (replicate, start, min(start + width, draws))
            for replicate in range(replicates)
            for start in range(0, draws, width)
        )
        run_pieces(lambda piece: launch(*piece), pieces, threads)


def _by_group(shock: Shock) -> np.ndarray:
    """An order of the rows in which a group's normals are made once."""
    return np.lexsort(shock.groups.T)


def _shock_arguments(shock: Shock | None, replicate: int) -> tuple[Argument, ...]:
    if shock is None:
        return 0, _ABSENT, _ABSENT, _ABSENT, _ABSENT
    factors = shock.groups.shape[1]
    known = np.zeros(2 * factors, np.int64)
    return factors, shock.keys[replicate], shock.groups, shock.loadings[replicate], known


def _sum_arguments(terms: Terms, sums: np.ndarray) -> tuple[Argument, ...]:
    return terms.segments, terms.weights, terms.deductibles, terms.limits, terms.floor, sums, *_strides(sums)


def _spare(shock: Shock | None) -> np.ndarray:
    """Room for the shared factors' normals, or for gathered draws."""
    return aligned_zeros(SPAN * (3 if shock is None else shock.groups.shape[1]))


def _strides(array: np.ndarray) -> tuple[int, int]:
    return array.strides[0] // array.itemsize, array.strides[1] // array.itemsize
