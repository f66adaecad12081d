"""Distilling an image flow into a generator, by regression on the flow's own pairs of noise and image."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from follmer.engine.model import Solver
from follmer.engine.options import Options
from follmer.engine.solvers import denoising_table
from follmer.errors import FollmerError
from follmer.images.field import Field, hidden_pixels
from follmer.images.fit import ImageSettings, train_field
from follmer.images.model import ImageModel
from follmer.images.sampling import final_states
from follmer.images.steps import Probe
from follmer.kernels.noise import Stream, stream_keys
from follmer.progress import Progress, silent

# The generator starts as the flow's denoiser at this time. At t = 0 the field would ignore the noise.
_START_TIME = 0.5
_STEPS = 4000
_PASSES = 8
_PAIR_VALUES = 1 << 27
# Past this error in a pixel, the loss grows linearly. A squared one would blur what it cannot place.
_QUADRATIC_WITHIN = 0.05
_RATES = (4e-3, 1e-3)  # for the U-Net, and for the user's own module
_PAIRS_AT_ONCE = 256


def distill_images(
    teacher: ImageModel, X: Any, mask: Any, settings: ImageSettings, seed: int, progress: Progress = silent
) -> ImageModel:
    """The generator's `solver.error` is its distance from the flow, on noise that it was not trained on."""
    if teacher.kind == "image generator":
        raise FollmerError("this model is already a distilled generator")
    settings = replace(settings, learning_rate=_RATES[teacher.width is None])
    rng = np.random.default_rng([seed, Stream.DISTILLATION])
    steps = settings.max_steps or _STEPS
    count = int(np.clip(steps * settings.batch_size // _PASSES, 64, _PAIR_VALUES // np.prod(teacher.shape)))
    given, picks = _conditions(teacher, X, mask, count, rng)
    noise, states = _pairs(teacher, given, picks, settings, rng, progress)
    table = denoising_table(_START_TIME)

    def objective(field: Field, rows: np.ndarray, rng: torch.Generator) -> torch.Tensor:
        condition = teacher.conditioning.tensor(given[picks[rows]], teacher.response).to(rng.device)
        z, wanted = (torch.from_numpy(part[rows]).to(rng.device).float() for part in (noise, states))
        t, sigma = table[0, :2].tolist()
        error = t * z + sigma * field(z, z.new_full((len(z),), t), condition) - wanted
        return (hidden_pixels(condition) * (error**2 + _QUADRATIC_WITHIN**2).sqrt()).mean()

    key = int(stream_keys(seed, Stream.DISTILLATION, 0)[0])
    show = partial(progress, "generator")
    field, _ = train_field(teacher.field, objective, count, steps, settings, key, show)
    solver = Solver("generator", 1, table, teacher.solver.reduced_precision, 0.0)
    generator = replace(teacher, kind="image generator", field=field, solver=solver)
    probe = Probe(teacher, given[picks[:1024]], seed, settings.device)
    error = probe.distance(generator)
    report = {
        "distance": error,
        "pairs": count,
        "teacher_evaluations": len(teacher.solver.table),
        "seed": seed,
    }
    return replace(
        generator, solver=replace(solver, error=error), record=teacher.record | {"distillation": report}
    )


def _conditions(
    teacher: ImageModel, X: Any, mask: Any, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Conditions, and which of them each pair takes."""
    conditioning = teacher.conditioning
    if X is not None:
        given = conditioning.read(X, mask, teacher.response)
        if not len(given):
            raise FollmerError("there are no conditions to distil at")
        return given, np.resize(rng.permutation(len(given)), count)
    if conditioning.kind != "label":
        raise FollmerError(
            "a model keeps no training rows, so give the conditions to distil at, such as its own"
        )
    counts = np.array(list(conditioning.labels.values()), np.float64)
    return np.arange(len(counts)), rng.choice(len(counts), count, p=counts / counts.sum())


def _pairs(
    teacher: ImageModel,
    given: np.ndarray,
    picks: np.ndarray,
    settings: ImageSettings,
    rng: np.random.Generator,
    progress: Progress,
) -> np.ndarray:
    """Noise, then the flow's last state from it: (2, pairs, height, width, channels), in float16."""
    pairs = np.empty((2, len(picks), *teacher.shape), np.float16)
    options = Options(backend=settings.backend, precision=settings.precision)
    keys = np.zeros(1, np.uint64)
    for start in range(0, len(picks), _PAIRS_AT_ONCE):
        progress("pairs", start / len(picks))
        noise, states = pairs[:, start : start + _PAIRS_AT_ONCE, None]
        noise[:] = rng.standard_normal(noise.shape, np.float32)
        own = given[picks[start : start + _PAIRS_AT_ONCE]]
        for place, z in final_states(teacher, own, 1, keys, options, noise={0: noise.astype(np.float32)}):
            states[place] = z.cpu().numpy()
    progress("pairs", 1.0)
    return pairs
