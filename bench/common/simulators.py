"""Four simulators of sbibm (Lueckmann and others, 2021). Each gives simulated data, then their parameters."""

import numpy as np

Pair = tuple[np.ndarray, np.ndarray]


def two_moons(rows: int, rng: np.random.Generator) -> Pair:
    theta = rng.uniform(-1, 1, (rows, 2))
    moon = rng.normal(0.1, 0.01, rows) * np.exp(1j * rng.uniform(-np.pi / 2, np.pi / 2, rows)) + 0.25
    shift = np.column_stack([-np.abs(theta.sum(axis=1)), theta[:, 1] - theta[:, 0]]) / 2**0.5
    return np.column_stack([moon.real, moon.imag]) + shift, theta


def gaussian_mixture(rows: int, rng: np.random.Generator) -> Pair:
    theta = rng.uniform(-10, 10, (rows, 2))
    return rng.normal(theta, rng.choice([1, 0.1], (rows, 1))), theta


def gaussian_linear(rows: int, rng: np.random.Generator) -> Pair:
    theta = rng.normal(0, 0.1**0.5, (rows, 10))
    return rng.normal(theta, 0.1**0.5), theta


def slcp(rows: int, rng: np.random.Generator) -> Pair:
    theta = rng.uniform(-3, 3, (rows, 5))
    (first, second), correlation = rng.standard_normal((2, rows, 4)), np.tanh(theta[:, 4:])
    noise = np.stack([first, correlation * first + np.sqrt(1 - correlation**2) * second], axis=2)
    return (theta[:, None, :2] + theta[:, None, 2:4] ** 2 * noise).reshape(rows, 8), theta


SIMULATORS = {task.__name__: task for task in (two_moons, gaussian_mixture, gaussian_linear, slcp)}
