"""Generators against their teachers: CRPS, modes and speed.

python -m bench.distill DATA_FOLDER [PROBLEM ...]

Each problem's figures replace its earlier ones in results/distill.json.
"""

import json
import sys
import time
from typing import Any

import numpy as np

from bench.machine import RESULTS, save_result
from bench.problems import SHAPES, UCI, simulate, uci_split
from bench.timing import fastest, without_interpolation
from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.engine.sampling import sample
from follmer.errors import FollmerError
from follmer.statistics.scores import crps
from follmer.tables.training import prepare
from follmer.train.distill import distill
from follmer.train.fit import fit_model
from follmer.train.settings import Settings

PROBLEMS = (*UCI, "M3", *SHAPES)
ONE_THREAD, SIXTEEN_STEPS = Options(threads=1), Options("multistep", 16, threads=1)
_TRAINING_ROWS, _TEST_ROWS, _DRAWS = 5000, 1000, 500
_VALLEY = 0.2  # a valley's density is under this share of the peak on each side


def split(folder: str, name: str) -> tuple[np.ndarray, ...]:
    if name in UCI:
        return uci_split(folder, name)
    rng, rows = np.random.default_rng(0), _TRAINING_ROWS + _TEST_ROWS
    if name in SHAPES:
        points = SHAPES[name](rows, rng)
        X, y = points[:, 1:], points[:, 0]
    else:
        data = simulate(name, rows, rng)
        X, y = data.X, data.y
    return X[:_TRAINING_ROWS], y[:_TRAINING_ROWS], X[_TRAINING_ROWS:], y[_TRAINING_ROWS:]


def share_between_modes(teacher: Model, model: Model, features: np.ndarray) -> float:
    """The share of the model's draws in the valleys of the teacher's density, which lie between its modes."""
    shares = []
    for row in features[:50]:
        draws = sample(teacher, row[None], 20_000, 2, ONE_THREAD).ravel()
        counts, edges = np.histogram(draws, 50, tuple(np.quantile(draws, [0.01, 0.99])))
        own = np.histogram(sample(model, row[None], 20_000, 3, ONE_THREAD), edges)[0]
        peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
        shares.append(own[counts < _VALLEY * peaks].sum() / 20_000)
    return float(np.mean(shares))


@without_interpolation
def measure(folder: str, name: str) -> dict[str, Any]:
    X, y, X_test, y_test = split(folder, name)
    data = prepare(X, y)
    teacher, features = fit_model(data, Settings(threads=1), 0), data.encoder.encode(X_test)

    def score(model: Model) -> float:
        return float(crps(sample(model, features, _DRAWS, 1, ONE_THREAD)[0, ..., 0], y_test).mean())

    result: dict[str, Any] = {"teacher": {"evaluations": len(teacher.solver.table), "crps": score(teacher)}}
    if name not in UCI:
        result["teacher"]["between_modes"] = share_between_modes(teacher, teacher, features)
    for source, conditions in (("no data", None), ("training rows", data.features)):
        start = time.process_time()
        try:
            generator = distill(teacher, conditions, 0, threads=1)
        except FollmerError as error:
            result[source] = {"refused": str(error), "seconds": time.process_time() - start}
            continue
        report = generator.record["distillation"] | {"seconds": time.process_time() - start}
        timed = np.resize(features, (200, features.shape[1]))
        times = fastest(
            {
                "teacher": lambda: sample(teacher, timed, 1000, 0, SIXTEEN_STEPS),  # noqa: B023
                "generator": lambda: sample(generator, timed, 1000, 0, ONE_THREAD),  # noqa: B023
            }
        )
        result[source] = report | {
            "crps_change": score(generator) / result["teacher"]["crps"] - 1,
            "draws_per_second": 200_000 / times["generator"],
            "speed_over_16_steps": times["teacher"] / times["generator"],
        }
        if name not in UCI:
            result[source]["between_modes"] = share_between_modes(teacher, generator, features)
    return result


def main(folder: str, *names: str) -> None:
    saved = RESULTS / "distill.json"
    results = json.loads(saved.read_text())["data"] if saved.exists() else {}
    for name in names or PROBLEMS:
        results[name] = measure(folder, name)
        for source, figures in results[name].items():
            shown = {key: float(f"{v:.3g}") if isinstance(v, float) else v for key, v in figures.items()}
            print(name, source, shown, flush=True)
    save_result("distill", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
