"""`engine/extrapolation.py` as ONNX, less the parts that the model does not use."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from follmer.engine.extrapolation import Extrapolation
from follmer.export.builder import Builder
from follmer.export.law import F64
from follmer.kernels.training_spec import DISTANCE_LIMIT


@dataclass(frozen=True)
class Outside:
    """How far the rows lie outside the training rows. Each part is added when first needed."""

    g: Builder
    record: Extrapolation
    features: str  # (rows, width), float32

    @cached_property
    def held(self) -> str:
        rest = (0, len(self.record.drift) - len(self.record.low))
        low = np.pad(self.record.low, rest, constant_values=-np.inf)
        high = np.pad(self.record.high, rest, constant_values=np.inf)
        return self.g("Min", self.g("Max", self.features, low), high)

    def applied(self, location: str, scale: str, target: int) -> tuple[str, str]:
        """One target's μ and s, each (rows, 1) in float64, from those that the held features gave."""
        g = self.g
        record = self.record
        own = slice(target, target + 1)
        variance = g("Mul", scale, scale)
        locations = [location]
        variances = [variance]
        if len(record.low):
            slope, doubt = (part[..., own].reshape(-1, 1) for part in (record.slope, record.slope_variance))
            locations.append(g("MatMul", self._sides, slope))
            variances.append(g("MatMul", g("Mul", self._sides, self._sides), doubt))
        if len(record.unseen_features):
            variances.append(g("MatMul", self._unseen, record.unseen_variance[:, own]))
        if record.time is not None:
            ahead = g("Gather", self._distances, [record.time], axis=1)
            drift = g("MatMul", g.cast(self.held, F64), record.drift[:, own])
            trend = g("Add", drift, g("Mul", location, record.compounding[own]))
            locations.append(g("Mul", ahead, trend))
            size = g("Abs", ahead)
            powers = g.join([g.cast(g("Greater", size, F64(0)), F64), size, g("Mul", size, size)], 1)
            absolute, relative = (g("MatMul", powers, part[:, own]) for part in record.growth)
            variances += [absolute, g("Mul", relative, variance)]
        return g("Sum", *locations), g("Sqrt", g("Sum", *variances))

    @cached_property
    def _distances(self) -> str:
        return self.g("Sub", self._unsquashed(self.features), self._unsquashed(self.held))

    @cached_property
    def _sides(self) -> str:
        return self.g.join([self.g(side, self._distances, F64(0)) for side in ("Min", "Max")], 1)

    @cached_property
    def _unseen(self) -> str:
        marks = self.g("Gather", self.features, self.record.unseen_features, axis=1)
        return self.g.cast(self.g("Equal", marks, self.record.unseen_values), F64)

    def _unsquashed(self, features: str) -> str:
        """Of the numeric columns: 4·clip(x, ±4) / min(8 − |x|, 4)."""
        g = self.g
        numbers = g.cast(g("Slice", features, [0], [len(self.record.low)], [1]), F64)
        room = g("Clip", g("Sub", F64(8), g("Abs", numbers)), F64(16 / DISTANCE_LIMIT), F64(4))
        return g("Div", g("Mul", g("Clip", numbers, F64(-4), F64(4)), F64(4)), room)
