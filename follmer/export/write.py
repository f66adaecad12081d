"""Writing a model as one self-contained ONNX file."""

import json
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from follmer import __version__
from follmer.atomic import atomic_write
from follmer.engine.laws import reads_knots
from follmer.engine.limits import one_of, whole_number
from follmer.engine.model import AnyModel, Model
from follmer.engine.options import Options, drawing_model, table_for
from follmer.errors import FollmerError
from follmer.export.check import check_export
from follmer.export.runtime import METADATA_FORMAT, METADATA_KEY, import_onnxruntime
from follmer.kernels.sampling_spec import TABLE_COLUMNS, noisy_steps
from follmer.tables.state import to_state

GRAPHS = ("sampler", "step")
FORMS = ("auto", "loop", "unrolled")
_MAX_WRITTEN_OUT = 32  # evaluations; a longer table would make the file slow to load
# onnx's own defaults are newer than any runtime reads.
IR_VERSION, OPSET, ML_OPSET = 10, 18, 3
MAX_FIXED_TRAJECTORIES = 1 << 22  # a larger call gains no speed, and takes gigabytes
_MAX_WEIGHTS = 1 << 28  # float32 values; an ONNX file ends at 2 GB


def export_onnx(
    model: Model,
    path: str | os.PathLike[str],
    graph: str = "sampler",
    *,
    solver: str | None = None,
    steps: int | None = None,
    closing_step: bool = True,
    form: str = "auto",
    rows: int | None = None,
    draws: int | None = None,
    calibration: dict[str, Any] | None = None,
) -> None:
    """Write the graph, and give it the name `path` only once it has matched the engine.

    `form="auto"` writes a short solver's steps out one by one, which is quicker than the `Loop` of "loop".
    `form="unrolled"` takes encoded features at a fixed number of `rows` and `draws`, for CUDA graphs.
    Of a bootstrap, the fit to the real data is written. `calibration` goes in the metadata.
    """
    fixed = _fixed_shape(graph, form, rows, draws)
    model = model.fitted()
    options = Options(solver, steps, closing_step)
    if graph == "sampler":
        model = drawing_model(model, options)
    table = table_for(model, options)
    _check_size(model, len(table))
    import_writer()
    from follmer.export.builder import with_constant_shapes
    from follmer.export.graphs import sampler_graph, step_graph

    loop = form == "loop" or (form == "auto" and len(table) > _MAX_WRITTEN_OUT)
    from_knots = not loop and reads_knots(model, options, 1)
    if graph == "step":
        body = step_graph(model)
        from_knots = model.targets == 1 and len(model.response.supports[0].masses) > 0
    else:
        body = sampler_graph(model, table, fixed, loop, from_knots)
        body = with_constant_shapes(body, OPSET) if fixed else body
    metadata = _metadata(model, fixed) | {
        "calibration": calibration,
        "knots": from_knots and graph == "sampler",
    }
    name = solver or model.solver.name
    write_graph(
        path, body, model, name, table, metadata, lambda file: check_export(file, model, options, from_knots)
    )


def import_writer(*others: str) -> None:
    for library in ("onnx", *others):
        if not find_spec(library):
            raise FollmerError(f"exporting needs {library}; run `pip install {library}`")
    import_onnxruntime()


def write_graph(
    path: str | os.PathLike[str],
    body: Any,
    model: AnyModel,
    solver: str,
    table: np.ndarray,
    particulars: dict[str, Any],
    check: Callable[[str], None],
) -> None:
    """The file takes its name only once `check` has passed it. `particulars` go in its metadata."""
    import onnx

    from follmer.export.rows import ML_DOMAIN

    metadata = {
        "format": METADATA_FORMAT,  # first, since a host with no metadata API finds the object by it
        **particulars,
        "graph": body.name,
        "kind": model.kind,
        "solver": solver,
        "table_columns": TABLE_COLUMNS,
        "table": table.tolist(),
        "noisy_steps": noisy_steps(table),
    }
    opsets = {"": OPSET} | {node.domain: ML_OPSET for node in body.node if node.domain == ML_DOMAIN}
    proto = onnx.helper.make_model(
        body,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets.items()],
        producer_name="follmer",
        producer_version=__version__,
    )
    onnx.helper.set_model_props(proto, {METADATA_KEY: json.dumps(metadata)})
    onnx.checker.check_model(proto)
    with atomic_write(path) as file:
        file.write(proto.SerializeToString())
        file.flush()
        check(file.name)


def _fixed_shape(graph: str, form: str, rows: int | None, draws: int | None) -> tuple[int, int] | None:
    one_of("graph", graph, GRAPHS)
    one_of("form", form, FORMS)
    if form != "unrolled":
        if rows is not None or draws is not None:
            raise FollmerError("rows and draws are only for the unrolled form; the others take any")
        return None
    if graph == "step":
        raise FollmerError("only the sampler graph has an unrolled form")
    if rows is None or draws is None:
        raise FollmerError("the unrolled form has fixed shapes, so give its rows and draws")
    rows = whole_number("rows", rows, 1, MAX_FIXED_TRAJECTORIES)
    return rows, whole_number(f"with {rows:,} rows, draws", draws, 1, MAX_FIXED_TRAJECTORIES // rows)


def _check_size(model: Model, evaluations: int) -> None:
    field = model.field
    shared = [
        *field.weights,
        *(weight for each in model.conditioner.ensembles for weight in each.network.weights),
    ]
    each_step = 3 * model.targets * field.hidden[0]
    if sum(weight.size for weight in shared) + evaluations * each_step > _MAX_WEIGHTS:
        raise FollmerError("the graph would take over 1 GB; export fewer steps or a smaller model")


def _metadata(model: Model, fixed: tuple[int, int] | None) -> dict[str, Any]:
    encoder, tables = to_state(model.encoder)
    return {
        "features": [column.name for column in model.encoder.numeric],
        "categories": [column.name for column in model.encoder.categorical],
        "targets": model.response.names,
        "fixed": fixed,
        "encoder": encoder,
        "category_tables": {name: values.tolist() for name, values in tables.items() if fixed},
    }
