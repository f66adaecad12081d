"""Rewriting the contents of an older model file as today's format has them."""

import numpy as np

from follmer.engine.container import Arrays, Description, checked, require, under
from follmer.engine.limits import whole_number

# Format 1 was straight up to its `tail`, and exponential beyond. These knots follow that to a relative 1e-5.
_REACH, _KNOTS = 16.0, 4097


def from_format_1(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Its point masses become plateaus, its bounds a clip, and its stretch of the tails a residual curve."""
    targets, replicates = len(description["targets"]), len(arrays["field.weight.0"])
    folds = whole_number("folds", description["folds"], 0, 1024)
    old = ("transform.", "location.", "ramps.", "summary.")
    new = {name: array for name, array in arrays.items() if not name.startswith(old)}

    atoms = checked(arrays, "transform.atoms", np.float64, targets, None)
    gaps = checked(arrays, "transform.gaps", np.float64, *atoms.shape)
    whole = checked(arrays, "transform.whole", np.float64, targets)
    lower, upper = (
        checked(arrays, f"transform.{end}", np.float64, targets, finite=False) for end in ("lower", "upper")
    )
    offset, unit = (checked(arrays, f"response.{name}", np.float64, targets) for name in ("offset", "unit"))
    tail = float(checked(arrays, "transform.tail", np.float64, finite=False))
    require(
        tail > 0 and (gaps >= 0).all() and np.isin(whole, (0, 1)).all(),
        "its output transform is out of range",
    )
    lower, upper = (np.where(unit == 0, offset, end) for end in (lower, upper))
    zeros = np.zeros(targets)
    rules = [zeros - np.inf, zeros + np.inf, zeros, whole, zeros, zeros + 1, lower, upper, zeros + 1]
    new["support.rules"] = np.column_stack(rules)
    for target in range(targets):
        new[f"support.{target}.plateaus"] = np.column_stack([atoms[target], gaps[target]])[gaps[target] > 0]

    states = np.linspace(-_REACH, _REACH, _KNOTS) if np.isfinite(tail) else np.array([-1.0, 1.0])
    curve = states.clip(-tail, tail) + np.sign(states) * np.expm1(np.maximum(np.abs(states) - tail, 0))
    new["residuals.values"] = np.tile(curve.astype(np.float32), (replicates, targets, 1))
    new["residuals.reach"] = states[-1:].reshape(())

    nothing = np.zeros((replicates, 0), np.float32)
    new["conditioner.centre"] = arrays["summary.centre"] if folds else nothing
    new["conditioner.spread"] = arrays["summary.spread"] if folds else nothing
    new["conditioner.bias"] = np.zeros_like(new["conditioner.centre"])
    new["conditioner.reach"] = arrays["location.reach"] if folds else zeros
    new |= {f"conditioner.0.{name}": array for name, array in under("location", arrays).items()}
    new |= {f"conditioner.0.ramps.{name}": array for name, array in under("ramps", arrays).items()}
    return description | {"folds": [folds] if folds else [], "knots": None}, new
