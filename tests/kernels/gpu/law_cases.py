"""Random terms, and copies of laws and scores on a device."""

import numpy as np
import torch

from follmer.kernels.gpu.laws.device_laws import DeviceCounters, DeviceCurve, DeviceLaws, support_rules
from follmer.kernels.law_spec import Counters
from follmer.kernels.totals_spec import Terms


def random_terms(rows, floor=0.0):
    """Segment 1 has no row, and segment 3 has one."""
    rng = np.random.default_rng(5)
    segments = rng.permutation(np.r_[3, rng.choice([0, 0, 2], rows - 1)])
    return Terms(
        segments, rng.normal(size=rows), rng.uniform(0, 1, rows), rng.choice([0.7, np.inf], rows), floor
    )


def laws_on(card, laws):
    gain = np.ones(laws.shape) if laws.gain is None else laws.gain
    return DeviceLaws(
        support_rules(laws.support, card),
        DeviceCurve.of(laws.residuals, card),
        DeviceCurve.of(laws.knots, card),
        card.tensor(np.stack([laws.location, laws.scale, gain, 0 * gain], axis=2), torch.float64),
        *(None if part is None else card.tensor(part, torch.float64) for part in (laws.chances, laws.edges)),
    )


def scores_on(card, scores):
    if not isinstance(scores, Counters):
        return card.tensor(scores, torch.float32)
    keys = card.tensor(scores.keys.view(np.int64), torch.int64)
    return DeviceCounters(keys, scores.first_row, scores.first_draw, scores.packed)
