"""Arrow arrays to and from their buffers.

pyarrow's own conversions import pandas wherever it is installed, which costs each worker a third of a second.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_DTYPES = {pa.bool_(): np.uint8, pa.int32(): np.int32, pa.int64(): np.int64, pa.float64(): np.float64}


def as_arrow(values: NDArray[Any]) -> Any:
    """Wrap a flat array for Arrow, without a copy."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def as_numpy(array: Any, dtype: Any) -> NDArray[Any]:
    """View an Arrow array that has no nulls."""
    return np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset : array.offset + len(array)]


def column_of(values: Sequence[Any], arrow_type: Any) -> Any:
    """Make an array of numbers, texts or lists of them, none of which is null."""
    if arrow_type in _DTYPES:
        numbers = as_arrow(np.array(values, _DTYPES[arrow_type]))
        return numbers if numbers.type == arrow_type else numbers.cast(arrow_type)
    if pa.types.is_string(arrow_type):
        texts = [text.encode() for text in values]
        return pa.StringArray.from_buffers(len(texts), pa.py_buffer(_edges(texts)), pa.py_buffer(b"".join(texts)))
    entries = column_of(list(itertools.chain.from_iterable(values)), arrow_type.value_type)
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.FixedSizeListArray.from_arrays(entries, type=arrow_type)
    return pa.ListArray.from_arrays(as_arrow(_edges(values)), entries)


def _edges(values: Sequence[Any]) -> NDArray[np.int32]:
    return np.array([0, *itertools.accumulate(map(len, values))], np.int32)
