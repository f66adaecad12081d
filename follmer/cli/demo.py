"""`follmer demo`."""

import time

import numpy as np

from follmer.cli import terminal
from follmer.cli.info import describe_solver
from follmer.cli.options import Backend, Quiet, Seed, Threads
from follmer.engine import sampling
from follmer.engine.laws import drawing_path
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.progress import progress_bar
from follmer.tables.training import prepare
from follmer.train.fit import fit_model
from follmer.train.settings import Settings

_HELD_OUT = 110
_DRAWS = 20_000
_SHOWN = 5
_LEVELS = (0.5, 0.8, 0.9, 0.95)


def demo(backend: Backend = "auto", threads: Threads = None, seed: Seed = 0, quiet: Quiet = False) -> None:
    """Fit scikit-learn's diabetes data, sample it, and check the draws against held-out patients."""
    options = Options(backend=backend, threads=threads)
    seed = sampling.resolve_seed(seed)
    model, features, outcomes = fit_diabetes(seed, threads, quiet)
    sampling.sample(model, features, 64, seed, options)  # the first call loads or compiles the kernel
    start = time.perf_counter()
    draws = sampling.sample(model, features, _DRAWS, seed, options)[0, :, :, 0]
    rate = draws.size / (time.perf_counter() - start)

    fitted = len(model.encoder.names)
    print(f"Diabetes: the disease's progression in a year, from {fitted} measurements of each patient.")
    print(f"Fitted on {model.record['rows']} patients, with {_HELD_OUT} held out.")
    print(f"Solver: {describe_solver(model.solver)}.\n")
    quantiles = np.quantile(draws[:_SHOWN], [0.05, 0.5, 0.95], axis=1)
    patients = [(at + 1, *(f"{y:.0f}" for y in (*quantiles[:, at], outcomes[at]))) for at in range(_SHOWN)]
    terminal.print_table([("held-out patient", "5%", "median", "95%", "outcome"), *patients], numeric=True)
    print()
    coverage = [_coverage(draws, outcomes, level) for level in _LEVELS]
    terminal.print_table(
        [("interval", "held-out coverage", "if calibrated", "mean width"), *coverage], numeric=True
    )
    path = drawing_path(model, options, _DRAWS)
    print(f"\nThroughput: {terminal.per_second(rate)} draws/s over {draws.size:,} draws ({path}).")
    print("For your own table: follmer fit TRAIN.csv --target COLUMN -o model.follmer")


def fit_diabetes(seed: int, threads: int | None, quiet: bool) -> tuple[Model, np.ndarray, np.ndarray]:
    """The model, and the held-out rows' encoded features and outcomes."""
    from sklearn.datasets import load_diabetes

    terminal.say("Fitting the diabetes data. A first run also compiles the kernels.", quiet)
    X, y = load_diabetes(return_X_y=True, scaled=False)
    held_out, used = np.split(np.random.default_rng(seed).permutation(len(y)), [_HELD_OUT])
    with progress_bar(terminal.shows_progress(quiet)) as progress:
        model = fit_model(prepare(X[used], y[used]), Settings(threads=threads), seed, progress)
    return model, model.encoder.encode(X[held_out]), y[held_out]


def _coverage(draws: np.ndarray, outcomes: np.ndarray, level: float) -> tuple[str, ...]:
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
    covered = np.mean((low <= outcomes) & (outcomes <= high))
    chance = 2 * np.sqrt(level * (1 - level) / len(outcomes))  # two standard errors
    return (
        f"{level:.0%}",
        f"{covered:.0%}",
        f"{level - chance:.0%} to {level + chance:.0%}",
        f"{np.mean(high - low):.0f}",
    )
