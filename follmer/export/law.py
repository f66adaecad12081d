"""A row's law as ONNX: the steps of `law_spec.py`, less those that the model does not use.

Values for each draw are (rows, draws), and those for each row (rows, 1).
"""

from dataclasses import dataclass

import numpy as np

from follmer.export.builder import Builder, Operand
from follmer.kernels import law_spec
from follmer.kernels.law_spec import LEAST_CHANCE, LEAST_SLOPE, LINK_REACH, Curve, Support

F32, F64 = np.float32, np.float64
_ATANH = tuple(2 / power for power in range(11, 0, -2))


@dataclass(frozen=True)
class Table:
    """A `Curve` in the graph."""

    values: Operand  # (rows, count), or (1, count) if shared
    count: int
    reach: float
    shared: bool

    @staticmethod
    def of(curve: Curve) -> "Table":
        return Table(curve.values.reshape(1, -1), curve.values.shape[-1], curve.reach, True)


@dataclass(frozen=True)
class Marginal:
    """`Laws` in the graph."""

    support: Support
    residuals: Table
    location: str  # float64, like all that follow
    scale: str
    gain: str | None
    chances: list[str]  # each mass's, then the body's
    edges: np.ndarray


def look_up(g: Builder, table: Table, points: str) -> str:
    if table.count == 2:  # only the identity has so few
        return points
    last = table.count - 1
    place = g(
        "Add",
        g("Mul", g("Reshape", points, [1, -1]) if table.shared else points, F32(last / (2 * table.reach))),
        F32(last / 2),
    )
    cell = g("Floor", g("Clip", place, F32(0), F32(last - 1)))
    left, rise = _piece(g, table, g.cast(cell, np.int32))
    found = g("Add", left, g("Mul", g("Sub", place, cell), rise))
    return g("Reshape", found, g("Shape", points), allowzero=1) if table.shared else found


def bisect(g: Builder, values: Operand, count: int, points: str) -> str:
    """Row by row, the last place under `count` whose value is at most the point."""
    cell = g("Expand", np.int32(0), g("Shape", points))
    while count > 1:
        probe = g("Add", cell, np.int32(count // 2))
        cell = g("Where", g("LessOrEqual", g("GatherElements", values, probe, axis=1), points), probe, cell)
        count -= count // 2
    return cell


def rising_knots(g: Builder, shifts: str, count: int, reach: float) -> Table:
    """As the kernels' `rising_knots`."""
    spacing = F32(2 * reach / (count - 1))
    steps = g("Sub", g("Slice", shifts, [1], [count], [1]), g("Slice", shifts, [0], [count - 1], [1]))
    steps = g("Max", g("Add", steps, spacing), F32(LEAST_SLOPE) * spacing)
    # Each knot is the middle one, plus or minus the steps between them.
    step, knot = np.ogrid[: count - 1, :count]
    between = (step < knot).astype(F32) - (step < count // 2)
    return Table(
        g("Add", g("MatMul", steps, between), g("Gather", shifts, [count // 2], axis=1)), count, reach, False
    )


def choose_masses(g: Builder, law: Marginal, knots: Table | None, scores: str) -> tuple[str, list[str]]:
    """Step 1: the body scores, and for each mass whether a draw is on it. Inner masses need `knots`."""
    if not law.chances:
        return scores, []
    *chances, body = (g.cast(chance, F32) for chance in law.chances)
    under, over = left, right = _normal_cdfs(g, scores)
    hits = []
    inner = np.flatnonzero(np.isfinite(law.edges))
    shares = _body_shares(g, law, knots, law.edges[inner]) if len(inner) else ()
    for place, (chance, edge) in enumerate(zip(chances, law.edges, strict=True)):
        ends: list[Operand] = [F32(edge > 0), F32(edge < 0)]
        if np.isfinite(edge):
            ends = [g("Gather", share, [int(inner.searchsorted(place))], axis=1) for share in shares]
        rise = g("Sub", under, g("Sum", g("Mul", body, ends[0]), *chances[:place]))
        fall = g("Sub", over, g("Sum", g("Mul", body, ends[1]), *chances[place + 1 :]))
        rise, fall = (g("Min", g("Relu", side), chance) for side in (rise, fall))
        hits.append(g("Greater", g("Min", rise, fall), F32(0)))
        left, right = g("Sub", left, rise), g("Sub", right, fall)
    tail = g(
        "Clip",
        g("Div", g("Min", left, right), g("Max", body, F32(LEAST_CHANCE))),
        F32(LEAST_CHANCE),
        F32(0.5),
    )
    s = g("Sqrt", g("Mul", g("Log", tail), F32(-2)))
    size = g(
        "Sub", s, g("Div", _polynomial(g, law_spec.QUANTILE_P, s), _polynomial(g, law_spec.QUANTILE_Q, s))
    )
    return g("Mul", size, g("Sign", g("Sub", left, right))), hits


def respond(g: Builder, law: Marginal, states: str, hits: list[str]) -> str:
    """Steps 3 to 5."""
    support = law.support
    residuals = look_up(g, law.residuals, states)
    y = _clip(
        g, g("Add", g("Mul", g.cast(residuals, F64), law.scale), law.location), support.floor, support.ceiling
    )
    for sign, bound in ((1, support.floor), (-1, support.ceiling)):
        if support.softness and np.isfinite(bound):
            slope, start = (
                g.cast(g("Div", part, F64(support.softness)), F32)
                for part in (law.scale, g("Sub", law.location, F64(bound)))
            )
            bend = _bend(g, g("Add", g("Mul", residuals, slope), start))
            y = g("Add", y, g("Mul", g.cast(bend, F64), F64(sign * support.softness)))
    y = g("Mul", y, law.gain) if law.gain else y
    for value, length in support.plateaus:
        y = g("Max", g("Sub", y, length), g("Min", y, value))
    if support.step:
        y = y if support.divisor == support.step else g("Mul", y, F64(support.divisor / support.step))
        y = g("Floor", g("Add", y, F64(0.5 - support.origin / support.step)))
        for op, number, neutral in (
            ("Mul", support.step, 1),
            ("Add", support.origin, 0),
            ("Div", support.divisor, 1),
        ):
            y = y if number == neutral else g(op, y, F64(number))
    y = _clip(g, y, support.least, support.greatest)
    if len(support.values):
        y = g("Gather", support.values, g.cast(y, np.int64))
    if len(hits) == 1:
        return g("Where", hits[0], support.masses[0], y)
    if hits:  # `Where` is slow, so one serves them all
        chosen = g("Max", *(g("Mul", g.cast(hit, F32), F32(place + 1)) for place, hit in enumerate(hits)))
        places = g("Reshape", g.cast(chosen, np.int32), [1, -1])
        masses = g("GatherElements", np.append(0, support.masses)[None], places, axis=1)
        y = g("Where", g("Greater", chosen, F32(0)), g("Reshape", masses, g("Shape", y), allowzero=1), y)
    return y


def _piece(g: Builder, table: Table, cell: str) -> tuple[str, str]:
    """The value at the start of each cell, and the rise over it."""
    left = g("GatherElements", table.values, cell, axis=1)
    ends = (g("Slice", table.values, [start], [start + table.count - 1], [1]) for start in (1, 0))
    return left, g("GatherElements", g("Sub", *ends), cell, axis=1)


def _invert(g: Builder, table: Table, values: str) -> str:
    if table.count == 2:
        return values
    own = g("Reshape", values, [1, -1]) if table.shared else values
    cell = bisect(g, table.values, table.count - 1, own)
    left, rise = _piece(g, table, cell)
    place = g("Add", g.cast(cell, F32), g("Div", g("Sub", own, left), g("Max", rise, F32(1e-20))))
    found = g("Sub", g("Mul", place, F32(2 * table.reach / (table.count - 1))), F32(table.reach))
    return g(
        "Clip",
        g("Reshape", found, g("Shape", values), allowzero=1) if table.shared else found,
        F32(-1e9),
        F32(1e9),
    )


def _body_shares(g: Builder, law: Marginal, knots: Table | None, edges: np.ndarray) -> tuple[str, str]:
    residual = g("Div", g("Sub", edges, law.location), law.scale)
    state = _invert(g, law.residuals, g.cast(_clip(g, residual, -1e18, 1e18), F32))
    return _normal_cdfs(g, state if knots is None else _invert(g, knots, state))


def _normal_cdfs(g: Builder, z: str) -> tuple[str, str]:
    """Φ(z) and Φ(−z). ONNX's Erf would lose the tails."""
    t = g("Reciprocal", g("Add", g("Mul", g("Abs", z), F32(law_spec.TAIL_RATE)), F32(1)))
    power = g("Add", g("Mul", g("Mul", z, z), F32(-0.5)), _polynomial(g, law_spec.TAIL_P, t))
    tail = g("Mul", t, g("Exp", g("Max", power, F32(-80))))
    high = g.cast(g("Greater", z, F32(0)), F32)
    return g("Abs", g("Sub", high, tail)), g("Abs", g("Sub", g("Sub", F32(1), high), tail))


def _bend(g: Builder, distance: str) -> str:
    """ln(1 + exp(−|distance|)), as twice an inverse hyperbolic tangent."""
    growth = g("Exp", g("Min", g("Abs", distance), F32(LINK_REACH)))
    ratio = g("Reciprocal", g("Add", g("Add", growth, growth), F32(1)))
    near = g("Max", ratio, F32(1e-6))
    return g("Mul", ratio, _polynomial(g, _ATANH, g("Mul", near, near)))


def _polynomial(g: Builder, coefficients: tuple[float, ...], x: str) -> str:
    value = g.named(F32(coefficients[0]))
    for coefficient in coefficients[1:]:
        value = g("Add", g("Mul", x, value), F32(coefficient))
    return value


def _clip(g: Builder, y: str, low: float, high: float) -> str:
    for op, bound in (("Max", low), ("Min", high)):
        y = g(op, y, F64(bound)) if np.isfinite(bound) else y
    return y
