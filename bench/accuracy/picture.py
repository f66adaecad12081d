"""The README's picture, from the README's example."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from bench.common.report import DOCS
from follmer import FollmerRegressor

if __name__ == "__main__":
    seen, X, outcomes, y = train_test_split(*load_diabetes(return_X_y=True), test_size=100, random_state=0)
    model = FollmerRegressor(random_state=0).fit(seen, outcomes)
    order = np.argsort(model.predict(X))
    X, y, places = X[order], y[order], np.arange(len(y))
    low, middle, high = model.predict_quantiles(X, [0.05, 0.5, 0.95]).T

    figure = Figure((10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    left.vlines(places, low, high, "#2166ac", alpha=0.3, linewidth=3, label="90% interval")
    left.plot(places, middle, color="#2166ac", label="median")
    left.scatter(places, y, 9, "#24292f", label=f"outcome ({((low <= y) & (y <= high)).mean():.0%} inside)")
    left.set(xlabel="held-out patients, by predicted mean", ylabel="disease progression", xticks=[])
    values = np.arange(400.0)
    for row, colour in ((8, "#1b9e77"), (55, "#7570b3"), (95, "#d95f02")):
        left.vlines(row, low[row], high[row], colour, linewidth=3)
        mass = np.exp(model.log_prob(X[[row] * len(values)], values))
        right.fill_between(values[1:], mass[1:], color=colour, alpha=0.45)
    right.set(
        xlabel="disease progression", ylabel="probability", yticks=[], ylim=0, title="three of the patients"
    )
    left.legend(frameon=False, loc="upper left")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "diabetes.png", dpi=110)
