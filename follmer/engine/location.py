"""The location-scale network, which runs once a row and tells the field where and how wide the law is."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from follmer.engine.response import Response
from follmer.kernels.cpu.rows import finish_rows
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import PiecewiseLinearEncoding


@dataclass(frozen=True, eq=False)
class LocationScale:
    """A row's summary is the mean over folds of the network's outputs: one for each μ, then each log s."""

    network: Network  # SiLU; member `replicate·folds + fold`
    folds: int
    ramps: PiecewiseLinearEncoding
    reach: np.ndarray  # (targets,), float64; see `training_spec.mean_link`
    summary_centre: np.ndarray  # (replicates, 2·targets), float32
    summary_spread: np.ndarray  # likewise

    def summarise(self, features: np.ndarray, threads: int | None = None) -> np.ndarray:
        """From encoded features to (replicates, rows, 2·targets), in float32."""
        stack = _stacks.get(self) or _stacks.setdefault(self, Stack(self.network, self.ramps))
        firsts = range(0, self.network.members, self.folds)
        means = [stack.average(features, range(first, first + self.folds), threads) for first in firsts]
        return np.stack(means) if len(means) > 1 else means[0][None]

    def finish(
        self, features: np.ndarray, summary: np.ndarray, response: Response
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What the field is given, then location and scale in the response's units. See `finish_rows`."""
        return finish_rows(
            summary,
            self.reach,
            response.offset,
            response.unit,
            features,
            self.summary_centre,
            self.summary_spread,
        )


def location_and_scale(summary: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """μ and s in float64, each (..., targets)."""
    flat, ones = (
        np.ascontiguousarray(summary, np.float32).reshape(1, -1, summary.shape[-1]),
        np.ones(len(reach)),
    )
    unused = np.ones(flat.shape[2], np.float32)
    _, location, scale = finish_rows(flat, reach, 0 * ones, ones, flat[0, :, :0], unused, unused)
    return location.reshape(*summary.shape[:-1], len(reach)), scale.reshape(*summary.shape[:-1], len(reach))


# Packed weights suit one chip, so they stay out of the model and of its pickles.
_stacks: "WeakKeyDictionary[LocationScale, Stack]" = WeakKeyDictionary()
