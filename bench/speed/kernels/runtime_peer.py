"""The same Euler steps in ONNX Runtime. One graph holds all the steps, to spare it Python's calls."""

import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bench.speed.kernels.peers import STEP_SIZE, Solve, Tuning, first_layer
from follmer.kernels.sampling_spec import Flow


def euler_graph(flow: Flow, hoisted: bool) -> ModelProto:
    """From `noise`, (n, 1), and `conditions`, (n, features), to the final state."""
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []

    def constant(array: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(np.asarray(array, np.float32), f"c{len(constants)}"))
        return constants[-1].name

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    state, condition, biases = first_layer(flow)
    later = zip(flow.field.weights[1:], flow.field.biases[1:], strict=True)
    *inner, head = [(constant(weight[0]), constant(bias[0])) for weight, bias in later]
    z, conditioned = "noise", node("MatMul", "conditions", constant(condition)) if hoisted else ""
    joined = "" if hoisted else constant(np.vstack([state, condition]))
    for bias, size in zip(biases, flow.table[:, STEP_SIZE].tolist(), strict=True):
        if hoisted:  # a column of ones carries the step's bias, so that the layer is still one Gemm
            padded = node("Concat", z, "ones", axis=1)
            hidden = node("Gemm", padded, constant(np.vstack([state, bias])), conditioned)
        else:
            hidden = node("Gemm", node("Concat", z, "conditions", axis=1), joined, constant(bias))
        for layer in inner:
            hidden = node("Gemm", node("Relu", hidden), *layer)
        z = node("Add", z, node("Gemm", node("Relu", hidden), *head, alpha=size, beta=size))

    widths = {"noise": 1, "ones": 1, "conditions": len(condition), z: 1}
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width]) for name, width in widths.items()
    )
    graph = helper.make_graph(nodes, "euler", inputs, [output], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def runtime_loop(flow: Flow, tuning: Tuning, threads: int) -> Solve:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads // tuning.workers
    # Threads left spinning after a run would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    graph = euler_graph(flow, tuning.hoisted).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def solve(noise: torch.Tensor, conditions: torch.Tensor) -> torch.Tensor:
        z = noise.numpy().reshape(-1, 1)
        feeds = {
            "noise": z,
            "ones": np.ones_like(z),
            "conditions": conditions.numpy().repeat(noise.shape[1], 0),
        }
        return torch.from_numpy(session.run(None, feeds)[0]).view_as(noise)

    return solve
