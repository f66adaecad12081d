"""Made-up models with random weights, which between them take every way through a GPU job."""

from dataclasses import replace

import numpy as np

from follmer.engine.conditioner import Conditioner, Ensemble
from follmer.engine.extrapolation import Extrapolation
from follmer.engine.model import Knots, Model, Solver
from follmer.engine.relations import LOWER, Relations
from follmer.engine.response import Response
from follmer.engine.solvers import solver_table
from follmer.kernels.law_spec import Curve, Support
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import PiecewiseLinearEncoding
from follmer.predictor import Predictor
from follmer.tables.training import prepare
from tests.kernels.cases import random_network

X = np.random.default_rng(0).normal(size=(60, 3))
AMOUNTS = Support(floor=0, softness=0.5, least=1e-300, masses=np.zeros(1))
INNER_MASS = Support(masses=np.array([1.5]))
COUNTS = Support(step=1, least=1, masses=np.array([0.0]))
ORDERED = Relations(np.array([[1.0, LOWER, 1, -1, 1, 0]]), np.zeros(2))  # b ≥ a − 1


def extrapolation(rng, replicates, targets):
    """The first feature is time. The last stands for a category, whose unseen value is 0."""
    return Extrapolation(
        low=np.float32([-1, -5]),
        high=np.float32([0.5, 1]),
        unseen_features=np.array([2]),
        unseen_values=np.float32([0]),
        unseen_variance=rng.uniform(1, 2, (1, targets)),
        slope=rng.normal(0, 0.1, (2, 2, targets)),
        slope_variance=rng.uniform(0, 0.1, (2, 2, targets)),
        time=0,
        drift=rng.normal(0, 0.1, (3, targets)),
        compounding=rng.uniform(0, 0.1, targets),
        growth=rng.uniform(0, 0.1, (2, 3, targets)),
        tilt=rng.normal(size=(replicates, targets)),
    )


def made_up(supports, replicates=1, generator=False, exposure=None, plain=False):
    targets, rng = len(supports), np.random.default_rng(1)
    masses, summaries = sum(len(support.masses) for support in supports), 0 if plain else 2 * targets
    ramps = PiecewiseLinearEncoding(np.array([1, 1]), *np.float32([[-1, 0], [0, 1], [0.5, 0.2]]))
    sizes = [size for size in (summaries, masses) if size]
    ensembles = [
        Ensemble(random_network(2 * replicates, [5, 12, 12, size], size), 2, ramps) for size in sizes
    ]

    def floats(low, high, *shape):
        return rng.uniform(low, high, (replicates, *shape)).astype(np.float32)

    def curve(count):
        return Curve(floats(0.5, 1.5, targets, count).cumsum(-1) * np.float32(12 / count) - 6, 5.0)

    conditioner = Conditioner(
        ensembles=tuple(ensembles),
        bias=floats(0, 1, summaries + masses),
        centre=floats(-1, 1, summaries),
        spread=floats(0.1, 2, summaries),
        reach=np.linspace(0.5, 0, targets),
        exposure=exposure,
        extrapolation=None if plain else extrapolation(rng, replicates, targets),
    )
    shifts = Ensemble(random_network(1, [3 + summaries, 12, 9]), 1, PiecewiseLinearEncoding())
    names = tuple("abc"[:targets])
    return Model(
        kind="bootstrap" if replicates > 1 else "flow",
        response=Response(
            names, False, np.full(targets, 1.0 + 3 * generator), np.linspace(1, 2, targets), tuple(supports)
        ),
        objective="velocity",
        time_range=(0.0, 1.0),
        solver=Solver("multistep", 2, solver_table("multistep", 2), False, 0.0),
        record={},
        encoder=prepare(X, X[:, 0] + rng.normal(size=len(X))).encoder,
        conditioner=conditioner,
        field=random_network(replicates, [targets + 5 + summaries, 16, targets]),
        residuals=curve(17),
        knots=Knots(9, shifts if generator else None, 0.0) if targets == 1 and not plain else None,
        group_correlation=np.linspace(0.3, 0.5, targets),
        margins=curve(7) if targets > 1 and masses else None,
    )


def unconditional(model):
    first = model.field.weights[0].copy()
    first[:, 3:] = 0
    return replace(model, field=Network((first, *model.field.weights[1:]), model.field.biases))


MODELS = {
    "generator": lambda: made_up([AMOUNTS], generator=True, exposure=2),
    "replicates": lambda: made_up([INNER_MASS], replicates=2),
    "one shape": lambda: unconditional(made_up([AMOUNTS], replicates=2)),
    "several": lambda: replace(made_up([COUNTS, AMOUNTS]), relations=ORDERED),
    "plain": lambda: made_up([Support(floor=0, plateaus=np.array([[1.0, 0.5]]))], plain=True),
}


def predictor(name):
    """A new one each time, so that none has passed a self-check."""
    return Predictor(MODELS[name]())
