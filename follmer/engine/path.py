"""The path from noise to data, and the objectives that learn its field.

With `σ = √(1 − t²)` and noise `w`, the state is `z = t·y + σ·w`. The network predicts `u = σ·y − t·w`, which
is bounded at both ends. The velocity is `u/σ`, the score is `t·u/σ − z`, and, with `t = sin θ`, `dz/dθ = u`.
So an objective is only a law for `t` and a weight on the squared error in `u`. The papers draw `t`
uniformly and weight by 1/σ². As `dt = σ·dθ`, drawing `θ` uniformly and weighting by 1/σ is the same
objective, with far less noise in its gradient.
"""

import math

from follmer.engine.limits import one_of
from follmer.kernels.training_spec import TimeLaw

TRUNCATION = 1e-3  # ε: the Föllmer paper stops at 1 − ε, and the Deep Bootstrap also starts at ε
_FIRST, _LAST = math.asin(TRUNCATION), math.asin(1 - TRUNCATION)

OBJECTIVES = {
    "angle": TimeLaw(),
    # Föllmer paper, eq. 6.
    "velocity": TimeLaw(0.0, _LAST, over_sigma=True),
    # Deep Bootstrap, eq. 7, whose time is 1 − t.
    "score": TimeLaw(_FIRST, _LAST, times_t=True, over_sigma=True),
}


def time_law(objective: str) -> TimeLaw:
    one_of("objective", objective, OBJECTIVES)
    return OBJECTIVES[objective]


def trained_range(law: TimeLaw) -> tuple[float, float]:
    return math.sin(law.low), math.sin(law.high)
