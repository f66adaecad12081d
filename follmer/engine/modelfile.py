"""A table model's file. Kernels index by raw pointers, so every shape is checked here before one runs."""

import os
from dataclasses import fields
from typing import Any

import numpy as np

from follmer.atomic import atomic_write
from follmer.engine.conditioner import Conditioner, Ensemble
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
from follmer.engine.debiasing import debiasing_arrays, read_debiasing
from follmer.engine.extrapolation import Extrapolation
from follmer.engine.limits import MAX_LAYERS, MAX_STEPS, MAX_TARGETS, layer_widths, whole_number
from follmer.engine.migration import from_format_1
from follmer.engine.model import KINDS, AnyModel, FeatureSummary, FlowMap, Knots, Model, Solver
from follmer.engine.path import OBJECTIVES
from follmer.engine.relations import REFLECTS, SIDE, TARGET, WEIGHTS, Relations
from follmer.engine.response import Response
from follmer.engine.solvers import SOLVERS
from follmer.kernels.law_spec import RULES, Curve, Support
from follmer.kernels.sampling_spec import TABLE_COLUMNS, TIME_INPUTS, Network, adds_noise
from follmer.kernels.training_spec import PiecewiseLinearEncoding
from follmer.tables.encoder import Encoder
from follmer.tables.limits import ABSURD
from follmer.tables.state import from_state, to_state

_SUPPORT_LISTS = ("masses", "values", "plateaus")
_OPTIONAL = {
    "conformal.scores": "conformal_scores",
    "conformal.weights": "conformal_weights",
    "shock.group": "group_correlation",
    "shock.period": "period_correlation",
}
_MAX_KNOTS = 1 << 16
_MAX_REACH = 30.0  # of `mean_link`, so that its exponential stays finite


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as file:
        file.write(model_bytes(model))


def model_bytes(model: Model) -> bytes:
    response, solver, conditioner, knots = model.response, model.solver, model.conditioner, model.knots
    encoder, encoder_arrays = to_state(model.encoder)
    description = shared_description(model) | {
        "targets": response.names,
        "flat": response.flat,
        "encoder": encoder,
        "folds": [ensemble.folds for ensemble in conditioner.ensembles],
        "knots": knots and {"count": knots.count, "error": knots.error},
    }
    arrays = {
        "response.offset": response.offset,
        "response.unit": response.unit,
        "solver.table": solver.table,
    }
    arrays |= prefixed("encoder", encoder_arrays) | _layers("field", model.field)
    arrays |= _named("residuals", model.residuals)
    rules = [[getattr(support, name) for name in (*RULES, "counted")] for support in response.supports]
    arrays["support.rules"] = np.array(rules, np.float64)
    for target, support in enumerate(response.supports):
        lists = {name: getattr(support, name) for name in _SUPPORT_LISTS}
        arrays |= prefixed(f"support.{target}", {name: part for name, part in lists.items() if len(part)})
    arrays |= {
        f"conditioner.{name}": getattr(conditioner, name) for name in ("bias", "centre", "spread", "reach")
    }
    for place, ensemble in enumerate(conditioner.ensembles):
        arrays |= _layers(f"conditioner.{place}", ensemble.network) | _named(
            f"conditioner.{place}.ramps", ensemble.ramps
        )
    if (extrapolation := conditioner.extrapolation) is not None:
        time = -1 if extrapolation.time is None else extrapolation.time
        arrays |= _named("extrapolation", extrapolation) | {"extrapolation.time": np.array(time, np.int64)}
    if knots and knots.generator:
        arrays |= _layers("knots", knots.generator.network)
    if model.margins is not None:
        arrays |= _named("margins", model.margins)
    optional = {name: getattr(model, field) for name, field in _OPTIONAL.items()}
    arrays |= {name: array for name, array in optional.items() if array is not None}
    if (flow_map := model.flow_map) is not None:
        arrays |= _layers("flow_map", flow_map.network) | {"flow_map.table": flow_map.solver.table}
        description["flow_map"] = {
            name: getattr(flow_map.solver, name) for name in ("reduced_precision", "error")
        }
    if model.relations is not None:
        arrays |= _named("relations", model.relations)
    if model.feature_summary is not None:
        arrays |= _named("outline", model.feature_summary)
    if model.debiasing is not None:
        arrays |= prefixed("debiasing", debiasing_arrays(model.debiasing))
    return packed(description, arrays)


def load_model(path: str | os.PathLike[str]) -> Model:
    with unpacked(path) as (description, arrays):
        require(description["kind"] not in IMAGE_KINDS, "it draws images, and this works only with tables")
        if description["format"] == 1:
            description, arrays = from_format_1(description, arrays)
        return _build(description, arrays)


def shared_description(model: AnyModel) -> Description:
    """What models of tables and of images describe alike. The array `solver.table` goes with it."""
    return {
        "kind": model.kind,
        "objective": model.objective,
        "time_range": model.time_range,
        "solver": {name: value for name, value in vars(model.solver).items() if name != "table"},
        "record": model.record,
    }


def read_shared_parts(description: Description, arrays: Arrays, kinds: tuple[str, ...]) -> dict[str, Any]:
    """The inverse of `shared_description`: the fields of `AnyModel`, by name."""
    shared = {name: description[name] for name in ("kind", "objective", "record")}
    require(shared["kind"] in kinds and shared["objective"] in OBJECTIVES, "its kind or objective is unknown")
    require(isinstance(shared["record"], dict), "its record is not an object")
    earliest, latest = map(float, description["time_range"])
    require(0 <= earliest <= latest <= 1, "its time range lies outside [0, 1]")
    solver = _solver(description["solver"], arrays)
    generates = solver.name == "generator"
    require(shared["kind"].endswith("generator") == generates, "its solver does not suit its kind")
    return shared | {"time_range": (earliest, latest), "solver": solver}


def _named(
    prefix: str, record: Curve | Relations | PiecewiseLinearEncoding | FeatureSummary | Extrapolation
) -> Arrays:
    return {f"{prefix}.{part.name}": np.asarray(getattr(record, part.name)) for part in fields(record)}


def _layers(prefix: str, network: Network) -> Arrays:
    parts = {"weight": network.weights, "bias": network.biases}
    return {f"{prefix}.{kind}.{layer}": a for kind, layers in parts.items() for layer, a in enumerate(layers)}


def _network(arrays: Arrays, prefix: str, members: int | None, inputs: int, outputs: int | None) -> Network:
    weights, biases = [], []
    for layer in range(sum(f"{prefix}.weight.{layer}" in arrays for layer in range(MAX_LAYERS + 2))):
        weights.append(checked(arrays, f"{prefix}.weight.{layer}", np.float32, members, inputs, None))
        members, _, inputs = weights[-1].shape
        biases.append(checked(arrays, f"{prefix}.bias.{layer}", np.float32, members, inputs))
    network = Network(tuple(weights), tuple(biases))
    layer_widths(f"the {prefix} network", network.hidden)
    require(
        outputs in (None, network.outputs) and network.members > 0,
        f"the {prefix} network has the wrong shape",
    )
    return network


def _response(description: Description, arrays: Arrays) -> Response:
    names = tuple(description["targets"])
    targets = whole_number("the number of targets", len(names), 1, MAX_TARGETS)
    # Only strings can be encoded, and not one with a lone surrogate, which no output could hold.
    distinct = len({name.encode() for name in names}) == targets
    require(
        distinct and isinstance(description["targets"], list), "its targets are not a list of distinct names"
    )
    rules = checked(arrays, "support.rules", np.float64, targets, len(RULES) + 1, finite=False)
    supports = tuple(
        _support(own, under(f"support.{target}", arrays)) for target, own in enumerate(rules.tolist())
    )
    offset, unit = (checked(arrays, f"response.{name}", np.float64, targets) for name in ("offset", "unit"))
    require((unit >= 0).all(), "its units are negative")
    return Response(names, bool(description["flat"]) and targets == 1, offset, unit, supports)


def _support(rules: list[float], arrays: Arrays) -> Support:
    shapes = {"masses": (None,), "values": (None,), "plateaus": (None, 2)}
    parts: dict[str, Any] = {name: checked(arrays, name, np.float64, *shapes[name]) for name in arrays}
    parts |= dict(zip(RULES, rules[:-1], strict=True))
    support = Support(**parts, counted=bool(rules[-1]))
    sizes = np.array([support.softness, support.step, support.divisor, abs(support.origin)])
    bounded = support.floor < support.ceiling and -np.inf < support.greatest >= support.least < np.inf
    rising = all((np.diff(part) > 0).all() for part in (support.masses, support.values))
    require(
        ((sizes >= 0) & (sizes < np.inf)).all()
        and support.divisor > 0
        and bounded
        and rising
        and (support.plateaus[:, 1] > 0).all(),
        "a target's support is out of range",
    )
    listed = len(support.values)
    require(
        not listed
        or (support.step, support.origin, support.divisor, support.least, support.greatest)
        == (1, 0, 1, 0, listed - 1),
        "a target's list of values does not match its range",
    )
    return support


def _curve(arrays: Arrays, name: str, field: Network) -> Curve:
    values = checked(arrays, f"{name}.values", np.float32, field.members, field.outputs, None)
    reach = float(checked(arrays, f"{name}.reach", np.float64))
    whole_number(f"the knots of {name}", values.shape[2], 2, _MAX_KNOTS)
    require(1 <= reach <= _MAX_REACH and (np.diff(values) >= 0).all(), f"{name} is not a rising curve")
    return Curve(values, reach)


def _ensemble(arrays: Arrays, prefix: str, folds: int, replicates: int, features: int) -> Ensemble:
    columns = checked(arrays, f"{prefix}.ramps.columns", np.int64, None)
    low, high, centre = (
        checked(arrays, f"{prefix}.ramps.{name}", np.float32, len(columns))
        for name in ("low", "high", "centre")
    )
    require(((columns >= 0) & (columns < features) & (low < high)).all(), "its ramps are out of range")
    members = replicates * whole_number("folds", folds, 1, 1024)
    network = _network(arrays, prefix, members, features + len(columns), None)
    return Ensemble(network, folds, PiecewiseLinearEncoding(columns, low, high, centre))


def _conditioner(
    description: Description, arrays: Arrays, encoder: Encoder, response: Response
) -> Conditioner:
    centre = checked(arrays, "conditioner.centre", np.float32, None, None)
    replicates, summaries = centre.shape
    targets = len(response.names)
    outputs = summaries + sum(len(support.masses) for support in response.supports)
    ensembles = tuple(
        _ensemble(arrays, f"conditioner.{place}", folds, replicates, encoder.width)
        for place, folds in enumerate(description["folds"])
    )
    complete = summaries in (0, 2 * targets) and sum(each.network.outputs for each in ensembles) == outputs
    require(complete, "its conditioner has the wrong outputs")
    bias = checked(arrays, "conditioner.bias", np.float32, replicates, outputs)
    spread = checked(arrays, "conditioner.spread", np.float32, *centre.shape)
    reach = checked(arrays, "conditioner.reach", np.float64, targets)
    require(
        (spread > 0).all() and ((reach >= 0) & (reach <= _MAX_REACH)).all(), "its conditioner is out of range"
    )
    extrapolates = summaries and "extrapolation.low" in arrays
    extrapolation = _extrapolation(arrays, encoder, replicates, targets) if extrapolates else None
    return Conditioner(ensembles, bias, centre, spread, reach, encoder.exposure, extrapolation)


def _extrapolation(arrays: Arrays, encoder: Encoder, replicates: int, targets: int) -> Extrapolation:
    numeric = len(encoder.numeric)
    marks = checked(arrays, "extrapolation.unseen_features", np.int64, None)
    time = int(checked(arrays, "extrapolation.time", np.int64))
    layout: dict[str, tuple[Any, ...]] = {
        "low": (np.float32, numeric),
        "high": (np.float32, numeric),
        "unseen_values": (np.float32, len(marks)),
        "unseen_variance": (np.float64, len(marks), targets),
        "slope": (np.float64, 2, numeric, targets),
        "slope_variance": (np.float64, 2, numeric, targets),
        "drift": (np.float64, encoder.width, targets),
        "compounding": (np.float64, targets),
        "growth": (np.float64, 2, 3, targets),
        "tilt": (np.float64, replicates, targets),
    }
    parts = {name: checked(arrays, f"extrapolation.{name}", *form) for name, form in layout.items()}
    placed = ((marks >= numeric) & (marks < encoder.width)).all() and -1 <= time < numeric
    signed = all((parts[name] >= 0).all() for name in ("unseen_variance", "slope_variance", "growth"))
    bounded = all((np.abs(part) < ABSURD).all() for part in parts.values())
    require(
        placed and signed and bounded and (parts["low"] <= parts["high"]).all(),
        "its extrapolation is out of range",
    )
    return Extrapolation(**parts, unseen_features=marks, time=None if time < 0 else time)


def _knots(description: Description, arrays: Arrays, field: Network) -> Knots:
    count = whole_number("the number of knots", description["count"], 3, _MAX_KNOTS)
    generator = None
    require(count % 2 and field.outputs == 1, "its knots do not suit its field")
    if "knots.weight.0" in arrays:
        require(field.members == 1, "a bootstrap has no generator of knots")
        network = _network(arrays, "knots", 1, field.inputs - 1 - TIME_INPUTS, count)
        generator = Ensemble(network, 1, PiecewiseLinearEncoding())
    return Knots(count, generator, float(description["error"]))


def _flow_map(description: Description, arrays: Arrays, field: Network) -> FlowMap:
    table = checked(arrays, "flow_map.table", np.float64, None, len(TABLE_COLUMNS))
    steps = whole_number("the flow map's steps", len(table), 1, MAX_STEPS)
    require(
        field.members == 1 and field.outputs > 1 and not adds_noise(table),
        "its flow map does not suit its field",
    )
    solver = Solver(
        "flow map", steps, table, bool(description["reduced_precision"]), float(description["error"])
    )
    return FlowMap(_network(arrays, "flow_map", 1, field.inputs, field.outputs), solver)


def _relations(arrays: Arrays, targets: int) -> Relations:
    limits = checked(arrays, "relations.limits", np.float64, None, WEIGHTS + targets)
    allowed = {TARGET: range(targets), SIDE: (-1, 0, 1), REFLECTS: (0, 1)}
    known = all(np.isin(limits[:, column], values).all() for column, values in allowed.items())
    require(known and targets > 1, "its relations among targets are out of range")
    return Relations(limits, checked(arrays, "relations.slack", np.float64, targets))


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


def _calibration_and_shocks(arrays: Arrays, targets: int, encoder: Encoder) -> dict[str, Any]:
    """The model's fields of `_OPTIONAL`."""

    def read(name: str, *shape: int | None) -> Any:
        return checked(arrays, name, np.float64, *shape, targets) if name in arrays else None

    scores = read("conformal.scores", None)
    require(scores is None or len(scores), "its calibration has no rows")
    weights = read("conformal.weights", 0 if scores is None else len(scores))
    require(
        weights is None or ((weights > 0) & (weights <= 1)).all(),
        "its calibration's weights are out of range",
    )
    group, period = read("shock.group"), read("shock.period")
    shares = np.array([np.zeros(targets) if own is None else own for own in (group, period)])
    timed = period is None or encoder.time is not None
    require(timed and (shares >= 0).all() and (shares.sum(axis=0) < 1).all(), "its shocks are out of range")
    return dict(zip(_OPTIONAL.values(), (scores, weights, group, period), strict=True))


def _build(description: Description, arrays: Arrays) -> Model:
    shared = read_shared_parts(description, arrays, KINDS)
    response = _response(description, arrays)
    encoder = from_state(description["encoder"], under("encoder", arrays))
    conditioner = _conditioner(description, arrays, encoder, response)
    targets = len(response.names)
    inputs = targets + TIME_INPUTS + encoder.width + conditioner.summaries
    field = _network(arrays, "field", len(conditioner.bias), inputs, targets)
    require(shared["kind"] == "bootstrap" or field.members == 1, "it has replicates, but is no bootstrap")
    feature_summary = _feature_summary(arrays, encoder.width) if "outline.quantiles" in arrays else None
    return Model(
        **shared,
        response=response,
        encoder=encoder,
        conditioner=conditioner,
        field=field,
        residuals=_curve(arrays, "residuals", field),
        knots=None if description["knots"] is None else _knots(description["knots"], arrays, field),
        margins=_curve(arrays, "margins", field) if "margins.values" in arrays else None,
        flow_map=_flow_map(description["flow_map"], arrays, field) if "flow_map" in description else None,
        relations=_relations(arrays, targets) if "relations.limits" in arrays else None,
        feature_summary=feature_summary,
        **_calibration_and_shocks(arrays, targets, encoder),
        debiasing=read_debiasing(under("debiasing", arrays), field.members, encoder.width, targets),
    )
