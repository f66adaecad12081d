"""The description of a job. A local run does it for the whole table, and a worker for one part.

Noise is keyed by a row's number in the whole table, so the two give the same result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from follmer.engine import sampling
from follmer.engine.laws import FINE_KNOTS, drawing_path, knot_count
from follmer.engine.limits import draw_count, one_of
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.placement import Work
from follmer.engine.shocks import grouping
from follmer.errors import FollmerError
from follmer.jobs.long_rows import draw_in_parts
from follmer.jobs.streaming import Behind, Piece, encoded_pieces, writing_behind
from follmer.statistics import intervals, probabilities, summaries
from follmer.statistics.marginals import LAW_DRAWS, MEAN_DRAWS
from follmer.statistics.shortfall import expected_shortfall
from follmer.tables.by_row import one_number
from follmer.tables.frames import find_columns
from follmer.tables.notices import Notices
from follmer.tables.writer import Output, open_output

PIECE_VALUES = 1 << 20  # 8 MB
_PIECE_ROWS = 16_384


@dataclass(frozen=True)
class Draws:
    draws: int
    long: bool = False
    groups: str | None = None  # the column whose rows share a shock
    dtype: str = "float64"

    def values_a_row(self, model: Model) -> int:
        return model.replicates * draw_count(self.draws) * model.targets

    def estimate(self, model: Model, options: Options, rows: float) -> Work:
        return Work.of(model, options, rows, self.draws, 8 * self.draws * model.targets)

    def rehearse(self, model: Model, piece: Piece, options: Options) -> None:
        """Launch each kernel that the job will. More draws than any model has knots choose no other."""
        sampling.sample(model, piece.features, min(self.draws, FINE_KNOTS), 0, options)

    def write(self, job: "Job", pieces: Iterator[Piece], out: Output, behind: Behind) -> Iterator[float]:
        """Yields how far through the table it has come."""
        model = job.model
        draws = self.draws
        names = model.response.names
        shape = (model.replicates * draws, model.targets)
        # Writing no rows shows whether the format can take them, before any work.
        opening = next(pieces)
        out.write_draws(np.empty((0, *shape), self.dtype), names, opening.cut(0, 0).kept, self.long)
        pieces = chain([opening], pieces)
        # Any other request with so many draws is one that the writer refuses.
        if math.prod(shape) > PIECE_VALUES and (self.long or out.bare_array):
            for row, first, part in draw_in_parts(model, pieces, draws, job.seed, job.options, PIECE_VALUES):
                behind(out.write_part, part.astype(self.dtype, copy=False), first, shape[0], names, row.kept)
                yield row.first_row + (first + len(part)) / shape[0]
            return
        for piece in pieces:
            drawn = sampling.sample(
                model,
                piece.features,
                draws,
                job.seed,
                job.options,
                first_row=piece.first_row,
                grouping=piece.grouping,
                dtype=self.dtype,
            )
            behind(out.write_draws, drawn.swapaxes(0, 1).reshape(-1, *shape), names, piece.kept, self.long)
            yield piece.first_row + len(piece)


@dataclass(frozen=True)
class PredictRequest:
    mean: bool
    quantiles: list[float]
    intervals: list[float]
    method: str
    draws: int  # behind a Student-t interval
    thresholds: dict[float, list[int]]  # the targets that each is asked of
    shortfalls: list[float]

    @staticmethod
    def of(
        model: Model,
        mean: bool,
        quantiles: Any,
        levels: Any,
        method: str,
        draws: int,
        exceed: Any,
        shortfalls: Any = (),
    ) -> "PredictRequest":
        """The mean is the default, if nothing else is asked."""
        quantiles = _levels(quantiles)
        levels = _levels(levels)
        shortfalls = _levels(shortfalls)
        one_of("interval method", method, intervals.METHODS)
        if method != "auto" and not levels:
            raise FollmerError("method chooses the kind of interval, so it needs an interval, such as 0.9")
        thresholds = _thresholds(model.response.names, exceed)
        mean = mean or not (quantiles or levels or thresholds or shortfalls)
        return PredictRequest(mean, quantiles, levels, method, draws, thresholds, shortfalls)

    def values_a_row(self, model: Model) -> int:
        return (
            self.mean
            + len(self.quantiles)
            + 2 * len(self.intervals)
            + len(self.thresholds)
            + len(self.shortfalls)
        ) * model.targets

    def estimate(self, model: Model, options: Options, rows: float) -> Work:
        several = MEAN_DRAWS * self.mean + LAW_DRAWS * bool(
            self.quantiles or self.intervals or self.thresholds
        )
        return Work.of_flow(
            model, options, rows, several if model.targets > 1 else knot_count(model, options)
        )

    def rehearse(self, model: Model, piece: Piece, options: Options) -> None:
        self._answers(model, piece, 0, options)

    def write(self, job: "Job", pieces: Iterator[Piece], out: Output, behind: Behind) -> Iterator[float]:
        for piece in pieces:
            behind(out.write, self._answers(job.model, piece, job.seed, job.options), piece.kept)
            yield piece.first_row + len(piece)

    def _answers(self, model: Model, piece: Piece, seed: int, options: Options) -> dict[str, np.ndarray]:
        """The output's columns, target by target."""
        features, found, skipped = piece.features, {}, set()  # by label, (rows, targets)
        if self.mean:
            found["mean"] = summaries.mean(model, features, options)[0]
        if self.quantiles:
            values = summaries.quantiles(model, features, self.quantiles, options)[0]
            found |= {f"q{_label(level)}": values[:, at] for at, level in enumerate(self.quantiles)}
        for level in self.intervals:
            ends = intervals.interval(
                model,
                features,
                level,
                self.method,
                options,
                draws=self.draws,
                seed=seed,
                first_row=piece.first_row,
            )[0]
            found |= {f"lower_{_label(level)}": ends[:, 0], f"upper_{_label(level)}": ends[:, 1]}
        for level in self.shortfalls:
            found[f"shortfall_{_label(level)}"] = expected_shortfall(model, features, level, options)[0]
        for value, targets in self.thresholds.items():
            label = f"p_above_{_label(value)}"
            y = np.full((len(piece), model.targets), value)
            found[label] = probabilities.exceedance(model, features, y, options)[0]
            skipped |= {(label, target) for target in range(model.targets) if target not in targets}
        return {
            f"{name}_{label}": values[:, target]
            for target, name in enumerate(model.response.names)
            for label, values in found.items()
            if (label, target) not in skipped
        }


@dataclass(frozen=True, eq=False)
class Job:
    model: Model
    work: Draws | PredictRequest
    seed: int
    options: Options
    keep: tuple[str, ...]  # columns to carry to the output
    values_a_row: int

    def estimate(self, rows: float) -> Work:
        return self.work.estimate(self.model, self.options, rows)

    def rehearse(self, options: Options) -> None:
        piece = Piece(0, np.zeros((1, self.model.encoder.width), np.float32), None)
        self.work.rehearse(self.model, piece, options)

    def path(self) -> str:
        """What runs it on this machine."""
        draws = self.work.draws if isinstance(self.work, Draws) else 0
        return drawing_path(self.model, self.options, draws)

    def run(
        self, batches: Iterable[pa.Table], output: str, first_row: int = 0,
        advance: Callable[[float], None] = lambda rows: None,
    ) -> Notices:  # fmt: skip
        """Write the results for these rows to one file, and return what was odd about them."""
        notices = Notices()
        size = max(1, PIECE_VALUES // self.values_a_row)
        size = min(size, _PIECE_ROWS) if isinstance(self.work, PredictRequest) else size
        groups = self.work.groups if isinstance(self.work, Draws) else None
        grouped = partial(grouping, self.model, groups=groups, options=self.options)
        with (
            closing(
                encoded_pieces(self.model, batches, self.keep, size, notices, first_row, grouped)
            ) as pieces,
            open_output(output, first_row=first_row) as out,
            writing_behind(output) as behind,
        ):
            for rows in self.work.write(self, pieces, out, behind):
                advance(rows)
        return notices


def _levels(given: Any) -> list[float]:
    return list(dict.fromkeys(summaries.checked_levels(given).tolist())) if np.size(given) else []


def _thresholds(names: Sequence[str], exceed: Any) -> dict[float, list[int]]:
    """The targets that each value is asked of."""
    by_name = exceed if isinstance(exceed, Mapping) else dict.fromkeys(names, exceed)
    thresholds: dict[float, list[int]] = {}
    for name, values in by_name.items():
        for given in np.ravel(values):
            if not math.isfinite(value := one_number(given, "exceed")):
                raise FollmerError(f"a value to exceed must be finite, not {value}")
            thresholds.setdefault(value, []).extend(find_columns(names, [str(name)]))
    return thresholds


def _label(number: float) -> str:
    """Every digit, so that two numbers never share a column."""
    return repr(number).removesuffix(".0")
