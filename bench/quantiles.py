"""What the flow map's answers cost, beside 200 fully integrated draws a row.

python -m bench.quantiles [ROWS] [THREADS]
"""

import sys

import numpy as np

from bench.machine import save_result
from bench.problems import simulate
from bench.timing import best_seconds, without_interpolation
from follmer import FollmerRegressor

LEVELS = np.array([0.05, 0.5, 0.95])
DRAWS = 200
TRAINING_ROWS = 5000


@without_interpolation
def measure(problem: str, rows: int, threads: int) -> dict[str, object]:
    rng = np.random.default_rng(0)
    training, test = simulate(problem, TRAINING_ROWS, rng), simulate(problem, rows, rng)
    model, X = FollmerRegressor(random_state=0, threads=threads).fit(training.X, training.y), test.X

    few = X[:2000]
    below = model.sample(few, DRAWS, 0)[:, None] <= model.predict_quantiles(few, LEVELS)[..., None]
    np.testing.assert_allclose(below.mean(axis=(0, 2)), LEVELS, atol=0.005)

    seconds = {
        "draws": best_seconds(lambda: model.sample(X, DRAWS, 0), 2),
        "quantiles": best_seconds(lambda: model.predict_quantiles(X, LEVELS), 5),
        "mean": best_seconds(lambda: model.predict(X), 1),
        "cdf": best_seconds(lambda: model.cdf(X, test.y), 2),
        "one row, 100 draws": best_seconds(lambda: model.sample(X[:1], 100, 0), 1000),
    }
    return {
        "evaluations": len(model.model_.solver.table),
        "seconds": seconds,
        "quantiles over draws": seconds["quantiles"] / seconds["draws"],
    }


def main(rows: int = 100_000, threads: int = 1) -> None:
    problems = {}
    for problem in ("M1", "M2", "M3"):
        problems[problem] = measure(problem, rows, threads)
        print(problem, problems[problem])
    save_result("quantiles", {"rows": rows, "threads": threads, "draws": DRAWS, "problems": problems})


if __name__ == "__main__":
    main(*(int(float(argument)) for argument in sys.argv[1:]))
