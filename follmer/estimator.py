"""The scikit-learn estimator."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from follmer.engine.model import Model
from follmer.errors import FollmerError, FollmerWarning
from follmer.fitter import Fitter
from follmer.statistics.outcomes import outcomes
from follmer.tables.by_row import row_weights
from follmer.tables.training import TrainingSet


class Regressor(RegressorMixin):
    """scikit-learn's regressor, with `y` read as `fit` reads it."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the conditional mean, averaged over the targets, on the rows that have every target."""
        observed = outcomes(self._fitted(), X, y)
        used = ~np.isnan(observed).any(axis=1)
        if not used.any():
            raise FollmerError("No row has a value for every target.")
        weights = None if sample_weight is None else row_weights(X, sample_weight, used)[used]
        predicted = self.predict(X).reshape(observed.shape)
        return float(r2_score(observed[used], predicted[used], sample_weight=weights))


class FollmerRegressor(Regressor, BaseEstimator, Fitter):
    """Learns the whole distribution of `y` given `X`. Once fitted, it has every method of `Predictor`.

    Parameters
    ----------
    hidden : tuple of int or None
        The widths of the field's layers. None starts from (64, 64), and grows while held-out rows gain.
    objective : {"angle", "velocity", "score"}
        "velocity" is the Föllmer paper's loss, and "score" the Deep Bootstrap's.
    location_scale : bool
        Learn each row's location and scale first, and the field on the residuals. False gives the papers'
        plain field.
    bounds : "auto", None, (lower, upper), or a dict of pairs by target
        "auto" learns them from `y`. None, alone or in a pair, lifts a bound.
    discrete : bool
        Keep whole numbers whole, and keep point masses such as exact zeros.
    learning_rate : float
    max_steps : int or None
        The most training steps for each network. None sets it from the table's size.
    backend : {"auto", "triton", "cpu", "torch"}
        Used for fitting, and as the default afterwards.
    threads : int or None
        Likewise. None uses every core that the process may.
    categorical : sequence of str, int or bool, or None
        Columns, by name, position or mask, that hold categories though they look like numbers.
    exposure : str, int or None
        A column of `X`, by name or position, that multiplies the rate of events, such as a policy's length.
    time : str, int or None
        The column, by name or position, that orders the rows. Answers past its last training value widen as
        forward validation says. "auto" takes a lone date column.
    random_state : int, numpy generator or None
        Seeds the fit. `sample` takes its own.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    model_ : the engine's fitted model
    n_features_in_ : int
    feature_names_in_ : array of str, if `X` had column names

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = FollmerRegressor(random_state=0).fit(X[:300], y[:300])
    >>> model.sample(X[300:], n_samples=1000).shape
    (142, 1000)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn the law of `y` given `X`, by a conditional Föllmer flow on cross-fitted residuals.

        Parameters
        ----------
        X : an array, or a pandas, polars or Arrow table. Categories, dates and gaps need no encoding.
        y : one column, or several that are then drawn jointly. Rows with no target are left out.
        sample_weight : one weight a row
        groups : one value a row. Rows of one value are held out together, and share a shock in `totals`.
        """
        return self._learn(self._training_set(X, y, sample_weight, groups))

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted().encoder.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        encoder = self._fitted().encoder
        if not encoder.named:
            raise AttributeError("feature_names_in_ needs a fit on named columns")
        return np.array(encoder.names, object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _training_set(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, target_means: bool = True
    ) -> TrainingSet:
        data = super()._training_set(X, y, sample_weight, groups, target_means)
        if not data.encoder.names:
            raise FollmerError(
                f"X has 0 feature(s) (shape=({len(data.features)}, 0)) while a minimum of 1 is required. "
                "To learn y on its own, pass a column of zeros."
            )
        for notice in data.notices:
            warnings.warn(notice, FollmerWarning, stacklevel=3)
        return data

    def _fitted(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.model_
