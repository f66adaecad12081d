"""`follmer confidence`, and the questions that `follmer bootstrap` shares with it."""

import os
from dataclasses import dataclass
from typing import Annotated

import pyarrow as pa
from typer import Option

from follmer.cli import terminal
from follmer.cli.options import (
    ConditionsPath,
    Encoding,
    Keep,
    ModelPath,
    Quiet,
    RunOptions,
    Sheet,
    TableOutput,
    check_file_output,
)
from follmer.cli.reading import read_whole
from follmer.engine.laws import is_stochastic
from follmer.engine.limits import draw_count
from follmer.engine.model import Model
from follmer.engine.modelfile import load_model
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.phrases import counted
from follmer.reports.band import sweep, write_band_report
from follmer.statistics import confidence as statistics
from follmer.statistics.intervals import one_level
from follmer.tables.encoder import Encoder
from follmer.tables.notices import Notices
from follmer.tables.training import select
from follmer.tables.writer import check_table_output, open_output

Level = Annotated[float, Option(metavar="LEVEL", help="The intervals' confidence.")]


@dataclass(frozen=True)
class ConfidenceOptions:
    level: Level = 0.95
    method: Annotated[
        str,
        Option(
            metavar="NAME", help=f"One of {', '.join(statistics.METHODS)}. A band holds for all rows at once."
        ),
    ] = "auto"
    quantile: Annotated[
        float | None, Option(metavar="LEVEL", help="Ask about this conditional quantile instead of the mean.")
    ] = None
    draws: Annotated[
        int,
        Option("--draws", "-n", metavar="N", help="Draws behind each value, under the paper's procedure."),
    ] = statistics.PAPER_DRAWS
    keep: Keep = None
    report: Annotated[str | None, Option(metavar="FILE", help="Plot the band in an HTML page.")] = None
    along: Annotated[
        str | None, Option(metavar="COL", help="The feature to plot along. Default: the first numeric one.")
    ] = None

    def check_paths(self, output: str, inputs: list[str], other_output: str | None = None) -> None:
        check_table_output(output, inputs)
        if self.report is not None:
            check_file_output(self.report, *inputs)
        written = [os.path.realpath(path) for path in (output, self.report, other_output) if path]
        if len(set(written)) < len(written):
            raise FollmerError("two outputs have the same path")
        if self.keep and output.lower().endswith(".npy"):
            raise FollmerError("a .npy file holds only numbers, so it cannot keep columns")

    def check(self, encoder: Encoder, rows: pa.Table, replicates: int, paper: bool) -> None:
        statistics.supported_level(self.level, statistics.chosen_method(self.method, paper), replicates)
        draw_count(self.draws)
        if self.quantile is not None:
            one_level(self.quantile)
        encoder.encode(rows, Notices())
        if self.report is not None:
            sweep(encoder, rows, self.along)
        elif self.along is not None:
            raise FollmerError("--along chooses what the report plots, so it needs --report")


def confidence(
    path: ModelPath,
    conditions: ConditionsPath,
    asking: ConfidenceOptions,
    running: RunOptions,
    output: TableOutput = "-",
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    quiet: Quiet = False,
) -> None:
    """Give confidence intervals for new rows, from the replicates that `bootstrap --save` kept."""
    asking.check_paths(output, [path, conditions])
    options = running.options()
    model = load_bootstrap(path)
    rows = read_whole(conditions, encoding, asking.keep or (), model.encoder.used, sheet=sheet)
    asking.check(model.encoder, rows, model.replicates - 1, is_stochastic(model, options))
    answer(model, rows, asking, options, output, quiet)


def load_bootstrap(path: str) -> Model:
    model = load_model(path)
    if model.kind != "bootstrap":
        raise FollmerError(f"{path} is a single fit; `follmer bootstrap --save` makes one with replicates")
    return model


def answer(
    model: Model, rows: pa.Table, asking: ConfidenceOptions, options: Options, output: str, quiet: bool
) -> None:
    question = asking.level, asking.method, asking.quantile, options, asking.draws
    found = statistics.confidence(model, model.encoder.encode(rows), *question)
    subject = "mean" if asking.quantile is None else f"q{asking.quantile:g}"
    columns = {
        "": found.estimate,
        "_se": found.standard_error,
        "_ci_lower": found.lower,
        "_ci_upper": found.upper,
    }
    if is_stochastic(model, options):
        columns["_monte_carlo_se"] = found.monte_carlo_error
    with open_output(output) as out:
        out.write(
            {
                f"{name}_{subject}{label}": values[:, target]
                for target, name in enumerate(model.response.names)
                for label, values in columns.items()
            },
            select(rows, list(dict.fromkeys(asking.keep))) if asking.keep else None,
        )
    if asking.report is not None:
        write_band_report(model, sweep(model.encoder, rows, asking.along), asking.report, *question)
    terminal.say(
        f"{asking.level:.4g} confidence intervals for the true conditional {subject}, not for new responses, "
        f"at {counted(len(rows), 'row')}.",
        quiet,
    )
