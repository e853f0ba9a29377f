"""Recognises the format of each record, since one file may mix several, and hands it to that format's reader."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import xxhash
from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.samples import Blob, Media, Sample, Text, printable, rejected
from patchweave.sources.fields import Fields, plain
from patchweave.sources.formats import captions, conversations, dialects, documents, native
from patchweave.sources.formats.columns import is_media_column, refuse_unused_media
from patchweave.sources.formats.spans import with_record_span
from patchweave.sources.locate import Locator
from patchweave.sources.names import public_id, quoted
from patchweave.sources.values import NOT_TEXT


class Format(NamedTuple):
    recognises: Callable[[Fields], bool]
    read: Callable[[Fields, Locator], list[Sample]]
    columns: tuple[str, ...] = ()  # that mark a table's header, as a media column does


# The first that recognises a record reads it.
FORMATS = {
    "native": Format(native.is_native, native.read_native, ("parts",)),
    "conversation": Format(dialects.is_conversation, conversations.read_conversation, dialects.MESSAGES),
    "mmc4": Format(documents.is_mmc4, documents.read_mmc4, ("textlist",)),
    "obelics": Format(documents.is_obelics, documents.read_obelics, ("texts",)),
    "webvid": Format(captions.is_webvid, captions.read_webvid, ("videoid",)),
    "table": Format(lambda fields: True, captions.read_captions),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_header(names: Iterable[str], settings: SourceSettings) -> bool:
    """Whether these are the names of the columns of a table that we can read."""
    found = set(map(plain, names))
    if settings.media_column and found & {plain(settings.media_column), *map(plain, settings.media_column.split(","))}:
        return True
    is_pair = found.intersection(dialects.PROMPTS) and found.intersection(dialects.ANSWERS)
    is_known = is_pair or any(found.intersection(known.columns) for known in FORMATS.values())
    return bool(is_known) or (not settings.media_column and any(map(is_media_column, found)))


def samples_from(origin: str, record: Any, locator: Locator, key: str = "", used: Sequence[str] = ()) -> list[Sample]:
    """Read one record, or the SampleError that parsing it gave. A bad record becomes a rejected sample.

    `key` is the record's key in a tar, and `used` names the fields that the caller has read.
    """
    given, meta = "", {}
    try:
        if isinstance(record, SampleError):
            raise record
        fields = Fields(record)
        meta = _checked_meta(fields.kept(locator.keep))
        for name in used:
            fields.take(name)
        name = _format_of(fields, locator)
        # A tar's pairs go by their keys, as in WebDataset.
        given = _given_id(fields, locator.settings.id_column, "" if key and name == "table" else "id")
        samples = [
            _checked(with_record_span(one, fields, locator.keep), locator)
            for one in FORMATS[name].read(fields, locator)
        ]
        refuse_unused_media(fields, locator, lacks_media=False)
    except SampleError as error:
        sample = rejected(public_id(given or key) or origin, origin, error.rejection)
        return [replace(sample, key=key or given, meta=meta)]
    unused = tuple(fields.unused(locator.keep))
    return [
        replace(
            sample,
            id=public_id(given or key or sample.id) or _derived_id(sample),
            key=key or given or printable(sample.key),
            origin=origin,
            id_is_given=bool(given) and position == 0,
            problem=sample.problem and sample.problem.at(origin),
            meta=meta,
            unused_fields=unused if position == 0 else (),
        )
        for position, sample in enumerate(samples)
    ]


def _format_of(fields: Fields, locator: Locator) -> str:
    if locator.settings.format in FORMATS:
        return str(locator.settings.format)
    name = next(name for name, known in FORMATS.items() if known.recognises(fields))
    wants_caption = locator.settings.text_column and not fields.first(*dialects.MESSAGES)
    return "table" if name == "conversation" and wants_caption else name


def _given_id(fields: Fields, column: str | None, default: str) -> str:
    value = fields.take(plain(column or default)) if column or default else None
    if column and value is None:
        raise SampleError("record", f"there is no value in the id column {column!r}")
    if isinstance(value, list | dict | bytes | Blob):
        raise SampleError("record", f"an id must be text or a number, not {quoted(value)}")
    return "" if value is None else printable(str(value).strip())


def _derived_id(sample: Sample) -> str:
    """Name a sample by its content, not its position, so that added records leave the others' ids alone."""
    first = next((part for part in sample.parts if isinstance(part, Media)), None)
    if first and first.blobs[0].data is None:
        return first.name
    content = [part.text.encode() if isinstance(part, Text) else part.blobs[0].data or b"" for part in sample.parts]
    return xxhash.xxh3_64_hexdigest(b"\0".join(content))


def _checked(sample: Sample, locator: Locator) -> Sample:
    texts = [part.text for part in sample.parts if isinstance(part, Text)]
    texts += [sample.tools_json, *(turn.extra_json for turn in sample.turns)]
    if sum(map(len, texts)) > locator.settings.max_record_bytes:
        raise SampleError("limit", f"its text is longer than max_record_bytes ({locator.settings.max_record_bytes:,})")
    if any(not text.isascii() and _SURROGATE.search(text) for text in texts):
        raise SampleError("record", f"it {NOT_TEXT}")
    if not sample.parts and not any(turn.extra_json != "{}" for turn in sample.turns):
        raise SampleError("record", "it has neither text nor media")
    return sample


def _checked_meta(value: Any) -> Any:
    """Refuse kept values that a table cannot hold."""
    if isinstance(value, dict):
        return {_checked_meta(name): _checked_meta(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_checked_meta, value))
    if isinstance(value, str) and _SURROGATE.search(value):
        raise SampleError("record", f"a field to keep {NOT_TEXT}")
    if isinstance(value, Blob):
        raise SampleError("unsupported", "a field to keep holds a media file")
    return value
