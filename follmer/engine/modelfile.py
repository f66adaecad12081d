"""The model file: safetensors, with a JSON description under the metadata key `follmer`.

A file is untrusted. Kernels index by raw pointers, so every shape is checked here before one runs.
"""

import json
import os
from dataclasses import fields
from hashlib import sha256
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialise

from follmer import __version__
from follmer.atomic import atomic_write
from follmer.engine.limits import MAX_LAYERS, MAX_STEPS, MAX_TARGETS, layer_widths, whole_number
from follmer.engine.location import LocationScale
from follmer.engine.model import KINDS, Model, Outline, Solver
from follmer.engine.path import OBJECTIVES
from follmer.engine.response import Response
from follmer.engine.solvers import SOLVERS
from follmer.errors import FollmerError
from follmer.kernels.contract import TABLE_COLUMNS, TAIL_REACH, TIME_INPUTS, Network, Transform
from follmer.kernels.lesson import Ramps
from follmer.tables.encoder import Encoder

FORMAT_VERSION = 1

Arrays = dict[str, np.ndarray]


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as file:
        file.write(model_bytes(model))


def model_bytes(model: Model) -> bytes:
    response, solver, stack = model.response, model.solver, model.location_scale
    encoder, encoder_arrays = model.encoder.to_state()
    description = {
        "format": FORMAT_VERSION,
        "written_by": __version__,
        "kind": model.kind,
        "encoder": encoder,
        "targets": response.names,
        "flat": response.flat,
        "folds": 0 if stack is None else stack.folds,
        "objective": model.objective,
        "time_range": model.time_range,
        "solver": {part.name: getattr(solver, part.name) for part in fields(solver) if part.name != "table"},
        "record": model.record,
    }
    arrays = {f"encoder.{name}": array for name, array in encoder_arrays.items()}
    arrays |= {
        "response.offset": response.offset,
        "response.unit": response.unit,
        "solver.table": solver.table,
    }
    arrays |= _named("transform", response.transform) | _layers("field", model.field)
    if stack is not None:
        arrays |= _named("ramps", stack.ramps) | _layers("location", stack.network)
        arrays["location.reach"] = stack.reach
        arrays |= {"summary.centre": stack.summary_centre, "summary.spread": stack.summary_spread}
    if model.conformal_scores is not None:
        arrays["conformal.scores"] = model.conformal_scores
    if model.outline is not None:
        arrays |= _named("outline", model.outline)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(description)
    # One metadata key, since safetensors orders several at random and equal models should be equal files.
    return serialise(arrays | {"sha256": checksum(text, arrays)}, {"follmer": text})


def checksum(text: str, arrays: Arrays) -> np.ndarray:
    """Catches damage that leaves a file well formed, which would otherwise give wrong draws silently."""
    digest = sha256(text.encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def load_model(path: str | os.PathLike[str]) -> Model:
    if not os.path.isfile(path):
        raise FollmerError(f"there is no model file at {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _require("follmer" in metadata, "it was not written by follmer")
            description = json.loads(metadata["follmer"])
            version = whole_number("its format", description["format"], 1, 2**31)
            _require(
                version <= FORMAT_VERSION,
                f"it has the newer format {version}, and this follmer reads up to {FORMAT_VERSION}; "
                "upgrade follmer",
            )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stored = arrays.pop("sha256")
        _require(
            np.array_equal(stored, checksum(metadata["follmer"], arrays)), "it is damaged (wrong checksum)"
        )
        return _build(description, arrays)
    except FollmerError as error:
        raise FollmerError(f"cannot load the model {path}: {error}") from None
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise FollmerError(
            f"cannot load the model {path}: it is truncated, damaged or not a model file ({error!r})"
        ) from None


def _named(prefix: str, record: Transform | Ramps | Outline) -> Arrays:
    return {f"{prefix}.{part.name}": np.asarray(getattr(record, part.name)) for part in fields(record)}


def _layers(prefix: str, network: Network) -> Arrays:
    parts = {"weight": network.weights, "bias": network.biases}
    return {f"{prefix}.{kind}.{layer}": a for kind, layers in parts.items() for layer, a in enumerate(layers)}


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise FollmerError(problem)


def _array(arrays: Arrays, name: str, dtype: type, *shape: int | None, finite: bool = True) -> np.ndarray:
    """`None` in `shape` allows any length."""
    array = arrays[name]
    fits = array.ndim == len(shape) and all(
        want in (None, got) for want, got in zip(shape, array.shape, strict=True)
    )
    _require(fits and array.dtype == dtype, f"{name} has the wrong shape or type")
    _require(
        (np.isfinite(array) if finite else ~np.isnan(array)).all(),
        f"{name} holds values that are not numbers",
    )
    return array


def _network(arrays: Arrays, prefix: str, members: int | None, inputs: int, outputs: int) -> Network:
    weights, biases = [], []
    for layer in range(sum(f"{prefix}.weight.{layer}" in arrays for layer in range(MAX_LAYERS + 2))):
        weights.append(_array(arrays, f"{prefix}.weight.{layer}", np.float32, members, inputs, None))
        members, _, inputs = weights[-1].shape
        biases.append(_array(arrays, f"{prefix}.bias.{layer}", np.float32, members, inputs))
    network = Network(tuple(weights), tuple(biases))
    layer_widths(f"the {prefix} network", network.hidden)
    _require(network.outputs == outputs and network.members > 0, f"the {prefix} network has the wrong shape")
    return network


def _response(description: dict[str, Any], arrays: Arrays) -> Response:
    names = tuple(description["targets"])
    targets = whole_number("the number of targets", len(names), 1, MAX_TARGETS)
    # Only strings can be encoded, and not one with a lone surrogate, which no output could hold.
    distinct = len({name.encode() for name in names}) == targets
    _require(
        distinct and isinstance(description["targets"], list), "its targets are not a list of distinct names"
    )
    atoms = _array(arrays, "transform.atoms", np.float64, targets, None)
    transform = Transform(
        tail=float(_array(arrays, "transform.tail", np.float64, finite=False)),
        atoms=atoms,
        gaps=_array(arrays, "transform.gaps", np.float64, *atoms.shape),
        whole=_array(arrays, "transform.whole", np.float64, targets),
        lower=_array(arrays, "transform.lower", np.float64, targets, finite=False),
        upper=_array(arrays, "transform.upper", np.float64, targets, finite=False),
    )
    offset, unit = (_array(arrays, f"response.{name}", np.float64, targets) for name in ("offset", "unit"))
    monotone = transform.tail > 0 and (transform.gaps >= 0).all() and (unit >= 0).all()
    _require(monotone and (transform.lower <= transform.upper).all(), "its output transform is not monotone")
    finite = (transform.lower < np.inf).all() and (transform.upper > -np.inf).all()
    _require(finite and np.isin(transform.whole, (0, 1)).all(), "its output transform is out of range")
    return Response(names, bool(description["flat"]) and targets == 1, offset, unit, transform)


def _location_scale(arrays: Arrays, folds: int, features: int, field: Network) -> LocationScale:
    columns = _array(arrays, "ramps.columns", np.int64, None)
    low, high, centre = (
        _array(arrays, f"ramps.{name}", np.float32, len(columns)) for name in ("low", "high", "centre")
    )
    _require(((columns >= 0) & (columns < features) & (low < high)).all(), "its ramps are out of range")
    network = _network(arrays, "location", field.members * folds, features + len(columns), 2 * field.outputs)
    middle, spread = (
        _array(arrays, f"summary.{name}", np.float32, field.members, network.outputs)
        for name in ("centre", "spread")
    )
    _require((spread > 0).all(), "summary.spread is not positive")
    reach = _array(arrays, "location.reach", np.float64, field.outputs)
    _require(((reach >= 0) & (reach <= TAIL_REACH)).all(), "location.reach is out of range")
    return LocationScale(network, folds, Ramps(columns, low, high, centre), reach, middle, spread)


def _outline(arrays: Arrays, features: int) -> Outline:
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
    parts = {name: _array(arrays, f"outline.{name}", np.float32, *shape) for name, shape in shapes.items()}
    bounded = all((np.abs(part) <= 16).all() for part in parts.values())  # features lie within ±8
    rising, shared = (np.diff(parts["quantiles"], axis=0) >= 0).all(), (parts["cluster_shares"] > 0).all()
    _require(bounded and rising and shared, "its outline is out of range")
    return Outline(**parts)


def _solver(description: dict[str, Any], arrays: Arrays) -> Solver:
    table = _array(arrays, "solver.table", np.float64, None, len(TABLE_COLUMNS))
    whole_number("the solver table's length", len(table), 1, 2 * MAX_STEPS)
    _require(description["name"] in (*SOLVERS, "generator"), "its solver is unknown")
    steps = whole_number("steps", description["steps"], 1, MAX_STEPS)
    return Solver(
        description["name"], steps, table, bool(description["reduced_precision"]), float(description["error"])
    )


def _build(description: dict[str, Any], arrays: Arrays) -> Model:
    kind, objective, record = description["kind"], description["objective"], description["record"]
    _require(kind in KINDS and objective in OBJECTIVES, "its kind or objective is unknown")
    _require(isinstance(record, dict), "its record is not an object")
    earliest, latest = map(float, description["time_range"])
    _require(0 <= earliest <= latest <= 1, "its time range lies outside [0, 1]")
    prefix = "encoder."
    encoder = Encoder.from_state(
        description["encoder"],
        {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)},
    )
    response = _response(description, arrays)
    folds, targets = whole_number("folds", description["folds"], 0, 1024), len(response.names)
    inputs = targets + TIME_INPUTS + encoder.width + (2 * targets if folds else 0)
    field = _network(arrays, "field", None if kind == "bootstrap" else 1, inputs, targets)
    stack = _location_scale(arrays, folds, encoder.width, field) if folds else None
    solver = _solver(description["solver"], arrays)
    _require((kind == "generator") == (solver.name == "generator"), "its solver does not suit its kind")
    scores = (
        _array(arrays, "conformal.scores", np.float64, None, targets)
        if "conformal.scores" in arrays
        else None
    )
    _require(scores is None or len(scores), "its calibration has no rows")
    outline = _outline(arrays, encoder.width) if "outline.quantiles" in arrays else None
    return Model(
        kind, encoder, response, stack, field, objective, (earliest, latest), solver, record, scores, outline
    )
