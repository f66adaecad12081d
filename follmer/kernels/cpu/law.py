"""Launching the kernels that read a row's law, and sharing the rows among threads."""

import functools
from collections.abc import Callable

import numpy as np

from follmer.kernels.cpu.chip import SPAN
from follmer.kernels.cpu.compiled import Argument, Kernel, scratch
from follmer.kernels.cpu.threads import run_pieces
from follmer.kernels.law_spec import Counters, Curve, Laws, Scores, float32_limits

DRAW, SCORE = Kernel("answers", "draw_laws"), Kernel("answers", "score_latents")
AVERAGE, NORMAL_CDF = Kernel("answers", "average_bodies"), Kernel("answers", "normal_cdfs")
RISE = Kernel("answers", "raise_knots")

STRETCH = 4  # numbers that place a point mass in a row
_PIECE_DRAWS = 1 << 18  # about a millisecond
_ROW_COST = 32  # in draws
_NODES = 128
_NODE_REACH = 8.0
_ABSENT = np.zeros(1)


def law_arguments(laws: Laws, replicate: int) -> tuple[Argument, ...]:
    """What every kernel of `source/answers.py` starts with, up to the range of rows."""
    residuals = laws.residuals.values[replicate]
    knots = _own(laws.knots.values, replicate)
    return (
        laws.support.rules, residuals, len(residuals), float(laws.residuals.reach),
        knots, knots.shape[1], float(laws.knots.reach), knots.shape[1] * (len(knots) > 1),
        laws.location[replicate], laws.scale[replicate],
        *((_ABSENT, 0) if laws.gain is None else (laws.gain[replicate], 1)),
        _ABSENT if laws.chances is None else laws.chances[replicate],
        laws.edges,
    )  # fmt: skip


def workspace(laws: Laws) -> tuple[np.ndarray, np.ndarray]:
    """Four spans of float32 followed by the masses' stretches, and two spans of float64."""
    both = scratch(8 * SPAN + STRETCH * len(laws.support.masses) + 2)
    return both[4 * SPAN :], both


class CpuLawSampler:
    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads

    def draw(self, laws: Laws, scores: Scores, out: np.ndarray, states: np.ndarray | None = None) -> None:
        self._run(laws, scores, out, states, int(out.dtype == np.float32))

    def body_scores(self, laws: Laws, scores: Scores, out: np.ndarray) -> None:
        self._run(laws, scores, out, None, 2)

    def _run(
        self, laws: Laws, scores: Scores, out: np.ndarray, states: np.ndarray | None, result: int
    ) -> None:
        draws = out.shape[2]
        limits = float32_limits(laws.support) if result == 1 else (0.0, 0.0)
        strides = out.strides[1] // out.itemsize, out.strides[2] // out.itemsize

        def launch(replicate: int, first: int, last: int, start: int, stop: int) -> None:
            source: tuple[Argument, ...]
            if isinstance(scores, Counters):
                key = scores.keys.item(replicate)
                source = (1 if scores.packed else 2, key, scores.first_row, scores.first_draw, _ABSENT, 0, 0)
            else:
                given = _own(scores, replicate)
                source = (0, 0, 0, 0, given, given.strides[0] // 4 * (len(given) > 1), given.strides[1] // 4)
            own = out[replicate]
            DRAW(
                *law_arguments(laws, replicate), first, last, *source,
                *((_ABSENT, 0) if states is None else (states[replicate], draws)), start, stop,
                result, *limits, own, own, *strides, *workspace(laws),
            )  # fmt: skip

        _in_pieces(launch, laws, draws, self.threads)


def score_latents(
    laws: Laws, latents: np.ndarray, threads: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The body score of one latent value a row, and the map's slope there: both (replicates, rows)."""
    latents = np.ascontiguousarray(np.broadcast_to(latents, laws.shape), np.float64)
    scores, slopes = np.empty((2, *laws.shape))

    def launch(replicate: int, first: int, last: int, start: int, stop: int) -> None:
        own = (part[replicate] for part in (latents, scores, slopes))
        SCORE(*law_arguments(laws, replicate), first, last, *own)

    _in_pieces(launch, laws, 1, threads)
    return scores, slopes


def body_means(laws: Laws, threads: int | None = None, over: np.ndarray | None = None) -> np.ndarray:
    """The mean given that no point mass is drawn: (replicates, rows). A list's is that of its places.

    With `over`, one value a row, it is the mean excess over that.
    """
    means = np.empty(laws.shape) if over is None else np.array(over, np.float64, order="C")
    # Nodes are at least as close as the knots, so that a jump between two modes is resolved as it is drawn.
    spacings = (laws.knots.values.shape[-1] - 1) * _NODE_REACH / laws.knots.reach
    rule = _trapezoid(int(np.clip(spacings, _NODES if over is None else 2 * _NODES, SPAN)))

    def launch(replicate: int, first: int, last: int, start: int, stop: int) -> None:
        AVERAGE(
            *law_arguments(laws, replicate),
            first,
            last,
            *rule,
            len(rule[0]),
            int(over is not None),
            means[replicate],
            *workspace(laws),
        )

    _in_pieces(launch, laws, len(rule[0]), threads)
    return means


def rising_knots(shifts: np.ndarray, reach: float) -> Curve:
    """Knots from how far each lies from its score, (..., knots) in float32, which they overwrite.

    A step that falls is flattened, and the middle knot stays, since it is a map's far ends that turn back.
    """
    RISE(shifts, shifts.size // shifts.shape[-1], shifts.shape[-1], float(reach))
    return Curve(shifts, reach)


def normal_cdf(scores: np.ndarray) -> np.ndarray:
    scores = np.array(scores, np.float64, order="C")
    NORMAL_CDF(scores, scores.size, scores)
    return scores


@functools.cache
def _trapezoid(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes, their weights, and the weights of the cells between them."""
    spacing = 2 * _NODE_REACH / count
    nodes = (np.arange(count) - count // 2) * spacing
    weights = np.exp(-(nodes**2) / 2)
    # Averaging a cell's ends adds a quarter of its squared width to the variance.
    cells = np.exp(-((nodes + spacing / 2) ** 2) / (2 - spacing**2 / 2))
    return nodes.astype(np.float32), weights / weights.sum(), cells / cells.sum()


def _own(array: np.ndarray, replicate: int) -> np.ndarray:
    return array[replicate % len(array)]


def _in_pieces(launch: Callable[..., None], laws: Laws, draws: int, threads: int | None) -> None:
    replicates, rows = laws.shape
    height = max(1, _PIECE_DRAWS // (draws + _ROW_COST))
    if replicates == 1 and 0 < rows <= height and draws <= _PIECE_DRAWS:
        return launch(0, 0, rows, 0, draws)
    pieces = [
        (replicate, top, min(top + height, rows), start, min(start + _PIECE_DRAWS, draws))
        for replicate in range(replicates)
        for top in range(0, rows, height)
        for start in range(0, draws, _PIECE_DRAWS)
    ]
    small = replicates * rows * (draws + _ROW_COST) <= _PIECE_DRAWS
    run_pieces(lambda piece: launch(*piece), pieces, 1 if small else threads)
