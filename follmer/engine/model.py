"""A fitted model: plain data, the same in memory and in its file."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from follmer.engine.location import LocationScale
from follmer.engine.response import Response
from follmer.kernels.sampling_spec import Network
from follmer.tables.encoder import Encoder

KINDS = ("flow", "generator", "bootstrap")


@dataclass(frozen=True, eq=False)
class Solver:
    """The model's default way of sampling, chosen against a fine solve."""

    name: str  # one of `solvers.SOLVERS`, or "generator"
    steps: int
    table: np.ndarray  # (evaluations, TABLE_COLUMNS), float64
    reduced_precision: bool  # 16-bit products also stay within the error allowed
    error: float  # the mean error at the lowest precision allowed, in conditional standard deviations


@dataclass(frozen=True, eq=False)
class FeatureSummary:
    """Aggregates of the encoded training features, from which distillation makes up conditions.

    It holds no row. A Gaussian copula over each feature's quantiles gives the broad shape, and Gaussian
    clusters of at least 100 rows each follow thin or curved data. Arrays are float32.
    """

    quantiles: np.ndarray  # (levels, width), at evenly spaced normal scores
    loadings: np.ndarray  # (factors, width): the scores' correlations are its columns' products
    means: np.ndarray  # (width,); in a category's indicator, the level's frequency
    cluster_shares: np.ndarray  # (clusters,); a small table has none
    cluster_means: np.ndarray  # (clusters, width)
    cluster_loadings: np.ndarray  # (clusters, factors, width), of the features' covariances
    cluster_spreads: np.ndarray  # (clusters, width), the standard deviations


@dataclass(frozen=True, eq=False, kw_only=True)
class AnyModel:
    """What models of tables and of images share."""

    kind: str
    response: Response
    objective: str
    time_range: tuple[float, float]  # the t that the field was trained on
    solver: Solver
    # JSON values that describe the fit. They are shown to the user, and no result depends on them.
    record: dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(AnyModel):
    """In a "bootstrap", replicate 0 is the fit to the real data. The other kinds have one replicate."""

    encoder: Encoder
    location_scale: LocationScale | None  # None for the papers' plain field
    field: Network  # one member a replicate
    conformal_scores: np.ndarray | None = None  # (rows, targets), float64, from calibration on held-out rows
    feature_summary: FeatureSummary | None = None

    @cached_property
    def replicates(self) -> int:
        return self.field.members

    @cached_property
    def targets(self) -> int:
        return self.field.outputs

    def fitted(self) -> "Model":
        """The fit to the real data: replicate 0 of a bootstrap, and any other model itself."""
        return replace(self.select(0), kind="flow") if self.kind == "bootstrap" else self

    def select(self, replicate: int) -> "Model":
        stack, own = self.location_scale, slice(replicate, replicate + 1)
        if stack is not None:
            stack = replace(
                stack,
                network=stack.network.select(slice(own.start * stack.folds, own.stop * stack.folds)),
                summary_centre=stack.summary_centre[own],
                summary_spread=stack.summary_spread[own],
            )
        return replace(self, field=self.field.select(own), location_scale=stack)

    def put(self, replicate: int, part: "Model") -> "Model":
        """Overwrite one replicate with a model of one, and return a view of it."""
        own = self.select(replicate)
        for stored, values in zip(own._weights(), part._weights(), strict=True):
            stored[...] = values
        return own

    def _weights(self) -> list[np.ndarray]:
        found, stack = [*self.field.weights, *self.field.biases], self.location_scale
        if stack is not None:
            found += [
                *stack.network.weights,
                *stack.network.biases,
                stack.summary_centre,
                stack.summary_spread,
            ]
        return found

    @staticmethod
    def join(parts: "list[Model]") -> "Model":
        """One bootstrap from models that differ only in their replicates' weights."""
        stacks = [part.location_scale for part in parts if part.location_scale]
        stack = None
        if stacks:
            stack = replace(
                stacks[0],
                network=Network.join([each.network for each in stacks]),
                summary_centre=np.concatenate([each.summary_centre for each in stacks]),
                summary_spread=np.concatenate([each.summary_spread for each in stacks]),
            )
        field = Network.join([part.field for part in parts])
        return replace(parts[0], kind="bootstrap", field=field, location_scale=stack)
