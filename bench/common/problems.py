"""The data of the experiments: the UCI splits, and the papers' simulated laws."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

UCI = ("yacht", "energy", "concrete", "wine_red", "power", "kin8nm", "naval")
UCI_FOLDS = 5


def uci_split(folder: str | Path, name: str, fold: int = 0) -> tuple[np.ndarray, ...]:
    """Training X and y, then test X and y. A file ends with its target and five test-row flags."""
    table = np.loadtxt(Path(folder, f"{name}.csv"), delimiter=",", skiprows=1)
    X, y, test = table[:, : -UCI_FOLDS - 1], table[:, -UCI_FOLDS - 1], table[:, fold - UCI_FOLDS] == 1
    return X[~test], y[~test], X[test], y[test]


@dataclass(frozen=True)
class Simulated:
    X: np.ndarray
    y: np.ndarray
    mean: np.ndarray  # the true conditional mean and standard deviation of each row
    deviation: np.ndarray


def simulate(name: str, rows: int, rng: np.random.Generator) -> Simulated:
    """M1, M2 or M3 of the Föllmer paper's section 5.2."""
    X, noise = rng.normal(size=(rows, 1 if name == "M3" else 5)), rng.normal(size=rows)
    x = X.T
    if name == "M3":
        y = x[0] * rng.choice([-1, 1], rows) + 0.25 * noise
        return Simulated(X, y, np.zeros(rows), np.hypot(x[0], 0.25))
    mean = x[0] ** 2 + np.exp(x[1] + 0.25 * x[2]) + (np.cos(x[3] + x[4]) if name == "M1" else x[3] - x[4])
    deviation = np.ones(rows) if name == "M1" else 0.5 + 0.5 * x[1] ** 2 + 0.5 * x[4] ** 2
    return Simulated(X, mean + deviation * noise, mean, deviation)


def _polar(radius: np.ndarray, angle: np.ndarray) -> np.ndarray:
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


def _squares(rows: int, rng: np.random.Generator) -> np.ndarray:
    return rng.choice([(2, 0), (-2, 0), (0, 2), (0, -2)], rows) + rng.uniform(-0.5, 0.5, (rows, 2))


def _checkerboard(rows: int, rng: np.random.Generator) -> np.ndarray:
    filled = [(i, j) for i in range(4) for j in range(4) if (i + j) % 2 == 0]
    return 2 * (rng.choice(filled, rows) + rng.random((rows, 2))) - 4


def _pinwheel(rows: int, rng: np.random.Generator) -> np.ndarray:
    radial, tangential = rng.normal(1, 0.3, rows), rng.normal(0, 0.1, rows)
    angle = 2 * np.pi / 5 * rng.integers(5, size=rows) + 0.25 * np.exp(radial)
    return 2 * (_polar(radial, -angle) + _polar(tangential, np.pi / 2 - angle))


def _rings(rows: int, rng: np.random.Generator) -> np.ndarray:
    circles = _polar(rng.choice([0.75, 1.5, 2.25, 3], rows), rng.uniform(0, 2 * np.pi, rows))
    return circles + rng.normal(0, 0.08, (rows, 2))


def _swiss_roll(rows: int, rng: np.random.Generator) -> np.ndarray:
    turn = 1.5 * np.pi * (1 + 2 * rng.random(rows))
    return (_polar(turn, turn) + rng.normal(size=(rows, 2))) / 5


# Section 5.1. Each gives (rows, 2): the response, then the condition.
SHAPES: dict[str, Callable[[int, np.random.Generator], np.ndarray]] = {
    "4 squares": _squares,
    "checkerboard": _checkerboard,
    "pinwheel": _pinwheel,
    "rings": _rings,
    "Swiss roll": _swiss_roll,
}


@dataclass(frozen=True)
class Regression:
    """`y = mean(X)` + standard normal noise. `mean` takes the features as (columns, rows)."""

    columns: int
    uniform: bool  # the features are uniform on [0, 1], or else standard normal
    mean: Callable[[np.ndarray], np.ndarray]

    def draw(self, rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """X, y and the true mean."""
        X = rng.random((rows, self.columns)) if self.uniform else rng.normal(size=(rows, self.columns))
        return X, self.mean(X.T) + rng.normal(size=rows), self.mean(X.T)


_LINEAR = np.random.default_rng(0).uniform(-1, 1, 11)


def _ten_two(x: np.ndarray) -> np.ndarray:
    waves = 2 * np.sin(np.pi * (x[3] + 2 * x[4])) - 5 * np.abs(x[5] - 0.5)
    return 3 * x[0] + 4 * (x[1] - 0.5) ** 2 - x[2] ** 2 + waves + np.exp(x[6:].sum(axis=0) / 10)


def _ten_three(x: np.ndarray) -> np.ndarray:
    return sum(np.sin(2 * a + b) + (np.cos(c) + d**2) * e / 2 for a, b, c, d, e in (x[:5], x[5:])) / 2


# The Deep Bootstrap paper's section 4.
BOOTSTRAP_PROBLEMS = {
    "5-D (I)": Regression(
        5, True, lambda x: (2 * x[0] - x[1] + 1) ** 2 + np.abs(x[2] - 5) + np.exp(x[3] + x[4] / 2)
    ),
    "5-D (II)": Regression(
        5, False, lambda x: (2 * x[0] - 1) ** 2 - x[1] ** 3 + np.exp(x[2:].sum(axis=0) / 10)
    ),
    "10-D (I)": Regression(10, False, lambda x: _LINEAR[:10] @ x + _LINEAR[10]),
    "10-D (II)": Regression(10, True, _ten_two),
    "10-D (III)": Regression(10, False, _ten_three),
}
