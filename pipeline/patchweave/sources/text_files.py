"""Opens a text file, compressed or not, and reads its lines within the limit on a record's size."""

import contextlib
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError, SourceError, UsageError
from patchweave.samples import Blob
from patchweave.sources.values import NOT_TEXT
from patchweave.storage.streams import open_stream

Record = tuple[str, Any]  # where it is, and its value or a SampleError

CHUNK_CHARACTERS = 2**16


@contextlib.contextmanager
def reading(file: Blob) -> Iterator[IO[bytes]]:
    """Open a table, or the range of it that the blob gives. A failure to read it becomes a SourceError."""
    try:
        with open_stream(file.location, file.size, file.offset, file.etag) as stream:
            yield stream
    except (OSError, EOFError, UnicodeError, zlib.error, zipfile.BadZipFile) as error:
        raise SourceError(f"cannot read {file.name}: {error}") from None


@contextlib.contextmanager
def open_text(file: Blob, settings: SourceSettings) -> Iterator[IO[str]]:
    """Open a table as text. Undecodable bytes come through as surrogates, so that they cost only their record."""
    with reading(file) as stream:
        raw: Any = stream
        if file.name.lower().endswith(".gz"):
            raw = gzip.GzipFile(fileobj=stream)
        elif file.name.lower().endswith(".zip"):
            raw = _only_member(file, stream)
        yield io.TextIOWrapper(raw, settings.encoding, "surrogateescape")


def _only_member(file: Blob, stream: IO[bytes]) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(stream)
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(names) == 1:
            return archive.open(names[0])
    except (RuntimeError, ValueError) as error:  # a password, an unknown compression or a damaged directory
        raise SourceError(f"cannot read {file.name}: {error}") from None
    raise UsageError(f"{file.name} holds {len(names)} files; unzip it first")


def read_head(file: Blob, settings: SourceSettings) -> str:
    """Return the start of a table's text, from its first visible character."""
    with open_text(file, settings) as text:
        head = text.read(CHUNK_CHARACTERS)
        while head.isspace():
            head = text.read(CHUNK_CHARACTERS)
    if "\0" in head[:8]:
        raise UsageError(f"{file.name} {NOT_TEXT}")
    return head.lstrip()


def numbered_lines(text: IO[str], limit: int, first: int = 1) -> Iterator[tuple[int, str | SampleError]]:
    """Yield each line with its number. One that is past the limit is skipped, and an error stands for it."""
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), first):
        if len(line) <= limit:
            yield number, line
            continue
        while line and not line.endswith("\n"):
            line = text.readline(CHUNK_CHARACTERS)
        yield number, too_long("the line", limit)


def too_long(what: str, limit: int) -> SampleError:
    return SampleError("limit", f"{what} is longer than max_record_bytes ({limit:,})")


def decode_caption(data: bytes, encoding: str) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 read as UTF-8 is full of zeros
        raise SampleError("record", f"the caption {NOT_TEXT}")
    return text
