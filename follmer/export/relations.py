"""`Relations.enforce` as ONNX."""

from functools import reduce

import numpy as np

from follmer.engine.relations import LEAST_WIDTH, Relations
from follmer.export.builder import Builder

_FAR = np.float64(1e300)  # stands for no limit, and leaves every difference finite


def enforce(g: Builder, relations: Relations, targets: list[str]) -> list[str]:
    """From each target's draws, in float64, to those that keep the relations."""
    targets = list(targets)

    def linear(row: np.ndarray) -> str:
        terms = [g("Mul", own, weight) for own, weight in zip(targets, row[1:], strict=True) if weight]
        return reduce(lambda total, term: g("Add", total, term), terms, g.named(row[0]))

    for step in relations.steps:
        own = linear(step.equal[0]) if len(step.equal) else targets[step.target]
        low = g("Max", -_FAR, *map(linear, step.lower))
        high = g("Min", _FAR, *map(linear, step.upper))
        inside = g("Min", g("Max", own, low), high)
        if step.reflects:
            width = g("Max", g("Sub", high, low), np.float64(LEAST_WIDTH))
            back = g("Mod", g("Sub", inside, own), width, fmod=1)
            inside = g("Min", g("Max", g("Add", inside, back), low), high)
        targets[step.target] = inside
    return targets
