"""Writing an ONNX graph as a series of calls, each of which returns its output's name."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count
from typing import Any

import numpy as np
from onnx import (
    GraphProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    compose,
    helper,
    numpy_helper,
    shape_inference,
)

Operand = str | np.ndarray | np.generic | list[int]  # a value's name, or a constant; a list is int64


@dataclass(frozen=True)
class Builder:
    scope: str = "constant"  # a subgraph may not reuse its parent's names
    nodes: list[NodeProto] = field(default_factory=list)
    inputs: list[ValueInfoProto] = field(default_factory=list)
    outputs: list[ValueInfoProto] = field(default_factory=list)
    constants: dict[str, TensorProto] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=count)

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> str:
        names = [self.named(operand) for operand in operands]
        name = self.fresh(op)
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def fresh(self, stem: str) -> str:
        return f"{stem}_{next(self.numbers)}"

    def named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        values = np.asarray(operand, np.int64 if isinstance(operand, list) else None)
        # Named by content, so that an unrolled graph stores each weight once.
        content = f"{values.dtype}{values.shape}".encode() + values.tobytes()
        name = f"{self.scope}_{blake2b(content, digest_size=12).hexdigest()}"
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(values, name)
        return name

    def cast(self, value: str, dtype: type) -> str:
        return self("Cast", value, to=_element(dtype))

    def join(self, parts: list[str], axis: int) -> str:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=axis)

    def input(self, name: str, dtype: type, *shape: int | str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, _element(dtype), shape))
        return name

    def output(self, name: str, value: str, dtype: type, *shape: int | str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name], name))
        self.outputs.append(helper.make_tensor_value_info(name, _element(dtype), shape))

    def include(self, graph: GraphProto, *operands: str) -> str:
        """Copy in a graph with one output. What an exporter notes on its nodes, such as paths, stays out."""
        graph = compose.add_prefix_graph(graph, f"{self.fresh('network')}_")
        for value, operand in zip(graph.input, operands, strict=True):
            self.nodes.append(helper.make_node("Identity", [operand], [value.name], value.name))
        self.nodes.extend(map(_bare, graph.node))
        for tensor in graph.initializer:
            self.constants[tensor.name] = numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name)
        return graph.output[0].name

    def body(self) -> "Builder":
        """A builder for a subgraph, which may read this one's values."""
        return Builder(self.fresh("inner"), numbers=self.numbers)

    def loop(
        self, steps: int, advance: "Callable[[Builder, str, str], str]", start: str, *shape: int | str
    ) -> str:
        """An ONNX `Loop` that replaces a float32 state by `advance(body, step, state)`, so many times."""
        body = self.body()
        step = body.input("step", np.int64)
        going = body.input("going", np.bool_)
        state = advance(body, step, body.input("state", np.float32, *shape))
        body.output("still_going", going, np.bool_)
        body.output("next_state", state, np.float32, *shape)
        return self("Loop", np.int64(steps), np.True_, start, body=body.graph("solver_step"))

    def graph(self, name: str) -> GraphProto:
        read = set(_operands(self.nodes))  # ONNX Runtime warns of a constant that nothing reads
        constants = [constant for name, constant in self.constants.items() if name in read]
        return helper.make_graph(self.nodes, name, self.inputs, self.outputs, constants)


def with_constant_shapes(graph: GraphProto, opset: int) -> GraphProto:
    """A graph whose inputs have fixed shapes, with each `Shape` made the constant that it gives."""
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    inferred = shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        value.name: value.type.tensor_type.shape.dim for value in (*inferred.input, *inferred.value_info)
    }
    for node in [node for node in graph.node if node.op_type == "Shape"]:
        ends = {attribute.name: attribute.i for attribute in node.attribute}
        sizes = [size.dim_value for size in shapes[node.input[0]]][ends.get("start") : ends.get("end")]
        graph.initializer.append(numpy_helper.from_array(np.array(sizes, np.int64), node.output[0]))
        graph.node.remove(node)
    return graph


def _operands(nodes: Iterable[NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _operands(attribute.g.node)


def _bare(node: NodeProto) -> NodeProto:
    node.ClearField("metadata_props")
    node.ClearField("doc_string")
    for attribute in node.attribute:
        for inner in attribute.g.node:
            _bare(inner)
    return node


def _element(dtype: type) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
