"""The scikit-learn estimator for the deep bootstrap."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from follmer.engine.model import Model
from follmer.engine.options import Options
from follmer.errors import FollmerError
from follmer.estimator import FollmerRegressor, Regressor
from follmer.jobs.cluster import workers_of
from follmer.progress import progress_bar
from follmer.replicates import Replicates
from follmer.tables.training import TrainingSet
from follmer.train.bootstrap import Plan, bootstrap_model
from follmer.train.checkpoint import resumable


class DeepBootstrap(Regressor, BaseEstimator, Replicates):
    """Confidence intervals for the conditional mean or a quantile. Once fitted, it is a `Replicates`.

    Each replicate is retrained on responses drawn from the fit (Deep Bootstrap paper, Algorithm 2).

    Parameters
    ----------
    estimator : FollmerRegressor or None
        The settings of the fit. It is not changed.
    n_replicates : int
    procedure : {"default", "paper"}
        "paper" is the Deep Bootstrap paper's: its objective, network, solver, fresh starts and interval.
    warm_start : bool
        Let a replicate continue from the fitted weights, where a fresh start would take longer.
    checkpoint : path or None
        A folder that keeps finished replicates until the fit ends. Fitting again resumes a stopped run.
    random_state : int, numpy generator or None
        None takes the estimator's.
    verbose : bool
        Show a progress bar.

    Examples
    --------
    >>> boot = DeepBootstrap(n_replicates=4, random_state=0).fit(X, y)
    >>> boot.confidence_interval(X[:3], level=0.8).shape
    (3, 2)
    """

    def __init__(
        self,
        estimator: FollmerRegressor | None = None,
        n_replicates: int = Plan.replicates,
        *,
        procedure: str = Plan.procedure,
        warm_start: bool = Plan.warm_start,
        checkpoint: str | os.PathLike[str] | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.n_replicates = n_replicates
        self.procedure = procedure
        self.warm_start = warm_start
        self.checkpoint = checkpoint
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, client: Any = None
    ) -> Self:
        """Fit the model, then its replicates.

        Parameters
        ----------
        X, y, sample_weight : as for `FollmerRegressor.fit`
        groups : a column's name, one value a row, or None
            Rows that share a value, such as a clinic's patients, are not independent. Replicates then have
            the same dependence, and intervals allow for it.
        client : a Dask client, a scheduler's address, or None
            Its workers train the replicates.
        """
        data = self._estimator()._training_set(X, y, sample_weight, groups, target_means=False)
        with self._fitting(data, client):
            return self

    @contextmanager
    def _fitting(self, data: TrainingSet, client: Any) -> Iterator[None]:
        """Fit. The checkpoint lasts to the end of the block, in which the result can be saved."""
        estimator = self._estimator()
        settings = estimator._settings()
        plan = Plan(self.n_replicates, self.procedure, self.warm_start, self.checkpoint)
        random_state = estimator.random_state if self.random_state is None else self.random_state
        verbose = bool(self.verbose or estimator.verbose)
        with resumable(self.checkpoint, random_state) as run:
            with workers_of(client) as workers, progress_bar(verbose) as progress:
                self.model_ = bootstrap_model(data, settings, plan, run.seed, progress, workers)
            run.name = self.model_.record["bootstrap"]["checkpoint"]
            yield

    def _estimator(self) -> FollmerRegressor:
        if not isinstance(self.estimator, FollmerRegressor | None):
            raise FollmerError(f"estimator must be a FollmerRegressor, not a {type(self.estimator).__name__}")
        return FollmerRegressor() if self.estimator is None else self.estimator

    def _fitted(self) -> Model:
        check_is_fitted(self, "model_")
        return self.model_

    def _default_options(self) -> Options:
        return self._estimator()._default_options()
