"""A fitted model's methods. Loading one and using it on the CPU imports neither torch nor scikit-learn."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from follmer.engine import sampling
from follmer.engine.limits import MAX_DRAWS, whole_number
from follmer.engine.model import Model
from follmer.engine.modelfile import save_model
from follmer.engine.options import Options, RunOptions, chosen_options
from follmer.engine.sampling import DEFAULTS, as_noise, on_host, resolve_seed
from follmer.engine.shocks import grouping
from follmer.errors import FollmerError
from follmer.progress import progress_bar
from follmer.statistics import evaluation, intervals, probabilities, summaries
from follmer.statistics.outcomes import outcome_weights, outcomes, thresholds
from follmer.statistics.segments import segments_of
from follmer.statistics.tally import Tally, TotalsRequest
from follmer.statistics.totals import SCENARIOS, Totals

if TYPE_CHECKING:
    from follmer.jobs.run import Done

Path = str | os.PathLike[str]


class Predictor:
    """A conditional distribution. `X` is an array, or a pandas, polars or Arrow table.

    Shapes are given for a model fitted on a 1-D `y`. A 2-D `y` adds a last axis of targets, and a bootstrap
    adds a first axis of replicates.
    """

    model_: Model

    def __init__(self, model: Model) -> None:
        self.model_ = model

    def __repr__(self) -> str:
        model = self.model_
        return f"<Predictor: {model.kind} of {', '.join(model.response.names)}>"

    def sample(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: Any = None,
        *,
        groups: Any = None,
        noise: Any = None,
        step_noise: Any = None,
        first_row: int = 0,
        dtype: Any = "float64",
        device: Any = None,
        **run_options: Unpack[RunOptions],
    ) -> Any:
        """Draws from each row's law: (rows, n_samples).

        Rows that share a value of `groups`, a column's name or one value a row, share a shock.
        `noise` is the starting noise, shaped as the result, and sets `n_samples`. A stochastic solver also
        takes `step_noise`, with a first axis of steps. `first_row` numbers the first row of `X`, so that
        parts of a table get the draws that the whole would. `dtype` may be "float32". With
        `device="cuda"` the result is a torch tensor that stays on the GPU. `X` and the noise may be tensors.
        """
        model, options = self._fitted(), chosen_options(self._default_options(), run_options)
        X = on_host(X)
        features = model.encoder.encode_lazily(X)
        noise, step_noise = _noise(model, "noise", noise, 3), _noise(model, "step_noise", step_noise, 4)
        given = step_noise if noise is None else noise
        if given is not None and n_samples == 1:
            n_samples = given.shape[-2]
        seed = resolve_seed(random_state)
        draws = sampling.sample(
            model,
            features,
            n_samples,
            seed,
            options,
            first_row=first_row,
            noise=noise,
            step_noise=step_noise,
            dtype=dtype,
            grouping=grouping(model, X, groups, options),
            device=device,
        )
        return _shaped(model, draws)

    def totals(
        self,
        X: Any,
        n_samples: int = SCENARIOS,
        random_state: Any = 0,
        by: Any = None,
        weights: Any = None,
        groups: Any = None,
        deductible: Any = 0,
        limit: Any = None,
        *,
        report: Path | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
        client: Any = None,
        part_rows: int | None = None,
        verbose: bool = False,
        **run_options: Unpack[RunOptions],
    ) -> Totals:
        """Simulate the sum over the rows, in `n_samples` scenarios, without storing the rows' draws.

        Parameters
        ----------
        X : the rows, or the path of a table, which is streamed as in `sample_to`
        by : a total for each of its values. Like the next four, a column's name or one value a row.
        weights : multiply what the rows add
        groups : rows of one value share a shock. None takes the fit's groups or time column, where `X` has
            it, and False keeps the rows independent.
        deductible, limit : with either, a row adds `weight · min(max(y − deductible, 0), limit)`
        report : an HTML page to write

        Examples
        --------
        >>> from follmer import FollmerRegressor
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> model = FollmerRegressor(max_steps=50).fit(X[:, :1], X.sum(axis=1))
        >>> model.totals(X[:, :1], by=X[:, 0] > 0).quantile(0.995).shape
        (2,)
        """
        model, options = self._fitted(), chosen_options(self._default_options(), run_options)
        request = TotalsRequest(n_samples, resolve_seed(random_state), by, weights, groups, deductible, limit)
        if isinstance(X, str | os.PathLike):
            from follmer.jobs.totals import file_totals

            path = os.fspath(X)
            found = file_totals(model, path, request, options, client, part_rows, encoding, sheet, verbose)
        elif client is not None or part_rows is not None:
            raise FollmerError("a cluster reads its rows from Parquet on disk, so X must be a path")
        else:
            tally = Tally.empty(model, request, options)
            tally.add(model, X, model.encoder.encode_lazily(X), request, options)
            found = tally.result(model, request)
        if report is not None:
            from follmer.reports.totals import write_totals_report

            write_totals_report(found, report)
        return found

    def predict(self, X: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """The conditional mean: (rows,)."""
        model, features, options = self._inputs(X, run_options)
        return _shaped(model, summaries.mean(model, features, options))

    def predict_quantiles(self, X: Any, levels: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """(rows, levels), in the order of `levels`, which lie between 0 and 1."""
        model, features, options = self._inputs(X, run_options)
        return _shaped(model, summaries.quantiles(model, features, levels, options))

    def predict_interval(
        self,
        X: Any,
        level: float = 0.9,
        method: str = "auto",
        *,
        n_samples: int = intervals.PAPER_DRAWS,
        random_state: Any = 0,
        **run_options: Unpack[RunOptions],
    ) -> np.ndarray:
        """Where a new response falls: (rows, 2).

        `method` is "quantile", "conformal", "student-t" (which takes `n_samples` draws) or "auto": conformal
        once the model is calibrated, and quantile until then.
        """
        model, features, options = self._inputs(X, run_options)
        seed = resolve_seed(random_state)
        ends = intervals.interval(model, features, level, method, options, draws=n_samples, seed=seed)
        return _shaped(model, ends)

    def cdf(self, X: Any, y: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """P(Y ≤ y): (rows,). `y` is one number, or one for each row. Several targets get marginals."""
        model, features, options = self._inputs(X, run_options)
        return _shaped(model, probabilities.cdf(model, features, thresholds(model, X, y), options))

    def exceedance(self, X: Any, y: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """P(Y > y), as `cdf`."""
        model, features, options = self._inputs(X, run_options)
        y = thresholds(model, X, y)
        return _shaped(model, probabilities.exceedance(model, features, y, options))

    def log_prob(self, X: Any, y: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """(rows,): the log mass of a whole number or point mass, else the log density.

        Several targets get their joint one, less any target that an exact relation gives from the others.
        """
        model, features, options = self._inputs(X, run_options)
        found = probabilities.log_prob(model, features, thresholds(model, X, y), options)
        return found if model.kind == "bootstrap" else found[0]

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None, **run_options: Unpack[RunOptions]) -> Self:
        """Make `predict_interval` conformal, from rows that the model was not fitted on.

        With `sample_weight`, a column's name or one value a row, intervals cover the weighted population.
        """
        model, features, options = self._inputs(X, run_options)
        y = outcomes(model, X, y)
        self.model_ = intervals.calibrate(model, features, y, options, outcome_weights(X, sample_weight, y))
        return self

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        by: Any = None,
        levels: Any = evaluation.LEVELS,
        n_samples: int = evaluation.DRAWS,
        random_state: Any = 0,
        report: Path | None = None,
        verbose: bool = False,
        **run_options: Unpack[RunOptions],
    ) -> evaluation.Evaluation:
        """Judge the model on held-out rows. The result's `findings` say what is off, and `summary()` has all.

        `sample_weight` and `by`, whose values are also scored apart, are each a column's name or one value a
        row. `levels` are the intervals to score, and `report` names an HTML page to write.
        """
        model, features, options = self._inputs(X, run_options)
        y = outcomes(model, X, y)
        with progress_bar(verbose) as progress:
            found = evaluation.evaluate(
                model,
                features,
                y,
                options,
                weights=outcome_weights(X, sample_weight, y),
                by=segments_of(X, by),
                levels=levels,
                draws=n_samples,
                seed=resolve_seed(random_state),
                progress=progress,
            )
        if report is not None:
            from follmer.reports import write_report

            write_report(found, model, report)
        return found

    def sample_to(
        self,
        conditions: Path,
        output: Path,
        n_samples: int = 1000,
        random_state: Any = None,
        *,
        keep: Sequence[str] = (),
        long: bool = False,
        groups: str | None = None,
        dtype: Any = "float64",
        encoding: str = "utf-8",
        sheet: str | None = None,
        client: Any = None,
        part_rows: int | None = None,
        verbose: bool = False,
        **run_options: Unpack[RunOptions],
    ) -> "Done":
        """`follmer sample`: stream draws from a table on disk to a file. The result has `rows` and `seed`.

        `keep` names columns to carry along, and `long` writes a row for each draw. With a Dask `client`, or a
        scheduler's address, the table is Parquet and `output` is a folder of parts of `part_rows` rows.
        """
        from follmer.jobs.run import Files, run_job
        from follmer.jobs.work import Draws

        files = Files(os.fspath(conditions), os.fspath(output), keep, encoding, sheet, part_rows)
        if not isinstance(groups, str | None):
            raise FollmerError("for a table on disk, groups must be a column's name")
        n_samples = whole_number("n_samples", n_samples, 1, MAX_DRAWS)
        work = Draws(n_samples, bool(long), groups, sampling.result_type(dtype).name)
        options = chosen_options(self._default_options(), run_options)
        return run_job(self._fitted(), work, files, options, random_state, client, verbose)

    def predict_to(
        self,
        conditions: Path,
        output: Path,
        *,
        mean: bool = False,
        quantiles: Any = (),
        interval: Any = (),
        method: str = "auto",
        exceed: Any = (),
        n_samples: int = intervals.PAPER_DRAWS,
        random_state: Any = 0,
        keep: Sequence[str] = (),
        encoding: str = "utf-8",
        sheet: str | None = None,
        client: Any = None,
        part_rows: int | None = None,
        verbose: bool = False,
        **run_options: Unpack[RunOptions],
    ) -> "Done":
        """`follmer predict`, with the files of `sample_to`. Each question takes a number or a list.

        `exceed` also takes a dict of these by target. `method`, `n_samples` and `random_state` are those of
        `predict_interval`.
        """
        from follmer.jobs.run import Files, run_job
        from follmer.jobs.work import PredictRequest

        model = self._fitted().fitted()
        files = Files(os.fspath(conditions), os.fspath(output), keep, encoding, sheet, part_rows)
        asked = PredictRequest.of(model, bool(mean), quantiles, interval, method, n_samples, exceed)
        options = chosen_options(self._default_options(), run_options)
        return run_job(model, asked, files, options, random_state, client, verbose)

    def save(self, path: Path) -> None:
        save_model(self._fitted(), path)

    def distill(self, X: Any = None, random_state: Any = None, **settings: Any) -> "Predictor":
        """A generator that takes one network evaluation a draw, trained at the rows `X` if they are given."""
        from follmer.train.distill import distill

        model = self._fitted()
        features = None if X is None else model.encoder.encode(X)
        options = self._default_options()
        settings = {"backend": options.backend, "threads": options.threads} | settings
        return Predictor(distill(model, features, resolve_seed(random_state), **settings))

    def export_onnx(self, path: Path, graph: str = "sampler", **settings: Any) -> None:
        from follmer.export.write import export_onnx

        model = self._fitted()
        export_onnx(model, path, graph, calibration=intervals.calibration_table(model), **settings)

    def _fitted(self) -> Model:
        return self.model_

    def _default_options(self) -> Options:
        return DEFAULTS

    def _inputs(self, X: Any, run_options: RunOptions) -> tuple[Model, np.ndarray, Options]:
        model = self._fitted()
        return model, model.encoder.encode(on_host(X)), chosen_options(self._default_options(), run_options)


def _shaped(model: Model, values: np.ndarray) -> np.ndarray:
    """Drop the engine's first and last axes, of replicates and targets, where the caller has none."""
    values = values if model.kind == "bootstrap" else values[0]
    return values[..., 0] if model.response.flat else values


def _noise(model: Model, name: str, given: Any, axes: int) -> np.ndarray | None:
    if (noise := as_noise(name, given)) is None:
        return None
    if model.targets == 1 and noise.ndim == axes - 1:
        noise = noise[..., None]
    if noise.ndim != axes:
        layout = ", ".join(("steps", "rows", "draws", "targets")[-axes : 3 if model.response.flat else 4])
        raise FollmerError(f"{name} must have shape ({layout}), not {noise.shape}")
    return noise
