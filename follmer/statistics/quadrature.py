"""One target's mean: the flow map integrated against the normal law, on a grid refined row by row.

The trapezoid rule converges very fast on a smooth map, so a near-Gaussian row needs only the first grid.
"""

import numpy as np

from follmer.kernels.sampling_spec import Transform
from follmer.statistics.flowmap import FlowMap, places_of

FIRST_NODES = 15
_ROUNDED_NODES = 57  # a rounded response's steps are placed by straight lines, which need close nodes
_MOST_NODES = 897
_NEW_NODES = 16  # trajectories that each refinement adds
_REACH = 5.25
_TOLERANCE = 0.006  # on a cautious bound of the error, in mean absolute deviations
_VALUES = 1 << 20  # held at once


def integrate(flow: FlowMap) -> np.ndarray:
    """(replicates, rows)."""
    nodes = _ROUNDED_NODES if flow.model.response.transform.whole[0] else FIRST_NODES
    return _refined(flow, np.ones((flow.model.replicates, flow.batch.rows), bool), nodes, None)


def _refined(flow: FlowMap, wanted: np.ndarray, nodes: int, coarser: np.ndarray | None) -> np.ndarray:
    """The means of the wanted rows. `coarser` holds the latent values at every other node."""
    means = np.zeros(wanted.shape)
    scores = np.linspace(-_REACH, _REACH, nodes)
    replicates, rows = places_of(wanted)
    size = max(1, _VALUES // (len(wanted) * nodes))
    for start in range(0, rows.shape[1], size):
        places = replicates, rows[:, start : start + size]
        part = flow.select(places)
        latent = part.at(scores, latent=True) if coarser is None else _halved(part, scores, coarser[places])
        found, rough = _estimate(flow.model.response.transform, scores, latent, part.batch.scale[..., 0])
        rough &= wanted[places]
        if nodes < _MOST_NODES and rough.any():
            found = np.where(rough, _refined(part, rough, 2 * nodes - 1, latent), found)
        means[places] = found
    return means


def _halved(flow: FlowMap, scores: np.ndarray, coarser: np.ndarray) -> np.ndarray:
    """The latent values at twice the nodes.

    A map is rough in few places, such as between two modes. Only there does a new node cost a trajectory.
    Elsewhere a cubic through its four neighbours gives it.
    """
    middles = scores[1::2]
    bends = np.zeros(coarser.shape)
    bends[..., 1:-1] = np.diff(coarser, 2)
    values = coarser[..., :-1] + np.diff(coarser) / 2 - (bends[..., 1:] + bends[..., :-1]) / 16
    wobble = np.zeros(coarser.shape)
    wobble[..., 1:-1] = np.abs(np.diff(bends, 2))
    doubt = (wobble[..., 1:] + wobble[..., :-1]) * _weights(middles, 1.0)
    worst = np.argpartition(doubt, -min(_NEW_NODES, len(middles)))[..., -_NEW_NODES:]
    np.put_along_axis(values, worst, flow(middles[worst][..., None], latent=True)[..., 0], axis=-1)
    latent = np.empty((*coarser.shape[:2], len(scores)))
    latent[..., 0::2], latent[..., 1::2] = coarser, values
    return latent


def _estimate(
    transform: Transform, scores: np.ndarray, latent: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean on this grid, and whether the grid is too coarse for it."""
    values, weights = _unrounded(transform, latent), _weights(scores, 1.0)
    centre = values[..., len(scores) // 2]
    distance = values - centre[..., None]  # so that a constant comes back exactly
    # Fourth differences add up to 8 times a jump, which moves the sum by at most half a node's weight.
    # Unlike the change from one grid to the next, they cannot cancel by chance.
    error = _total(np.abs(np.diff(distance, 4)), weights[2:-2]) / 16
    scale = np.minimum(scale, transform.upper[0] - transform.lower[0])
    rough = error > _TOLERANCE * (_total(np.abs(distance), weights) + 0.01 * scale)
    if transform.whole[0]:
        # Averaging a cell's ends adds a quarter of its squared width to the variance.
        weights = _weights((scores[1:] + scores[:-1]) / 2, 1 - (scores[1] - scores[0]) ** 2 / 4)
        distance = (distance[..., 1:] + distance[..., :-1]) / 2 + _mean_rounding(values, latent)
    return (centre + _total(distance, weights)).clip(transform.lower[0], transform.upper[0]), rough


def _weights(scores: np.ndarray, variance: float) -> np.ndarray:
    density = np.exp(-(scores**2) / (2 * variance))
    return density / density.sum()


def _total(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Not a matrix product, whose rounding depends on the number of rows.
    return (values * weights).sum(axis=-1)


def _unrounded(transform: Transform, latent: np.ndarray) -> np.ndarray:
    """The response with its point masses and bounds, but no rounding, so still continuous in the noise."""
    for atom, gap in zip(transform.atoms[0], transform.gaps[0], strict=True):
        latent = np.maximum(latent - gap, np.minimum(latent, atom))
    return latent.clip(transform.lower[0], transform.upper[0])


def _mean_rounding(values: np.ndarray, latent: np.ndarray) -> np.ndarray:
    """What rounding adds over each cell on average, from the sawtooth's integral, −(round(v) − v)²/2."""
    added, rise = np.floor(values + 0.5) - values, np.diff(latent)
    return np.divide(np.diff(added**2), -2 * rise, out=added[..., 1:], where=np.abs(rise) > 1e-9)
