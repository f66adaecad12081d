"""The options for images. They stand apart from the commands' work, so that tables never import torch."""

from dataclasses import MISSING, dataclass, fields
from typing import Annotated, Any

from typer import Option

from follmer.errors import FollmerError


def _option(text: str, metavar: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Images")


@dataclass(frozen=True)
class Arrays:
    given: Annotated[
        str | None,
        _option(
            "The labels, vectors or images to be inpainted. Default: the only array that could be.", "ARRAY"
        ),
    ] = None
    mask: Annotated[
        str | None, _option("True where a pixel is observed. Default: any array called mask.", "ARRAY")
    ] = None


@dataclass(frozen=True)
class ImageTraining:
    width: Annotated[int | None, _option("Channels in the U-Net's first level. Default: 32.", "N")] = None
    batch_size: Annotated[int | None, _option("Images in a step. Default: 128.", "N")] = None
    precision: Annotated[str | None, _option("auto, for mixed precision, or float32.", "NAME")] = None
    checkpoint: Annotated[
        str | None,
        _option("Holds the training's state until the end. Default: the output's name + .parts.", "FOLDER"),
    ] = None


def changed(group: Any) -> dict[str, Any]:
    """The options of a set that do not have their defaults."""
    values = ((part, getattr(group, part.name)) for part in fields(group))
    return {part.name: value for part, value in values if part.default not in (MISSING, value)}


def refuse(options: dict[str, Any], kind: str) -> None:
    """Options that would otherwise be ignored."""
    for name, value in options.items():
        if value is not None:
            raise FollmerError(f"--{'no-' * (value is False)}{name.replace('_', '-')} is only for {kind}")
