"""The scikit-learn estimator for images."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from follmer.engine.options import Options
from follmer.images.fit import ImageSettings, fit_images
from follmer.images.model import ImageModel
from follmer.images.predictor import ImagePredictor
from follmer.kernels.cpu.threads import torch_threads
from follmer.progress import progress_bar
from follmer.train.checkpoint import resumable


class ImageFlow(BaseEstimator, ImagePredictor):
    """Learns the distribution of images given labels, vectors or some of their own pixels.

    Parameters
    ----------
    width : int
        The channels of the U-Net's first level. Coarser levels have up to four times as many.
    field : torch module or None
        Your own network, in place of the U-Net: `field(z, t, condition)` returns a tensor shaped as `z`.
        A copy of it is trained.
    objective : {"angle", "velocity", "score"}
    learning_rate : float or None
        None takes 0.008 for the U-Net, and 0.002 for your own module.
    max_steps : int or None
        None makes 30 passes over the images, in 2,000 to 100,000 steps. Training stops sooner if it stalls.
    batch_size : int
    backend : {"auto", "triton", "cpu", "torch"}
        Used for fitting, and as the default afterwards.
    precision : {"auto", "float32"}
        Likewise. "auto" takes bfloat16 products where the hardware has them.
    threads : int or None
        Likewise. None uses the cores that the process may.
    checkpoint : path or None
        A folder that keeps the state of training until it ends. Fitting again with it resumes a stopped run.
    random_state : int, numpy generator or None
        Seeds the fit. `sample` takes its own.
    verbose : bool
        Show a progress bar.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> digits = load_digits()
    >>> flow = ImageFlow(width=4, max_steps=10, batch_size=16).fit(digits.target, digits.images)
    >>> flow.sample([3, 7], n_samples=5).shape
    (2, 5, 8, 8)
    """

    def __init__(
        self,
        *,
        width: int = ImageSettings.width,
        field: torch.nn.Module | None = None,
        objective: str = ImageSettings.objective,
        learning_rate: float | None = None,
        max_steps: int | None = None,
        batch_size: int = ImageSettings.batch_size,
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.width = width
        self.field = field
        self.objective = objective
        self.learning_rate = learning_rate
        self.max_steps = max_steps
        self.batch_size = batch_size
        self.backend = backend
        self.precision = precision
        self.threads = threads
        self.checkpoint = checkpoint
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, mask: Any = None) -> Self:
        """Learn the law of the images `y` given `X` (Föllmer paper, section 5.4).

        Parameters
        ----------
        X : one label a row, a table of features, or `y` with some pixels hidden. A `mask` allows None.
        y : (rows, height, width), or with a last axis of channels
        mask : for inpainting, true at the observed pixels
        """
        with self._fitting(X, y, mask):
            return self

    @contextmanager
    def _fitting(self, X: Any, y: Any, mask: Any) -> Iterator[None]:
        """Fit. The checkpoint lasts to the end of the block, in which the result can be saved."""
        settings = ImageSettings(**{part.name: getattr(self, part.name) for part in fields(ImageSettings)})
        threads = self._default_options().threads
        with resumable(self.checkpoint, self.random_state) as run:
            with progress_bar(bool(self.verbose)) as progress, torch_threads(threads):
                self.model_ = fit_images(X, y, mask, settings, run.seed, progress)
            run.name = self.model_.record["checkpoint"]
            yield

    def _fitted(self) -> ImageModel:
        check_is_fitted(self, "model_")
        return self.model_

    def _default_options(self) -> Options:
        return Options(backend=self.backend, precision=self.precision, threads=self.threads)
