"""A fitted bootstrap's methods. Like `Predictor`, it needs neither torch nor scikit-learn."""

from dataclasses import fields, replace
from typing import Any, TypeVar, Unpack

import numpy as np

from follmer.engine.model import Model
from follmer.engine.modelfile import save_model
from follmer.engine.options import Options, RunOptions, chosen_options
from follmer.engine.sampling import DEFAULTS, resolve_seed
from follmer.predictor import Path, Predictor
from follmer.statistics import effects
from follmer.statistics.confidence import PAPER_DRAWS, Confidence, confidence, statistic
from follmer.statistics.effects import Estimate, PartialDependence
from follmer.statistics.totals import Totals
from follmer.tables.by_row import row_weights

Found = TypeVar("Found", bound=Estimate)


class Replicates:
    """A fit and its bootstrap replicates.

    Shapes are given for a 1-D `y`; a 2-D `y` adds a last axis of targets. `quantile` asks about that
    conditional quantile instead of the mean. Only the paper's procedure takes `n_samples` random draws.
    """

    model_: Model
    _predictor: tuple[Model, Predictor] | None = None  # kept, so that calibrating it lasts

    def __init__(self, model: Model) -> None:
        self.model_ = model

    @property
    def predictor_(self) -> Predictor:
        """The fit to the real data, with prediction intervals and the rest."""
        model = self._fitted()
        if self._predictor is None or self._predictor[0] is not model:
            self._predictor = model, Predictor(model.fitted())
        return self._predictor[1]

    @property
    def n_replicates_(self) -> int:
        return self._fitted().replicates - 1

    def predict(
        self,
        X: Any,
        *,
        quantile: float | None = None,
        n_samples: int = PAPER_DRAWS,
        random_state: Any = 0,
        **run_options: Unpack[RunOptions],
    ) -> np.ndarray:
        """The conditional mean, or its `quantile`, from the fit to the real data: (rows,)."""
        model = self._fitted().fitted()
        options = chosen_options(self._default_options(), run_options)
        values, _ = statistic(
            model, model.encoder.encode(X), quantile, options, n_samples, resolve_seed(random_state)
        )
        return self._shaped(values[0])

    def confidence(
        self,
        X: Any,
        level: float = 0.95,
        method: str = "auto",
        *,
        quantile: float | None = None,
        n_samples: int = PAPER_DRAWS,
        random_state: Any = 0,
        **run_options: Unpack[RunOptions],
    ) -> Confidence:
        """The `estimate`, `standard_error`, `lower`, `upper` and `monte_carlo_error`: each (rows,).

        Parameters
        ----------
        level : the intervals' confidence
        method : "bias-aware", "symmetric", "percentile", "reflected" (the paper's eq. 11), or "band", which
            holds over all rows of `X` at once. "auto" is bias-aware, or reflected under its procedure.
        quantile : ask about this conditional quantile instead of the mean
        n_samples, random_state : the draws behind each value, under the paper's procedure

        Examples
        --------
        >>> boot.confidence(X[:3], level=0.8, quantile=0.5).lower.shape
        (3,)
        """
        model = self._fitted()
        options = chosen_options(self._default_options(), run_options)
        features = model.encoder.encode(X)
        seed = resolve_seed(random_state)
        found = confidence(model, features, level, method, quantile, options, n_samples, seed)
        return Confidence(*map(self._shaped, vars(found).values()))

    def confidence_interval(
        self, X: Any, level: float = 0.95, method: str = "auto", **more: Any
    ) -> np.ndarray:
        """Where the true conditional mean or quantile lies: (rows, 2). It takes `confidence`'s arguments."""
        found = self.confidence(X, level, method, **more)
        return np.stack([found.lower, found.upper], axis=1)

    def average(
        self, X: Any, weights: Any = None, level: float = 0.95, **run_options: Unpack[RunOptions]
    ) -> Estimate:
        """The mean of the conditional means over the rows of `X`, with its confidence interval.

        It is debiased by a regression of the training residuals, so it differs a little from the mean of
        `predict(X)`. The interval takes the rows as fixed.

        Parameters
        ----------
        X : table
        weights : a column's name, one number a row, or None
        level : float

        Examples
        --------
        >>> from follmer import DeepBootstrap
        >>> boot = DeepBootstrap(n_replicates=9, random_state=0).fit(X, y)
        >>> found = boot.average(X)
        >>> bool(found.lower < y.mean() < found.upper)
        True
        >>> boot.partial_dependence(X, 2, values=[-0.05, 0, 0.05]).estimate.shape
        (3,)
        """
        model = self._fitted()
        options = chosen_options(self._default_options(), run_options)
        return self._shaped_parts(
            effects.average(model, model.encoder.encode(X), _weights(X, weights), level, options)
        )

    def effect(
        self,
        X_treated: Any,
        X_control: Any,
        level: float = 0.95,
        *,
        weights: Any = None,
        **run_options: Unpack[RunOptions],
    ) -> Estimate:
        """`average(X_treated)` less `average(X_control)`, with its confidence interval. See `average`.

        Parameters
        ----------
        X_treated, X_control : tables
            Usually the same rows, with the treatment set to each of two values.
        level : float
        weights : a column's name, one number a row, or None
            For both tables.

        Examples
        --------
        >>> float(boot.effect(X, X).estimate)
        0.0
        """
        model = self._fitted()
        options = chosen_options(self._default_options(), run_options)
        treated, control = model.encoder.encode(X_treated), model.encoder.encode(X_control)
        shares = _weights(X_treated, weights), _weights(X_control, weights)
        return self._shaped_parts(effects.effect(model, treated, control, shares, level, options))

    def partial_dependence(
        self,
        X: Any,
        column: str | int,
        values: Any = None,
        level: float = 0.95,
        *,
        weights: Any = None,
        **run_options: Unpack[RunOptions],
    ) -> PartialDependence:
        """`average(X)` with one column set to each of several values: each part is (values,). See `average`.

        Parameters
        ----------
        X : table
        column : name or position
        values : sequence or None
            None takes a category's levels in `X`, or 20 numbers between the 5% and 95% points of the column.
            The result holds them as `values`.
        level : float
            Of each value's own interval.
        weights : a column's name, one number a row, or None
        """
        model = self._fitted()
        options = chosen_options(self._default_options(), run_options)
        return self._shaped_parts(
            effects.partial_dependence(model, X, column, values, _weights(X, weights), level, options)
        )

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None, **more: Any) -> np.ndarray:
        """Draws from the fit and then from each replicate: (1 + replicates, rows, n_samples)."""
        return Predictor(self._fitted()).sample(
            X, n_samples, random_state, **vars(self._default_options()) | more
        )

    def totals(self, X: Any, *arguments: Any, **more: Any) -> Totals:
        """As `Predictor.totals`. Scenarios come from each replicate in turn, so they hold the fit's error."""
        return Predictor(self._fitted()).totals(X, *arguments, **vars(self._default_options()) | more)

    def sample_to(self, *arguments: Any, **more: Any) -> Any:
        """As `Predictor.sample_to`, with each replicate's draws after the fit's."""
        return Predictor(self._fitted()).sample_to(*arguments, **vars(self._default_options()) | more)

    def save(self, path: Path) -> None:
        """With any calibration that `predictor_` has been given."""
        own = self.predictor_.model_
        calibration: dict[str, Any] = {
            "conformal_scores": own.conformal_scores,
            "conformal_weights": own.conformal_weights,
        }
        save_model(replace(self._fitted(), **calibration), path)

    def _fitted(self) -> Model:
        return self.model_

    def _default_options(self) -> Options:
        return DEFAULTS

    def _shaped_parts(self, found: Found) -> Found:
        return replace(
            found, **{part.name: self._shaped(vars(found)[part.name])[()] for part in fields(Estimate)}
        )

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self.model_.response.flat else values


def _weights(X: Any, given: Any) -> np.ndarray | None:
    return None if given is None else row_weights(X, given, what="weights")
