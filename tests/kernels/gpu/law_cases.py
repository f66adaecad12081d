"""Random laws with every kind of support, and their copies on a device."""

import numpy as np
import torch

from follmer.kernels.gpu.laws.device_laws import DeviceCounters, DeviceCurve, DeviceLaws, support_rules
from follmer.kernels.law_spec import Counters, Curve, Laws, Support

SUPPORTS = {
    "plain": Support(),
    "positive": Support(floor=0, softness=0.5, least=1e-300, masses=np.zeros(1)),
    "share": Support(
        0.1, 0.7, 0.1, least=np.nextafter(0.1, 1), greatest=0.7, masses=np.array([0.1, 0.4, 0.8])
    ),
    "cents": Support(step=5, origin=1, divisor=100, least=-1.99, greatest=2.51),
    "list": Support(step=1, least=0, greatest=2, values=np.array([-3, 0.5, 40])),
    "plateaus": Support(floor=-2, ceiling=3, plateaus=np.array([[-1, 0.7], [0.5, 1]])),
}


def random_laws(support, replicates=2, rows=5, shared=False, knots=9):
    rng = np.random.default_rng(4)

    def curve(reach, *shape):
        steps = rng.uniform(0.2, 1.8, shape) * 2 * reach / shape[-1]
        return Curve((steps.cumsum(-1) - reach).astype(np.float32), reach)

    shape, masses = (replicates, rows), len(support.masses)
    edges = np.r_[-np.inf, 0.4, np.inf][:masses]
    return Laws(
        support,
        residuals=curve(6.0, replicates, 40),
        knots=curve(4.0, *((1, 1) if shared else shape), knots),
        location=rng.normal(0.4, 0.3, shape),
        scale=rng.uniform(0.5, 1.5, shape),
        gain=rng.uniform(1, 2, shape) if masses == 1 else None,
        chances=rng.dirichlet(np.r_[np.ones(masses), 3], shape) if masses else None,
        edges=edges,
    )


def laws_on(card, laws):
    gain = np.ones(laws.shape) if laws.gain is None else laws.gain
    return DeviceLaws(
        support_rules(laws.support, card),
        DeviceCurve.of(laws.residuals, card),
        DeviceCurve.of(laws.knots, card),
        card.tensor(np.stack([laws.location, laws.scale, gain], axis=2), torch.float64),
        *(None if part is None else card.tensor(part, torch.float64) for part in (laws.chances, laws.edges)),
    )


def scores_on(card, scores):
    if not isinstance(scores, Counters):
        return card.tensor(scores, torch.float32)
    keys = card.tensor(scores.keys.view(np.int64), torch.int64)
    return DeviceCounters(keys, scores.first_row, scores.first_draw, scores.packed)
