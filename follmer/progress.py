"""A progress bar for long jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str, float], None]  # the stage's name, and the share of it that is done


def silent(stage: str, done: float) -> None:
    """Shows no progress."""


@contextmanager
def progress_bar(shown: bool = True) -> Iterator[Progress]:
    """Draws one bar for each stage on standard error."""
    if not shown:
        yield silent
        return

    from rich import progress
    from rich.console import Console
    from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        tasks: dict[str, TaskID] = {}

        def advance(stage: str, done: float) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=1.0)
            bars.update(tasks[stage], completed=done)

        yield advance
