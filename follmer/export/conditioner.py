"""The conditioner as ONNX."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from follmer.engine.conditioner import Ensemble
from follmer.engine.model import Model
from follmer.export.builder import Builder
from follmer.export.extrapolation import Outside
from follmer.export.law import F32, F64, Marginal, Table, bisect
from follmer.kernels.training_spec import BEND, LOG_SCALE_LIMIT, SUMMARY_LIMIT


@dataclass(frozen=True)
class Rows:
    """`Conditioned` in the graph. Each part is added when first needed."""

    g: Builder
    model: Model
    encoded: str  # (rows, width), float32

    @cached_property
    def outside(self) -> Outside | None:
        record = self.model.conditioner.extrapolation
        return None if record is None else Outside(self.g, record, self.encoded)

    @property
    def features(self) -> str:
        return self.outside.held if self.outside else self.encoded

    @cached_property
    def outputs(self) -> str:
        g = self.g
        conditioner = self.model.conditioner
        parts = [ensemble_outputs(g, ensemble, self.features) for ensemble in conditioner.ensembles]
        return g("Add", g.join(parts, 1), conditioner.bias)

    @cached_property
    def conditions(self) -> str:
        g = self.g
        conditioner = self.model.conditioner
        if not conditioner.summaries:
            return self.features
        summary = g("Sub", g("Slice", self.outputs, [0], [conditioner.summaries], [1]), conditioner.centre)
        standard = g("Clip", g("Div", summary, conditioner.spread), F32(-SUMMARY_LIMIT), F32(SUMMARY_LIMIT))
        return g.join([self.features, standard], 1)

    def marginal(self, target: int) -> Marginal:
        model = self.model
        return Marginal(
            model.response.supports[target],
            Table.of(model.residuals[0, target]),
            *self._location_and_scale(target),
            *self._gain_and_chances(target),
            model.response.mass_edges[target],
        )

    def _column(self, values: str, place: int) -> str:
        return self.g.cast(self.g("Gather", values, [place], axis=1), F64)

    def _location_and_scale(self, target: int) -> tuple[str, str]:
        g, model = self.g, self.model
        offset = model.response.offset[target]
        unit = model.response.unit[target]
        if not model.conditioner.summaries:
            shape = g.join([g("Shape", self.features, end=1), g.named([1])], 0)
            return g("Expand", offset, shape), g("Expand", unit, shape)
        mean, log_scale = (self._column(self.outputs, place) for place in (target, model.targets + target))
        if reach := model.conditioner.reach[target]:  # as `mean_link`
            excess = g("Clip", g("Sub", g("Abs", mean), F64(BEND)), F64(0), reach)
            mean = g(
                "Add", mean, g("Mul", g("Sign", mean), g("Sub", g("Sub", g("Exp", excess), F64(1)), excess))
            )
        scale = g("Exp", g("Clip", log_scale, F64(-LOG_SCALE_LIMIT), F64(LOG_SCALE_LIMIT)))
        if self.outside:
            mean, scale = self.outside.applied(mean, scale, target)
        return g("Add", g("Mul", mean, unit), offset), g("Mul", scale, unit)

    def _gain_and_chances(self, target: int) -> tuple[str | None, list[str]]:
        g = self.g
        conditioner = self.model.conditioner
        counts = [len(support.masses) for support in self.model.response.supports[: target + 1]]
        first = conditioner.summaries + sum(counts[:-1])
        chances = []
        gain = None
        left = g.named(F64(1))
        for mass in range(counts[-1]):
            logit = self._column(self.outputs, first + mass)
            rate = g(
                "Add",
                g("Max", logit, F64(0)),
                g("Log", g("Add", g("Exp", g("Neg", g("Abs", logit))), F64(1))),
            )
            if not mass and conditioner.exposure is not None:  # as `exposures` and `gain_of`
                encoded = g("Max", self._column(self.encoded, conditioner.exposure), F64(0))
                far = g("Div", F64(16), g("Max", g("Sub", F64(8), encoded), F64(1e-7)))
                rate = g("Mul", rate, g("Where", g("Greater", encoded, F64(4)), far, encoded))
                some = g("Max", rate, F64(1e-8))
                gain = g("Div", some, g("Sub", F64(1), g("Exp", g("Neg", some))))
            chances.append(g("Mul", left, g("Exp", g("Neg", rate))))
            left = g("Sub", left, chances[-1])
        return gain, [*chances, left] if chances else []


def ensemble_outputs(g: Builder, ensemble: Ensemble, inputs: str) -> str:
    """(rows, outputs). Several folds run as one batch of products: (folds, rows, units)."""
    network, ramps, folds = ensemble.network, ensemble.ramps, ensemble.folds
    plain = network.inputs - len(ramps)
    values = inputs
    for layer, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        values, own = (
            (g("Mul", values, g("Sigmoid", values)), weight) if layer else (values, weight[:, :plain])
        )
        values = (
            g("Gemm", values, own[0], bias[0])
            if folds == 1
            else g("Add", g("MatMul", values, own), bias[:, None])
        )
        if len(ramps) and not layer:
            values = g("Add", values, _ramp_sums(g, ensemble, inputs))
    return values if folds == 1 else g("ReduceMean", values, [0], keepdims=0)


def _ramp_sums(g: Builder, ensemble: Ensemble, features: str) -> str:
    """The ramps' share of the first layer. Those under a value add whole weights, its own a part."""
    ramps = ensemble.ramps
    folds, _, units = ensemble.network.weights[0].shape
    weights = ensemble.network.weights[0][:, -len(ramps) :].swapaxes(0, 1).reshape(len(ramps), -1).astype(F64)
    firsts = np.flatnonzero(np.diff(ramps.columns, prepend=-1))
    spans = np.split(np.arange(len(ramps)), firsts[1:])
    starts = np.full((len(spans), max(map(len, spans))), np.inf, F32)
    under = np.empty(weights.shape)
    for place, span in enumerate(spans):
        starts[place, : len(span)] = ramps.low[span]
        under[span] = weights[span].cumsum(axis=0) - weights[span] - ramps.centre[span] @ weights[span]
    values = g("Transpose", g("Gather", features, ramps.columns[firsts], axis=1))  # (columns, rows)
    ramp = g("Add", bisect(g, starts, starts.shape[1], values), firsts[:, None].astype(np.int32))
    rise = g("Div", g("Sub", values, g("Gather", ramps.low, ramp)), g("Gather", ramps.high - ramps.low, ramp))
    share = g("Unsqueeze", g("Clip", rise, F32(0), F32(1)), [2])
    parts = g(
        "Add", g("Gather", under.astype(F32), ramp), g("Mul", g("Gather", weights.astype(F32), ramp), share)
    )
    sums = g("ReduceSum", parts, [0], keepdims=0)
    return sums if folds == 1 else g("Transpose", g("Reshape", sums, [-1, folds, units]), perm=[1, 0, 2])
