"""The README's picture, drawn by running the README's example."""

import re

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from bench.common.report import DOCS

POLICIES = {"#1b9e77": (0.3, 0.2), "#7570b3": (0.6, 0.5), "#d95f02": (0.9, 0.8)}  # risk and size, by colour


def main() -> None:
    example: dict = {}
    exec(
        re.findall(r"```python\n(.*?)```", (DOCS.parent / "README.md").read_text("utf-8"), re.DOTALL)[0],
        example,
    )
    figure = Figure((10, 3), layout="constrained")
    left, right = figure.subplots(1, 2)

    amounts = np.geomspace(50, 20_000, 100)
    for colour, (risk, size) in POLICIES.items():
        fitted = example["model"].exceedance([[risk, size]] * len(amounts), amounts)
        true = (0.02 + 0.3 * risk**2) * stats.norm.sf(np.log(amounts), 6 + 2 * size, 0.8)
        left.plot(amounts, fitted, color=colour, label=f"risk {risk}, size {size}")
        left.plot(amounts, true, color=colour, linestyle=":")
    left.set(xscale="log", xlabel="amount", ylabel="chance of a larger claim")
    left.set_title("Three policies: fitted, and true (dotted)")
    left.legend(frameon=False)

    totals = example["totals"]
    point = totals.quantile(0.995)[0] / 1e6
    right.hist(totals.draws[0] / 1e6, 60, color="#2166ac", alpha=0.6)
    right.axvline(point, color="#24292f", label=f"99.5%: {point:.1f}")
    right.set(
        xlabel="total claims, millions", ylabel="scenarios", title="100,000 policies, under the fitted model"
    )
    right.legend(frameon=False, loc="upper left")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "book.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
