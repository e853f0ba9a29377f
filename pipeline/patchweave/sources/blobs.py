"""Reads the bytes that a blob points at. This runs in workers."""

import contextlib
import errno
import gzip
import io
import json
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import xxhash
from msgspec.structs import replace

from patchweave import watchdog
from patchweave.errors import SampleError, StorageError
from patchweave.samples import Blob, Sample, blobs_of, map_blobs
from patchweave.sources.arrow_files import open_arrow_file, rows_of
from patchweave.sources.locate import decode_base64
from patchweave.sources.names import is_gzipped
from patchweave.storage import files
from patchweave.storage.streams import open_stream

_DISK_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)
_CHUNK_BYTES = 2**20
_PREFETCH_BYTES = 2**24
_IN_MEMORY_BYTES = 2**27
_CHANGED = "the file has changed since it was listed"


@contextlib.contextmanager
def open_blob(blob: Blob) -> Iterator[IO[bytes]]:
    """Open a blob's bytes as a seekable file. A bad file raises SampleError, and a failing disk StorageError."""
    if blob.problem:
        raise SampleError(*blob.problem)
    if blob.size == 0:
        raise SampleError("damaged", "the file is empty (zero bytes)")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(_open(blob))
        except FileNotFoundError as error:
            raise SampleError("missing", f"cannot open it: {error.strerror}") from None
        except PermissionError as error:
            raise SampleError("unreadable", f"cannot open it: {error.strerror}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise StorageError(f"cannot read {blob.location}: {error}") from None
        try:
            yield file
        except (SampleError, OSError) as error:
            # Decoders cannot tell a failing disk or mount from bad bytes. FFmpeg's own errors have their own types.
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, OSError) and type(cause).__module__ == "builtins" and cause.errno in _DISK_ERRORS:
                raise StorageError(f"cannot read {blob.location}: {cause.strerror}") from None
            raise


def content_hash(blob: Blob) -> int:
    """Return the 64-bit XXH3 of a blob's bytes, reading them if need be. Each page of a TIFF has its own."""
    if blob.content_hash and blob.page is None:
        return blob.content_hash
    digest = xxhash.xxh3_64(seed=0 if blob.page is None else blob.page + 1)
    with open_blob(blob) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.intdigest()


def prefetched(samples: Sequence[Sample]) -> list[Sample]:
    """Fetch a unit's small remote files together, since one at a time is all waiting."""
    wanted, room = [], _IN_MEMORY_BYTES
    for blob in dict.fromkeys(blob for sample in samples for blob in blobs_of(sample)):
        if files.is_remote(blob.location) and _is_plain(blob) and 0 < blob.size <= min(room, _PREFETCH_BYTES):
            wanted.append(blob)
            room -= blob.size
    if not wanted:
        return list(samples)

    def fetch(blob: Blob) -> Blob:
        return replace(blob, data=files.read_bytes(blob.location, blob.offset or 0, blob.size, blob.etag))

    with ThreadPoolExecutor(16) as threads:
        fetched = dict(zip(wanted, threads.map(fetch, wanted), strict=True))
    return [map_blobs(sample, lambda blob: fetched.get(blob, blob)) for sample in samples]


def unpacked(sample: Sample) -> Sample:
    """Give a sample the bytes of files that can only be read forwards, since probing and decoding each read them."""

    def read(blob: Blob) -> Blob:
        with contextlib.suppress(SampleError), open_blob(blob) as file:  # a fault shows again when it is probed
            return replace(blob, data=file.read())
        return blob

    if all(map(_is_plain, blobs_of(sample))):
        return sample
    return map_blobs(sample, lambda blob: blob if _is_plain(blob) or blob.size > _IN_MEMORY_BYTES else read(blob))


def _is_plain(blob: Blob) -> bool:
    return not (blob.problem or blob.inner or (blob.offset is not None and is_gzipped(blob.location)))


def _open(blob: Blob) -> contextlib.AbstractContextManager[IO[bytes]]:
    if blob.data is not None:
        return io.BytesIO(blob.data)
    if _is_plain(blob):
        return open_stream(blob.location, blob.size, blob.offset, blob.etag)
    with watchdog.paused(), _cursor.lock:
        if blob.offset is None:
            return io.BytesIO(_cursor.table_value(blob))
        if not blob.inner:
            return _cursor.gzip_member(blob, blob.offset)
        with (
            _cursor.gzip_member(blob, blob.offset)
            if is_gzipped(blob.location)
            else _open(replace(blob, inner=())) as file
        ):
            member = file.read()
    try:
        text = _follow(json.loads(member), blob.inner)
    except (ValueError, LookupError, TypeError):
        raise SampleError("unreadable", _CHANGED) from None
    return io.BytesIO(decode_base64(text))


def _follow(value: Any, path: Sequence[str | int]) -> Any:
    for step in path:
        value = value[step]
    return value


class _Cursor:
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
            self._held = self._reader.read(blob.size) if blob.size <= _IN_MEMORY_BYTES else self._spill(blob.size)
            self._start = offset
        return io.BytesIO(self._held) if isinstance(self._held, bytes) else open(self._held.name, "rb")

    def _spill(self, size: int) -> IO[bytes]:
        file = tempfile.NamedTemporaryFile(prefix="patchweave-")  # noqa: SIM115  # deleted when the next takes its place
        for start in range(0, size, _CHUNK_BYTES):
            file.write(self._reader.read(min(_CHUNK_BYTES, size - start)))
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
            data = _follow(rows_of(self._held.slice(row - self._start, 1))[0], path)
        except (StopIteration, LookupError, TypeError, ValueError):  # Arrow's own are among these
            self._group, data = -1, None
        if not isinstance(data, bytes) or xxhash.xxh3_64_intdigest(data) != blob.content_hash:
            raise SampleError("unreadable", _CHANGED)
        return data


_cursor = _Cursor()
