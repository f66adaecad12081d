"""The rows that networks learn from, and their split into training and held-out ones."""

from dataclasses import dataclass, replace

import numpy as np

from follmer.errors import FollmerError
from follmer.kernels.noise import Stream, philox, stream_keys
from follmer.kernels.training_spec import Member

_HELD_EXAMPLES = 32768  # more held-out rows than this would cost time and change no decision


@dataclass(frozen=True, eq=False)
class Examples:
    """One or more data sets that share their features, in the networks' units."""

    features: np.ndarray  # (rows, width), float32
    targets: np.ndarray  # (datasets, rows, targets), float32
    widths: np.ndarray  # as targets; see `TrainingProblem`
    weights: np.ndarray  # (rows,), float32, with mean 1
    groups: np.ndarray | None  # (rows,), numbered from 0
    seed: int
    numbers: tuple[int, ...] = (0,)  # each data set's replicate number, which keys its training
    probit: bool = False  # the targets are probabilities, whose normal quantiles a field learns

    @property
    def rows(self) -> int:
        return len(self.features)

    def take(self, rows: np.ndarray) -> "Examples":
        """Only the flagged rows. Where those all lie in one group, the groups are forgotten."""
        if rows.all():
            return self
        groups = None if self.groups is None else np.unique(self.groups[rows], return_inverse=True)[1]
        return replace(
            self,
            features=self.features[rows],
            targets=np.ascontiguousarray(self.targets[:, rows]),
            widths=np.ascontiguousarray(self.widths[:, rows]),
            weights=self.weights[rows] / self.weights[rows].mean(),
            groups=groups if groups is not None and groups.any() else None,
        )

    def generator(self, purpose: int) -> np.random.Generator:
        """For choices that all data sets share."""
        return np.random.default_rng([self.seed, Stream.TRAINING, purpose])

    def members(self, splits: list[tuple[np.ndarray, np.ndarray]], purpose: int) -> list[Member]:
        """One member for each data set and split, in that order."""
        keys = stream_keys(self.seed, Stream.TRAINING, self.numbers)
        low, high, _, _ = philox(keys[:, None], np.arange(len(splits)), purpose, 0, 2)
        return [
            Member(dataset, key, train, held[:_HELD_EXAMPLES])
            for dataset, own in enumerate((low | high << 32).tolist())
            for key, (train, held) in zip(own, splits, strict=True)
        ]

    def cells(self, purpose: int) -> np.ndarray:
        """A random numbering of the groups, or of the rows, from 0: each row's number."""
        groups = np.arange(self.rows) if self.groups is None else self.groups
        if self.groups is not None and not groups.any():
            raise FollmerError("all rows are in one group, so none can be held out; give at least two groups")
        return self.generator(purpose).permutation(groups.max() + 1)[groups]

    def splits(self, held: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Shuffled training and held-out row numbers from (folds, rows) flags. A lone row serves as both."""
        rng = self.generator(0)
        return [
            (rng.permutation(np.flatnonzero(~flags | flags.all())), rng.permutation(np.flatnonzero(flags)))
            for flags in held
        ]
