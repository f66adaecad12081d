"""`follmer info`."""

import math
from typing import Any

from follmer.cli import terminal
from follmer.cli.options import AsJson, ModelPath
from follmer.engine.container import holds_images, unpacked
from follmer.engine.model import Model, Solver
from follmer.engine.modelfile import load_model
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
    stack, scores = model.location_scale, model.conformal_scores
    location = (
        "none" if stack is None else f"{describe_layers(stack.network)}, {counted(stack.folds, 'fold')}"
    )
    overview = [
        ("kind", model.kind + f", {model.replicates:,} replicates" * (model.replicates > 1)),
        ("field", f"{describe_layers(model.field)}, {model.objective} objective"),
        ("location and scale", location),
        ("solver", describe_solver(model.solver)),
        ("calibration", "none" if scores is None else counted(len(scores), "held-out row")),
    ]
    targets = [(name, f"target: {description}") for name, description in describe_targets(model)]
    terminal.print_table(overview + _recorded(model.record))
    print()
    terminal.print_table([("column", "read as"), *model.encoder.describe(), *targets])


def _image_info(path: str, as_json: bool) -> None:
    from follmer.images.arrays import spelt
    from follmer.images.modelfile import read_parts

    with unpacked(path) as (description, arrays):
        (shared, conditioning), width = read_parts(description, arrays), description["width"]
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


def describe_targets(model: Model) -> list[tuple[str, str]]:
    def described(target: dict[str, Any]) -> str:
        parts = ["whole numbers" if target["whole"] else "continuous"]
        for word, end in (("at least", target["lower"]), ("at most", target["upper"])):
            parts += [f"{word} {end:.10g}"] * math.isfinite(end)
        return ", ".join(parts + [f"a point mass at {atom:.10g}" for atom in target["point_masses"]])

    return [(target["name"], described(target)) for target in _targets(model)]


def describe_layers(network: Network) -> str:
    return f"hidden layers of {', '.join(map(str, network.hidden))}"


def _targets(model: Model) -> list[dict[str, Any]]:
    transform = model.response.transform
    return [
        {
            "name": name,
            "whole": bool(transform.whole[at]),
            "lower": float(transform.lower[at]),
            "upper": float(transform.upper[at]),
            "point_masses": transform.atoms[at][transform.gaps[at] > 0].tolist(),
        }
        for at, name in enumerate(model.response.names)
    ]


def _facts(model: Model) -> dict[str, Any]:
    stack = model.location_scale
    return {
        "kind": model.kind,
        "replicates": model.replicates,
        "columns": [{"name": name, "read_as": how} for name, how in model.encoder.describe()],
        "targets": _targets(model),
        "field": {"hidden": model.field.hidden, "objective": model.objective, "time_range": model.time_range},
        "location_scale": None if stack is None else {"hidden": stack.network.hidden, "folds": stack.folds},
        "solver": _solver_facts(model.solver),
        "calibration_rows": 0 if model.conformal_scores is None else len(model.conformal_scores),
        "record": model.record,
    }
