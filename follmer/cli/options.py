"""Arguments and options that several commands share. A dataclass here is a set that a command takes whole."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from follmer.engine.options import BACKENDS, PRECISIONS, Options
from follmer.engine.solvers import SOLVERS
from follmer.errors import FollmerError
from follmer.phrases import listed
from follmer.tables.frames import find_columns
from follmer.tables.writer import check_output_path

Value = TypeVar("Value")

TABLE_FORMATS = "CSV, TSV, JSON lines, Parquet (a folder too), Feather, xlsx, .npy, or - for standard input"
RUNNING_PANEL = "How it runs"

ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model file.")]
ConditionsPath = Annotated[
    str, Argument(metavar="CONDITIONS", help=f"The rows to answer for: {TABLE_FORMATS}.")
]
TrainPath = Annotated[str, Argument(metavar="TRAIN", help=f"The table to learn from: {TABLE_FORMATS}.")]
TableOutput = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        help="A .parquet, .csv, .tsv or .npy file, or - for standard output.",
    ),
]
FileOutput = Annotated[str, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Keep = Annotated[
    list[str] | None, Option(metavar="COL", help="Carry a column, such as an id, to the output. Repeatable.")
]
Outcomes = Annotated[
    list[str] | None,
    Option("--target", metavar="COL", help="The outcomes' column, for each target. Default: as in training."),
]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of text input, such as cp1252.")]
Sheet = Annotated[
    str | None, Option(metavar="NAME", help="The sheet to read, in a workbook of several tables.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Makes the result repeatable. Default: a fresh one.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only results, warnings and errors.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Backend = Annotated[
    str,
    Option(metavar="NAME", help=f"One of {', '.join(BACKENDS)}.", rich_help_panel=RUNNING_PANEL),
]
Threads = Annotated[
    int | None,
    Option(metavar="N", help="CPU threads. Default: all that it may use.", rich_help_panel=RUNNING_PANEL),
]
SolverName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"One of {', '.join(SOLVERS)}. Default: the model's own.",
        rich_help_panel=RUNNING_PANEL,
    ),
]
Steps = Annotated[
    int | None,
    Option(metavar="N", help="The solver's steps. Default: the model's own.", rich_help_panel=RUNNING_PANEL),
]
ClosingStep = Annotated[
    bool,
    Option(
        help="Without it, the papers' solvers stop short of the data, as printed.",
        rich_help_panel=RUNNING_PANEL,
    ),
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.", rich_help_panel=RUNNING_PANEL),
]
PartRows = Annotated[
    int | None,
    Option(metavar="N", help="With --scheduler, the most rows in a part.", rich_help_panel=RUNNING_PANEL),
]
Precision = Annotated[
    str,
    Option(
        metavar="NAME",
        help=f"One of {', '.join(PRECISIONS)}. auto takes 16-bit products where the fit found them accurate.",
        rich_help_panel=RUNNING_PANEL,
    ),
]


@dataclass(frozen=True)
class RunOptions:
    """The engine's `Options`."""

    solver: SolverName = None
    steps: Steps = None
    closing_step: ClosingStep = True
    backend: Backend = "auto"
    precision: Precision = "auto"
    threads: Threads = None

    def options(self) -> Options:
        options = Options(**asdict(self))
        limit_torch_threads(self.backend, self.threads)
        return options

    def keywords(self) -> dict[str, Any]:
        """As the Python methods take them."""
        return vars(self.options())


def limit_torch_threads(backend: str, threads: int | None) -> None:
    """The setting is global, so the library leaves it to whoever owns the process."""
    if backend == "torch" and threads is not None:
        import torch

        torch.set_num_threads(threads)


def comma_separated(option: str, texts: list[str] | None, read: Callable[[str], Value]) -> list[Value]:
    """The numbers of an option that may be repeated, and may list several each time."""
    try:
        return [read(part) for text in texts or () for part in text.split(",")]
    except ValueError:
        given = " ".join(texts or ())
        kind = "whole numbers" if read is int else "numbers"
        raise FollmerError(f"{option} takes {kind} separated by commas, not {given!r}") from None


def for_targets(option: str, text: str, targets: Sequence[str]) -> tuple[list[int], str]:
    """The targets that a value applies to, and the value: COL=VALUE is for one, and VALUE for all."""
    name, equals, value = text.rpartition("=")
    try:
        return find_columns(targets, [name]) if equals else list(range(len(targets))), value
    except FollmerError:
        raise FollmerError(f"{option} names {name!r}, which is not a target ({listed(targets)})") from None


def check_file_output(path: str, *inputs: str) -> None:
    """For a model, graph or page, which unlike a table cannot go to standard output."""
    if path == "-":
        raise FollmerError("only tables can go to standard output; name a file")
    check_output_path(path, inputs)
