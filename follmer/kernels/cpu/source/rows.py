"""From the location-scale network's summary of each row to all that the sampler needs of it."""

import math

from follmer.kernels.cpu.source.lanes import Doubles, Floats, at
from follmer.kernels.training_spec import BEND, LOG_SCALE_LIMIT, SUMMARY_LIMIT


def finish_rows(
    summary: Floats, replicates: int, rows: int, targets: int, reach: Doubles, offset: Doubles, unit: Doubles,
    features: Floats, width: int, centre: Floats, spread: Floats, conditions: Floats, location_scale: Doubles,
) -> None:  # fmt: skip
    """`cpu/rows.py` gives the shapes."""
    location, scale = location_scale, at(location_scale, replicates * rows * targets)
    for place in range(replicates * rows):
        own, first = at(summary, place * 2 * targets), place // rows * 2 * targets
        given, condition = at(features, place % rows * width), at(conditions, place * (width + 2 * targets))
        for feature in range(width):
            condition[feature] = given[feature]
        for output in range(2 * targets):
            standard = (own[output] - centre[first + output]) / spread[first + output]
            condition[width + output] = min(max(standard, -SUMMARY_LIMIT), SUMMARY_LIMIT)
        for target in range(targets):
            mean, log_scale = (
                1.0 * own[target],
                min(max(own[targets + target], -LOG_SCALE_LIMIT), LOG_SCALE_LIMIT),
            )
            excess = min(abs(mean) - BEND, reach[target])
            if excess > 0:
                mean += math.copysign(math.exp(excess) - 1 - excess, mean)
            location[place * targets + target] = offset[target] + unit[target] * mean
            scale[place * targets + target] = unit[target] * math.exp(log_scale)
