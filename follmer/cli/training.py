"""The options of any command that fits a table, and reading that table."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from follmer.cli import terminal
from follmer.cli.options import Backend, Threads, comma_separated, for_targets, limit_torch_threads
from follmer.cli.reading import read_whole
from follmer.engine.path import OBJECTIVES
from follmer.errors import FollmerError
from follmer.fitter import Fitter
from follmer.phrases import counted
from follmer.tables.training import TrainingSet, split_columns
from follmer.train.settings import Limits, Settings

_DEFAULT = Settings()


def _column(text: str) -> Any:
    return Option(metavar="COL", help=text, rich_help_panel="Columns")


def _setting(text: str, metavar: str | None = None) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="The model")


@dataclass(frozen=True)
class Training:
    target: Annotated[
        list[str], _column("The response, or the array of images. Repeat it to draw several columns jointly.")
    ]
    drop: Annotated[list[str] | None, _column("Leave a column out. Repeatable.")] = None
    categorical: Annotated[
        list[str] | None, _column("Read a column as categories, though it looks like numbers. Repeatable.")
    ] = None
    weight: Annotated[str | None, _column("The rows' weights.")] = None
    group: Annotated[str | None, _column("Rows that share its value stay in one fold.")] = None
    exposure: Annotated[str | None, _column("Multiplies the rate of events, as a policy's length does.")] = (
        None
    )
    time: Annotated[
        str,
        _column("The column that orders the rows, for forecasts. auto takes a lone date column; or none."),
    ] = "auto"
    bounds: Annotated[
        list[str] | None,
        _setting(
            "Limits for the targets: 0,1 or 0, or none. Put COL= first for one target. Default: learnt.",
            "LOW,HIGH",
        ),
    ] = None
    discrete: Annotated[bool, _setting("Keep whole numbers whole, and keep point masses.")] = (
        _DEFAULT.discrete
    )
    location_scale: Annotated[bool, _setting("Without it, the model is the papers' plain field.")] = (
        _DEFAULT.location_scale
    )
    hidden: Annotated[
        str | None,
        _setting("The field's layers. Default: 64,64, or more where held-out rows gain.", "WIDTHS"),
    ] = None
    objective: Annotated[str, _setting(f"One of {', '.join(OBJECTIVES)}.", "NAME")] = _DEFAULT.objective
    learning_rate: Annotated[float, _setting("Adam's starting rate.", "RATE")] = _DEFAULT.learning_rate
    max_steps: Annotated[
        int | None, _setting("Training steps for each network. Default: set by the table's size.", "N")
    ] = _DEFAULT.max_steps
    backend: Backend = _DEFAULT.backend
    threads: Threads = _DEFAULT.threads

    def settings(self) -> Settings:
        settings = Settings(
            hidden=None if self.hidden is None else tuple(comma_separated("--hidden", [self.hidden], int)),
            objective=self.objective,
            location_scale=self.location_scale,
            bounds=self._bounds_by_target(),
            discrete=self.discrete,
            learning_rate=self.learning_rate,
            max_steps=self.max_steps,
            backend=self.backend,
            threads=self.threads,
        )
        limit_torch_threads(self.backend, self.threads)
        return settings

    def parameters(self) -> dict[str, Any]:
        """As `FollmerRegressor` takes them."""
        time = None if self.time == "none" else self.time
        columns = {"categorical": self.categorical, "exposure": self.exposure, "time": time}
        return vars(self.settings()) | columns

    def read(
        self, path: str, encoding: str, sheet: str | None, quiet: bool, target_means: bool = True
    ) -> TrainingSet:
        """The prepared table, after showing how each column was read."""
        roles = {"weight": self.weight, "group": self.group}
        others = [(name, role) for role, name in roles.items() if name is not None]
        others += [(name, "dropped") for name in self.drop or ()]
        needed = [*self.target, *dict(others), *(self.categorical or ())]
        table = read_whole(path, encoding, needed, answered_by_row=False, sheet=sheet)
        columns = split_columns(table, self.target, self.drop or (), self.weight, self.group)
        data = Fitter(**self.parameters())._training_set(*columns, target_means)
        described = [*data.encoder.describe(), *((name, "target") for name in data.target_names), *others]
        terminal.say(f"Using {len(data.targets):,} of {counted(len(table), 'row')}.", quiet)
        for line in terminal.aligned(described):
            terminal.say(f"  {line}", quiet)
        for notice in data.notices:
            terminal.warn(notice)
        # In Python, the model of one target then answers as one fitted on a 1-D y does.
        return replace(data, flat=len(self.target) == 1)

    def _bounds_by_target(self) -> dict[int, Limits]:
        """Bounds for one target override those for all. A target that is left out has its bounds learnt."""
        bounds: dict[int, Limits] = {}
        for text in sorted(self.bounds or (), key=lambda text: "=" in text):
            places, pair = for_targets("--bounds", text, self.target)
            bounds |= dict.fromkeys(places, _limits(pair))
        return bounds


def _limits(pair: str) -> Limits:
    if pair.strip().lower() == "none":
        return None, None
    try:
        lower, upper = (float(end) if end.strip() else None for end in pair.split(","))
    except ValueError:
        raise FollmerError(
            f"--bounds takes LOW,HIGH, of which either may be empty, or none; not {pair!r}"
        ) from None
    return lower, upper
