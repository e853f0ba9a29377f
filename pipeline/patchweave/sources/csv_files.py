"""CSV and TSV tables, as spreadsheets and scripts save them."""

import csv
import functools
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError, UsageError
from patchweave.samples import Blob, Sample
from patchweave.sources.batches import in_batches
from patchweave.sources.fields import CsvRow, Fields
from patchweave.sources.listing import Listing, changed
from patchweave.sources.locate import Locator
from patchweave.sources.names import kind_of
from patchweave.sources.records import is_header
from patchweave.sources.text_files import Record, numbered_lines, open_text, too_long
from patchweave.sources.values import as_flag

_Lines = Iterator[tuple[int, str | SampleError]]

_HEADER_SEARCH_LINES = 30
# A kept column has the first type that fits all its cells. 007 is text, since a number would lose its zeros.
_CELL_TYPES: dict[type, re.Pattern[str]] = {
    int: re.compile(r"-?(0|[1-9]\d{0,17})"),
    float: re.compile(r"-?(0|[1-9]\d{0,14})?(\.\d+)?(?<=\d)([eE][-+]?\d+)?"),
    bool: re.compile(r"(?i)true|false"),
}


def read_csv(file: Blob, locator: Locator) -> Iterator[Listing]:
    with_types = functools.partial(_with_types, _kept_types(file, locator))
    return (changed(batch, with_types) for batch in in_batches(_rows(file, locator.settings), file, locator))


def _kept_types(file: Blob, locator: Locator) -> dict[str, type]:
    """Find the kept columns that hold only numbers, or only true and false."""
    fitting = {name: list(_CELL_TYPES) for name in locator.keep}
    for _, row in _rows(file, locator.settings) if fitting else ():
        for name, cell in Fields(row).kept(fitting).items() if isinstance(row, dict) else ():
            fitting[name] = [
                kind for kind in fitting[name] if _is_null(cell) or _CELL_TYPES[kind].fullmatch(cell.strip())
            ]
    return {name: kinds[0] for name, kinds in fitting.items() if kinds}


def _is_null(cell: str | None) -> bool:
    """Whether a cell is empty, or is how R, pandas or a spreadsheet writes a missing number."""
    return not cell or cell.strip().lower() in ("na", "n/a", "#n/a", "nan", "null")


def _with_types(types: dict[str, type], sample: Sample) -> Sample:
    cells = ((name, kind, cell) for name, kind in types.items() if (cell := sample.meta.get(name)))
    typed = {
        name: None if _is_null(cell) else as_flag(cell) if kind is bool else kind(cell) for name, kind, cell in cells
    }
    return replace(sample, meta=sample.meta | typed) if typed else sample


def _rows(file: Blob, settings: SourceSettings) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), min(settings.max_record_bytes, 2**31 - 1)))
    with open_text(file, settings) as text:
        lines = numbered_lines(text, settings.max_record_bytes)
        separator, header = _find_header(file, lines, settings)
        for number, cells in _split_rows(lines, separator, settings.max_record_bytes):
            origin = f"{file.name}:{number}"
            if isinstance(cells, SampleError):
                yield origin, cells
            elif not any(map(str.strip, cells)) or cells == header:
                continue
            elif any(map(str.strip, (*cells[len(header) :], *header[len(cells) :]))):
                cause = f"{len(cells)} cells under a header of {len(header)}; quote any text that holds {separator!r}"
                yield origin, SampleError("record", cause)
            else:
                names = (name.strip() or f"Unnamed: {column}" for column, name in enumerate(header))  # as in pandas
                yield origin, CsvRow(zip(names, (cell if cell.strip() else None for cell in cells), strict=False))


def _find_header(file: Blob, lines: _Lines, settings: SourceSettings) -> tuple[str, list[str]]:
    """Return the first row that names columns we know, and the separator that shows them."""
    first = ""
    filled = (line for _, line in lines if isinstance(line, SampleError) or line.strip())
    for line in itertools.islice(filled, _HEADER_SEARCH_LINES):
        if isinstance(line, SampleError):
            raise UsageError(f"{file.name} has no header row: {line}")
        first = first or line
        splits = [(mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True))) for mark in ",\t;|"]
        if matches := [(separator, cells) for separator, cells in splits if is_header(cells, settings)]:
            separator, header = max(matches, key=lambda match: len(match[1]))
            names = [name.strip().lower() for name in header if name.strip()]
            if len(set(names)) < len(names):
                raise UsageError(f"{file.name} has two columns of one name: {line.strip()!r:.200}")
            return separator, header
    raise UsageError(
        f"{file.name} has no header row with a media column such as image, video, file_name, path or url; "
        f"name yours with --media-column. It starts with {first.strip()!r:.200}"
    )


def _split_rows(lines: _Lines, separator: str, limit: int) -> Iterator[tuple[int, list[str] | SampleError]]:
    """Split lines into cells. A stray quote costs its own line, and does not swallow the rows after it."""
    again: deque[tuple[int, str | SampleError]] = deque()
    taken: list[tuple[int, Any]] = []

    def feed() -> Iterator[str]:
        while entry := again.popleft() if again else next(lines, None):
            taken.append(entry)
            line = entry[1]
            if isinstance(line, SampleError):
                raise csv.Error("a quoted cell runs past max_record_bytes")
            still_quoted = line.partition('"')[0].strip() if len(taken) > 1 else ""
            if separator in still_quoted and any(map(kind_of, still_quoted.split(separator))):
                raise csv.Error("a quoted cell runs into the next row")
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True):
                yield taken[0][0], cells if sum(map(len, cells)) <= limit else too_long("the row", limit)
                taken.clear()
            return
        except csv.Error as error:
            (number, line), rest = taken[0], taken[1:]
            again.extendleft(reversed(rest))
            taken.clear()
            if isinstance(line, SampleError):
                yield number, line
            elif "limit" in str(error):
                yield number, too_long("a quoted cell", limit)
            elif separator == "\t":  # tab-separated files are commonly written with no quoting at all
                yield number, line.rstrip("\n").split("\t")
            else:
                yield number, SampleError("record", f"unbalanced quotes: {error}")
