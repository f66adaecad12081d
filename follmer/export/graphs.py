"""The field and the solver's recurrence as ONNX, and the graphs built from them.

Between evaluations the trajectories lie along the last axis, so that stacking two values is one copy and
a row of the solver table is one small matrix product. The condition's share of the first layer is
computed once a row, before any step.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import GraphProto

from follmer.engine.laws import RowLaws
from follmer.engine.model import KNOT_REACH, AnyModel, Model
from follmer.engine.options import Options
from follmer.export.builder import Builder, Operand
from follmer.export.conditioner import Rows, ensemble_outputs
from follmer.export.law import Table, choose_masses, look_up, respond, rising_knots
from follmer.export.relations import enforce
from follmer.export.rows import encoded_columns, encoded_with_levels, unseen_rows
from follmer.kernels.sampling_spec import TIME_INPUTS, Network, noisy_steps


def sampler_graph(
    model: Model, table: np.ndarray, fixed: tuple[int, int] | None, loop: bool, from_knots: bool
) -> GraphProto:
    """With `fixed` rows and draws, the graph takes encoded features and has no string or free shape."""
    g = Builder()
    targets = model.targets
    shape = (*(fixed or ("rows", "draws")), targets)
    if fixed:
        encoded = g.input("encoded", np.float32, fixed[0], model.encoder.width)
    else:
        encoded, levels = encoded_with_levels(g, model.encoder)
    noise = g.input("noise", np.float32, *shape)
    step_noise = None
    if noisy := noisy_steps(table):
        step_noise = g("Transpose", g.input("step_noise", np.float32, noisy, *shape), perm=[0, 3, 1, 2])
        step_noise = g("Flatten", step_noise, axis=1)
    rows = Rows(g, model, encoded)

    def flow(start: str) -> str:
        sizes = g.named([*fixed, targets]) if fixed else g("Shape", start)
        hoisted = _hoist(g, model.field, rows, sizes)
        return _by_row(
            g, _solve(g, model.field, table, _by_target(g, start), hoisted, step_noise, loop), sizes
        )

    if targets == 1:
        samples = _one_target(g, rows, noise, None if from_knots else flow, placed=not noisy)
    else:
        samples = _responses(g, rows, flow(noise))
    g.output("samples", samples, np.float64, *shape)
    if not fixed:
        g.output("unseen", unseen_rows(g, model.encoder, levels), np.bool_, "rows")
    return g.graph("sampler")


def _one_target(
    g: Builder, rows: Rows, noise: str, flow: Callable[[str], str] | None, placed: bool = True
) -> str:
    """From the row's knots, or else by `flow`. Without `placed`, no knots put the masses in order."""
    law = rows.marginal(0)
    knots = _knots(g, rows) if flow is None or (placed and np.isfinite(law.edges).any()) else None
    if flow is None and rows.model.unconditional:  # the engine may have made one curve of the two
        shared = _shared_laws(rows.model).marginal()
        law, knots = replace(law, residuals=Table.of(shared.residuals)), Table.of(shared.knots)
    scores, hits = choose_masses(g, law, knots, g("Squeeze", noise, [2]))
    if flow is not None:
        states = g("Squeeze", flow(g("Unsqueeze", scores, [2])), [2])
    elif knots is not None:
        states = look_up(g, knots, scores)
    return g("Unsqueeze", respond(g, law, states, hits), [2])


def _shared_laws(model: Model) -> RowLaws:
    """Those of no row, for the parts that all rows share."""
    return RowLaws.of(model, np.zeros((0, model.encoder.width)), Options(backend="cpu"))


def _knots(g: Builder, rows: Rows) -> Table:
    """As `RowLaws.knots`."""
    model = rows.model
    assert model.knots is not None
    count = model.knots.count
    if model.knots.generator is not None:
        return rising_knots(g, ensemble_outputs(g, model.knots.generator, rows.conditions), count, KNOT_REACH)
    if model.unconditional:
        return Table.of(_shared_laws(model).knots)
    scores = np.linspace(-KNOT_REACH, KNOT_REACH, count, dtype=np.float32)
    sizes = g.join([g("Shape", rows.features, end=1), g.named([count, 1])], 0)
    start = _by_target(g, g("Expand", scores[:, None], sizes))
    hoisted = _hoist(g, model.field, rows, sizes)
    final = g("Reshape", _solve(g, model.field, model.solver.table, start, hoisted, None, False), [-1, count])
    return rising_knots(g, g("Sub", final, scores), count, KNOT_REACH)


def _responses(g: Builder, rows: Rows, states: str) -> str:
    """From final states that are each target's normal score, (rows, draws, targets)."""
    model = rows.model
    found = []
    for target in range(model.targets):
        law = rows.marginal(target)
        scores = g("Gather", states, np.int64(target), axis=2)
        if model.margins is not None:
            scores = look_up(g, Table.of(model.margins[0, target]), scores)
        found.append(respond(g, law, *choose_masses(g, law, None, scores)))
    if model.relations is not None:
        found = enforce(g, model.relations, found)
    return g.join([g("Unsqueeze", own, [2]) for own in found], 2)


def step_graph(model: Model) -> GraphProto:
    """One evaluation at the state `z` and the time `t`. `samples` is `z` itself, in the response's units.

    One target's point masses are chosen before the flow, from noise that the final state no longer shows.
    Such a model's state therefore stays still, and `samples` reads the row's whole law at it.
    """
    g = Builder()
    field = model.field
    shape = ("rows", "draws", model.targets)
    rows = Rows(g, model, encoded_columns(g, model.encoder))
    z = g.input("z", np.float32, *shape)
    t, sigma = time_input(g, model)
    sizes = g("Shape", z)
    state = _by_target(g, z)
    time = g("Expand", g("Unsqueeze", g.join([t, sigma], 0), [1]), g("Shape", state, start=1))
    hoisted = _hoist(g, field, rows, sizes)
    first = field.weights[0][0, : model.targets + TIME_INPUTS]
    u = _by_row(g, _field(g, field, g.join([state, time], 0), first, hoisted), sizes)
    still = model.targets == 1 and len(model.response.supports[0].masses)
    rate_outputs(g, model, g("Mul", u, np.float32(0)) if still else u, z, t, sigma, shape)
    g.output(
        "samples", _one_target(g, rows, z, None) if still else _responses(g, rows, z), np.float64, *shape
    )
    return g.graph("step")


def time_input(g: Builder, model: AnyModel) -> tuple[str, str]:
    """Declare the time, and give t and σ: each (1,), float32. It is float64 because σ loses digits near 1."""
    t = g("Clip", g.input("t", np.float64), *map(np.float64, model.time_range))
    sigma = g("Sqrt", g("Sub", np.ones(1), g("Mul", t, t)))
    return g.cast(g("Unsqueeze", t, [0]), np.float32), g.cast(sigma, np.float32)


def rate_outputs(
    g: Builder, model: AnyModel, u: str, z: str, t: str, sigma: str, shape: tuple[int | str, ...]
) -> None:
    g.output("u", u, np.float32, *shape)
    if model.solver.name != "generator":  # a generator's output is a jump, not a rate
        velocity = g("Div", u, sigma)
        g.output("velocity", velocity, np.float32, *shape)
        g.output("score", g("Sub", g("Mul", velocity, t), z), np.float32, *shape)


def _by_target(g: Builder, values: str) -> str:
    """From (rows, draws, targets) to (targets, trajectories)."""
    return g("Transpose", g("Flatten", values, axis=2))


def _by_row(g: Builder, values: str, sizes: str) -> str:
    return g("Reshape", g("Transpose", values), sizes, allowzero=1)


def _hoist(g: Builder, field: Network, rows: Rows, sizes: str) -> str:
    """The first layer's bias and its product with the condition: (trajectories, units)."""
    weight = field.weights[0][0, field.outputs + TIME_INPUTS :]
    by_row = g("Unsqueeze", g("Gemm", rows.conditions, weight, field.biases[0][0]), [1])
    # Only the draws are spread, so noise for another number of rows is an error and not a broadcast.
    repeats = g("Pow", sizes, [0, 1, 0])
    return g("Flatten", g("Tile", by_row, repeats), axis=2)


def _hidden(g: Builder, field: Network, inputs: str, first: Operand, hoisted: str) -> str:
    """From (·, trajectories), which the weights `first` multiply, to the last (trajectories, units)."""
    values = g("Relu", g("Gemm", inputs, first, hoisted, transA=1))
    for weight, bias in zip(field.weights[1:-1], field.biases[1:-1], strict=True):
        values = g("Relu", g("Gemm", values, weight[0], bias[0]))
    return values


def _field(g: Builder, field: Network, inputs: str, first: Operand, hoisted: str) -> str:
    """On from `_hidden` to `u`: (targets, trajectories)."""
    hidden = _hidden(g, field, inputs, first, hoisted)
    return g("Gemm", field.weights[-1][0].T, hidden, field.biases[-1].T, transB=1)


def _solve(
    g: Builder,
    field: Network,
    table: np.ndarray,
    z: str,
    hoisted: str,
    step_noise: str | None,
    loop: bool,
) -> str:
    """Run the table from `z`, (targets, trajectories). `step_noise` is (steps, targets·trajectories).

    The state stacks z, m and ones: (3, targets·trajectories). The time enters as the weights of the ones.
    """
    targets = field.outputs
    _, _, a, b, c, s, p, q = table.T
    state_weight, time_weight = np.split(field.weights[0][0, : targets + TIME_INPUTS], [targets])
    firsts = np.zeros((len(table), 3 * targets, field.hidden[0]), np.float32)
    firsts[:, :targets], firsts[:, -1] = state_weight, table[:, :TIME_INPUTS] @ time_weight
    # Each takes the stack (z, m, 1, u, ξ) to the next state.
    o = np.zeros(len(table))
    mixes = np.array([[a, c, o, b, s], [p, o, o, q, o], [o, o, o + 1, o, o]], np.float32).transpose(2, 0, 1)
    slots = np.maximum(np.cumsum(s != 0) - 1, 0)[:, None]
    by_step = [firsts, mixes, slots] if step_noise else [firsts, mixes[..., :-1]]

    def flat(g: Builder, value: str) -> str:
        return value if targets == 1 else g("Flatten", value, axis=0)

    def by_target(g: Builder, stack: str, height: int) -> str:
        return stack if targets == 1 else g("Reshape", stack, [height * targets, -1])

    def advance(g: Builder, state: str, first: Operand, mix: Operand, slot: Operand = "") -> str:
        u = _field(g, field, by_target(g, state, 3), first, hoisted)
        fresh = [g("Gather", step_noise, slot)] if step_noise else []
        return g("MatMul", mix, g.join([state, flat(g, u), *fresh], 0))

    def advance_folded(g: Builder, state: str, first: np.ndarray, mix: np.ndarray) -> str:
        """For one target the last layer folds into the mix. At one row, a call's time goes by its nodes."""
        carry = mix[:, :3].copy()
        from_u = mix[:, 3:]
        carry[:, 2:] += from_u * field.biases[-1]
        hidden = _hidden(g, field, state, first, hoisted)
        return g("Gemm", from_u @ field.weights[-1][0].T, hidden, g("MatMul", carry, state), transB=1)

    unit = np.eye(3, dtype=np.float32)
    state = g("Gemm", unit[:, :1], flat(g, z), unit[:, 2:])
    if not loop and targets == 1 and not step_noise:
        for first, mix in zip(firsts[:-1], mixes[:-1, :, :-1], strict=True):
            state = advance_folded(g, state, first, mix)
        return advance_folded(g, state, firsts[-1], mixes[-1, :1, :-1])  # only z is wanted of the last
    if not loop:
        for row in zip(*by_step, strict=True):
            state = advance(g, state, *row)
    else:

        def looped(body: Builder, step: str, state: str) -> str:
            return advance(body, state, *(body("Gather", part, step) for part in by_step))

        state = g.loop(len(table), looped, state, 3, "values")
    return by_target(g, g("Gather", state, [0]), 1)
