"""JSON Lines. A large file is cut into ranges of whole lines, which workers parse."""

import functools
from collections.abc import Iterator
from typing import IO

import xxhash
from msgspec.structs import replace

from patchweave.errors import SampleError, SourceError
from patchweave.samples import Blob, Sample
from patchweave.sources.batches import in_batches
from patchweave.sources.listing import Listing
from patchweave.sources.locate import Locator
from patchweave.sources.records import samples_from
from patchweave.sources.text_files import Record, numbered_lines, open_text, reading
from patchweave.sources.values import parse_record

_RANGE_BYTES = 2**20


def read_json_lines(file: Blob, locator: Locator) -> Iterator[Listing]:
    is_seekable = not file.name.lower().endswith((".gz", ".zip")) and locator.settings.encoding == "utf-8-sig"
    if not is_seekable or file.size <= _RANGE_BYTES:
        return in_batches(_records(file, locator), file, locator)
    return (
        Listing(functools.partial(_read_range, lines, locator, first_line), lines.size)
        for lines, first_line in _ranges(file)
    )


def records_in_lines(text: IO[str], name: str, limit: int, first_line: int = 1) -> Iterator[Record]:
    """Yield the record of each line as soon as it has been read."""
    for number, line in numbered_lines(text, limit, first_line):
        if isinstance(line, SampleError):
            yield f"{name}:{number}", line
        elif line := line.strip().lstrip("\ufeff"):  # joined files bring their byte-order marks along
            yield f"{name}:{number}", parse_record(line)


def _records(file: Blob, locator: Locator, first_line: int = 1) -> Iterator[Record]:
    with open_text(file, locator.settings) as text:
        yield from records_in_lines(text, file.name, locator.settings.max_record_bytes, first_line)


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


def _read_range(lines: Blob, locator: Locator, first_line: int) -> Iterator[Sample]:
    digest = xxhash.xxh3_64()
    with reading(lines) as stream:
        while block := stream.read(2 * _RANGE_BYTES):
            digest.update(block)
    if digest.intdigest() != lines.content_hash:
        raise SourceError(f"{lines.name} was rewritten while it was being read; run the command again")
    for origin, record in _records(lines, locator, first_line):
        yield from samples_from(origin, record, locator)
