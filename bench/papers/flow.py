"""The Föllmer paper's Tables 1 to 3 and Figure 1, from default fits, by the ODE and by the SDE.

python -m bench papers flow shapes
python -m bench papers flow moments
python -m bench papers flow wine DATA
"""

import sys
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from bench.common.machine import RESULTS
from bench.common.problems import SHAPES, simulate
from bench.common.report import Record, judged, markdown, publish
from follmer import FollmerRegressor

ROWS, DRAWS, SEEDS = 5000, 200, 5
SOLVERS = {"ODE": None, "SDE": "euler-maruyama"}

PAPER_SHAPES = dict(
    zip(SHAPES, [(0.134, 0.126), (0.234, 0.240), (0.255, 0.256), (0.082, 0.093), (0.186, 0.116)], strict=True)
)
# The paper's mean and standard deviation errors by the ODE, and this project's limit on the second.
PAPER_MOMENTS = {"M1": (0.065, 0.007, 0.007), "M2": (0.327, 0.007, 0.07), "M3": (0.009, 0.002, 0.001)}
PAPER_WINE = {0.9: (0.8985, 0.8692), 0.95: (0.94, 0.9215), 0.99: (0.9877, 0.98)}

_GRID = np.linspace(-4, 4, 200)


def _bells(points: np.ndarray, centres: np.ndarray, bandwidth: float) -> np.ndarray:
    return np.exp(-0.5 * ((points[:, None] - centres) / bandwidth) ** 2)


def total_variation(draws: np.ndarray, data: np.ndarray) -> float:
    """Each row's kernel density, against that row's slice of a two-dimensional one of the data.

    Bandwidths follow scikit-learn's `scott` rule, which does not scale with the data.
    """
    joint, own = len(data) ** (-1 / 6), draws.shape[1] ** (-1 / 5)
    slices = _bells(data[:, 1], data[:, 1], joint) @ _bells(data[:, 0], _GRID, joint)
    found = np.array([_bells(row, _GRID, own).sum(axis=0) for row in draws])
    found, slices = (density / density.sum(axis=1, keepdims=True) for density in (found, slices))
    return float(np.abs(found - slices).sum(axis=1).mean() / 2)


def shapes() -> None:
    from matplotlib.figure import Figure

    figure, records = Figure((10, 6.2), layout="constrained"), []
    for axes, (name, draw) in zip(figure.subplots(3, len(SHAPES)).T, SHAPES.items(), strict=True):
        rng = np.random.default_rng(0)
        data, plenty = draw(ROWS, rng), draw(1_000_000, rng)
        model = FollmerRegressor(random_state=0).fit(data[:, 1:], data[:, 0])
        draws = {kind: model.sample(data[:, 1:], DRAWS, 0, solver=solver) for kind, solver in SOLVERS.items()}
        # An exact sampler, to within the spacing of a million true points.
        exact = plenty[KDTree(plenty[:, 1:]).query(data[:, 1:], DRAWS)[1], 0]
        records.append(
            {"shape": name} | {k: total_variation(v, data) for k, v in (draws | {"exact": exact}).items()}
        )
        for axis, (kind, x) in zip(axes, ({"data": data} | draws).items(), strict=True):
            axis.scatter(
                x[:, 0], data[:, 1], 1, "#24292f" if kind == "data" else "#2166ac", alpha=0.5, linewidths=0
            )
            axis.set(
                xlim=(-4.3, 4.3), ylim=(-4.3, 4.3), xticks=[], yticks=[], aspect=1, title=f"{name}: {kind}"
            )
    figure.savefig(RESULTS / "papers-shapes.png", dpi=90)

    def row(found: Record) -> Record:
        cells: Record = {"shape": found["shape"]}
        for kind, printed in zip(SOLVERS, PAPER_SHAPES[found["shape"]], strict=True):
            limit = max(printed, found["exact"] + 0.01)
            cells |= {kind: judged(found[kind], "{:.3f}", most=limit), f"paper, {kind}": f"{printed:.3f}"}
        return cells | {"exact sampler": f"{found['exact']:.3f}"}

    publish("papers-shapes", records, markdown("Mean total variation:", map(row, records)))


def moments() -> None:
    records = []
    for name in PAPER_MOMENTS:
        for seed in range(SEEDS):
            rng = np.random.default_rng([seed, 1])
            train, test = simulate(name, ROWS, rng), simulate(name, ROWS, rng)
            model = FollmerRegressor(random_state=seed).fit(train.X, train.y)
            for kind, solver in SOLVERS.items():
                draws = model.sample(test.X, DRAWS if solver else 20 * DRAWS, seed, solver=solver)
                mean = draws.mean(axis=1) if solver else model.predict(test.X)
                errors = (mean - test.mean) ** 2, (draws.std(axis=1, ddof=1) - test.deviation) ** 2
                records.append(
                    {
                        "model": name,
                        "seed": seed,
                        "by": kind,
                        "mean": errors[0].mean(),
                        "sd": errors[1].mean(),
                    }
                )
                print(records[-1], flush=True)

    def row(name: str) -> Record:
        printed, cells = PAPER_MOMENTS[name], {"model": name}
        for key, paper, limit in (("mean", printed[0], printed[0] / 2), ("sd", *printed[1:])):
            ode, sde = (
                [r[key] for r in records if (r["model"], r["by"]) == (name, kind)] for kind in SOLVERS
            )
            cells |= {
                f"{key}: ODE": judged(np.mean(ode), "{:.4f}", most=limit),
                f"{key}: median seed": f"{np.median(ode):.4f}",
                f"{key}: SDE": f"{np.mean(sde):.4f}",
                f"{key}: paper": f"{paper:.3f}",
            }
        return cells

    title = f"Squared error of the conditional mean and standard deviation, over {SEEDS} seeds:"
    publish("papers-moments", records, markdown(title, map(row, PAPER_MOMENTS)))


def wine(folder: str) -> None:
    files = (Path(folder, f"winequality-{colour}.csv") for colour in ("red", "white"))
    table, records = np.vstack([np.loadtxt(file, delimiter=";", skiprows=1) for file in files]), []
    for seed in range(SEEDS):
        test, train = np.split(np.random.default_rng(seed).permutation(table), [650])
        model = FollmerRegressor(random_state=seed).fit(train[:, :-1], train[:, -1])
        for level in PAPER_WINE:
            for kind, solver in SOLVERS.items():
                low, high = model.predict_interval(test[:, :-1], level, "student-t", solver=solver).T
                covered = (low <= test[:, -1]) & (test[:, -1] <= high)
                records.append({"seed": seed, "level": level, "by": kind, "coverage": covered.mean()})

    def row(level: float) -> Record:
        cells = {"level": f"{level:.0%}"}
        for kind, printed in zip(SOLVERS, PAPER_WINE[level], strict=True):
            found = np.mean([r["coverage"] for r in records if (r["level"], r["by"]) == (level, kind)])
            cells |= {
                kind: judged(found, "{:.2%}", level - 0.015, level + 0.015),
                f"paper, {kind}": f"{printed:.2%}",
            }
        return cells

    publish("papers-wine", records, markdown(f"Coverage over {SEEDS} splits:", map(row, PAPER_WINE)))


if __name__ == "__main__":
    {"shapes": shapes, "moments": moments, "wine": wine}[sys.argv[1]](*sys.argv[2:])
