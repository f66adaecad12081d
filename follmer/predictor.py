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
from follmer.statistics.shortfall import expected_shortfall
from follmer.statistics.tally import Tally, TotalsRequest
from follmer.statistics.totals import SCENARIOS, Totals

if TYPE_CHECKING:
    from follmer.jobs.run import Done

Path = str | os.PathLike[str]


class Predictor:
    """A fitted conditional distribution, as `follmer.load` returns it.

    In every method, `X` is an array, or a pandas, polars or Arrow table, with the training columns, and
    `run_options` are `solver`, `steps`, `closing_step`, `backend`, `precision` and `threads`. Shapes are for
    a model fitted on a 1-D `y`. A 2-D `y` adds a last axis of targets, and a bootstrap a first of replicates.
    The examples go on from `FollmerRegressor`'s.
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
        """Draw from each row's law: (rows, n_samples).

        Parameters
        ----------
        n_samples : draws for each row
        random_state : a whole number, a numpy generator, or None for fresh draws
        groups : a column's name, or one value a row. Rows of one value share a shock.
        noise : the starting standard normals, shaped as the result. It sets `n_samples`.
        step_noise : a stochastic solver's further noise, with a first axis of steps
        first_row : the number of the first row of `X`, so that parts of a table get the whole's draws
        dtype : "float64" or "float32"
        device : "cuda" gives a torch tensor that stays on the GPU. `X` and the noise may be tensors.

        Examples
        --------
        >>> draws = model.sample(X, n_samples=100, random_state=0)
        >>> np.array_equal(model.sample(X[40:], 100, random_state=0, first_row=40), draws[40:])
        True
        """
        model = self._fitted()
        options = chosen_options(self._default_options(), run_options)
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
        model = self._fitted()
        options = chosen_options(self._default_options(), run_options)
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
        """The conditional mean: (rows,). For one target it has no Monte Carlo noise.

        Examples
        --------
        >>> model.predict(X[:3]).shape
        (3,)
        """
        model, features, options = self._inputs(X, run_options)
        return _shaped(model, summaries.mean(model, features, options))

    def predict_quantiles(self, X: Any, levels: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """Conditional quantiles, which never cross: (rows, levels).

        Parameters
        ----------
        levels : one number or several, each strictly between 0 and 1. Their order is kept.

        Examples
        --------
        >>> model.predict_quantiles(X[:3], [0.05, 0.5, 0.95]).shape
        (3, 3)
        """
        model, features, options = self._inputs(X, run_options)
        return _shaped(model, summaries.quantiles(model, features, levels, options))

    def expected_shortfall(
        self, X: Any, level: float = 0.99, **run_options: Unpack[RunOptions]
    ) -> np.ndarray:
        """The mean beyond the quantile at `level`, also called tail value at risk: (rows,).

        >>> model.expected_shortfall(X[:3], 0.99).shape
        (3,)
        """
        model, features, options = self._inputs(X, run_options)
        return _shaped(model, expected_shortfall(model, features, level, options))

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
        """A prediction interval, in which a new response falls: (rows, 2).

        Parameters
        ----------
        level : the share of responses that it should hold
        method : "quantile", with equal tails; "conformal", after `calibrate`; "student-t", the Föllmer
            paper's mean ± t·s·√(1 + 1/N); or "auto", which is conformal once the model is calibrated
        n_samples, random_state : the N draws behind a Student-t interval

        Examples
        --------
        >>> model.predict_interval(X[:3], level=0.9).shape
        (3, 2)
        """
        model, features, options = self._inputs(X, run_options)
        seed = resolve_seed(random_state)
        ends = intervals.interval(model, features, level, method, options, draws=n_samples, seed=seed)
        return _shaped(model, ends)

    def cdf(self, X: Any, y: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """The distribution function P(Y ≤ y): (rows,). Several targets each get their own marginal's.

        Parameters
        ----------
        y : one value, or one for each row. NaN gives NaN.

        Examples
        --------
        >>> model.cdf(X[:3], y[:3]).shape
        (3,)
        """
        model, features, options = self._inputs(X, run_options)
        return _shaped(model, probabilities.cdf(model, features, thresholds(model, X, y), options))

    def exceedance(self, X: Any, y: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """The survival function P(Y > y): (rows,). It keeps its digits where `1 - cdf` rounds to 0.

        Parameters
        ----------
        y : as for `cdf`

        Examples
        --------
        >>> np.allclose(model.exceedance(X, 200), 1 - model.cdf(X, 200), atol=1e-6)
        True
        """
        model, features, options = self._inputs(X, run_options)
        y = thresholds(model, X, y)
        return _shaped(model, probabilities.exceedance(model, features, y, options))

    def log_prob(self, X: Any, y: Any, **run_options: Unpack[RunOptions]) -> np.ndarray:
        """The log mass of a point mass or a value on a grid, and elsewhere the log density: (rows,).

        Several targets get their joint one, less any target that an exact relation gives from the others.

        Parameters
        ----------
        y : as for `cdf`. An impossible value gives −∞.

        Examples
        --------
        >>> model.log_prob(X[:3], y[:3]).shape
        (3,)
        """
        model, features, options = self._inputs(X, run_options)
        found = probabilities.log_prob(model, features, thresholds(model, X, y), options)
        return found if model.kind == "bootstrap" else found[0]

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None, **run_options: Unpack[RunOptions]) -> Self:
        """Make `predict_interval` split conformal, and return the model. Other answers do not change.

        Parameters
        ----------
        X, y : rows that the model was not fitted on. n of them serve levels up to n/(n + 1).
        sample_weight : a column's name, or one value a row. Intervals then cover the weighted population.

        Examples
        --------
        >>> model.calibrate(X[300:], y[300:]).predict_interval(X[:3], method="conformal").shape
        (3, 2)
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

        Parameters
        ----------
        X, y : rows that the model was not fitted on
        sample_weight, by : each a column's name, or one value a row. Each value of `by` is also scored.
        levels : the intervals to score
        n_samples, random_state : the draws behind the scores, for each row
        report : an HTML page to write

        Examples
        --------
        >>> model.evaluate(X[300:], y[300:]).summary()["rows"]
        142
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
        """Stream draws from a table on disk to a file. The result has `rows` and `seed`.

        Parameters
        ----------
        conditions, output : paths. The output's suffix sets its format.
        n_samples, random_state, groups, dtype : as for `sample`
        keep : columns to carry along
        long : write a row for each draw
        encoding, sheet : of a text file, and of a workbook
        client, part_rows : a Dask client or a scheduler's address, and the most rows in a part. The table is
            then Parquet, and `output` a folder of parts.

        Examples
        --------
        >>> np.save("rows.npy", X)
        >>> model.sample_to("rows.npy", "draws.parquet", n_samples=10).rows
        442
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
        shortfall: Any = (),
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
        """Stream answers from a table on disk to a file. The files are as for `sample_to`.

        Parameters
        ----------
        mean : write the mean, which is the default if nothing else is asked
        quantiles, interval, shortfall : each a level, or a list of them
        exceed : a value, a list of them, or a dict of either by target
        method, n_samples, random_state : as for `predict_interval`

        Examples
        --------
        >>> np.save("rows.npy", X)
        >>> model.predict_to("rows.npy", "answers.csv", quantiles=[0.1, 0.9], exceed=200).rows
        442
        """
        from follmer.jobs.run import Files, run_job
        from follmer.jobs.work import PredictRequest

        model = self._fitted().fitted()
        files = Files(os.fspath(conditions), os.fspath(output), keep, encoding, sheet, part_rows)
        asked = PredictRequest.of(
            model, bool(mean), quantiles, interval, method, n_samples, exceed, shortfall
        )
        options = chosen_options(self._default_options(), run_options)
        return run_job(model, asked, files, options, random_state, client, verbose)

    def save(self, path: Path) -> None:
        """Write the model, with any calibration, as one file for `follmer.load`.

        Examples
        --------
        >>> model.save("diabetes.follmer")
        """
        save_model(self._fitted(), path)

    def distill(self, X: Any = None, random_state: Any = None, **settings: Any) -> "Predictor":
        """Fit a generator that takes one network evaluation a draw (Föllmer paper, section 3).

        Parameters
        ----------
        X : the rows to learn and be judged at. None makes rows up from a summary in the model.
        settings : `tolerance`, the mean distance allowed in conditional standard deviations; `hidden`, which
            fixes the generator's layers; `backend` and `threads`

        Examples
        --------
        >>> model.distill(X, random_state=0).sample(X[:3], 5).shape
        (3, 5)
        """
        from follmer.train.distill import distill

        model = self._fitted()
        features = None if X is None else model.encoder.encode(X)
        options = self._default_options()
        settings = {"backend": options.backend, "threads": options.threads} | settings
        return Predictor(distill(model, features, resolve_seed(random_state), **settings))

    def export_onnx(self, path: Path, graph: str = "sampler", **settings: Any) -> None:
        """Write the model as one ONNX file, once it has matched the engine.

        Parameters
        ----------
        graph : "sampler", from raw columns and noise to responses, or "step", for one evaluation of the field
        settings : `solver`, `steps`, `closing_step`, and `form`: "auto", "loop", or "unrolled" at a fixed
            number of `rows` and `draws`

        Examples
        --------
        >>> model.export_onnx("diabetes.onnx")
        """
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
