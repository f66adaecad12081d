"""`follmer info`."""

import math
from contextlib import suppress
from typing import Any

from follmer.cli import terminal
from follmer.cli.options import AsJson, ModelPath
from follmer.engine.container import holds_images, unpacked
from follmer.engine.model import FlowMap, Model, Solver
from follmer.engine.modelfile import load_model
from follmer.engine.response import point_masses
from follmer.kernels.law_spec import Support
from follmer.kernels.sampling_spec import Network
from follmer.phrases import counted, listed


def info(path: ModelPath, as_json: AsJson = False) -> None:
    """Describe a model: its columns, targets, networks and solver."""
    if holds_images(path):
        return _image_info(path, as_json)
    model = load_model(path)
    if as_json:
        terminal.print_json(_facts(model))
        return
    scores = model.conformal_scores
    networks = [
        f"{describe_layers(each.network)}, {counted(each.folds, 'fold')}"
        for each in model.conditioner.ensembles
    ]
    overview = [
        ("kind", model.kind + f", {model.replicates:,} replicates" * (model.replicates > 1)),
        ("field", f"{describe_layers(model.field)}, {model.objective} objective"),
        ("conditioner", "; ".join(networks) or "none"),
        ("solver", describe_solver(model.solver)),
        *([("knots", describe_knots(model))] if model.knots else []),
        *([("flow map", _describe_flow_map(model.flow_map))] if model.flow_map else []),
        ("calibration", "none" if scores is None else counted(len(scores), "held-out row")),
        *(
            (f"{name} shock", f"correlation {listed([f'{each:.3f}' for each in own])}")
            for name, own in _shocks(model).items()
        ),
    ]
    targets = [(name, f"target: {description}") for name, description in describe_targets(model)]
    targets += [("relation", words) for words in _relations(model)]
    terminal.print_table(overview + _recorded(model.record))
    print()
    terminal.print_table([("column", "read as"), *model.encoder.describe(), *targets])


def _shocks(model: Model) -> dict[str, list[float]]:
    learnt = {"group": model.group_correlation, "period": model.period_correlation}
    return {name: own.tolist() for name, own in learnt.items() if own is not None}


def _relations(model: Model) -> list[Any]:
    found = model.record.get("relations")  # the record is free-form
    return found if isinstance(found, list) else []


def _describe_flow_map(flow_map: FlowMap) -> str:
    evaluations = counted(flow_map.solver.steps, "evaluation")
    return f"{evaluations} of {describe_layers(flow_map.network)}; error {flow_map.solver.error:.2%}"


def _image_info(path: str, as_json: bool) -> None:
    from follmer.images.arrays import spelt
    from follmer.images.modelfile import read_parts

    with unpacked(path) as (description, arrays):
        shared, conditioning = read_parts(description, arrays)
        width = description["width"]
    facts = {
        "kind": shared["kind"],
        "shape": conditioning.shape,
        "condition": conditioning.kind,
        "labels": list(conditioning.labels),
        "field": {"width": width, "objective": shared["objective"], "time_range": shared["time_range"]},
        "solver": _solver_facts(shared["solver"]),
        "record": shared["record"],
    }
    if as_json:
        return terminal.print_json(facts)
    overview = [
        ("kind", shared["kind"]),
        ("images", spelt(conditioning.shape)),
        ("condition", f"{conditioning.kind} {listed(facts['labels'])}"),
        (
            "field",
            f"{f'U-Net of width {width}' if width else 'a torch module'}, {shared['objective']} objective",
        ),
        ("solver", describe_solver(shared["solver"])),
    ]
    terminal.print_table(overview + _recorded(shared["record"]))


def _recorded(record: dict[str, Any]) -> list[tuple[str, Any]]:
    # The record is free-form. Its curves and other lists are left to --json.
    return [
        (name.replace("_", " "), f"{value:.4g}" if isinstance(value, float) else value)
        for name, value in record.items()
        if isinstance(value, str | int | float)
    ]


def _solver_facts(solver: Solver) -> dict[str, Any]:
    return {
        "name": solver.name,
        "steps": solver.steps,
        "evaluations": len(solver.table),
        "reduced_precision": solver.reduced_precision,
        "error": solver.error,
    }


def describe_solver(solver: Solver) -> str:
    precision = "16-bit products allowed" if solver.reduced_precision else "float32"
    return (
        f"{solver.name}, {counted(len(solver.table), 'evaluation')} a draw, {precision}, "
        f"error {solver.error:.2%} of a standard deviation"
    )


def describe_knots(model: Model) -> str:
    assert model.knots is not None
    source = (
        "from a generator"
        if model.knots.generator
        else "shared by all rows"
        if model.unconditional
        else "from the flow"
    )
    return f"{model.knots.count}, {source}, error {model.knots.error:.2%} of a standard deviation"


def describe_targets(model: Model) -> list[tuple[str, str]]:
    def described(target: dict[str, Any]) -> str:
        parts = ["whole numbers" if target["whole"] and target["step"] == 1 else "continuous"]
        if target["values"]:
            parts = [f"one of {counted(len(target['values']) + len(target['point_masses']), 'value')}"]
        elif target["step"] and parts == ["continuous"]:
            parts = [f"in steps of {target['step']:.10g}"]
        for word, end in (("at least", target["lower"]), ("at most", target["upper"])):
            parts += [f"{word} {end:.10g}"] * math.isfinite(end)
        parts += [f"a point mass at {mass:.10g}" for mass in target["point_masses"]]
        # The record comes from a file.
        with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
            parts += [
                f"{side} tail of shape {tail['shape']:+.2f} from {100 * tail['level']:.5g}%"
                for side, tail in target["tails"].items()
            ]
        return ", ".join(parts)

    return [(target["name"], described(target)) for target in _targets(model)]


def describe_layers(network: Network) -> str:
    return f"hidden layers of {', '.join(map(str, network.hidden))}"


def _targets(model: Model) -> list[dict[str, Any]]:
    response = model.response
    tails = model.record.get("tails")
    tails = tails if isinstance(tails, list) and len(tails) == model.targets else [{}] * model.targets
    return [
        {
            "name": name,
            "whole": _is_whole(support),
            "step": 0.0 if len(support.values) else support.step / support.divisor,
            "values": support.values.tolist(),
            # A soft bound is never reached, but it is the number that the user knows.
            "lower": float(f"{response.lower[at]:.15g}") if abs(response.lower[at]) > 1e-300 else 0.0,
            "upper": float(f"{response.upper[at]:.15g}") if abs(response.upper[at]) > 1e-300 else 0.0,
            "point_masses": point_masses(support).tolist(),
            "tails": tails[at],
        }
        for at, (name, support) in enumerate(zip(response.names, response.supports, strict=True))
    ]


def _is_whole(support: Support) -> bool:
    constant = support.least == support.greatest
    numbers = (
        [support.least] if constant else [support.step / support.divisor, support.origin / support.divisor]
    )
    return bool(constant or support.step) and all(
        n % 1 == 0 for n in (*numbers, *support.values, *support.masses)
    )


def _facts(model: Model) -> dict[str, Any]:
    stack = model.conditioner.ensembles[0] if model.conditioner.summaries else None
    return {
        "kind": model.kind,
        "replicates": model.replicates,
        "columns": [{"name": name, "read_as": how} for name, how in model.encoder.describe()],
        "targets": _targets(model),
        "field": {"hidden": model.field.hidden, "objective": model.objective, "time_range": model.time_range},
        "location_scale": None if stack is None else {"hidden": stack.network.hidden, "folds": stack.folds},
        "solver": _solver_facts(model.solver),
        "knots": model.knots
        and {
            "count": model.knots.count,
            "generated": bool(model.knots.generator),
            "error": model.knots.error,
        },
        "shock_correlations": _shocks(model),
        "flow_map": model.flow_map
        and _solver_facts(model.flow_map.solver) | {"hidden": model.flow_map.network.hidden},
        "calibration_rows": 0 if model.conformal_scores is None else len(model.conformal_scores),
        "record": model.record,
    }
