"""JSON Lines. A large file is cut into ranges of whole lines, which workers parse."""

import functools
from collections.abc import Iterator
from typing import IO

import xxhash
from msgspec.structs import replace

from patchweave.config.settings import Settings
from patchweave.errors import SampleError, SourceError
from patchweave.samples import Blob, Sample
from patchweave.sources.listing import Found, Listing
from patchweave.sources.locate import Locator
from patchweave.sources.records import samples_from
from patchweave.sources.text_files import numbered_lines, open_text, reading
from patchweave.sources.values import parse_record

_RANGE_BYTES = 2**20


def read_json_lines(file: Blob, settings: Settings) -> Found:
    if file.name.lower().endswith((".gz", ".zip")) or settings.sources.encoding != "utf-8-sig":
        yield from _read(file, settings)
    elif file.size <= _RANGE_BYTES:
        yield Listing(functools.partial(_read, file, settings), text_bytes=file.size)
    else:
        for lines, first_line in _ranges(file):
            yield Listing(functools.partial(_read_range, lines, settings, first_line), text_bytes=lines.size)


def samples_in_lines(text: IO[str], name: str, locator: Locator, first_line: int = 1) -> Iterator[Sample]:
    """Yield the samples of each line as soon as it has been read."""
    for number, line in numbered_lines(text, locator.settings.max_record_bytes, first_line):
        if isinstance(line, SampleError):
            yield from samples_from(f"{name}:{number}", line, locator)
        elif line := line.strip().lstrip("\ufeff"):  # joined files bring their byte-order marks along
            yield from samples_from(f"{name}:{number}", parse_record(line), locator)


def _read(file: Blob, settings: Settings, first_line: int = 1) -> Iterator[Sample]:
    with open_text(file, settings.sources) as text:
        yield from samples_in_lines(text, file.name, Locator(file.location.rpartition("/")[0], settings), first_line)


def _ranges(file: Blob) -> Iterator[tuple[Blob, int]]:
    """Yield ranges that end with a line, each with its hash and the number of its first line."""
    start, size, line, ends, digest = 0, 0, 1, 0, xxhash.xxh3_64()
    with reading(file) as stream:
        while block := stream.read(_RANGE_BYTES) + stream.readline(_RANGE_BYTES):
            digest.update(block)
            size, ends = size + len(block), ends + block.count(b"\n")
            if block.endswith(b"\n"):
                yield replace(file, offset=start, size=size, content_hash=digest.intdigest()), line
                start, size, line, ends, digest = start + size, 0, line + ends, 0, xxhash.xxh3_64()
    if size:
        yield replace(file, offset=start, size=size, content_hash=digest.intdigest()), line


def _read_range(lines: Blob, settings: Settings, first_line: int) -> Iterator[Sample]:
    digest = xxhash.xxh3_64()
    with reading(lines) as stream:
        while block := stream.read(2 * _RANGE_BYTES):
            digest.update(block)
    if digest.intdigest() != lines.content_hash:
        raise SourceError(f"{lines.name} was rewritten while it was being read; run the command again")
    return _read(lines, settings, first_line)
