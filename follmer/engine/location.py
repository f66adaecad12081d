"""The location-scale network, which runs once a row and tells the field where and how wide the law is."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from follmer.kernels.contract import Network
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.lesson import LOG_SCALE_LIMIT, Ramps, bent

SUMMARY_LIMIT = 8.0  # the field's inputs stay small, which half precision needs


@dataclass(frozen=True, eq=False)
class LocationScale:
    """A row's summary is the mean over folds of the network's outputs: one for each μ, then each log s."""

    network: Network  # SiLU; member `replicate·folds + fold`
    folds: int
    ramps: Ramps
    reach: np.ndarray  # (targets,), float64; see `lesson.bent`
    summary_centre: np.ndarray  # (replicates, 2·targets), float32
    summary_spread: np.ndarray  # likewise

    def summarise(self, features: np.ndarray, threads: int | None = None) -> np.ndarray:
        """From encoded features to (replicates, rows, 2·targets), in float32."""
        if self not in _stacks:
            _stacks[self] = Stack(self.network, self.ramps)
        stack, firsts = _stacks[self], range(0, self.network.members, self.folds)
        return np.stack(
            [stack.average(features, range(first, first + self.folds), threads) for first in firsts]
        )

    def conditions(self, features: np.ndarray, summary: np.ndarray) -> np.ndarray:
        """What the field is given: the features, then the standardised summary. (replicates, rows, ·)."""
        out = np.empty((*summary.shape[:2], features.shape[1] + summary.shape[2]), np.float32)
        standard = (summary - self.summary_centre[:, None]) / self.summary_spread[:, None]
        out[..., : features.shape[1]] = features
        out[..., features.shape[1] :] = standard.clip(-SUMMARY_LIMIT, SUMMARY_LIMIT)
        return out


def location_and_scale(summary: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """μ and s in float64, each (..., targets)."""
    targets = summary.shape[-1] // 2
    log_scale = summary[..., targets:].clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT)
    return bent(summary[..., :targets].astype(np.float64), reach), np.exp(log_scale, dtype=np.float64)


# Packed weights suit one chip, so they stay out of the model and of its pickles.
_stacks: "WeakKeyDictionary[LocationScale, Stack]" = WeakKeyDictionary()
