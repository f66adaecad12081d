"""`follmer predict`."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from typer import Option

from follmer.cli import terminal
from follmer.cli.options import (
    ConditionsPath,
    Encoding,
    Keep,
    ModelPath,
    Quiet,
    Running,
    TableOutput,
    comma_separated,
    for_targets,
)
from follmer.cli.streaming import Piece, read_conditions, writing_behind
from follmer.engine.backends import Options, prepared
from follmer.engine.model import Model
from follmer.engine.modelfile import load_model
from follmer.engine.sampling import resolve_seed
from follmer.errors import FollmerError
from follmer.statistics import intervals, probabilities, summaries
from follmer.tables.notices import counted
from follmer.tables.writer import check_table_output, open_output

_PIECE_ROWS, _PIECE_VALUES = 16_384, 1 << 20


@dataclass(frozen=True)
class Questions:
    mean: bool
    quantiles: list[float]
    intervals: list[float]
    method: str
    draws: int
    seed: int
    thresholds: dict[float, set[int]]  # the targets that each is asked of


def predict(
    path: ModelPath,
    conditions: ConditionsPath,
    running: Running,
    output: TableOutput = "-",
    mean: Annotated[
        bool, Option("--mean", help="The mean. It is the default if nothing else is asked.")
    ] = False,
    quantiles: Annotated[
        list[str] | None, Option(metavar="LEVELS", help="Quantiles, such as 0.05,0.5,0.95.")
    ] = None,
    interval: Annotated[
        list[str] | None, Option(metavar="LEVELS", help="Intervals for a new response, such as 0.9.")
    ] = None,
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            help=f"The intervals': {', '.join(intervals.METHODS)}. auto is conformal for a calibrated model.",
        ),
    ] = "auto",
    exceed: Annotated[
        list[str] | None,
        Option(metavar="VALUES", help="The chances of exceeding values. Put COL= first for one target."),
    ] = None,
    draws: Annotated[
        int, Option("--draws", "-n", metavar="N", help="Draws behind a student-t interval.")
    ] = intervals.PAPER_DRAWS,
    seed: Annotated[int, Option(metavar="N", help="For those draws. Nothing else here is random.")] = 0,
    keep: Keep = None,
    encoding: Encoding = "utf-8",
    quiet: Quiet = False,
) -> None:
    """Give each row's mean, quantiles, intervals or chances of exceeding a value."""
    check_table_output(output, [path, conditions])
    if method != "auto" and not interval:
        raise FollmerError("--method chooses the kind of interval, so it needs --interval, such as 0.9")
    options, model = running.options(), load_model(path).fitted()
    asked = Questions(
        mean or not (quantiles or interval or exceed),
        _levels("--quantiles", quantiles),
        _levels("--interval", interval),
        method,
        draws,
        resolve_seed(seed),
        _thresholds(model, exceed or []),
    )
    # Asking about one made-up row shows whatever is wrong with the questions, before the table is opened.
    width = len(
        _answers(model, Piece(0, np.zeros((1, model.encoder.width), np.float32), None), asked, options)
    )
    size, bar, rows = (
        max(1, min(_PIECE_ROWS, _PIECE_VALUES // width)),
        terminal.shows_progress(quiet, output),
        0,
    )
    with (
        read_conditions(model, conditions, encoding, keep, size, bar) as (pieces, advance),
        open_output(output) as out,
        writing_behind(output) as behind,
    ):
        for piece in pieces:
            behind(out.write, _answers(model, piece, asked, options), piece.kept)
            advance(rows := rows + len(piece))
    terminal.say(f"Answered for {counted(rows, 'row')} ({prepared(model, options)[1].path}).", quiet)


def _levels(option: str, texts: list[str] | None) -> list[float]:
    levels = list(dict.fromkeys(comma_separated(option, texts, float)))
    return summaries.checked_levels(levels).tolist() if levels else []


def _thresholds(model: Model, texts: list[str]) -> dict[float, set[int]]:
    thresholds: dict[float, set[int]] = {}
    for text in texts:
        targets, values = for_targets("--exceed", text, model.response.names)
        for value in comma_separated("--exceed", [values], float):
            if not math.isfinite(value):
                raise FollmerError(f"--exceed takes finite numbers, not {value}")
            thresholds.setdefault(value, set()).update(targets)
    return thresholds


def _label(number: float) -> str:
    """Every digit, so that two numbers never share a column."""
    return repr(number).removesuffix(".0")


def _answers(model: Model, piece: Piece, asked: Questions, options: Options) -> dict[str, np.ndarray]:
    """The output's columns, target by target."""
    features, found, skipped = piece.features, {}, set()  # by label, (rows, targets)
    if asked.mean:
        found["mean"] = summaries.mean(model, features, options)[0]
    if asked.quantiles:
        values = summaries.quantiles(model, features, asked.quantiles, options)[0]
        found |= {f"q{_label(level)}": values[:, at] for at, level in enumerate(asked.quantiles)}
    for level in asked.intervals:
        ends = intervals.interval(
            model, features, level, asked.method, options,
            draws=asked.draws, seed=asked.seed, first_row=piece.first_row,
        )[0]  # fmt: skip
        found |= {f"lower_{_label(level)}": ends[:, 0], f"upper_{_label(level)}": ends[:, 1]}
    for value, targets in asked.thresholds.items():
        label, y = f"p_above_{_label(value)}", np.full((len(piece), model.targets), value)
        found[label] = probabilities.exceedance(model, features, y, options)[0]
        skipped |= {(label, target) for target in range(model.targets) if target not in targets}
    return {
        f"{name}_{label}": values[:, target]
        for target, name in enumerate(model.response.names)
        for label, values in found.items()
        if (label, target) not in skipped
    }
