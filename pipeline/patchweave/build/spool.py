"""Temporary files for what the driver cannot hold in memory."""

import itertools
import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from patchweave.errors import StorageError
from patchweave.plan.groups import indices_by_value
from patchweave.state.inputs import Indices, Rows

SPAN = np.dtype([("start", "<i8"), ("size", "<i4")])
T = TypeVar("T")


class Spool:
    """A temporary file of pickles, which goes when nothing refers to it any more."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def append(self, data: bytes) -> int:
        """Add bytes, and return where they start."""
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise StorageError(f"cannot keep the list of inputs ({error}); point TMPDIR at a disk with room") from None
        self._size += len(data)
        return self._size - len(data)

    def read(self, spans: Rows) -> list[bytes]:
        """Read some pickles, with one system call for each run of neighbours."""
        starts, sizes = spans["start"].tolist(), spans["size"].tolist()
        breaks = 1 + np.flatnonzero(np.diff(spans["start"]) != spans["size"][:-1])
        pickles: list[bytes] = []
        for first, stop in itertools.pairwise([0, *breaks.tolist(), len(spans)]):
            edges = [0, *itertools.accumulate(sizes[first:stop])]
            data = os.pread(self._file.fileno(), edges[-1], starts[first])
            pickles += [data[left:right] for left, right in itertools.pairwise(edges)]
        return pickles


class Buckets(Generic[T]):
    """Sorts values into numbered buckets on the disk."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._spans: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def put(self, number: int, value: T) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self._spans[number].append((self._spool.append(data), len(data)))

    def deal(self, numbers: Indices, value_of: Callable[[Indices], T]) -> None:
        """Give each bucket in `numbers` the value made of the indices at which it stands there."""
        for indices in indices_by_value(numbers):
            self.put(int(numbers[indices[0]]), value_of(indices))

    def __iter__(self) -> Iterator[list[T]]:
        """Yield the values of each bucket that has any, by number."""
        for _, spans in sorted(self._spans.items()):
            yield list(map(pickle.loads, self._spool.read(np.array(spans, SPAN))))
