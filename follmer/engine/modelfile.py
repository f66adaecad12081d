"""A table model's file. Kernels index by raw pointers, so every shape is checked here before one runs."""

import os
from dataclasses import fields
from typing import Any

import numpy as np

from follmer.atomic import atomic_write
from follmer.engine.container import (
    IMAGE_KINDS,
    Arrays,
    Description,
    checked,
    packed,
    prefixed,
    require,
    under,
    unpacked,
)
from follmer.engine.limits import MAX_LAYERS, MAX_STEPS, MAX_TARGETS, layer_widths, whole_number
from follmer.engine.location import LocationScale
from follmer.engine.model import KINDS, AnyModel, FeatureSummary, Model, Solver
from follmer.engine.path import OBJECTIVES
from follmer.engine.response import Response
from follmer.engine.solvers import SOLVERS
from follmer.kernels.sampling_spec import TABLE_COLUMNS, TAIL_REACH, TIME_INPUTS, Network, Transform
from follmer.kernels.training_spec import PiecewiseLinearEncoding
from follmer.tables.state import from_state, to_state


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as file:
        file.write(model_bytes(model))


def model_bytes(model: Model) -> bytes:
    stack, (description, arrays) = model.location_scale, shared_parts(model)
    encoder, encoder_arrays = to_state(model.encoder)
    description |= {"encoder": encoder, "folds": 0 if stack is None else stack.folds}
    arrays |= prefixed("encoder", encoder_arrays) | _layers("field", model.field)
    if stack is not None:
        arrays |= _named("ramps", stack.ramps) | _layers("location", stack.network)
        arrays["location.reach"] = stack.reach
        arrays |= {"summary.centre": stack.summary_centre, "summary.spread": stack.summary_spread}
    if model.conformal_scores is not None:
        arrays["conformal.scores"] = model.conformal_scores
    if model.feature_summary is not None:
        arrays |= _named("outline", model.feature_summary)
    return packed(description, arrays)


def load_model(path: str | os.PathLike[str]) -> Model:
    with unpacked(path) as (description, arrays):
        require(description["kind"] not in IMAGE_KINDS, "it draws images, and this works only with tables")
        return _build(description, arrays)


def shared_parts(model: AnyModel) -> tuple[Description, Arrays]:
    """What models of tables and of images store alike."""
    response, solver = model.response, model.solver
    description = {
        "kind": model.kind,
        "targets": response.names,
        "flat": response.flat,
        "objective": model.objective,
        "time_range": model.time_range,
        "solver": {part.name: getattr(solver, part.name) for part in fields(solver) if part.name != "table"},
        "record": model.record,
    }
    arrays = {
        "response.offset": response.offset,
        "response.unit": response.unit,
        "solver.table": solver.table,
    }
    return description, arrays | _named("transform", response.transform)


def read_shared_parts(description: Description, arrays: Arrays) -> dict[str, Any]:
    """The inverse of `shared_parts`: the fields of `AnyModel`, by name."""
    kind, objective, record = description["kind"], description["objective"], description["record"]
    require(kind in (*KINDS, *IMAGE_KINDS) and objective in OBJECTIVES, "its kind or objective is unknown")
    require(isinstance(record, dict), "its record is not an object")
    earliest, latest = map(float, description["time_range"])
    require(0 <= earliest <= latest <= 1, "its time range lies outside [0, 1]")
    solver = _solver(description["solver"], arrays)
    require(kind.endswith("generator") == (solver.name == "generator"), "its solver does not suit its kind")
    return {
        "kind": kind,
        "response": _response(description, arrays),
        "objective": objective,
        "time_range": (earliest, latest),
        "solver": solver,
        "record": record,
    }


def _named(prefix: str, record: Transform | PiecewiseLinearEncoding | FeatureSummary) -> Arrays:
    return {f"{prefix}.{part.name}": np.asarray(getattr(record, part.name)) for part in fields(record)}


def _layers(prefix: str, network: Network) -> Arrays:
    parts = {"weight": network.weights, "bias": network.biases}
    return {f"{prefix}.{kind}.{layer}": a for kind, layers in parts.items() for layer, a in enumerate(layers)}


def _network(arrays: Arrays, prefix: str, members: int | None, inputs: int, outputs: int) -> Network:
    weights, biases = [], []
    for layer in range(sum(f"{prefix}.weight.{layer}" in arrays for layer in range(MAX_LAYERS + 2))):
        weights.append(checked(arrays, f"{prefix}.weight.{layer}", np.float32, members, inputs, None))
        members, _, inputs = weights[-1].shape
        biases.append(checked(arrays, f"{prefix}.bias.{layer}", np.float32, members, inputs))
    network = Network(tuple(weights), tuple(biases))
    layer_widths(f"the {prefix} network", network.hidden)
    require(network.outputs == outputs and network.members > 0, f"the {prefix} network has the wrong shape")
    return network


def _response(description: Description, arrays: Arrays) -> Response:
    names = tuple(description["targets"])
    targets = whole_number("the number of targets", len(names), 1, MAX_TARGETS)
    # Only strings can be encoded, and not one with a lone surrogate, which no output could hold.
    distinct = len({name.encode() for name in names}) == targets
    require(
        distinct and isinstance(description["targets"], list), "its targets are not a list of distinct names"
    )
    atoms = checked(arrays, "transform.atoms", np.float64, targets, None)
    transform = Transform(
        tail=float(checked(arrays, "transform.tail", np.float64, finite=False)),
        atoms=atoms,
        gaps=checked(arrays, "transform.gaps", np.float64, *atoms.shape),
        whole=checked(arrays, "transform.whole", np.float64, targets),
        lower=checked(arrays, "transform.lower", np.float64, targets, finite=False),
        upper=checked(arrays, "transform.upper", np.float64, targets, finite=False),
    )
    offset, unit = (checked(arrays, f"response.{name}", np.float64, targets) for name in ("offset", "unit"))
    monotone = transform.tail > 0 and (transform.gaps >= 0).all() and (unit >= 0).all()
    require(monotone and (transform.lower <= transform.upper).all(), "its output transform is not monotone")
    finite = (transform.lower < np.inf).all() and (transform.upper > -np.inf).all()
    require(finite and np.isin(transform.whole, (0, 1)).all(), "its output transform is out of range")
    return Response(names, bool(description["flat"]) and targets == 1, offset, unit, transform)


def _location_scale(arrays: Arrays, folds: int, features: int, field: Network) -> LocationScale:
    columns = checked(arrays, "ramps.columns", np.int64, None)
    low, high, centre = (
        checked(arrays, f"ramps.{name}", np.float32, len(columns)) for name in ("low", "high", "centre")
    )
    require(((columns >= 0) & (columns < features) & (low < high)).all(), "its ramps are out of range")
    network = _network(arrays, "location", field.members * folds, features + len(columns), 2 * field.outputs)
    middle, spread = (
        checked(arrays, f"summary.{name}", np.float32, field.members, network.outputs)
        for name in ("centre", "spread")
    )
    require((spread > 0).all(), "summary.spread is not positive")
    reach = checked(arrays, "location.reach", np.float64, field.outputs)
    require(((reach >= 0) & (reach <= TAIL_REACH)).all(), "location.reach is out of range")
    return LocationScale(
        network, folds, PiecewiseLinearEncoding(columns, low, high, centre), reach, middle, spread
    )


def _feature_summary(arrays: Arrays, features: int) -> FeatureSummary:
    levels = whole_number("the outline's levels", len(arrays["outline.quantiles"]), 2, 1024)
    factors = whole_number("the outline's factors", len(arrays["outline.loadings"]), 0, 1024)
    clusters = whole_number("the outline's clusters", len(arrays["outline.cluster_shares"]), 0, 1024)
    shapes = {
        "quantiles": (levels, features),
        "loadings": (factors, features),
        "means": (features,),
        "cluster_shares": (clusters,),
        "cluster_means": (clusters, features),
        "cluster_loadings": (clusters, factors, features),
        "cluster_spreads": (clusters, features),
    }
    parts = {name: checked(arrays, f"outline.{name}", np.float32, *shape) for name, shape in shapes.items()}
    bounded = all((np.abs(part) <= 16).all() for part in parts.values())  # features lie within ±8
    rising, shared = (np.diff(parts["quantiles"], axis=0) >= 0).all(), (parts["cluster_shares"] > 0).all()
    require(bounded and rising and shared, "its outline is out of range")
    return FeatureSummary(**parts)


def _solver(description: Description, arrays: Arrays) -> Solver:
    table = checked(arrays, "solver.table", np.float64, None, len(TABLE_COLUMNS))
    whole_number("the solver table's length", len(table), 1, 2 * MAX_STEPS)
    require(description["name"] in (*SOLVERS, "generator"), "its solver is unknown")
    steps = whole_number("steps", description["steps"], 1, MAX_STEPS)
    return Solver(
        description["name"], steps, table, bool(description["reduced_precision"]), float(description["error"])
    )


def _build(description: Description, arrays: Arrays) -> Model:
    shared = read_shared_parts(description, arrays)
    encoder = from_state(description["encoder"], under("encoder", arrays))
    folds, targets = whole_number("folds", description["folds"], 0, 1024), len(shared["response"].names)
    inputs = targets + TIME_INPUTS + encoder.width + (2 * targets if folds else 0)
    field = _network(arrays, "field", None if shared["kind"] == "bootstrap" else 1, inputs, targets)
    stack = _location_scale(arrays, folds, encoder.width, field) if folds else None
    scores = (
        checked(arrays, "conformal.scores", np.float64, None, targets)
        if "conformal.scores" in arrays
        else None
    )
    require(scores is None or len(scores), "its calibration has no rows")
    feature_summary = _feature_summary(arrays, encoder.width) if "outline.quantiles" in arrays else None
    return Model(
        encoder=encoder,
        location_scale=stack,
        field=field,
        conformal_scores=scores,
        feature_summary=feature_summary,
        **shared,
    )
