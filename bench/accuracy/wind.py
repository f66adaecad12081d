"""Scenarios for a day of wind power in GEFCom2014 (Hong and others, 2016): 24 targets and 250 features.

python -m bench accuracy wind DATA [--seed N]

DATA/wind.npz holds `X_train`, `y_train`, `X_test` and `y_test`. Each test day gets 100 scenarios. The scores
are the biased estimators, as published work on this data has them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

from bench.common.machine import RESULTS
from bench.common.report import judged, markdown, publish
from follmer import FollmerRegressor

SCENARIOS = 100


def day_scores(draws: np.ndarray, y: np.ndarray) -> list[float]:
    """CRPS, the energy score and the variogram score of order ½, from (scenarios, hours)."""
    crps, energy = (
        cdist(draws, y[None], metric).mean() - cdist(draws, draws, metric).mean() / 2
        for metric in ("cityblock", "euclidean")
    )
    drawn, seen = (np.abs(own[:, None] - own[..., None]) ** 0.5 for own in (draws, y[None]))
    return [100 * crps / len(y), 100 * energy, ((drawn.mean(axis=0) - seen) ** 2).sum()]


def draw_picture(draws: np.ndarray, y: np.ndarray) -> None:
    figure = Figure(figsize=(9.6, 2.6), layout="constrained")
    for axes, day in zip(figure.subplots(1, 4, sharey=True), range(0, len(y), len(y) // 4), strict=False):
        axes.plot(draws[day, :40].T, color="C0", linewidth=0.5, alpha=0.5)
        axes.plot(y[day], color="black")
        axes.set(xlabel="hour", title=f"test day {day}")
    figure.supylabel("share of capacity", fontsize=10)
    figure.savefig(RESULTS / "accuracy-wind.png", dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    data, start = np.load(given.data / "wind.npz"), time.process_time()
    model = FollmerRegressor(random_state=given.seed, threads=1).fit(data["X_train"], data["y_train"])
    seconds = time.process_time() - start
    draws, y = model.sample(data["X_test"], SCENARIOS, given.seed), data["y_test"]
    crps, energy, variogram = np.mean([day_scores(*day) for day in zip(draws, y, strict=True)], axis=0)
    found = {"crps": crps, "energy": energy, "variogram": variogram, "seconds": seconds}
    found |= {"least": draws.min(), "greatest": draws.max()}
    cells = {
        "CRPS × 100": f"{crps:.2f}",
        "energy × 100": judged(energy, "{:.2f}", most=49),
        "variogram": f"{variogram:.2f}",
        "range of the draws": f"{draws.min():.4g} to {draws.max():.4g}",
        "fit, CPU seconds": judged(seconds, "{:.0f}", most=180),
    }
    draw_picture(draws, y)
    picture = "![Scenarios, with the outcome in black](accuracy-wind.png)"
    publish(
        "accuracy-wind",
        [found],
        markdown(f"On {len(y)} test days, with seed {given.seed}:", [cells]) + picture,
    )
