"""An image model as ONNX: torch's exporter traces the network once, and the rest is built around it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from onnx import GraphProto

from follmer.errors import FollmerError
from follmer.export.builder import Builder, Operand
from follmer.export.graphs import rate_outputs, time_input
from follmer.export.rows import ML_DOMAIN, encoded_columns
from follmer.export.write import OPSET
from follmer.images.model import ImageModel
from follmer.images.pixels import Pixels
from follmer.kernels.sampling_spec import NOISE_COLUMN, TABLE_COLUMNS, noisy_steps


def sampler_graph(model: ImageModel, table: np.ndarray) -> GraphProto:
    g = Builder()
    network = _traced(model)
    frame = _Frame(g, model, "noise")
    step_noise = None
    if noisy := noisy_steps(table):
        step_noise = g.input("step_noise", np.float32, noisy, *frame.shape)
    slots = np.maximum(np.cumsum(table[:, NOISE_COLUMN] != 0) - 1, 0)
    rows = table.astype(np.float32)

    def stacked(g: Builder, z: str, m: str) -> str:
        return g.join([g("Unsqueeze", z, [0]), g("Unsqueeze", m, [0])], 0)

    def advance(g: Builder, step: Operand, state: str) -> str:
        """One row of the table. The state stacks z and the multistep memory m."""
        own = {name: g("Gather", column, step) for name, column in zip(TABLE_COLUMNS, rows.T, strict=True)}
        z, m = (g("Gather", state, np.int64(at)) for at in range(2))
        u = g.include(network, z, g("Expand", own["t"], frame.count), frame.conditions)
        terms = {"a": z, "b": u, "c": m}
        if step_noise:
            terms["s"] = g("Reshape", g("Gather", step_noise, g("Gather", slots, step)), g("Shape", z))
        moved = g("Sum", *(g("Mul", own[name], value) for name, value in terms.items()))
        return stacked(g, moved, g("Add", g("Mul", own["p"], z), g("Mul", own["q"], u)))

    state = stacked(g, frame.z, g("Mul", frame.z, np.float32(0)))
    if len(table) == 1:
        state = advance(g, np.int64(0), state)
    else:
        state = g.loop(len(table), advance, state, 2, "trajectories", *model.shape)
    z = g("Gather", state, np.int64(0))
    frame.output_samples(z)
    return g.graph("sampler")


def step_graph(model: ImageModel) -> GraphProto:
    """One evaluation at the state `z` and the time `t`. `samples` is `z` itself, on the images' scale."""
    g = Builder()
    frame = _Frame(g, model, "z")
    t, sigma = time_input(g, model)
    u = g.include(_traced(model), frame.z, g("Expand", t, frame.count), frame.conditions)
    rate_outputs(g, model, g("Reshape", u, frame.sizes), "z", t, sigma, frame.shape)
    frame.output_samples(frame.z)
    return g.graph("step")


class _Frame:
    """The inputs and outputs that both graphs have. Inside, rows and draws are one axis."""

    def __init__(self, g: Builder, model: ImageModel, state: str) -> None:
        self.g, self.model = g, model
        self.shape: tuple[int | str, ...] = ("rows", "draws", *model.outer_shape)
        by_row = self._conditions()
        inner = list(model.conditioning.tensor_shape)
        self.sizes = g("Shape", g.input(state, np.float32, *self.shape))
        self.z = g("Reshape", state, [-1, *model.shape])
        self.count = g("Shape", self.z, end=1)
        repeats = g.join([g.named([1]), g("Shape", state, start=1, end=2), g.named([1] * len(inner))], 0)
        spread = g("Tile", g("Unsqueeze", by_row, [1]), repeats)
        # Noise for another number of rows is an error here, and not a broadcast further on.
        self.conditions = g("Reshape", spread, g.join([self.count, g.named(inner)], 0))

    def output_samples(self, z: str) -> None:
        g = self.g
        images = g("Reshape", _restored(g, z, self.model.response), self.sizes)
        if self.model.conditioning.kind == "mask":
            given = g("Unsqueeze", "images", [1])
            images = g("Where", g("IsNaN", given), images, given)
        g.output("samples", images, np.float64, *self.shape)

    def _conditions(self) -> str:
        """As `Conditioning.read` and `tensor`."""
        g = self.g
        conditioning = self.model.conditioning
        if conditioning.encoder:
            return encoded_columns(g, conditioning.encoder)
        if conditioning.kind == "mask":
            images = g(
                "Reshape", g.input("images", np.float64, "rows", *self.shape[2:]), [-1, *self.model.shape]
            )
            hidden = g("IsNaN", images)
            values = g("Where", hidden, np.float64(0), _standardised(g, images, self.model.response))
            return g.join([g.cast(values, np.float32), g.cast(g("Not", hidden), np.float32)], 3)
        labels = probe_labels(self.model)
        count = conditioning.features
        keys = {"keys_strings" if labels.dtype == object else "keys_int64s": labels.tolist()}
        given = g.input("labels", object if labels.dtype == object else np.int64, "rows")
        found = g(
            "LabelEncoder", given, domain=ML_DOMAIN, values_int64s=range(count), default_int64=count, **keys
        )
        # An unknown label is out of this Gather's range, which the runtime refuses.
        number = g("Unsqueeze", g("Gather", np.arange(count), found), [1])
        return g.cast(g("Equal", number, np.arange(count)), np.float32)


def _standardised(g: Builder, images: str, pixels: Pixels) -> str:
    """As `Pixels.standardised`, in float64."""
    counts = np.array([len(levels) for levels in pixels.levels])
    if counts.any():
        thresholds = np.full((len(counts), counts.max()), np.inf)
        for channel in np.flatnonzero(counts).tolist():
            thresholds[channel, : counts[channel] - 1] = pixels.thresholds(channel)
        above = g.cast(g("Greater", g("Unsqueeze", images, [-1]), thresholds), np.float64)
        images = g("Where", counts > 0, g("ReduceSum", above, [-1], keepdims=0), images)
    return g("Div", g("Sub", images, pixels.offset), pixels.unit)


def _restored(g: Builder, z: str, pixels: Pixels) -> str:
    """As `Pixels.restored`."""
    values = g("Add", g("Mul", g.cast(z, np.float64), pixels.unit), pixels.offset)
    rounded = g("Floor", g("Add", values, np.float64(0.5)))
    images = g("Min", g("Max", g("Where", pixels.whole > 0, rounded, values), pixels.lower), pixels.upper)
    counts = np.array([len(levels) for levels in pixels.levels])
    if not counts.any():
        return images
    ranks = g("Max", g("Min", rounded, counts - 1.0), np.float64(0))
    places = g("Add", g.cast(ranks, np.int64), np.cumsum(counts) - counts)
    # The last entry is read, and dropped, by channels that have no levels.
    return g("Where", counts > 0, g("Gather", np.concatenate([*pixels.levels, [0.0]]), places), images)


def probe_labels(model: ImageModel) -> np.ndarray:
    """The labels as a graph takes them: int64 if all are whole numbers, and else text."""
    labels = list(model.conditioning.labels)
    whole = all(
        text.removeprefix("-").isdecimal() and len(text) < 19 and str(int(text)) == text for text in labels
    )
    return np.array(list(map(int, labels)), np.int64) if whole else np.array(labels, object)


def _traced(model: ImageModel) -> GraphProto:
    """From (z, t, condition) to u, for any number of trajectories."""
    example = (
        torch.zeros(3, *model.shape),
        torch.full((3,), 0.5),
        torch.zeros(3, *model.conditioning.tensor_shape),
    )
    batch = {0: torch.export.Dim("trajectories")}
    try:
        with _quietly():
            program = torch.onnx.export(
                model.field, example, dynamic_shapes=(batch, batch, batch), opset_version=OPSET, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FollmerError(f"torch cannot export the field for any batch size: {cause}") from error
    assert program is not None
    return program.model_proto.graph


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that no field here needs."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
