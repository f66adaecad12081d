"""A fitted image model's methods."""

import os
from typing import Any, Unpack

import numpy as np

from follmer.engine.options import Options, RunOptions, chosen_options
from follmer.engine.sampling import DEFAULTS, as_noise, resolve_seed
from follmer.images.distill import distill_images
from follmer.images.fit import ImageSettings
from follmer.images.model import ImageModel
from follmer.images.modelfile import save_image_model
from follmer.images.sampling import gathered, image_chunks
from follmer.kernels.cpu.threads import torch_threads
from follmer.progress import progress_bar


class ImagePredictor:
    """A conditional distribution of images.

    `X` is of the kind that it was fitted on: labels, vectors, or images with some pixels hidden. A pixel is
    hidden if it is NaN, masked in a numpy masked array, or false in `mask`.
    """

    model_: ImageModel

    def __init__(self, model: ImageModel) -> None:
        self.model_ = model

    def sample(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: Any = None,
        *,
        mask: Any = None,
        noise: Any = None,
        step_noise: Any = None,
        first_row: int = 0,
        **run_options: Unpack[RunOptions],
    ) -> np.ndarray:
        """(rows, n_samples, height, width), with a last axis of channels if the training images had one.

        The result is float64, on the training images' scale. The other arguments are `Predictor.sample`'s.
        """
        model = self._fitted()
        options = chosen_options(self._default_options(), run_options)
        given = model.conditioning.read(X, mask, model.response)
        noise, step_noise = as_noise("noise", noise), as_noise("step_noise", step_noise)
        if noise is not None and noise.ndim > 1 and n_samples == 1:
            n_samples = noise.shape[1]
        seed = resolve_seed(random_state)
        chunks = image_chunks(model, given, n_samples, seed, options, first_row, noise, step_noise)
        return gathered(model, len(given), n_samples, chunks)

    def distill(
        self,
        X: Any = None,
        random_state: Any = None,
        *,
        mask: Any = None,
        max_steps: int | None = None,
        backend: str | None = None,
        threads: int | None = None,
        verbose: bool = False,
    ) -> "ImagePredictor":
        """Fit a generator that takes one evaluation an image, by regression on the flow's own draws.

        Parameters
        ----------
        X, mask : the conditions to train at. Only labels may be left out.
        max_steps : of training; 4,000 by default
        """
        options = chosen_options(self._default_options(), {"backend": backend, "threads": threads})
        settings = ImageSettings(max_steps=max_steps, backend=options.backend, precision=options.precision)
        with progress_bar(verbose) as progress, torch_threads(options.threads):
            return ImagePredictor(
                distill_images(self._fitted(), X, mask, settings, resolve_seed(random_state), progress)
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one file for `follmer.load`. It holds weights, and no code."""
        save_image_model(self._fitted(), path)

    def export_onnx(self, path: str | os.PathLike[str], graph: str = "sampler", **solving: Any) -> None:
        """Write the "sampler" or "step" graph. `solving` may set the `solver`, `steps` and `closing_step`."""
        from follmer.images.export import export_images

        export_images(self._fitted(), path, graph, Options(**solving))

    def _fitted(self) -> ImageModel:
        return self.model_

    def _default_options(self) -> Options:
        return DEFAULTS
