"""Builds the small ONNX Runtime graphs that turn patches into tokens."""

import os
from collections.abc import Callable, Sequence
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from patchweave.embed.planes import Plane

CENTRE = 128  # every product first takes this off each pixel

Graph = Callable[[NDArray[np.uint8], NDArray[np.float32]], list[NDArray[Any]]]
Nodes = list[NodeProto]


def compile_graph(nodes: Nodes, more_outputs: Sequence[str] = ()) -> Graph:
    """Make a function from `patches` and `offsets` to the value `sum` as float16, then `more_outputs` as float32."""
    port = helper.make_tensor_value_info
    graph = helper.make_graph(
        [
            *constant("centre", np.full(1, CENTRE, np.uint8)),
            *nodes,
            *node("tokens", "Cast", "sum", to=TensorProto.FLOAT16),
        ],
        "projection",
        [port("patches", TensorProto.UINT8, None), port("offsets", TensorProto.FLOAT, None)],
        [port("tokens", TensorProto.FLOAT16, None), *(port(name, TensorProto.FLOAT, None) for name in more_outputs)],
    )
    operator_sets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=9, opset_imports=operator_sets)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return lambda patches, offsets: session.run(None, {"patches": patches, "offsets": offsets})


def node(output: str, operator: str, *inputs: str, **attributes: Any) -> Nodes:
    return [helper.make_node(operator, inputs, [output], **attributes)]


def constant(name: str, array: NDArray[Any]) -> Nodes:
    return node(name, "Constant", value=numpy_helper.from_array(array))


def product(output: str, plane: Plane) -> Nodes:
    """Compute (patches - CENTRE) @ plane in 8 bits, as float32."""
    steps, one, scale = (f"{output}_{name}" for name in ("steps", "one", "scale"))
    constants = constant(steps, plane.steps) + constant(one, np.ones(1, np.float32)) + constant(scale, plane.scale)
    inputs = ("patches", steps, one, scale, "centre")
    return constants + node(output, "MatMulIntegerToFloat", *inputs, domain="com.microsoft")
