"""The projection as an ONNX model. Importing the `onnx` package to write it would take longer than a small job."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "float16": 10}


def projection_model(constants: Mapping[str, NDArray[Any]]) -> bytes:
    """tokens = float16(patches @ coarse * coarse_scale + bias + patches @ fine * fine_scale + positions)"""
    product = _field(4, "MatMulIntegerToFloat") + _field(7, "com.microsoft")
    to_half = _field(4, "Cast") + _field(5, _field(1, "to") + _field(3, _TYPES["float16"]) + _field(20, 2))
    nodes = (
        _node(product, ("patches", "coarse", "one", "coarse_scale", "", "", "bias"), "first"),
        _node(product, ("patches", "fine", "one", "fine_scale"), "second"),
        _node(_field(4, "Sum"), ("first", "second", "positions"), "sum"),
        _node(to_half, ("sum",), "tokens"),
    )
    graph = b"".join(nodes) + _field(2, "projection") + b"".join(map(_constant, constants, constants.values()))
    graph += _port(11, "patches", "uint8") + _port(11, "positions", "float32") + _port(12, "tokens", "float16")
    operator_sets = _field(8, _field(2, 19)) + _field(8, _field(1, "com.microsoft") + _field(2, 1))
    return _field(1, 9) + _field(7, graph) + operator_sets


# The numbers are those of the fields in onnx.proto.


def _node(operator: bytes, inputs: Sequence[str], output: str) -> bytes:
    return _field(1, b"".join(_field(1, name) for name in inputs) + _field(2, output) + operator)


def _constant(name: str, array: NDArray[Any]) -> bytes:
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
