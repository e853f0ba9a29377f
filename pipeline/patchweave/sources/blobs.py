"""Reads the bytes that a blob points at. This runs in workers."""

import contextlib
import errno
import io
import json
import zlib
from collections.abc import Iterator
from typing import IO

import xxhash
from msgspec.structs import replace

from patchweave import watchdog
from patchweave.errors import SampleError, StorageError
from patchweave.samples import Blob, Sample, blobs_of, map_blobs
from patchweave.sources.cursor import CHANGED, CHUNK_BYTES, IN_MEMORY_BYTES, Cursor, follow
from patchweave.sources.locate import decode_base64
from patchweave.sources.names import is_gzipped
from patchweave.storage.streams import open_stream

_DISK_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)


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
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
            watchdog.progress()
    return digest.intdigest()


def unpacked(sample: Sample) -> Sample:
    """Give a sample the bytes of files that can only be read forwards, since probing and decoding each read them."""

    def read(blob: Blob) -> Blob:
        with contextlib.suppress(SampleError), open_blob(blob) as file:  # a fault shows again when it is probed
            return replace(blob, data=file.read())
        return blob

    if all(map(is_plain, blobs_of(sample))):
        return sample
    return map_blobs(sample, lambda blob: blob if is_plain(blob) or blob.size > IN_MEMORY_BYTES else read(blob))


def is_plain(blob: Blob) -> bool:
    """Tell whether a blob's bytes lie as they are in its file."""
    return not (blob.problem or blob.inner or (blob.offset is not None and is_gzipped(blob.location)))


def _open(blob: Blob) -> contextlib.AbstractContextManager[IO[bytes]]:
    if blob.data is not None:
        return io.BytesIO(blob.data)
    if is_plain(blob):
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
        text = follow(json.loads(member), blob.inner)
    except (ValueError, LookupError, TypeError):
        raise SampleError("unreadable", CHANGED) from None
    return io.BytesIO(decode_base64(text))


_cursor = Cursor()
