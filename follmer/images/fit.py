"""From images and their conditions to a fitted model."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch

from follmer.engine.backends import torch_device, usable_device
from follmer.engine.limits import whole_number
from follmer.engine.model import Solver
from follmer.engine.options import Options
from follmer.engine.path import time_law, trained_range
from follmer.engine.solvers import generator_table
from follmer.errors import FollmerError
from follmer.images.arrays import as_images, blocks, check_shape
from follmer.images.conditions import learn_conditioning
from follmer.images.field import Field, hidden_pixels
from follmer.images.model import MAX_WIDTH, ImageModel
from follmer.images.modelfile import weights_of
from follmer.images.pixels import learn_pixels
from follmer.images.sampling import has_bfloat16
from follmer.images.steps import choose_solver
from follmer.images.trainer import ModuleTrainer, Objective
from follmer.images.unet import UNet
from follmer.kernels.noise import Stream, stream_keys
from follmer.kernels.torch_parts import on_path
from follmer.kernels.training_spec import Member
from follmer.progress import Progress, silent
from follmer.train.loop import Schedule, run_schedule
from follmer.train.settings import Settings

_PASSES, _STEPS = 30, (2000, 100_000)  # by default, so many passes but within these steps
_RATES = {"U-Net": 8e-3, "own": 2e-3}  # Muon bears a higher one than AdamW
_HELD_EXAMPLES = 512
_ROUND_STEPS = 20
_PATIENCE = 400
_SLACK = 1e-3


@dataclass(frozen=True)
class ImageSettings:
    width: int = 32  # channels in the U-Net's first level
    field: torch.nn.Module | None = None  # the user's own, in place of the U-Net
    objective: str = Settings.objective
    learning_rate: float | None = None
    max_steps: int | None = None
    batch_size: int = 128
    backend: str = "auto"
    precision: str = "auto"
    checkpoint: str | os.PathLike[str] | None = None  # a folder

    def __post_init__(self) -> None:
        rate = _RATES["own"] if self.learning_rate is None else self.learning_rate
        Settings(objective=self.objective, learning_rate=rate, max_steps=self.max_steps)
        Options(backend=self.backend, precision=self.precision)
        whole_number("width", self.width, 1, MAX_WIDTH)
        whole_number("batch_size", self.batch_size, 1, 1 << 16)
        if self.field is not None and not (isinstance(self.field, torch.nn.Module) and _learns(self.field)):
            raise FollmerError("field must be a torch module with parameters to train")

    @property
    def device(self) -> str:
        return "cpu" if self.backend == "cpu" else torch_device()

    @property
    def half_precision(self) -> bool:
        return self.precision == "auto" and has_bfloat16(self.device)


def fit_images(
    X: Any, y: Any, mask: Any, settings: ImageSettings, seed: int, progress: Progress = silent
) -> ImageModel:
    if settings.backend == "triton":
        usable_device(settings.backend)
    images = as_images(y, "the images")
    check_shape(images.shape[1:])
    if len(images) < 2:
        raise FollmerError(f"at least 2 images are needed to learn from, not {len(images)}")
    pixels = learn_pixels(images, flat=np.ndim(y) == 3)
    images = np.ma.getdata(images)
    conditioning, given = learn_conditioning(X, mask, images, pixels)
    key = int(stream_keys(seed, Stream.TRAINING, 0)[0])
    law = time_law(settings.objective)
    own = settings.field
    network = UNet(conditioning.shape, conditioning.features, settings.width, key) if own is None else own
    model = ImageModel(
        kind="image flow",
        response=pixels,
        conditioning=conditioning,
        field=Field(network),  # the trainer works on a copy
        width=int(settings.width) if own is None else None,
        objective=settings.objective,
        time_range=trained_range(law),
        solver=Solver("generator", 1, generator_table(), False, 0.0),  # until one is chosen below
        record={"rows": len(images), "seed": seed},
    )
    jitter = torch.tensor(pixels.whole / pixels.unit, dtype=torch.float32, device=settings.device)

    def objective(field: Field, rows: np.ndarray, rng: torch.Generator) -> torch.Tensor:
        random: dict[str, Any] = {"generator": rng, "device": rng.device}
        condition = conditioning.tensor(given[rows], pixels).to(rng.device)
        y = torch.from_numpy(pixels.standardised(images[rows])).to(rng.device)
        y = y + jitter * (torch.rand(y.shape, **random) - 0.5)
        # One time from each equal part of the range leaves less noise in the gradient.
        share = (torch.arange(len(y), device=rng.device) + torch.rand(len(y), **random)) / len(y)
        z, t, _, u, weight = on_path(law, share.view(-1, 1, 1, 1), y, torch.randn(y.shape, **random))
        return (weight * hidden_pixels(condition) * (field(z, t.flatten(), condition) - u) ** 2).mean()

    steps = settings.max_steps or int(np.clip(_PASSES * len(images) // settings.batch_size, *_STEPS))
    name = _run_name(model, images, given, settings, steps) if settings.checkpoint else None
    checkpoint = Path(settings.checkpoint, f"field-{name}-state.pt") if settings.checkpoint else None
    field, curve = train_field(
        model.field, objective, len(images), steps, settings, key, partial(progress, "field"), checkpoint
    )
    model = replace(
        model, field=field, record=model.record | {"curves": {"field": curve}, "checkpoint": name}
    )
    progress("solver", 0.0)
    solver = choose_solver(model, given, seed, settings.device)
    progress("solver", 1.0)
    return replace(model, solver=solver)


def train_field(
    start: Field,
    objective: Objective,
    rows: int,
    steps: int,
    settings: ImageSettings,
    key: int,
    progress: Callable[[float], None],
    checkpoint: Path | None = None,
) -> tuple[Field, list[tuple[int, float]]]:
    """The averaged weights at their best on some held-out rows, and the loss on those after each round."""
    held, rest = np.split(np.random.default_rng(key).permutation(rows), [min(-(-rows // 20), _HELD_EXAMPLES)])
    member = Member(0, key, rest, np.resize(held, _HELD_EXAMPLES))
    trainer = ModuleTrainer(
        start,
        objective,
        member,
        settings.batch_size,
        torch.device(settings.device),
        settings.half_precision,
        checkpoint,
    )
    rate = settings.learning_rate or _RATES["U-Net" if isinstance(start.network, UNet) else "own"]
    schedule = Schedule(rate, steps, _ROUND_STEPS, _PATIENCE, _SLACK)
    *_, curve = run_schedule(schedule, trainer, 1, progress)
    return trainer.kept(), curve


def _learns(module: torch.nn.Module) -> bool:
    return any(part.requires_grad for part in module.parameters())


def _run_name(model: ImageModel, images: np.ndarray, given: Any, settings: ImageSettings, steps: int) -> str:
    """A hash of all that training depends on, so that another run's checkpoint never mixes in."""
    run = (
        model.record,
        settings.objective,
        float(settings.learning_rate or 0),
        int(settings.batch_size),
        int(steps),
    )
    digest = sha256(json.dumps([*run, settings.device, settings.half_precision, repr(model.field)]).encode())
    # Trainable weights are left out: a user's module is made anew, from other random ones, on each run.
    for module in model.field.modules():
        code = getattr(module.forward, "__code__", None)
        known = [*vars(module).values(), *((code.co_code, *code.co_consts, *code.co_names) if code else ())]
        digest.update(
            repr([value for value in known if isinstance(value, int | float | str | bytes)]).encode()
        )
    trainable = {name for name, part in model.field.named_parameters() if part.requires_grad}
    for name, array in weights_of(model.field).items():
        digest.update(f"{name} {array.shape}".encode() + (b"" if name in trainable else array.tobytes()))
    for rows in blocks(images):
        digest.update(images[rows].tobytes())
        digest.update(np.ma.getmaskarray(given[rows]).tobytes() + np.ma.filled(given[rows], 0).tobytes())
    return digest.hexdigest()[:16]
