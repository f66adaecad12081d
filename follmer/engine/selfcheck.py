"""Checking each kind of GPU launch against the CPU, on a few rows, before its first result is used.

Triton compiles on the user's machine, with the user's versions, so tests elsewhere cannot vouch for the code.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from follmer.errors import FollmerError
from follmer.kernels.cpu.sampler import CpuSampler
from follmer.kernels.cpu.trainer import CpuTrainer
from follmer.kernels.sampling_spec import Batch, Flow, Network
from follmer.kernels.training_spec import Member, StackTrainer, TrainingProblem

ROWS = 8
DRAWS = 32
# The mean distance in standard deviations. 16-bit products are allowed where they err by half of this.
TOLERANCE = 0.02
_STEPS, _RATE, _HELD_ROWS = 3, 1e-3, 64  # a fresh network's inner layers first move in its second step
# Of a layer's movement. Adam makes a whole step of a gradient near zero, and so of its rounding error.
_STEP_TOLERANCE = 0.1

_checked_trainers: set[Hashable] = set()


class GpuFailure(FollmerError):
    """The GPU cannot do this work. `auto` then uses the CPU."""

    def __str__(self) -> str:
        return f"the triton back end cannot run: {self.args[0]}"


@contextmanager
def gpu_failures() -> Iterator[None]:
    """Triton, its compilers and CUDA raise errors with no narrower base than `Exception`."""
    try:
        yield
    except (FollmerError, MemoryError, Warning):
        raise
    except Exception as error:
        raise GpuFailure(str(error) or type(error).__name__) from error


def require_agreement(what: str, found: np.ndarray, expected: np.ndarray, axis: int = 2) -> None:
    """Draws lie along `axis`. One that rounds to another value counts as one deviation at most."""
    real = np.isfinite(expected)
    if not np.isfinite(found[real]).all():
        raise GpuFailure(f"{what} left values unwritten or not finite in its self-check")
    found, expected = (np.where(real, part, 0).astype(np.float64) for part in (found, expected))
    spread = expected.std(axis=axis, keepdims=True) + 1e-4 * np.abs(expected) + 1e-300
    error = (np.minimum(np.abs(found - expected), spread) / spread).mean()
    if error > TOLERANCE:
        raise GpuFailure(f"{what} differs from the CPU by {error:.2g} standard deviations in its self-check")


def some_noise(wanted: bool, *shape: int) -> np.ndarray | None:
    return np.random.default_rng(0).standard_normal(shape, np.float32) if wanted else None


class CheckedSampler:
    """A GPU's `Sampler`. Whether noise is given decides which kernel runs."""

    def __init__(self, flow: Flow, half_precision: bool) -> None:
        from follmer.kernels.gpu.sampler import gpu_sampler

        with gpu_failures():
            self.gpu = gpu_sampler(flow, half_precision)
        self.flow = flow
        self.path = self.gpu.path
        self.checked: set[Hashable] = set()

    def draw(self, batch: Batch, out: np.ndarray) -> None:
        variant = batch.noise is not None, batch.step_noise is not None
        with gpu_failures():
            if out.size and variant not in self.checked:
                self._check(batch, *variant)
                self.checked.add(variant)
            self.gpu.draw(batch, out)

    def _check(self, batch: Batch, given: bool, given_steps: bool) -> None:
        shape = (len(batch.keys), ROWS, DRAWS, self.flow.targets)
        few = replace(
            batch,
            conditions=np.ascontiguousarray(batch.conditions[:, np.arange(ROWS) % batch.rows]),
            draws=DRAWS,
            first_draw=0,
            noise=some_noise(given, *shape),
            step_noise=some_noise(given_steps, len(self.flow.table), *shape),
        )
        CpuSampler(self.flow, False, 1).draw(few, expected := np.empty(shape, np.float32))
        uploaded = self.gpu.upload(few)
        found = uploaded.conditions.new_full(shape, np.nan)
        with self.gpu.card.current():
            self.gpu.run(uploaded, found)
        require_agreement(f"the {self.path} sampler", found.cpu().numpy(), expected)


def checked_trainer(problem: TrainingProblem, members: list[Member], start: Network) -> StackTrainer:
    """A GPU's trainer, once one of its kind has taken the last member through a few steps as the CPU does."""
    from follmer.kernels.gpu.discovery import find_device
    from follmer.kernels.gpu.trainer import gpu_trainer

    with gpu_failures():
        variant = find_device(), problem.loss, problem.probit, start.inputs, start.hidden, start.outputs
        if variant not in _checked_trainers:
            case = _alone(problem, members[-1]), start.select(slice(-1, None))
            trainer = gpu_trainer(*case[0], case[1])
            _compare_training(trainer, CpuTrainer(*case[0], case[1], 1), case[1])
            _checked_trainers.add(variant)
        return gpu_trainer(problem, members, start)


def _alone(problem: TrainingProblem, member: Member) -> tuple[TrainingProblem, list[Member]]:
    inputs, targets, widths = (
        part[member.dataset % len(part), None] for part in (problem.inputs, problem.targets, problem.widths)
    )
    held = member.held_rows[np.argsort(-problem.weights[member.held_rows], kind="stable")[:_HELD_ROWS]]
    own = replace(problem, inputs=inputs, targets=targets, widths=widths)
    return own, [replace(member, dataset=0, held_rows=held)]


def _compare_training(trainer: StackTrainer, reference: StackTrainer, start: Network) -> None:
    def trained(one: StackTrainer) -> tuple[float, list[np.ndarray]]:
        (loss,) = one.advance(np.arange(1), range(_STEPS), np.full(1, _RATE), 1.0)
        one.keep(np.arange(1))
        return loss, _layers(one.kept())

    loss, layers = trained(trainer)
    true_loss, true_layers = trained(reference)
    agrees = np.isclose(loss, true_loss, rtol=0.01, atol=1e-6, equal_nan=True) and all(
        np.abs(found - expected).mean() <= _STEP_TOLERANCE * max(np.abs(expected - first).mean(), _RATE / 10)
        for found, expected, first in zip(layers, true_layers, _layers(start), strict=True)
    )
    if not agrees:
        raise GpuFailure(f"the {trainer.path} trainer differs from the CPU in its self-check")


def _layers(network: Network) -> list[np.ndarray]:
    return [np.append(weight, bias) for weight, bias in zip(network.weights, network.biases, strict=True)]
