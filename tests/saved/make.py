"""Adds small models of the current format, with their answers: `python -m tests.saved.make`.

Run it for each new format or kind of model. A file that exists is never written again.
"""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from follmer import DeepBootstrap, FollmerRegressor, ImageFlow, load
from follmer.engine.container import FORMAT_VERSION
from follmer.train.policy import CONDITIONER

QUERY = pd.DataFrame(
    {
        "size": [-1.0, 0.3, np.nan, 2.0],
        "shop": ["north", "south", "east", "south"],
        "day": pd.to_datetime(["2024-01-05", "2024-01-20", "2024-02-11", "2024-03-01"]),
    }
)
YEARS = [0.2, 1.0, 0.0, 30.0]
PICTURES = np.random.default_rng(0).random((40, 16, 18, 3))


def answers(model, version=FORMAT_VERSION):
    """The same on every chip. Format 1's were saved with bfloat16 products, which any chip can emulate."""
    with mock.patch("follmer.engine.backends.HAS_BF16_DOT", version == 1):
        return _answers(model)


def _answers(model):
    if model.model_.kind.startswith("image"):
        masked = np.where(np.eye(16, 18)[..., None], PICTURES[:1], np.nan)
        given = masked if model.model_.conditioning.kind == "mask" else ["b"]
        return {"row means": model.sample(given, 2, random_state=5, precision="float32").mean(axis=3)}
    if hasattr(model, "confidence"):
        return {"interval": model.confidence_interval(QUERY, 0.6, "symmetric")} | _answers(model.predictor_)
    rows = QUERY if model.model_.encoder.exposure is None else QUERY.assign(years=YEARS)
    found = {
        "quantiles": model.predict_quantiles(rows, [0.1, 0.5, 0.9]),
        "prediction interval": model.predict_interval(rows, 0.8),
        "draws": model.sample(rows, 3, random_state=5, precision="float32"),
        "default draws": model.sample(rows, 6, random_state=5),
        "mean": model.predict(rows),
    }
    if model.model_.targets == 1:
        y = np.array([0.0, 2, 0, 5])
        found |= {"cdf": model.cdf(rows, y), "likelihood": np.exp(model.log_prob(rows, y))}
    return found


if __name__ == "__main__":
    rng, folder = np.random.default_rng(0), Path(__file__).parent / f"format-{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    size = rng.normal(size=800)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(800) < 0.1, np.nan, size),
            "shop": rng.choice(["north", "south", "east"], 800),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(70, size=800), "D"),
        }
    )
    y = np.exp(1.2 * size + (np.sin(9 * size) > 0) + 0.2 * rng.normal(size=800)) * (X["shop"] != "east")
    pair = pd.DataFrame({"count": rng.poisson(np.exp(size / 2)), "level": size + rng.normal(size=800)})
    small = {"hidden": (12, 12), "max_steps": 600, "random_state": 0}
    years = rng.uniform(0.1, 2, 800)
    visits = rng.poisson(3 * years * np.exp(size / 2))
    price = np.where(
        rng.random(800) < 0.2, 0, size + np.where(size > 0, 1, -1) * rng.gamma(2, size=800)
    ).round(1)
    sizes = np.array([1.0, 2, 5, 20, 50])[np.digitize(size + rng.normal(size=800), [-2, -0.7, 0.7, 2])]
    several = pair.assign(claim=y, size=sizes, top=pair["level"] + rng.gamma(2, size=800))
    narrow = replace(CONDITIONER, hidden=(8, 8), event_hidden=(8, 8))
    with mock.patch("follmer.train.crossfit.CONDITIONER", narrow):
        flow = FollmerRegressor(**small).fit(X[:700], y[:700]).calibrate(X[700:], y[700:])
        models = {
            "flow": flow,
            "plain": FollmerRegressor(location_scale=False, objective="velocity", **small).fit(X, pair),
            "generator": flow.distill(X, 0, hidden=(16, 16), tolerance=0.3),
            "bootstrap": DeepBootstrap(FollmerRegressor(**small), 3).fit(X, pair["level"]),
            "exposure": FollmerRegressor(exposure="years", **small).fit(X.assign(years=years), visits),
            "knots": FollmerRegressor(**small | {"max_steps": 3000}).fit(X, price),
            "several": FollmerRegressor(**small).fit(X, several),
        }
    assert models["knots"].model_.knots.generator, "this model is here for its generated knots"
    tiny = {"width": 2, "max_steps": 100, "batch_size": 8, "random_state": 0}
    painter = ImageFlow(**tiny).fit(None, PICTURES, mask=np.eye(16, 18))
    models["image-flow"] = ImageFlow(**tiny).fit(["a", "b"] * 20, PICTURES)
    models["image-generator"] = painter.distill(PICTURES, 0, mask=np.eye(16, 18), max_steps=5)
    for name, model in models.items():
        if (folder / f"{name}.follmer").exists():
            continue
        model.save(folder / f"{name}.follmer")
        found = answers(load(folder / f"{name}.follmer"))
        (folder / f"{name}.json").write_text(json.dumps(found, default=np.ndarray.tolist) + "\n")
