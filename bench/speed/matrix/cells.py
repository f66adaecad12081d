"""What is timed: the models, their tables, and the cells. Each cell imports this, so it stays light."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TRAINING_ROWS, REPLICATES = 1000, 39
SAMPLE_SIZES = ((1, 100), (1000, 100), (1000, 1000), (1_000_000, 1))  # rows and draws


@dataclass(frozen=True)
class Shape:
    targets: int = 1
    features: int = 5
    width: int = 64


SHAPES = {
    "default": Shape(),
    "3 targets": Shape(targets=3),
    "20 targets": Shape(targets=20),
    "300 features": Shape(features=300),
    **{f"width {width}": Shape(width=width) for width in (40, 96, 200)},
}


@dataclass(frozen=True)
class Cell:
    feature: str
    interface: str
    model: str
    rows: int
    size: int = 0  # draws a row, or replicates

    @property
    def name(self) -> str:
        return " ".join(map(str, vars(self).values()))


def cells() -> Iterator[Cell]:
    both, by_data = ("Python", "command"), list(SHAPES)[:4]
    for model in SHAPES:
        for rows, draws in SAMPLE_SIZES:
            yield from (Cell("sample", interface, model, rows, draws) for interface in (*both, "ONNX"))
    yield from (Cell("sample", interface, "default", 100_000, 1) for interface in (*both, "ONNX"))
    for feature, interfaces in (("predict", both), ("log_prob", ("Python",)), ("evaluate", both)):
        for model in (*by_data, "width 200"):
            if feature != "log_prob" or SHAPES[model].targets == 1:
                sizes = (1, 1000, 100_000, 1_000_000) if model == "default" else (1000,)
                yield from (Cell(feature, way, model, rows) for rows in sizes for way in interfaces)
    yield from (Cell("fit", "Python", model, TRAINING_ROWS) for model in SHAPES)
    yield from (Cell("fit", "Python", "default", rows) for rows in (100_000, 1_000_000))
    yield from (Cell("fit", "command", "default", rows) for rows in (TRAINING_ROWS, 100_000))
    for feature, size in (("bootstrap", REPLICATES), ("distill", 0), ("export", 0)):
        rows = 0 if feature == "export" else TRAINING_ROWS
        yield Cell(feature, "command", "default", rows, size)
        yield from (
            Cell(feature, "Python", model, rows, size) for model in by_data[:: 1 + (feature == "distill")]
        )
    yield Cell("bootstrap", "Python", "default", TRAINING_ROWS, 10 * REPLICATES)
    yield Cell("bootstrap", "Python", "default", 10 * TRAINING_ROWS, REPLICATES)
    yield Cell("distill", "Python", "default", 10 * TRAINING_ROWS)


def table(shape: Shape, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """X in float32, and y: each target follows two features, with skewed and partly shared noise."""
    rng = np.random.default_rng([rows, shape.targets])
    X, own = rng.random((rows, shape.features), np.float32), np.arange(shape.targets)
    noise = rng.gamma(4.0, size=(rows, shape.targets)) + rng.standard_normal((rows, 1))
    return X, np.sin(5 * X[:, own % 5]) + (0.1 + 0.2 * X[:, (own + 1) % 5]) * noise


def stored(folder: Path, model: str, rows: int, suffix: str) -> Path:
    """A table's file. Models of one shape of data share it."""
    shape = SHAPES[model]
    return folder / f"table {shape.targets} {shape.features} {rows}{suffix}"
