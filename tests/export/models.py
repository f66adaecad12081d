"""Small fitted models that between them use every part of a graph."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd

from follmer.engine.conditioner import Ensemble
from follmer.engine.model import Knots, Model, Solver
from follmer.engine.solvers import solver_table
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import PiecewiseLinearEncoding
from follmer.tables.training import prepare
from follmer.train.fit import fit_model
from follmer.train.settings import Settings


def awkward_table(rows, seed=0):
    """A feature offset by 1e9, a category, missing values, a constant and a date."""
    rng = np.random.default_rng(seed)
    shop, x = rng.choice(["North", "South", "Zürich"], rows), rng.normal(size=rows)
    columns = {
        "shop": shop,
        "offset": 1e9 + x,
        "gappy": np.where(rng.random(rows) < 0.2, np.nan, rng.standard_t(2, rows)),
        "constant": 7.0,
        "when": pd.to_datetime(rng.integers(1_600_000_000, 1_700_000_000, rows), unit="s"),
    }
    return pd.DataFrame(columns), 1e6 + 3 * x + 5 * (shop == "North") + rng.gamma(2, size=rows)


def fitted(X, y, **settings):
    return fit_model(prepare(X, y), Settings(**{"max_steps": 200, "threads": 1} | settings), seed=0)


def shaken(network, size, rng):
    def shake(array):
        return (array + size * rng.standard_normal(array.shape) / array.shape[1] ** 0.5).astype(np.float32)

    return Network(tuple(map(shake, network.weights)), tuple(map(shake, network.biases)))


def lively(model, seed=0):
    """A short fit may leave the field, the ramps and the bend unused. Here every weight matters."""
    rng, conditioner, width = np.random.default_rng(seed), model.conditioner, model.encoder.width
    low = np.float32([-1, 0] * (width > 0))
    ramps = PiecewiseLinearEncoding(np.zeros(len(low), np.int64), low, low + 1, low * 0 + 0.4)

    def with_ramps(ensemble):
        first, *rest = ensemble.network.weights
        first = np.pad(first[:, :width], [(0, 0), (0, len(ramps)), (0, 0)])
        network = shaken(replace(ensemble.network, weights=(first, *rest)), 0.2, rng)
        return replace(ensemble, network=network, ramps=ramps)

    reach = np.full(model.targets, float(conditioner.summaries > 0))
    conditioner = replace(conditioner, ensembles=tuple(map(with_ramps, conditioner.ensembles)), reach=reach)
    solver = Solver("multistep", 6, solver_table("multistep", 6, time_range=model.time_range), False, 0.0)
    # A generator or a flow map would still imitate the old field.
    knots = model.knots and replace(model.knots, generator=None)
    field = shaken(model.field, 0.5, rng)
    return replace(model, field=field, conditioner=conditioner, solver=solver, knots=knots, flow_map=None)


def with_generator(model, count=17, seed=0):
    """The model with knots from a random network, which has nothing to do with its flow."""
    widths = [model.condition_width, 24, count]
    weights = tuple(np.zeros((1, *shape), np.float32) for shape in pairwise(widths))
    network = Network(weights, tuple(np.zeros_like(weight[:, 0]) for weight in weights))
    generator = Ensemble(shaken(network, 0.5, np.random.default_rng(seed)), 1, PiecewiseLinearEncoding())
    return replace(model, knots=Knots(count, generator, 0.0))


@cache
def awkward():
    return lively(fitted(*awkward_table(600)))


@cache
def discrete():
    """Three targets: counts, mostly zeros, and a proportion."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(800, 2))
    claims = np.where(rng.random(800) < 0.6, 0, rng.lognormal(X[:, 1] / 2))
    y = np.column_stack([rng.poisson(np.exp(1 + X[:, 0] / 2)), claims, rng.beta(0.7, 0.7, 800)])
    return lively(fitted(X, y, bounds={2: (0, 1)}))


@cache
def plain():
    """The papers' field alone, with two targets, trained on part of the time range."""
    rng = np.random.default_rng(2)
    X = rng.normal(size=(400, 2))
    y = X + rng.normal(size=(400, 2))
    return lively(fitted(X, y, location_scale=False, objective="score", hidden=(24,)))


def as_bootstrap(model):
    """Replicate 0 is the model, and replicate 1 is unlike it."""
    rng, own = np.random.default_rng(3), model.conditioner
    ensembles = tuple(replace(each, network=shaken(each.network, 1, rng)) for each in own.ensembles)
    conditioner = replace(own, ensembles=ensembles, centre=own.centre + 1, spread=own.spread + 1)
    residuals = replace(model.residuals, values=2 * model.residuals.values)
    other = replace(model, field=shaken(model.field, 1, rng), conditioner=conditioner, residuals=residuals)
    return Model.join([model, other])
