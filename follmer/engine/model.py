"""A fitted model: plain data, the same in memory and in its file."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from follmer.engine.conditioner import Combine, Conditioner, Ensemble, combined_network
from follmer.engine.debiasing import Debiasing
from follmer.engine.relations import Relations
from follmer.engine.response import Response
from follmer.kernels.law_spec import Curve
from follmer.kernels.sampling_spec import TIME_INPUTS, Network
from follmer.tables.encoder import Encoder

KINDS = ("flow", "generator", "bootstrap")
KNOT_REACH = 4.0


@dataclass(frozen=True, eq=False)
class Solver:
    """The model's default way of sampling, chosen against a fine solve."""

    name: str  # one of `solvers.SOLVERS`, "generator" or "flow map"
    steps: int
    table: np.ndarray  # (evaluations, TABLE_COLUMNS), float64
    reduced_precision: bool  # 16-bit products also stay within the error allowed
    error: float  # the mean error at the lowest precision allowed, in conditional standard deviations


@dataclass(frozen=True, eq=False)
class Knots:
    """How one target's flow map is held for each row: its states at evenly spaced scores on ±KNOT_REACH."""

    count: int  # odd
    # The Föllmer paper's end-to-end generator (section 3). From the field's condition, it gives how far each
    # state lies from its score. Without one, the flow is integrated at each score.
    generator: Ensemble | None
    error: float  # the mean distance from the flow's own draws, in conditional standard deviations


@dataclass(frozen=True, eq=False)
class FlowMap:
    """For several targets, a network that makes the solver's draws in one, two or four evaluations."""

    network: Network  # with the field's inputs and outputs
    solver: Solver  # its steps, and its error against a fine solve of the field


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
    objective: str
    time_range: tuple[float, float]  # the t that the field was trained on
    solver: Solver
    # JSON values that describe the fit. They are shown to the user, and no result depends on them.
    record: dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(AnyModel):
    """In a "bootstrap", replicate 0 is the fit to the real data. The other kinds have one replicate."""

    response: Response
    encoder: Encoder
    conditioner: Conditioner
    field: Network  # one member a replicate
    residuals: Curve  # (replicates, targets, ·): from the flow's final state to the residual
    knots: Knots | None = None  # for one target, from format 2 on
    # (replicates, targets, ·), for several targets with point masses: from the final state to a normal score.
    # It undoes what the flow's errors would do to each mass's share.
    margins: Curve | None = None
    flow_map: FlowMap | None = None
    relations: Relations | None = None
    conformal_scores: np.ndarray | None = None  # (rows, targets), float64, from calibration on held-out rows
    conformal_weights: np.ndarray | None = None  # as the scores, which each target has sorted
    feature_summary: FeatureSummary | None = None
    # (targets,), float64: the share of a normal score's variance that the rows of one group have in common,
    # and those of one period. None without groups, and without a time column. See `shocks.py`.
    group_correlation: np.ndarray | None = None
    period_correlation: np.ndarray | None = None
    debiasing: Debiasing | None = None  # a bootstrap's, from format 2 on, but not under the paper's procedure

    @cached_property
    def replicates(self) -> int:
        return self.field.members

    @cached_property
    def targets(self) -> int:
        return self.field.outputs

    @cached_property
    def condition_width(self) -> int:
        return self.field.inputs - self.targets - TIME_INPUTS

    @cached_property
    def unconditional(self) -> bool:
        """Whether the field ignores its condition, so that all rows share one shape."""
        return not self.field.weights[0][:, self.targets + TIME_INPUTS :].any()

    @cached_property
    def few_step(self) -> "Model":
        """The model with its flow map, if it has one, in the field's and solver's place. It can only draw."""
        found = self.flow_map
        return (
            replace(self, field=found.network, solver=found.solver, flow_map=None) if found else replace(self)
        )

    def fitted(self) -> "Model":
        """The fit to the real data: replicate 0 of a bootstrap, and any other model itself."""
        return replace(self.select(0), kind="flow", debiasing=None) if self.kind == "bootstrap" else self

    def select(self, replicate: int) -> "Model":
        return Model.combined([self], lambda arrays: arrays[0][replicate : replicate + 1])

    def put(self, replicate: int, part: "Model") -> "Model":
        """Overwrite one replicate with a model of one, and return a view of it."""

        def overwrite(arrays: list[np.ndarray]) -> np.ndarray:
            arrays[0][...] = arrays[1]
            return arrays[0]

        return Model.combined([self.select(replicate), part], overwrite)

    @staticmethod
    def join(parts: "list[Model]") -> "Model":
        """One bootstrap from models that differ only in their replicates."""
        return replace(Model.combined(parts, np.concatenate), kind="bootstrap")

    @staticmethod
    def combined(parts: "list[Model]", combine: Combine) -> "Model":
        """The first model, with `combine` applied to each array that has a first axis of replicates."""

        def curve(name: str) -> Any:
            curves = [getattr(part, name) for part in parts]
            return curves[0] and Curve(combine([each.values for each in curves]), curves[0].reach)

        if (debiasing := parts[0].debiasing) is not None:
            own = [part.debiasing.coefficients for part in parts if part.debiasing]
            debiasing = replace(debiasing, coefficients=combine(own))
        return replace(
            parts[0],
            debiasing=debiasing,
            conditioner=Conditioner.combined([part.conditioner for part in parts], combine),
            field=combined_network([part.field for part in parts], 1, combine),
            residuals=curve("residuals"),
            margins=curve("margins"),
        )
