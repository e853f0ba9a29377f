"""Reads the bytes that a blob points at. This runs in workers."""

import contextlib
import errno
import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from msgspec.structs import replace

from patchweave import watchdog
from patchweave.errors import SampleError, StorageError
from patchweave.samples import Blob, Sample, blobs_of, map_blobs
from patchweave.sources.locate import decode_base64
from patchweave.sources.parquet import open_parquet
from patchweave.storage import files
from patchweave.storage.streams import open_stream

_DISK_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)
_PREFETCH_BYTES = 2**24
_PREFETCH_TOTAL_BYTES = 2**27


@contextlib.contextmanager
def open_blob(blob: Blob) -> Iterator[IO[bytes]]:
    if blob.problem:
        raise SampleError(*blob.problem)
    if blob.size == 0:
        raise SampleError("damaged", "the file is empty (zero bytes)")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(_open(blob))
        except (FileNotFoundError, PermissionError) as error:
            raise SampleError(
                "missing" if error.errno == errno.ENOENT else "unreadable", f"cannot open it: {error.strerror}"
            ) from None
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


def prefetched(samples: Sequence[Sample]) -> list[Sample]:
    """Fetch a unit's small remote files together, since one at a time is all waiting."""
    wanted, room = [], _PREFETCH_TOTAL_BYTES
    for blob in dict.fromkeys(blob for sample in samples for blob in blobs_of(sample)):
        if files.is_remote(blob.location) and _is_plain(blob) and 0 < blob.size <= min(room, _PREFETCH_BYTES):
            wanted.append(blob)
            room -= blob.size
    if not wanted:
        return list(samples)

    def fetch(blob: Blob) -> Blob:
        return replace(blob, data=files.read_bytes(blob.location, blob.offset or 0, blob.size))

    with ThreadPoolExecutor(16) as threads:
        fetched = dict(zip(wanted, threads.map(fetch, wanted), strict=True))
    return [map_blobs(sample, lambda blob: fetched.get(blob, blob)) for sample in samples]


def unpacked(sample: Sample) -> Sample:
    """With the bytes of files that can only be read forwards, since probing and decoding each read them."""

    def read(blob: Blob) -> Blob:
        with contextlib.suppress(SampleError), open_blob(blob) as file:  # a fault shows again when it is probed
            return replace(blob, data=file.read())
        return blob

    if all(map(_is_plain, blobs_of(sample))):
        return sample
    return map_blobs(sample, lambda blob: blob if _is_plain(blob) or blob.size > _PREFETCH_TOTAL_BYTES else read(blob))


def is_gzipped(location: str) -> bool:
    return location.lower().endswith((".gz", ".tgz"))


def _is_plain(blob: Blob) -> bool:
    return not (blob.problem or blob.inner or (blob.offset is not None and is_gzipped(blob.location)))


def _open(blob: Blob) -> contextlib.AbstractContextManager[IO[bytes]]:
    if blob.data is not None:
        return io.BytesIO(blob.data)
    if _is_plain(blob):
        return open_stream(blob.location, blob.size, blob.offset)
    with watchdog.paused():
        return io.BytesIO(_unpack(blob))


def _unpack(blob: Blob) -> bytes:
    if blob.offset is None:
        group, row, *path = blob.inner
        return bytes(_follow(_cursor.parquet_row(blob, int(group), int(row)), path))
    if is_gzipped(blob.location):
        member = _cursor.gzip_range(blob, blob.offset)
    else:
        member = files.read_bytes(blob.location, blob.offset, blob.size)
    try:
        return decode_base64(_follow(json.loads(member), blob.inner)) if blob.inner else member
    except ValueError:
        raise SampleError("damaged", "its base64 is not valid") from None


def _follow(value: Any, path: Sequence[str | int]) -> Any:
    for step in path:
        value = value[step]
    return value


class _Cursor:
    """Gzip streams and Parquet row groups only read forwards, so each worker keeps its place in the latest one."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._key: tuple[object, ...] = ()
        self._reader: Any = None
        self._start = 0
        self._held: Any = b""

    def _restart(self, key: tuple[object, ...], blob: Blob) -> IO[bytes]:
        self._stack.close()
        self._key, self._start, self._held = key, 0, b""
        return self._stack.enter_context(open(self._stack.enter_context(files.local_copy(blob.location)), "rb"))

    def gzip_range(self, blob: Blob, offset: int) -> bytes:
        key = (blob.location, blob.modified_ns)
        if key != self._key:
            self._reader = gzip.GzipFile(fileobj=self._restart(key, blob))
        if offset != self._start or not self._held:
            self._reader.seek(offset)
            self._start, self._held = offset, self._reader.read(blob.size)
        return bytes(self._held)

    def parquet_row(self, blob: Blob, group: int, row: int) -> dict[str, Any]:
        key = (blob.location, blob.modified_ns, group)
        if key != self._key or row < self._start:
            self._reader = open_parquet(self._restart(key, blob)).iter_batches(32, [group], use_threads=False)
        while row >= self._start + len(self._held):
            self._start, self._held = self._start + len(self._held), next(self._reader)
        return dict(self._held.slice(row - self._start, 1).to_pylist()[0])


_cursor = _Cursor()
