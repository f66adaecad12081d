"""The output transform. `rules` holds a target's whole, lower, upper, atoms and gaps."""

import numpy as np

from follmer.kernels.cpu.source.functions import clip, exp
from follmer.kernels.cpu.source.lanes import Block, Doubles, Floats, absolute, copysign, inlined
from follmer.kernels.sampling_spec import TAIL_REACH


@inlined
def stretch_tails(state: Block, tail: float) -> Block:
    """Step 1."""
    return clip(state, -tail, tail) + copysign(
        exp(clip(absolute(state) - tail, 0.0, TAIL_REACH)) - 1.0, state
    )


@inlined
def respond(y: float, rules: Doubles, slots: int) -> float:
    """Steps 3 to 5."""
    for slot in range(slots):
        y = max(y - rules[3 + slots + slot], min(y, rules[3 + slot]))
    return _rounded_and_bounded(y, rules[0], rules[1], rules[2])


@inlined
def _rounded_and_bounded(y: float, whole: float, lower: float, upper: float) -> float:
    y = np.floor(y + 0.5) if whole else y
    return lower if y < lower else upper if y > upper else y


@inlined
def write_responses(
    out: Doubles, stride: int, residuals: Floats, count: int, centre: float, spread: float,
    rules: Doubles, slots: int,
) -> None:  # fmt: skip
    """Steps 2 to 5, for some draws of one row."""
    if slots or stride > 1:
        for draw in range(count):
            out[draw * stride] = respond(centre + spread * residuals[draw], rules, slots)
    else:  # the usual case, in a form that LLVM can vectorise
        whole, lower, upper = rules[0], rules[1], rules[2]
        for draw in range(count):
            out[draw] = _rounded_and_bounded(centre + spread * residuals[draw], whole, lower, upper)
