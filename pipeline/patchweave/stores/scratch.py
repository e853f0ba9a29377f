"""Holds a sample's items until all have decoded, so that a failure leaves nothing in the shard."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchweave.storage import files
from patchweave.stores.items import Payload

_MEMORY_BYTES = 2**25


class Scratch:
    """Memory for ordinary samples and a nameless file for large ones, so that no video is ever held whole."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._memory = np.empty(_MEMORY_BYTES, np.uint8)
        self._file: int | None = None
        self._mapping: mmap.mmap | None = None

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        if size > _MEMORY_BYTES:
            # On the dataset's own disk, if there is a dataset: the temporary folder may be held in memory.
            folder = os.path.dirname(files.staging_path(self._root)) if self._root else None
            self._file, path = tempfile.mkstemp(dir=folder)
            os.remove(path)
        try:
            yield
        finally:
            if self._file is not None:
                os.close(self._file)
            self._file = self._mapping = None

    def write(self, offset: int, array: NDArray[Any]) -> int:
        """Copy an array in, and return where it ends. Threads may write different ranges at once."""
        data = array.reshape(-1).view(np.uint8)
        end = offset + len(data)
        if self._file is None:
            self._memory[offset:end] = data
            return end
        with files.writing_to(self._root):  # here, or a decoder's error handling would blame the media
            while len(data):
                written = os.pwrite(self._file, data.data, offset)
                data, offset = data[written:], offset + written
        return end

    def payload(self, offset: int, piece_ends: list[int]) -> Payload:
        size = piece_ends[-1]
        if self._file is None:
            return Payload(self._memory[offset : offset + size], piece_ends)
        mapping = self._mapping = self._mapping or mmap.mmap(self._file, 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_DONTNEED)
        return Payload(
            np.frombuffer(mapping, np.uint8, size, offset), piece_ends, lambda: mapping.madvise(mmap.MADV_DONTNEED)
        )
