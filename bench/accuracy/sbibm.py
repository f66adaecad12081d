"""Posteriors on four tasks of sbibm (Lueckmann and others, 2021), by a classifier's two-sample score.

python -m bench accuracy sbibm DATA [--tasks TASK ...] [--simulations N ...] [--draws N] [--seed N]

The parameters are the targets and the simulated data are the features. DATA/sbibm/TASK.npz holds
`observations` and the benchmark's `reference` draws for each. The score is the accuracy of the benchmark's
classifier at telling draws from the reference, on one 80/20 split and averaged over the observations, so 0.5
is ideal.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from bench.common.machine import RESULTS
from bench.common.report import Record, judged, markdown, publish
from bench.common.simulators import SIMULATORS
from follmer import FollmerRegressor

MARKS = {"two_moons": 0.52, "gaussian_mixture": 0.52, "gaussian_linear": 0.52, "slcp": 0.72}
SHOWN = {"slcp": [2, 3]}  # the parameters in the picture, if not the first two


def two_sample_score(draws: np.ndarray, reference: np.ndarray) -> float:
    points = (np.vstack([draws, reference]) - reference.mean(axis=0)) / reference.std(axis=0)
    labels = np.repeat([0, 1], [len(draws), len(reference)])
    seen, unseen, known, wanted = train_test_split(
        points.astype(np.float32), labels, test_size=0.2, random_state=0
    )
    classifier = MLPClassifier((10 * points.shape[1],) * 2, max_iter=1000, random_state=0)
    return classifier.fit(seen, known).score(unseen, wanted)


def measure(
    task: str, simulations: int, reference: np.ndarray, observations: np.ndarray, seed: int
) -> Record:
    start = time.process_time()
    model = FollmerRegressor(random_state=seed, threads=1)
    model.fit(*SIMULATORS[task](simulations, np.random.default_rng(seed)))
    seconds, fitted = time.process_time() - start, model.model_
    draws = model.sample(observations, reference.shape[1], seed)
    found = {
        "task": task,
        "simulations": simulations,
        "scores": [two_sample_score(*pair) for pair in zip(draws, reference, strict=True)],
        "seconds": seconds,
        "hidden": fitted.field.hidden,
        "solver_evaluations": len(fitted.solver.table),
        "evaluations": len(fitted.few_step.solver.table),
    }
    print(found, flush=True)
    return found | {"points": (reference[0], draws[0])}


def row(found: Record) -> Record:
    return {
        "task": found["task"],
        "simulations": f"{found['simulations']:,}",
        "score": judged(float(np.mean(found["scores"])), "{:.3f}", most=MARKS[found["task"]]),
        "by observation": ", ".join(f"{score:.3f}" for score in found["scores"]),
        "fit, CPU seconds": judged(found["seconds"], "{:.0f}", most=180),
        "field": "×".join(map(str, found["hidden"])),
        "evaluations a draw": f"{found['evaluations']} (solver: {found['solver_evaluations']})",
    }


def draw_picture(points: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
    figure = Figure(figsize=(2.4 * len(points), 4.8), layout="constrained")
    grid = figure.subplots(2, len(points), sharex="col", sharey="col", squeeze=False)
    for column, (task, pair) in zip(grid.T, points.items(), strict=True):
        for axes, name, own in zip(column, ("reference", "follmer"), pair, strict=True):
            axes.plot(*own[:3000, SHOWN.get(task, [0, 1])].T, ".", markersize=1)
            axes.set_title(f"{task}: {name}", fontsize=9)
    figure.savefig(RESULTS / "accuracy-sbibm.png", dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=MARKS, default=list(MARKS))
    parser.add_argument("--simulations", nargs="+", type=int, default=[30_000])
    parser.add_argument("--draws", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    records = []
    for task in given.tasks:
        stored = np.load(given.data / "sbibm" / f"{task}.npz")
        reference, observations = stored["reference"][:, : given.draws], stored["observations"]
        records += [measure(task, size, reference, observations, given.seed) for size in given.simulations]
    draw_picture({found["task"]: found.pop("points") for found in records})
    title = f"Two-sample scores, from {given.draws:,} draws for each observation, with seed {given.seed}:"
    publish("accuracy-sbibm", records, markdown(title, map(row, records)) + "![Draws](accuracy-sbibm.png)")
