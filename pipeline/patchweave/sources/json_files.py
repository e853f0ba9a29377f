"""Streams the records of a JSON file that may be too large to load: an array, or the arrays in an object."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError, SourceError, UsageError
from patchweave.samples import Blob
from patchweave.sources.text_files import CHUNK_CHARACTERS, Record, open_text
from patchweave.sources.values import MAX_DEPTH, TOO_DEEP, refuse_deep

_VISIBLE = re.compile(r"[^\s\ufeff]")
_STRING_OR_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([\[{]+)|([\]}]+)', re.DOTALL)
_LONGEST_CUT = 32  # a value that the buffer cuts short, other than a string, fails or ends this near the buffer's end


def json_records(file: Blob, settings: SourceSettings) -> Iterator[Record]:
    """Yield the entries of each top-level array, and any other top-level value itself."""
    with open_text(file, settings) as text:
        reader, count = _Reader(text, file.name, settings.max_record_bytes), itertools.count(1)
        while mark := reader.peek():
            for _ in reader.entries() if mark == "[" else (None,):
                value = reader.value()
                yield f"{file.name}:{reader.line} (record {next(count)})", value


def json_lists(file: Blob, settings: SourceSettings) -> Iterator[tuple[str, Record]]:
    """Yield the entries of the arrays in a top-level object, each with its array's name."""
    with open_text(file, settings) as text:
        reader = _Reader(text, file.name, settings.max_record_bytes)
        reader.peek()
        for _ in reader.entries():
            name = reader.value()
            reader.expect(":")
            if reader.peek() != "[":
                reader.value()
                continue
            for count, _ in enumerate(reader.entries(), 1):
                value = reader.value()
                yield str(name), (f"{file.name}:{reader.line} (record {count})", value)


class _Reader:
    """Steps through JSON text, holding about one value of it at a time."""

    def __init__(self, text: IO[str], name: str, limit: int) -> None:
        self._text, self._name, self._limit = text, name, limit
        self._buffer, self._at = "", 0
        self._decode = json.JSONDecoder().raw_decode
        self.line = 1

    def peek(self) -> str:
        """Move to the next visible character and return it, or an empty string at the end."""
        while not (found := _VISIBLE.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def expect(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise self._malformed(f"expected {' or '.join(marks)}" if mark else "it ends too early")
        self._at += 1
        return mark

    def entries(self) -> Iterator[None]:
        """Stop at each entry of the array or object that starts here, for the caller to read."""
        close = "]" if self.expect("[{") == "[" else "}"
        while self.peek() != close:
            yield None
            if self.expect("," + close) == close:
                return
        self._at += 1

    def value(self) -> Any:
        """Read one value. A SampleError stands for one that is nested too deeply."""
        self.peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_CUT > len(self._buffer)
                if may_be_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self._malformed(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except ValueError:
                raise self._malformed("it holds a huge number") from None
            except RecursionError:
                value, end = SampleError("limit", TOO_DEEP), self._end_of_brackets()
            if end - self._at > self._limit:
                raise self._too_long()
            if end + _LONGEST_CUT > len(self._buffer) and self._read_more():
                continue
            brackets = self._buffer.count("[", self._at, end) + self._buffer.count("{", self._at, end)
            self._move_to(end)
            try:
                refuse_deep(value if brackets > MAX_DEPTH else None)
            except SampleError as error:
                return error
            return value

    def _end_of_brackets(self) -> int:
        """Find the end of a value that is too deep to parse, by counting its brackets."""
        while True:
            depth = 0
            for run in _STRING_OR_BRACKETS.finditer(self._buffer, self._at):
                depth += len(run[1] or "") - len(run[2] or "")
                if depth <= 0:
                    return run.end() + depth
            if not self._read_more():
                raise self._malformed(f"{TOO_DEEP}, and never closed")

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > self._limit + _LONGEST_CUT:
            raise self._too_long()
        more = self._text.read(max(CHUNK_CHARACTERS, min(held, self._limit - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _too_long(self) -> UsageError:
        return UsageError(f"{self._name}:{self.line}: a record is longer than max_record_bytes ({self._limit:,})")

    def _malformed(self, cause: str) -> SourceError:
        return SourceError(f"{self._name}:{self.line}: malformed JSON, so the rest cannot be read: {cause}")
