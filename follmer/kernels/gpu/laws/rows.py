"""From the conditioner's outputs to one target's units and chances, as `engine.conditioner` defines them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from follmer.kernels import training_spec
from follmer.kernels.gpu.device import Launch
from follmer.kernels.gpu.functions import clip, event_chance, softplus
from follmer.kernels.gpu.laws.device_laws import BLOCK
from follmer.kernels.gpu.laws.extrapolation import TERMS
from follmer.kernels.gpu.laws.steps import UNITS

BEND = tl.constexpr(training_spec.BEND)
LOG_SCALE_LIMIT = tl.constexpr(training_spec.LOG_SCALE_LIMIT)


@triton.jit(
    do_not_specialize=("rows", "count", "width", "mean_at", "log_scale_at", "logits_at", "row_stride"),
    do_not_specialize_on_alignment=("exposures", "terms"),
)
def describe_rows(
    units: tl.tensor,
    chances: tl.tensor,  # None without point masses
    outputs: tl.tensor,  # (replicates, rows, width)
    constants: tl.tensor,  # the target's offset, unit and reach, then each replicate's tilt
    terms: tl.tensor,  # (rows, TERMS) of extrapolation; or None
    exposures: tl.tensor,  # encoded, `row_stride` apart; or None
    rows: tl.int64,
    count: tl.int64,
    width: tl.int32,
    mean_at: tl.int32,
    log_scale_at: tl.int32,
    logits_at: tl.int32,
    row_stride: tl.int32,
    SUMMARIES: tl.constexpr,
    MASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, number = place < count, tl.minimum(place, count - 1)
    own = outputs + number * width
    mean = tl.zeros((BLOCK,), tl.float64)
    log_scale = mean
    if SUMMARIES:
        mean = tl.load(own + mean_at).to(tl.float64)
        excess = clip(tl.abs(mean) - BEND, 0.0, tl.load(constants + 2))
        mean += tl.where(mean < 0, -1.0, 1.0) * (tl.exp(excess) - 1.0 - excess)
        log_scale = clip(tl.load(own + log_scale_at), -LOG_SCALE_LIMIT, LOG_SCALE_LIMIT).to(tl.float64)
    scale, share = tl.exp(log_scale), tl.zeros_like(mean)
    if terms is not None:
        own_terms = terms + number % rows * TERMS
        added = tl.load(own_terms + 2) + tl.load(own_terms + 3) * scale * scale
        mean += tl.load(own_terms) + tl.load(own_terms + 1) * mean
        mean += tl.load(constants + 3 + number // rows) * tl.sqrt(added)
        share = added / (scale * scale + added)
        scale = tl.sqrt(scale * scale + added)
    unit = tl.load(constants + 1)
    tl.store(units + number * UNITS, tl.load(constants) + unit * mean, real)
    tl.store(units + number * UNITS + 1, unit * scale, real)
    tl.store(units + number * UNITS + 3, share, real)

    gain = tl.full((BLOCK,), 1.0, tl.float64)
    if MASSES > 0:
        left = gain
        for mass in tl.static_range(MASSES):
            rate = softplus(tl.load(own + logits_at + mass)).to(tl.float64)
            if mass == 0 and exposures is not None:
                encoded = tl.load(exposures + number % rows * row_stride).to(tl.float64)
                rate *= tl.where(encoded > 4, 16.0 / tl.maximum(8.0 - encoded, 1e-7), clip(encoded, 0.0, 4.0))
                gain = tl.maximum(rate, 1e-30) / event_chance(tl.maximum(rate, 1e-30))
            tl.store(chances + number * (MASSES + 1) + mass, left * tl.exp(-rate), real)
            left *= event_chance(rate)
        tl.store(chances + number * (MASSES + 1) + MASSES, left, real)
    tl.store(units + number * UNITS + 2, gain, real)


@dataclass(frozen=True, eq=False)
class TargetOutputs:
    """Where one target's outputs lie among the conditioner's, and what turns them into its law."""

    constants: torch.Tensor  # float64: offset, unit and reach, then each replicate's tilt
    summaries: tuple[int, int] | None  # the places of μ and log s
    logits: range

    def describe(
        self, outputs: torch.Tensor, terms: torch.Tensor | None, exposures: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The `units` and `chances` of `DeviceLaws`. `exposures` is a column of the encoded features."""
        replicates, rows, width = outputs.shape
        masses = len(self.logits)
        units = self.constants.new_empty(replicates, rows, UNITS.value)
        chances = self.constants.new_empty(replicates, rows, masses + 1) if masses else None
        mean_at, log_scale_at = self.summaries or (0, 0)
        arguments = {
            "units": units,
            "chances": chances,
            "outputs": outputs,
            "constants": self.constants,
            "terms": terms,
            "exposures": exposures,
            "rows": rows,
            "count": replicates * rows,
            "width": width,
            "mean_at": mean_at,
            "log_scale_at": log_scale_at,
            "logits_at": self.logits.start,
            "row_stride": 0 if exposures is None else exposures.stride(0),
            "SUMMARIES": self.summaries is not None,
            "MASSES": masses,
            "BLOCK": BLOCK,
        }
        Launch(describe_rows, triton.cdiv(replicates * rows, BLOCK), arguments).run()
        return units, chances
