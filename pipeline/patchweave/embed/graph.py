"""Small ONNX Runtime graphs. Importing the `onnx` package to write them would take longer than a small job."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.planes import Plane

CENTRE = 128  # products take this off every pixel

Graph = Callable[[NDArray[np.uint8], NDArray[np.float32]], list[NDArray[Any]]]

_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "float16": 10}

# The numbers below are those of the fields in onnx.proto.


def compiled(nodes: Sequence[bytes], *more_outputs: str) -> Graph:
    """From `patches` and `offsets` to the nodes' `sum` as float16, and then the float32 values named."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    to_half = _field(5, _field(1, "to") + _field(3, _TYPES["float16"]) + _field(20, 2))
    graph = b"".join(nodes) + node("tokens", "Cast", "sum", details=to_half) + _field(2, "projection")
    graph += constant("one", np.ones(1, np.float32)) + constant("centre", np.full(1, CENTRE, np.uint8))
    graph += _port(11, "patches", "uint8") + _port(11, "offsets", "float32") + _port(12, "tokens", "float16")
    graph += b"".join(_port(12, name, "float32") for name in more_outputs)
    operator_sets = _field(8, _field(2, 19)) + _field(8, _field(1, "com.microsoft") + _field(2, 1))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.log_severity_level = 3
    model = _field(1, 9) + _field(7, graph) + operator_sets
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    return lambda patches, offsets: session.run(None, {"patches": patches, "offsets": offsets})


def node(output: str, operator: str, *inputs: str, details: bytes = b"") -> bytes:
    return _field(1, b"".join(_field(1, name) for name in inputs) + _field(2, output) + _field(4, operator) + details)


def product(output: str, plane: Plane) -> bytes:
    """(patches - CENTRE) @ plane, as float32."""
    steps, scale = f"{output}_steps", f"{output}_scale"
    inputs = ("patches", steps, "one", scale, "centre")
    multiply = node(output, "MatMulIntegerToFloat", *inputs, details=_field(7, "com.microsoft"))
    return multiply + constant(steps, plane.steps) + constant(scale, plane.scale)


def constant(name: str, array: NDArray[Any]) -> bytes:
    shape = b"".join(_field(1, side) for side in array.shape)
    data = np.ascontiguousarray(array).tobytes()
    return _field(5, shape + _field(2, _TYPES[array.dtype.name]) + _field(8, name) + _field(9, data))


def _port(number: int, name: str, dtype: str) -> bytes:
    return _field(number, _field(1, name) + _field(2, _field(1, _field(1, _TYPES[dtype]))))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
