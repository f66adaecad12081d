"""The response columns: their names, their units, and the inverse of the output transform."""

from dataclasses import dataclass

import numpy as np

from follmer.kernels.sampling_spec import Transform


@dataclass(frozen=True, eq=False)
class Response:
    """Networks work on `(latent − offset) / unit`.

    The latent response is what steps 3 to 5 of the transform turn into the observed one: it is continuous,
    and each point mass takes up a stretch of it.
    """

    names: tuple[str, ...]
    flat: bool  # fitted on a 1-D y, so results have no target axis
    offset: np.ndarray  # (targets,), float64
    unit: np.ndarray  # (targets,), float64; 0 for a constant target
    transform: Transform


def latent_interval(transform: Transform, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the stretch of latent values that give each `y`, (..., targets), leaving bounds aside.

    They coincide where the response is continuous.
    """
    low, high = y - transform.whole / 2, y + transform.whole / 2
    for atom, gap in zip(transform.atoms.T[::-1], transform.gaps.T[::-1], strict=True):
        low, high = low + gap * (low > atom), high + gap * (high >= atom)
    return low, high


def compress_tails(residual: np.ndarray, tail: float) -> np.ndarray:
    """The inverse of the transform's first step."""
    return residual.clip(-tail, tail) + np.sign(residual) * np.log1p(np.maximum(np.abs(residual) - tail, 0))
