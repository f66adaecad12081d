"""Models built by hand, whose laws have closed forms, and a few small fitted ones."""

import functools
from dataclasses import replace

import numpy as np

from follmer import FollmerRegressor
from follmer.engine.conditioner import Conditioner, Ensemble
from follmer.engine.model import Knots, Model, Solver
from follmer.engine.response import Response
from follmer.engine.solvers import generator_table
from follmer.kernels.law_spec import Curve, Support
from follmer.kernels.sampling_spec import TIME_INPUTS, Network
from follmer.kernels.training_spec import PiecewiseLinearEncoding
from follmer.tables.encoder import Encoder, Numeric

INF = float("inf")
JUMP = ((0.3, 80.0), (0.35, -80.0))  # two modes: the map climbs 4 more between noise 0.3 and 0.35


def built(
    kinks=(), *, offset=0.0, unit=1.0, tail=INF, atoms=(), whole=False, lower=-INF, upper=INF, targets=1,
    support=None, chances=(), knots=None,
):  # fmt: skip
    """Each target's state is x + w + Σ slope·max(w − at, 0), over `kinks`, for its own noise w.

    Past ±`tail` the state is stretched exponentially. `atoms` are plateaus, and the bounds clip. A `support`
    stands for all three and `whole`, and `chances` are those of its point masses. `knots` is their count.
    """
    first = np.zeros((1, targets + TIME_INPUTS + 1, 2 + targets * len(kinks)), np.float32)
    bias = np.zeros((1, first.shape[2]), np.float32)
    last = np.zeros((1, first.shape[2], targets), np.float32)
    first[0, -1, :2], last[0, 0], last[0, 1] = (1, -1), 1, -1
    for target in range(targets):
        for place, (at, slope) in enumerate(kinks, 2 + target * len(kinks)):
            first[0, target, place], bias[0, place], last[0, place, target] = 1, -at, slope
    field = Network((first, last), (bias, np.zeros((1, targets), np.float32)))

    lower, upper = (lower, upper) if unit else (offset, offset)
    plateaus = np.reshape(atoms, (-1, 2)).astype(float)
    support = support or Support(step=float(whole), least=lower, greatest=upper, plateaus=plateaus)
    each, names = np.ones(targets), tuple(f"y{target}" for target in range(targets))
    response = Response(names, targets == 1, offset * each, unit * each, (support,) * targets)
    encoder = Encoder((Numeric("x0", "number", 0.0, 1.0),), (), ("x0",), named=False)
    solver = Solver("generator", 1, generator_table(), False, 0.0)
    return Model(
        kind="generator",
        encoder=encoder,
        response=response,
        conditioner=_with_chances(chances, targets),
        field=field,
        residuals=_stretch(tail, targets),
        knots=knots and Knots(knots, None, 0.0),
        objective="angle",
        time_range=(0.0, 1.0),
        solver=solver,
        record={},
    )


def _stretch(tail, targets):
    if tail == INF:
        return Curve.identity(1, targets)
    states = np.linspace(-16, 16, 16385)
    values = states.clip(-tail, tail) + np.sign(states) * np.expm1(np.maximum(np.abs(states) - tail, 0))
    return Curve(np.tile(values.astype(np.float32), (1, targets, 1)), 16.0)


def _with_chances(chances, targets):
    """A conditioner that gives every row these chances of its point masses."""
    plain = Conditioner.plain(targets)
    if not len(chances):
        return plain
    given_passed = np.array(chances) / (1 - np.cumsum(chances) + chances)
    logits = np.tile(np.log(1 / given_passed - 1), (1, targets)).astype(np.float32)
    weights = (np.zeros((1, 1, 8), np.float32), np.zeros((1, 8, logits.shape[1]), np.float32))
    network = Network(weights, tuple(np.zeros_like(weight[:, 0]) for weight in weights))
    return replace(plain, ensembles=(Ensemble(network, 1, PiecewiseLinearEncoding()),), bias=logits)


def stacked(models):
    """A bootstrap whose replicates are these models, which differ only in their fields."""
    return Model.join(models)


def kinked(kinks, noise):
    return noise + sum(slope * np.maximum(noise - at, 0) for at, slope in kinks)


def column(*values):
    return np.array(values, np.float32).reshape(-1, 1)


def simulate(law, rows, seed):
    rng = np.random.default_rng(seed)
    X, noise = rng.uniform(-1, 1, (rows, 2)), rng.normal(size=rows)
    x = X[:, 0]
    return X, {
        "bimodal": x + 3 * np.sign(x + rng.normal(size=rows)) + 0.3 * noise,
        "heavy": x + rng.standard_t(3, rows),
        "counts": rng.poisson(np.exp(1 + x)),
        "zeros": np.where(rng.random(rows) < 0.7, 0, np.exp(x + noise)),
        "pair": np.column_stack([x + noise, rng.poisson(3 * np.exp(noise / 2))]),
    }[law]


@functools.cache
def fitted(law):
    return FollmerRegressor(max_steps=500, random_state=0, threads=1).fit(*simulate(law, 1500, 0)).model_
