"""The settings of a fit, and running it. `follmer fit` uses this, to start without scikit-learn."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Self

from follmer.engine.options import Options
from follmer.engine.sampling import resolve_seed
from follmer.predictor import Predictor
from follmer.progress import progress_bar
from follmer.tables.training import TrainingSet, prepare
from follmer.train.fit import fit_model
from follmer.train.settings import Settings


class Fitter(Predictor):
    """`FollmerRegressor`, which documents the parameters, without scikit-learn's conventions."""

    def __init__(
        self,
        *,
        hidden: tuple[int, ...] | None = Settings.hidden,
        objective: str = Settings.objective,
        location_scale: bool = Settings.location_scale,
        bounds: Any = Settings.bounds,
        discrete: bool = Settings.discrete,
        learning_rate: float = Settings.learning_rate,
        max_steps: int | None = Settings.max_steps,
        backend: str = Settings.backend,
        threads: int | None = Settings.threads,
        categorical: Sequence[str | int] | None = None,
        exposure: str | int | None = None,
        time: str | int | None = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden = hidden
        self.objective = objective
        self.location_scale = location_scale
        self.bounds = bounds
        self.discrete = discrete
        self.learning_rate = learning_rate
        self.max_steps = max_steps
        self.backend = backend
        self.threads = threads
        self.categorical = categorical
        self.exposure = exposure
        self.time = time
        self.random_state = random_state
        self.verbose = verbose

    def _settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in fields(Settings)})

    def _training_set(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, target_means: bool = True
    ) -> TrainingSet:
        self._settings()  # a wrong setting should not wait for the table to be read
        categorical = () if self.categorical is None else self.categorical
        return prepare(X, y, sample_weight, groups, categorical, target_means, self.time, self.exposure)

    def _learn(self, data: TrainingSet) -> Self:
        with progress_bar(bool(self.verbose)) as progress:
            self.model_ = fit_model(data, self._settings(), resolve_seed(self.random_state), progress)
        return self

    def _default_options(self) -> Options:
        return Options(backend=self.backend, threads=self.threads)
