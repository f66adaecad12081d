"""Supports that between them use every step of a law, and random laws on them."""

import numpy as np

from follmer.engine.response import latent_interval
from follmer.kernels.law_spec import Counters, Curve, Laws, Support
from follmer.kernels.noise import Stream, stream_keys


def bounded(low=-np.inf, high=np.inf, softness=0.0, **more):
    """A soft bound is never reached, as in a fit."""
    least, greatest = np.nextafter([low, high], [np.inf, -np.inf]) if softness else (low, high)
    least, greatest = np.where(np.isinf([low, high]), [low, high], [least, greatest]).tolist()
    return Support(low, high, softness, least=least, greatest=greatest, **more)


SUPPORTS = {
    "free": Support(),
    "clipped": bounded(-1.0, 2.5),
    "positive": bounded(0.0, softness=0.7),
    "capped": bounded(high=0.3, softness=0.4),
    "share": bounded(0.1, 1.1, 0.2),
    "zeros": bounded(0.0, softness=2.0, masses=np.array([0.0])),
    "both ends": bounded(0.0, 1.0, 0.3, masses=np.array([0.0, 1.0])),
    "inner masses": Support(masses=np.array([-0.7, 0.0, 1.3])),
    "counts": Support(0.5, softness=1.5, step=1.0, least=1.0, masses=np.array([0.0])),
    "heaped": Support(-0.5, step=1.0, least=0.0, masses=np.array([2.0])),
    "decimals": Support(step=25.0, origin=10.0, divisor=100.0, least=-1.9, greatest=2.1),
    "list": Support(
        step=1.0, least=0.0, greatest=3.0, values=np.array([-4.0, 0.1, 2.0, 50.0]), masses=np.array([1.0])
    ),
    "plateaus": Support(least=-2.0, plateaus=np.array([[-1.0, 0.5], [0.0, 1.0]])),
}


def random_curve(rng, shape, count, reach):
    rises = rng.uniform(0.3, 1.7, (*shape, count)) * 2 * reach / (count - 1)
    values = rises.cumsum(axis=-1)
    return Curve((values - values[..., count // 2, None]).astype(np.float32), reach)


def random_laws(support, replicates=2, rows=3, knots=17, shared=False, gain=False, seed=0):
    """With `shared`, all rows and replicates have the same knots. With 2 knots, they are the identity."""
    rng, shape = np.random.default_rng(seed), (replicates, rows)
    masses = len(support.masses)
    return Laws(
        support,
        random_curve(rng, (replicates,), 65, 6.0),
        Curve.identity(1, 1) if knots == 2 else random_curve(rng, (1, 1) if shared else shape, knots, 4.0),
        rng.normal(0.5, 1, shape),
        rng.uniform(0.3, 2, shape),
        rng.uniform(0.5, 3, shape) if gain else None,
        rng.dirichlet(np.ones(masses + 1), shape) if masses else None,
        latent_interval(support, support.masses)[0],
    )


def counters_for(laws, **fields):
    return Counters(stream_keys(0, Stream.SAMPLING, range(laws.shape[0])), **fields)


def drawn(sampler, laws, scores, draws=None, dtype=np.float64, states=None):
    out = np.full((*laws.shape, draws or scores.shape[2]), np.nan, dtype)
    sampler.draw(laws, scores, out, states)
    return out
