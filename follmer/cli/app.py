"""The commands, and parsing the arguments for one of them."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from importlib import import_module
from typing import Annotated, Any

import typer

import follmer
from follmer.cli import terminal

# Each is the function of its name in the module of its name. Only the one that runs is imported.
COMMANDS = (
    "demo",
    "fit",
    "sample",
    "predict",
    "totals",
    "evaluate",
    "backtest",
    "calibrate",
    "bootstrap",
    "confidence",
    "effect",
    "distill",
    "export",
    "bench",
    "info",
)

_UsageError: Any = typer.BadParameter.__base__  # typer exports only this kind of it


def run(arguments: list[str]) -> int:
    named = [name for name in arguments[:1] if name in COMMANDS]
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback(help=follmer.__doc__)(_top_level)
    for name in named or COMMANDS:
        app.command(name)(_with_groups(getattr(import_module(f"follmer.cli.{name}"), name)))
    group = typer.main.get_command(app)
    try:
        with group.make_context("follmer", arguments or ["--help"]) as context:
            group.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except _UsageError as error:
        terminal.error(f"{error.format_message()} (see `{' '.join(['follmer', *named])} --help`)")
        return 2
    return 0


def _show_version(asked: bool) -> None:
    if asked:
        print(f"follmer {follmer.__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a parameter be a dataclass whose fields are options, so that commands can share a set of them."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: own[name].annotation for name in own if is_dataclass(own[name].annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in own
        for parameter in members.get(name, {name: own[name]}).values()
    ]

    def call(**given: Any) -> None:
        built = {
            name: groups[name](**{field: given.pop(field) for field in members[name]}) for name in groups
        }
        command(**given, **built)

    call.__doc__ = command.__doc__
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return call
