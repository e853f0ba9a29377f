"""A seekable file object over a whole file or a range of one, local or remote."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

from patchweave.errors import StorageError
from patchweave.storage import files

REMOTE_BUFFER_BYTES = 2**20


class _Range(io.RawIOBase):
    def __init__(self, location: str, offset: int, size: int, etag: str | None) -> None:
        self._location, self._offset, self._size, self._etag = location, offset, size, etag
        self._position = 0
        self.failure: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, size: int) -> bytes:
        size = min(size, self._size - self._position)
        if size <= 0 or self.failure:
            return b""
        try:
            data = self._read(self._offset + self._position, size)
        except StorageError as error:
            self.failure = error
            return b""
        self._position += len(data)
        return data

    def _read(self, offset: int, size: int) -> bytes:
        if not files.is_remote(self._location):
            return files.read_bytes(self._location, offset, size)
        data, entry = files.read_version(self._location, offset, size, self._etag)
        self._etag = entry.etag  # so that every later read is of the same version
        return data


@contextlib.contextmanager
def open_stream(location: str, size: int, offset: int | None = None, etag: str | None = None) -> Iterator[IO[bytes]]:
    """Open `size` bytes from `offset`, or a whole file of that size. It fails if an object is replaced meanwhile."""
    remote = files.is_remote(location)
    if offset is None and not remote:
        with open(location, "rb") as file:
            yield file
        return
    source = _Range(location, offset or 0, size, etag)
    try:
        yield io.BufferedReader(source, REMOTE_BUFFER_BYTES if remote else 2**16)
    finally:
        # Decoders take a failed read for the end of the file. Whatever they made of that, storage is to blame.
        if source.failure:
            raise source.failure
