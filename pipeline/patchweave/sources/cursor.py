"""Reads media out of compressed tars and tables, which cannot be read at a chosen place."""

import contextlib
import gzip
import io
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any

import xxhash
from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.samples import Blob
from patchweave.sources.arrow_files import open_arrow_file, rows_of
from patchweave.storage import files

CHUNK_BYTES = 2**20
IN_MEMORY_BYTES = 2**27
CHANGED = "the file has changed since it was listed"


def follow(value: Any, path: Sequence[str | int]) -> Any:
    for step in path:
        value = value[step]
    return value


class Cursor:
    """Keeps a worker's place in the latest gzip stream or group of rows, since those only read forwards."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._file: tuple[str, int] | None = None
        self._reader: Any = None
        self._group, self._batches = -1, iter(())
        self._start = -1  # the offset or row of what is held
        self._held: Any = b""

    def _is_at(self, blob: Blob) -> bool:
        """Whether the blob's file is open. If it is not, close the one that is."""
        if self._file == (blob.location, blob.modified_ns):
            return True
        self._stack.close()
        self._file, self._group, self._start = None, -1, -1
        return False

    def gzip_member(self, blob: Blob, offset: int) -> IO[bytes]:
        """Unpack a member into memory or, if it is large, into a temporary file."""
        if not self._is_at(blob):
            path = self._stack.enter_context(files.local_copy(blob.location, blob.etag))
            self._reader = self._stack.enter_context(gzip.GzipFile(path))
            self._file = (blob.location, blob.modified_ns)
        if offset != self._start:
            self._start = -1
            self._reader.seek(offset)
            self._held = self._reader.read(blob.size) if blob.size <= IN_MEMORY_BYTES else self._spill(blob.size)
            self._start = offset
        return io.BytesIO(self._held) if isinstance(self._held, bytes) else open(self._held.name, "rb")

    def _spill(self, size: int) -> IO[bytes]:
        file = tempfile.NamedTemporaryFile(prefix="patchweave-")  # noqa: SIM115  # deleted when the next takes its place
        for start in range(0, size, CHUNK_BYTES):
            file.write(self._reader.read(min(CHUNK_BYTES, size - start)))
        file.flush()
        return file

    def table_value(self, blob: Blob) -> bytes:
        group, row, *path = blob.inner
        assert isinstance(group, int) and isinstance(row, int)
        if not self._is_at(blob):
            if (entry := files.stat(blob.location)) is None:
                raise SampleError("missing", "its table is gone")
            self._reader = self._stack.enter_context(open_arrow_file(replace(blob, size=entry.size)))
            self._file = (blob.location, blob.modified_ns)
        try:
            if group != self._group or row < self._start:
                self._group, self._batches, self._start, self._held = group, iter(self._reader.batches(group)), 0, ()
            while row >= self._start + len(self._held):
                self._start, self._held = self._start + len(self._held), next(self._batches)
            data = follow(rows_of(self._held.slice(row - self._start, 1))[0], path)
        except (StopIteration, LookupError, TypeError, ValueError):  # Arrow's own are among these
            self._group, data = -1, None
        if not isinstance(data, bytes) or xxhash.xxh3_64_intdigest(data) != blob.content_hash:
            raise SampleError("unreadable", CHANGED)
        return data
