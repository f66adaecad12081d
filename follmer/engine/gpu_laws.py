"""`Conditioned` and `RowLaws` in a GPU's memory. Each method queues kernels, and none waits for them."""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch

from follmer.engine.backends import get_gpu_sampler, required_device
from follmer.engine.extrapolation import Extrapolation
from follmer.engine.laws import RowLaws, is_stochastic, knot_count, reads_knots, wants_flow
from follmer.engine.model import KNOT_REACH, Model
from follmer.engine.options import Options
from follmer.engine.shocks import ALONE, Grouping, factor_counters, shared_variances
from follmer.kernels.gpu.batches import DeviceBatch
from follmer.kernels.gpu.device import Device
from follmer.kernels.gpu.laws.device_laws import (
    DeviceCounters,
    DeviceCurve,
    DeviceLaws,
    DeviceScores,
    rising_knots,
    support_rules,
)
from follmer.kernels.gpu.laws.ensemble import gpu_ensemble
from follmer.kernels.gpu.laws.extrapolation import Ranges
from follmer.kernels.gpu.laws.rows import TargetOutputs
from follmer.kernels.gpu.laws.totals import DeviceShock
from follmer.kernels.gpu.transfers import Upload
from follmer.kernels.law_spec import Counters, Curve
from follmer.kernels.training_spec import SUMMARY_LIMIT


class GpuModel:
    """A model's arrays on one GPU, but for its field, which the sampler holds."""

    def __init__(self, model: Model, card: Device) -> None:
        conditioner, response = model.conditioner, model.response
        self.card = card
        self.checked: set[object] = set()  # the kinds of job that have passed their self-check
        self.ensembles = [
            (gpu_ensemble(each.network, each.folds, each.ramps, card), each.network.outputs)
            for each in conditioner.ensembles
        ]
        self.bias, self.centre, self.spread = (
            card.tensor(part[:, None], torch.float32)
            for part in (conditioner.bias, conditioner.centre, conditioner.spread)
        )
        outside = conditioner.extrapolation
        self.ranges = _ranges(outside, card) if outside and model.encoder.width else None
        generator = model.knots and model.knots.generator
        self.generator = generator and gpu_ensemble(generator.network, generator.folds, generator.ramps, card)
        self.identity = DeviceCurve.of(Curve.identity(1, 1), card)
        self.no_keys = card.tensor(np.zeros(model.replicates), torch.int64)

        self.shared_curves = None  # where the field ignores its condition: the residuals and the knots
        if model.targets == 1 and model.unconditional:
            laws = RowLaws.of(model, np.zeros((1, model.encoder.width)), Options(backend="cpu")).marginal()
            self.shared_curves = DeviceCurve.of(laws.residuals, card), DeviceCurve.of(laws.knots, card)

        self.targets: list[GpuTarget] = []
        first = conditioner.summaries
        for target, support in enumerate(response.supports):
            constants = [response.offset[target], response.unit[target], conditioner.reach[target]]
            constants += list(outside.tilt[:, target]) if outside else []
            summaries = (target, model.targets + target) if conditioner.summaries else None
            logits = range(first, first := first + len(support.masses))
            self.targets.append(
                GpuTarget(
                    TargetOutputs(card.tensor(np.array(constants), torch.float64), summaries, logits),
                    support_rules(support, card),
                    card.tensor(response.mass_edges[target], torch.float64),
                    DeviceCurve.of(model.residuals[:, target], card),
                    DeviceCurve.of(model.margins[:, target], card) if model.margins else None,
                )
            )
        card.synchronize()  # other streams must find all this in place

    @staticmethod
    def of(model: Model, card: Device) -> "GpuModel":
        kept = _models.setdefault(model, {})
        return kept.get(card) or kept.setdefault(card, GpuModel(model, card))


def _ranges(outside: Extrapolation, card: Device) -> Ranges:
    width, targets = outside.drift.shape
    numeric = len(outside.low)
    limits = np.tile([[-np.inf], [np.inf], [np.nan]], width)
    limits[:2, :numeric] = outside.low, outside.high
    limits[2, outside.unseen_features] = outside.unseen_values
    slopes = np.zeros((6, width, targets))
    slopes[:4, :numeric] = *outside.slope, *outside.slope_variance
    slopes[4, outside.unseen_features] = outside.unseen_variance
    slopes[5] = outside.drift
    growth = np.vstack([outside.compounding, *outside.growth])
    return Ranges(
        card.tensor(limits, torch.float32),
        card.tensor(slopes.transpose(2, 0, 1), torch.float64),
        card.tensor(growth.T, torch.float64),
        outside.time,
    )


@dataclass(frozen=True, eq=False)
class GpuTarget:
    outputs: TargetOutputs
    rules: torch.Tensor
    edges: torch.Tensor
    residuals: DeviceCurve
    margin: DeviceCurve | None


@dataclass(frozen=True, eq=False)
class GpuRowLaws:
    """The laws of a chunk of rows. Its methods are those of `RowLaws`, on tensors."""

    model: Model
    options: Options
    arrays: GpuModel
    features: torch.Tensor  # (rows, width), float32 and contiguous, held within the training range
    terms: torch.Tensor | None  # (targets, rows, 4), of `Extrapolation`
    given: torch.Tensor  # the features before they were held

    @staticmethod
    def of(model: Model, features: torch.Tensor, options: Options) -> "GpuRowLaws":
        arrays = GpuModel.of(model, required_device())
        held, terms = arrays.ranges(features) if arrays.ranges else (features, None)
        return GpuRowLaws(model, options, arrays, held, terms, features)

    @cached_property
    def outputs(self) -> torch.Tensor:
        bias = self.arrays.bias
        outputs, first = bias.new_empty(len(bias), len(self.features), bias.shape[2]), 0
        for ensemble, count in self.arrays.ensembles:
            ensemble(self.features, outputs[..., first : (first := first + count)])
        return outputs.add_(bias)

    @cached_property
    def conditions(self) -> torch.Tensor:
        summaries = self.model.conditioner.summaries
        if not summaries:
            return self.features[None]
        summary = (self.outputs[..., :summaries] - self.arrays.centre) / self.arrays.spread
        features = self.features.expand(len(summary), -1, -1)
        return torch.cat([features, summary.clamp_(-SUMMARY_LIMIT, SUMMARY_LIMIT)], dim=2)

    def knots(self, options: Options) -> DeviceCurve:
        model, generator = self.model, self.arrays.generator
        count = knot_count(model, options)
        if generator and not wants_flow(options):
            generator(self.conditions[0], shifts := self.features.new_empty(1, len(self.features), count))
            return rising_knots(shifts, KNOT_REACH)
        if is_stochastic(model, options):
            return self.arrays.identity
        scores = torch.linspace(
            -KNOT_REACH, KNOT_REACH, count, dtype=torch.float32, device=self.features.device
        )
        batch = DeviceBatch(self.conditions, count, self.arrays.no_keys, noise=scores.view(1, 1, count, 1))
        states = get_gpu_sampler(model, replace(options, precision="float32")).states(batch)
        return rising_knots(states[..., 0] - scores, KNOT_REACH)

    def from_knots(self) -> DeviceLaws:
        """One target's laws, for a job that `reads_knots`."""
        if self.arrays.shared_curves is None:
            return self.marginal(0, self.knots(self.options))
        residuals, knots = self.arrays.shared_curves
        return replace(self.marginal(0, knots), residuals=residuals)

    def marginal(self, target: int, knots: DeviceCurve) -> DeviceLaws:
        own, column = self.arrays.targets[target], self.model.conditioner.exposure
        terms = None if self.terms is None else self.terms[target]
        exposures = None if column is None else self.given[:, column]
        units, chances = own.outputs.describe(self.outputs, terms, exposures)
        return DeviceLaws(own.rules, own.residuals, knots, units, chances, own.edges)

    def shock(
        self, upload: Upload, rows: Grouping, counters: Counters, seed: int, target: int
    ) -> DeviceShock:
        """As `shocks.shock`."""
        model, outside = self.model, self.model.conditioner.extrapolation
        keys, groups = factor_counters(model, rows, counters, seed, target)
        group, period = shared_variances(model, rows, target)
        shares = np.column_stack([1 - group - period, group, period, np.zeros(len(group))])
        variances = upload(shares, torch.float32)[None]
        used = [bool(column.any()) for column in shares.T]
        if outside and self.terms is not None and model.response.unit[target]:
            factor = upload(rows.groups != ALONE, torch.int64)
            used[1] |= bool((rows.groups != ALONE).any())
            if outside.time is not None:
                times, ends = self.features[:, outside.time], (outside.low, outside.high)
                low, high = (float(end[outside.time]) for end in ends)
                factor.masked_fill_((times == low) | (times == high), len(used) - 1)
                used[-1] = True
            added = self.marginal(target, self.arrays.identity).units[..., 3:].float()
            takes = factor[:, None] == torch.arange(len(used), device=factor.device)
            variances = variances * (1 - added) + added * takes
        on_gpu = upload(keys.view(np.int64), torch.int64), upload(groups, torch.int64)
        return DeviceShock(*on_gpu, variances.sqrt(), tuple(used))

    def draw(
        self,
        counters: DeviceCounters,
        out: torch.Tensor,
        draws: int,
        noise: torch.Tensor | None = None,
        step_noise: torch.Tensor | None = None,
    ) -> None:
        """Fill `out`, (replicates, rows, ·, targets), from the `counters` where no `noise` is given."""
        model, options, identity = self.model, self.options, self.arrays.identity
        scores: DeviceScores = counters if noise is None else noise[..., 0]
        if reads_knots(model, options, draws):
            return self.from_knots().draw(scores, out[..., 0])

        if model.targets == 1:
            inner = np.isfinite(model.response.mass_edges[0]).any() and not is_stochastic(model, options)
            laws = self.marginal(0, self.knots(Options(backend="triton")) if inner else identity)
            noise = self.features.new_empty(out.shape)
            laws.body_scores(scores, noise[..., 0])
        batch = DeviceBatch(
            self.conditions,
            out.shape[2],
            counters.keys,
            counters.first_row,
            counters.first_draw,
            noise,
            step_noise,
        )
        final = get_gpu_sampler(model, options).states(batch)
        if model.targets == 1:
            return laws.draw(scores, out[..., 0], final[..., 0])
        for target, own in enumerate(self.arrays.targets):
            scores = own.margin.of_target(final, target) if own.margin else final[..., target]
            self.marginal(target, identity).draw(scores, out[..., target])
        if model.relations is not None:
            model.relations.enforce(out)


_models: "WeakKeyDictionary[Model, dict[Device, GpuModel]]" = WeakKeyDictionary()
