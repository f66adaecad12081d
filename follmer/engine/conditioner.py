"""The conditioner: from encoded features to all that depends on the row, once a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from follmer.engine.extrapolation import Extrapolation
from follmer.engine.response import Response
from follmer.kernels.cpu.stack import Stack
from follmer.kernels.sampling_spec import Network
from follmer.kernels.training_spec import LOG_SCALE_LIMIT, SUMMARY_LIMIT, PiecewiseLinearEncoding, mean_link

# Makes one array of several that hold the same thing, each with a first axis of replicates.
Combine = Callable[[list[np.ndarray]], np.ndarray]
_LEAST_RATE = 1e-30


def combined_network(networks: Sequence[Network], folds: int, combine: Combine) -> Network:
    def each(layers: list[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, ...]:
        joined = (
            combine([array.reshape(len(array) // folds, folds, *array.shape[1:]) for array in arrays])
            for arrays in zip(*layers, strict=True)
        )
        return tuple(array.reshape(len(array) * folds, *array.shape[2:]) for array in joined)

    return Network(each([part.weights for part in networks]), each([part.biases for part in networks]))


@dataclass(frozen=True, eq=False)
class Ensemble:
    """SiLU networks whose outputs are averaged over the folds of each replicate."""

    network: Network  # member `replicate·folds + fold`
    folds: int
    ramps: PiecewiseLinearEncoding

    def __call__(self, inputs: np.ndarray, threads: int | None = None) -> np.ndarray:
        """From float32, C-contiguous (rows, ·) to (replicates, rows, outputs)."""
        stack = _stacks.get(self) or _stacks.setdefault(self, Stack(self.network, self.ramps))
        firsts = range(0, self.network.members, self.folds)
        means = [stack.average(inputs, range(first, first + self.folds), threads) for first in firsts]
        return np.stack(means) if len(means) > 1 else means[0][None]


@dataclass(frozen=True, eq=False)
class Conditioner:
    """A row's *outputs* are those of the ensembles, side by side, plus `bias`. They are, in order:

    - each target's μ (see `mean_link`), then each one's log s, unless the model is the papers' plain field;
    - for each target and each of its point masses, a logit. A row passes that mass by, if it passed the
      earlier ones, with chance `1 − exp(−Λ)`, where `Λ = softplus(logit)`.

    With an exposure `e`, each target's first mass is zero, and its Λ is multiplied by `e`: it is the expected
    number of events. The body is then multiplied by the *gain* `Λ/(1 − exp(−Λ))`, the expected number given
    that there are any, so that the mean is in proportion to the exposure.
    """

    ensembles: tuple[Ensemble, ...]
    bias: np.ndarray  # (replicates, outputs), float32
    # The field's condition is the features, then μ and log s less the centre, over the spread.
    centre: np.ndarray  # (replicates, 2·targets), float32; (replicates, 0) for the plain field
    spread: np.ndarray  # likewise
    reach: np.ndarray  # (targets,), float64; see `mean_link`
    exposure: int | None = None  # the feature that holds it
    extrapolation: Extrapolation | None = None  # a plain field and a format-1 model have none

    @staticmethod
    def plain(targets: int, replicates: int = 1) -> "Conditioner":
        nothing = np.zeros((replicates, 0), np.float32)
        return Conditioner((), nothing, nothing, nothing, np.zeros(targets))

    @property
    def summaries(self) -> int:
        """How many outputs are μ or log s."""
        return self.centre.shape[1]

    def __call__(self, features: np.ndarray, response: Response, threads: int | None = None) -> "Conditioned":
        features = np.ascontiguousarray(features, np.float32)
        held, terms = self.extrapolation(features) if self.extrapolation else (features, None)
        return Conditioned(self, response, held, self.outputs(held, threads), terms, features)

    def outputs(self, features: np.ndarray, threads: int | None = None) -> np.ndarray:
        """(replicates, rows, outputs), float32."""
        parts = [ensemble(features, threads) for ensemble in self.ensembles]
        if not parts:
            return np.zeros((len(self.bias), len(features), 0), np.float32)
        return (np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]) + self.bias[:, None]

    @staticmethod
    def combined(parts: "Sequence[Conditioner]", combine: Combine) -> "Conditioner":
        """Conditioners that differ only in their replicates, made one."""
        ensembles = tuple(
            replace(own[0], network=combined_network([each.network for each in own], own[0].folds, combine))
            for own in zip(*(part.ensembles for part in parts), strict=True)
        )
        arrays = [combine([getattr(part, name) for part in parts]) for name in ("bias", "centre", "spread")]
        joined = replace(parts[0], ensembles=ensembles, bias=arrays[0], centre=arrays[1], spread=arrays[2])
        if joined.extrapolation is None:
            return joined
        tilt = combine([part.extrapolation.tilt for part in parts if part.extrapolation])
        return replace(joined, extrapolation=replace(joined.extrapolation, tilt=tilt))


@dataclass(frozen=True, eq=False)
class Conditioned:
    """Some rows, and what follows from their outputs. Each part is computed when first needed."""

    conditioner: Conditioner
    response: Response
    features: np.ndarray  # (rows, width), float32, held within the training range
    outputs: np.ndarray  # (replicates, rows, outputs), float32
    terms: np.ndarray | None = None  # of `Extrapolation`, if any row lay outside that range
    given: np.ndarray | None = None  # the features before they were held, whose exposure counts however large

    @cached_property
    def conditions(self) -> np.ndarray:
        """What the field is given: (replicates|1, rows, ·), float32."""
        conditioner = self.conditioner
        replicates, rows, _ = self.outputs.shape
        width = self.features.shape[1]
        if not conditioner.summaries:
            return self.features[None]
        conditions = np.empty((replicates, rows, width + conditioner.summaries), np.float32)
        conditions[..., :width] = self.features
        summary = self.outputs[..., : conditioner.summaries] - conditioner.centre[:, None]
        conditions[..., width:] = _within(summary / conditioner.spread[:, None], SUMMARY_LIMIT)
        return conditions

    def location_and_scale(self, target: int) -> tuple[np.ndarray, np.ndarray]:
        """Of the latent value: each (replicates, rows), float64."""
        offset = self.response.offset[target]
        unit = self.response.unit[target]
        if not self.conditioner.summaries:
            return np.full(self.outputs.shape[:2], offset), np.full(self.outputs.shape[:2], unit)
        mean = self.outputs[..., target].astype(np.float64)
        log_scale = self.outputs[..., len(self.response.names) + target].astype(np.float64)
        if reach := self.conditioner.reach[target]:
            mean = mean_link(mean, reach)
        scale = np.exp(_within(log_scale, LOG_SCALE_LIMIT))
        if self.terms is not None and self.conditioner.extrapolation:
            mean, scale = self.conditioner.extrapolation.applied(self.terms, mean, scale, target)
        return offset + unit * mean, unit * scale

    def chances_and_gain(self, target: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """As `Laws` has them."""
        counts = [len(support.masses) for support in self.response.supports[: target + 1]]
        if not counts[-1]:
            return None, None
        first = self.conditioner.summaries + sum(counts[:-1])
        chances = np.empty((*self.outputs.shape[:2], counts[-1] + 1))
        left = np.float64(1)
        gain = None
        for mass in range(counts[-1]):
            rate = softplus(self.outputs[..., first + mass].astype(np.float64))
            if not mass and self.conditioner.exposure is not None:
                rate *= exposures(
                    self.features if self.given is None else self.given, self.conditioner.exposure
                )
                gain = gain_of(rate)
            chances[..., mass] = left * np.exp(-rate)
            left = left * -np.expm1(-rate)
        chances[..., -1] = left
        return chances, gain


def softplus(logits: np.ndarray) -> np.ndarray:
    return np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))


def gain_of(rate: np.ndarray) -> np.ndarray:
    rate = np.maximum(rate, _LEAST_RATE)
    return rate / -np.expm1(-rate)


def exposures(features: np.ndarray, column: int) -> np.ndarray:
    """In units of the mean exposure in training. This undoes the encoder's squashing past 4."""
    encoded = features[:, column].astype(np.float64)
    return np.where(encoded > 4, 16 / np.maximum(8 - encoded, 1e-7), np.maximum(encoded, 0))


def _within(values: np.ndarray, limit: float) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)  # on one row, far quicker than `clip`


# Packed weights suit one chip, so they stay out of the model and of its pickles.
_stacks: "WeakKeyDictionary[Ensemble, Stack]" = WeakKeyDictionary()
