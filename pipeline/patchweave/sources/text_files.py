"""Streams the records of JSON Lines, JSON and CSV files, each with its line."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import ijson

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError, UsageError
from patchweave.samples import Blob
from patchweave.sources.names import kind_of
from patchweave.storage.streams import open_stream

Record = tuple[str, Any]  # where it is, and its value or a SampleError

NOT_TEXT = "is not UTF-8 text; save it as UTF-8, or name its encoding with --encoding (utf-16, cp1252...)"
SURROGATE = re.compile("[\ud800-\udfff]")
UNDECODED = re.compile("[\0\ud800-\udfff]")  # UTF-16 read as UTF-8 is full of zeros
_HEADER_SEARCH_LINES = 30
_CHUNK_CHARACTERS = 2**16


@contextlib.contextmanager
def open_text(file: Blob, options: SourceSettings) -> Iterator[IO[str]]:
    """Undecodable bytes come through as surrogates, so that they cost one row and not the file."""
    try:
        with open_stream(file.location, file.size) as stream:
            raw: Any = stream
            if file.name.lower().endswith(".gz"):
                raw = gzip.GzipFile(fileobj=stream)
            elif file.name.lower().endswith(".zip"):
                archive = zipfile.ZipFile(stream)
                names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
                if len(names) != 1:
                    raise UsageError(f"{file.name} holds {len(names)} files; unzip it first")
                raw = archive.open(names[0])
            yield io.TextIOWrapper(raw, options.encoding, "surrogateescape")
    except (OSError, EOFError, UnicodeError, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {file.name}: {error}") from None


def read_head(file: Blob, options: SourceSettings) -> str:
    with open_text(file, options) as text:
        head = text.read(_CHUNK_CHARACTERS)
    if "\0" in head[:8]:
        raise UsageError(f"{file.name} {NOT_TEXT}")
    return head.lstrip()


def json_lines(file: Blob, options: SourceSettings) -> Iterator[Record]:
    limit = options.max_record_bytes
    with open_text(file, options) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            origin = f"{file.name}:{number}"
            if len(line) > limit:
                while line and not line.endswith("\n"):
                    line = text.readline(_CHUNK_CHARACTERS)
                yield origin, SampleError("limit", f"the line is longer than max_record_bytes ({limit:,})")
            elif line := line.strip().lstrip("\ufeff"):  # joined files bring their byte-order marks along
                yield origin, parse_json(line)


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return SampleError("record", f"malformed JSON: {error.msg} at column {error.colno}")
    except (ValueError, RecursionError):
        return SampleError("record", "malformed JSON: it is nested too deeply, holds a huge number or is not UTF-8")


def json_values(file: Blob, options: SourceSettings, prefix: str) -> Iterator[Record]:
    """The values at an ijson prefix. A value's line is the one on which it ends."""
    values = ijson.sendable_list()
    parser = ijson.items_coro(values, prefix, use_float=True, multiple_values=True)
    line, count, pending = 1, 0, 0
    with open_text(file, options) as text:
        try:
            for chunk in iter(lambda: text.readline(_CHUNK_CHARACTERS), ""):
                parser.send(chunk.encode())
                # Under a key, what passes may be the object's other lists and not one value.
                pending = 0 if values or "." in prefix else pending + len(chunk)
                if pending > options.max_record_bytes:
                    raise UsageError(f"{file.name}:{line}: a record is longer than max_record_bytes")
                for value in values:
                    count += 1
                    yield f"{file.name}:{line} (record {count})", value
                values.clear()
                line += chunk.endswith("\n")
            parser.close()
        except UnicodeError:
            raise UsageError(f"{file.name}:{line} {NOT_TEXT}") from None
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"{file.name}:{line}: malformed JSON, so the rest cannot be read: {cause}") from None


def csv_rows(file: Blob, options: SourceSettings, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Record]:
    """The header is the first row that names a media column, and the separator is the one that shows it."""
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
    read_head(file, options)
    with open_text(file, options) as text:
        lines = enumerate(iter(lambda: text.readline(options.max_record_bytes), ""), 1)
        separator, header = _find_header(file, (line for _, line in lines if line.strip()), is_header)
        for number, cells in _split_rows(lines, separator):
            origin = f"{file.name}:{number}"
            if isinstance(cells, SampleError):
                yield origin, cells
            elif not any(map(str.strip, cells)) or cells == header:
                continue
            elif any(map(str.strip, (*cells[len(header) :], *header[len(cells) :]))):
                cause = f"{len(cells)} cells under a header of {len(header)}; quote any text that holds {separator!r}"
                yield origin, SampleError("record", cause)
            else:
                yield origin, {name.strip(): cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def _find_header(file: Blob, lines: Iterator[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[str, list[str]]:
    first = ""
    for line in itertools.islice(lines, _HEADER_SEARCH_LINES):
        first = first or line
        splits = [(mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True))) for mark in ",\t;|"]
        if matches := [(separator, cells) for separator, cells in splits if is_header(cells)]:
            separator, header = max(matches, key=lambda match: len(match[1]))
            names = [name.strip().lower() for name in header if name.strip()]
            if len(set(names)) < len(names):
                raise UsageError(f"{file.name} has two columns of one name: {line.strip()!r:.200}")
            return separator, header
    raise UsageError(
        f"{file.name} has no header row with a media column such as image, video, file_name, path or url; "
        f"name yours with --media-column. It starts with {first.strip()!r:.200}"
    )


def _split_rows(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[tuple[int, list[str] | SampleError]]:
    """A stray quote must cost its own line, not swallow the rows after it."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while entry := again.popleft() if again else next(lines, None):
            taken.append(entry)
            if len(taken) > 1 and separator in entry[1] and any(map(kind_of, entry[1].strip().split(separator))):
                raise csv.Error("a quoted cell runs into the next row")
            yield entry[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True):
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            (number, line), rest = taken[0], taken[1:]
            again.extendleft(reversed(rest))
            taken.clear()
            # Tab-separated files are commonly written with no quoting at all.
            plain = separator == "\t"
            yield (
                number,
                line.rstrip("\n").split("\t") if plain else SampleError("record", f"unbalanced quotes: {error}"),
            )
