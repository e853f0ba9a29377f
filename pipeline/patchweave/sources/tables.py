"""Picks the reader for a tar or a table."""

import re
from collections.abc import Callable, Iterator

from patchweave.config.settings import Settings
from patchweave.errors import SourceError, UsageError
from patchweave.samples import Blob
from patchweave.sources.arrow_tables import read_arrow_table
from patchweave.sources.batches import in_batches
from patchweave.sources.caption_files import caption_records, layout_of
from patchweave.sources.csv_files import read_csv
from patchweave.sources.fields import plain
from patchweave.sources.json_files import json_records
from patchweave.sources.json_lines import read_json_lines
from patchweave.sources.listing import Listing
from patchweave.sources.locate import Locator
from patchweave.sources.names import is_tar, table_suffix
from patchweave.sources.records import FORMATS
from patchweave.sources.text_files import read_head
from patchweave.sources.values import parse_record
from patchweave.sources.webdataset import read_tar

# By extension. Any other file is text, and its first characters tell which kind.
_READERS: dict[str | None, Callable[[Blob, Locator], Iterator[Listing]]] = {
    "parquet": read_arrow_table,
    "arrow": read_arrow_table,
}


def refuse_unknown_format(settings: Settings) -> None:
    known = ("folder", "webdataset", "coco", *FORMATS)
    if settings.sources.format not in (None, *known):
        raise UsageError(f"format cannot be {settings.sources.format!r}: choose from {', '.join(known)}")


def is_read_as_tar(name: str, settings: Settings) -> bool:
    return is_tar(name) or settings.sources.format == "webdataset"


def read_file(file: Blob, settings: Settings) -> Iterator[Listing]:
    if file.problem:
        raise SourceError(f"{file.name}: {file.problem.message}")
    read = read_tar if is_read_as_tar(file.name, settings) else _READERS.get(table_suffix(file.name), _read_text)
    return read(file, Locator(file.location.rpartition("/")[0], settings))


def _read_text(file: Blob, locator: Locator) -> Iterator[Listing]:
    suffix, settings = table_suffix(file.name), locator.settings
    if suffix is None and not settings.format and not file.name.lower().endswith(".txt"):
        raise UsageError(f"{file.name} is not named like a media file, a tar or a manifest; give its --format")
    head = read_head(file, settings)
    if not head:
        return
    is_array = bool(re.match(r"\[\s*(\{|\]\s*$)", head))
    is_lines = suffix in ("jsonl", "ndjson") or _starts_with_a_record(head)
    may_list_captions = head[0] == "{" and (not is_lines or settings.format == "coco")
    if layout := may_list_captions and layout_of(file, locator):
        yield from in_batches(caption_records(file, layout, locator), file, locator, (plain(layout.caption_key),))
    elif settings.format == "coco":
        raise UsageError(f"{file.name} is not an object with a list of images, as COCO's caption files are")
    elif is_lines and not is_array:
        yield from read_json_lines(file, locator)
    elif is_array or head[0] == "{" or suffix == "json":
        yield from in_batches(json_records(file, settings), file, locator)
    else:
        yield from read_csv(file, locator)


def _starts_with_a_record(head: str) -> bool:
    first, _, rest = head.partition("\n")
    return bool(rest.strip()) and isinstance(parse_record(first), dict)
