"""Writing an image model as one ONNX file, checked against the engine."""

import os
from dataclasses import replace

import numpy as np

from follmer.engine.limits import one_of
from follmer.engine.options import Options, table_for
from follmer.engine.solvers import denoising_table
from follmer.export.check import disagreement, probe_columns
from follmer.export.runtime import Arrays, open_session
from follmer.export.write import GRAPHS, import_writer, write_graph
from follmer.images.model import ImageModel
from follmer.images.sampling import gathered, image_chunks
from follmer.kernels.sampling_spec import noisy_steps

_ROWS = 4
_DRAWS = 2
_CHECKED_TIME = 0.6
# In the networks' units. An image on the divide between two modes magnifies rounding, so a few may miss.
_TOLERANCE, _MISSES = 2e-3, 0.05


def export_images(model: ImageModel, path: str | os.PathLike[str], graph: str, options: Options) -> None:
    one_of("graph", graph, GRAPHS)
    table = table_for(model, options)
    import_writer("onnxscript")
    from follmer.images.graphs import sampler_graph, step_graph

    body = step_graph(model) if graph == "step" else sampler_graph(model, table)
    conditioning = model.conditioning
    metadata = {
        "targets": model.response.names,
        "shape": model.outer_shape,
        "condition": conditioning.kind,
        "labels": list(conditioning.labels),
    }
    if encoder := conditioning.encoder:
        metadata["features"] = [column.name for column in encoder.numeric]
        metadata["categories"] = [column.name for column in encoder.categorical]
    solver = options.solver or model.solver.name
    write_graph(path, body, model, solver, table, metadata, lambda file: _check(file, model, graph, table))


def _check(path: str, model: ImageModel, graph: str, table: np.ndarray) -> None:
    """A step graph is checked as the denoiser that its `u` makes."""
    rng = np.random.default_rng(0)
    session = open_session(path, "cpu", None)
    inputs, given = _probe(model, rng)
    shape = (len(given), _DRAWS, *model.outer_shape)
    noise = rng.standard_normal(shape, np.float32)
    step_noise = None
    if graph == "step":
        table = denoising_table(_CHECKED_TIME)
        inputs["t"] = np.array(_CHECKED_TIME)
        (u,) = session.run(["u"], inputs | {"z": noise})
        inputs["z"] = (table[0, 0] * noise + table[0, 1] * u).astype(np.float32)
    else:
        inputs["noise"] = noise
        if steps := noisy_steps(table):
            inputs["step_noise"] = step_noise = rng.standard_normal((steps, *shape), np.float32)
    (drawn,) = session.run(["samples"], inputs)
    exact = replace(model, solver=replace(model.solver, table=table, reduced_precision=False))
    chunks = image_chunks(exact, given, _DRAWS, 0, Options(backend="cpu"), 0, noise, step_noise)
    wanted = gathered(exact, len(given), _DRAWS, chunks)
    ours, theirs = (model.response.standardised(part.reshape(-1, model.shape[2])) for part in (wanted, drawn))
    misses = ~(np.abs(ours - theirs) <= _TOLERANCE) | np.isnan(drawn).reshape(ours.shape)
    if misses.mean() > _MISSES:
        raise disagreement(misses.sum(), misses.size)


def _probe(model: ImageModel, rng: np.random.Generator) -> tuple[Arrays, np.ndarray]:
    """Made-up conditions, as the graph takes them and as the engine does."""
    from follmer.images.graphs import probe_labels

    conditioning = model.conditioning
    if conditioning.encoder:
        columns, encoded = probe_columns(conditioning.encoder, rng)
        return {name: values[:_ROWS] for name, values in columns.items()}, encoded[:_ROWS]
    if conditioning.kind == "label":
        numbers = rng.integers(conditioning.features, size=_ROWS)
        return {"labels": probe_labels(model)[numbers]}, numbers
    images = rng.uniform(model.response.lower, model.response.upper, (_ROWS, *model.shape))
    images[rng.random(images.shape) < 0.75] = np.nan
    return {"images": images.reshape(_ROWS, *model.outer_shape)}, np.ma.masked_invalid(images)
