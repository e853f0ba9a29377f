"""Recognises the format of each record, since one file may mix several, and hands it to that format's reader."""

from collections.abc import Callable
from typing import Any

import xxhash
from msgspec.structs import replace

from patchweave.errors import Rejection, SampleError
from patchweave.samples import Media, Sample, Text, printable, rejected
from patchweave.sources import captions, conversations, documents, native
from patchweave.sources.fields import Fields, lowered
from patchweave.sources.locate import Locator
from patchweave.sources.text_files import NOT_TEXT, SURROGATE

_READERS: dict[str, Callable[[Fields, Locator], list[Sample]]] = {
    "native": native.read_native,
    "table": captions.read_row,
    "webvid": captions.read_webvid,
    "mmc4": documents.read_mmc4,
    "obelics": documents.read_obelics,
    "conversation": conversations.read_conversation,
}


def format_of(fields: Fields) -> str:
    def has(*names: str) -> bool:
        return any(fields.get(name) is not None for name in names)

    if has("parts"):
        return "native"
    if has("conversations", "messages", "conversation") or (has("instruction") and has("output")):
        return "conversation"
    if has("text_list"):
        return "mmc4"
    if isinstance(fields.get("texts"), list) and isinstance(fields.get("images"), list):
        return "obelics"
    return "webvid" if has("videoid") and "page_dir" in fields else "table"


def samples_from(origin: str, record: Any, locator: Locator, key: str = "") -> list[Sample]:
    """Never raises for a bad record: that becomes a sample with a problem. `key` is the id to fall back on."""
    options = locator.options
    given = ""
    try:
        if isinstance(record, SampleError):
            raise record
        fields = lowered(record, "a record")
        given = _given_id(fields, options.id_column)
        read = _READERS.get(options.format or "") or _READERS[format_of(fields)]
        samples = [_checked(sample) for sample in read(fields, locator)]
    except RecursionError:
        return [rejected(given or key or origin, origin, Rejection("limit", "it is nested too deeply"))]
    except SampleError as error:
        return [rejected(given or key or origin, origin, error.rejection)]
    return [
        replace(
            sample,
            id=given or key or printable(sample.id) or _derived_id(sample),
            origin=origin,
            id_is_given=bool(given) and position == 0,
        )
        for position, sample in enumerate(samples)
    ]


def _given_id(fields: Fields, column: str | None) -> str:
    value = fields.get(column.lower() if column else "id")
    if column and value is None:
        raise SampleError("record", f"there is no value in the id column {column!r}")
    if not isinstance(value, str | int | float | None):
        raise SampleError("record", f"an id must be text or a number, not {value!r:.40}")
    return "" if value is None else printable(str(value).strip())


def _derived_id(sample: Sample) -> str:
    """From content, not position, so that rows added to a manifest leave the others' ids alone."""
    first = next((part for part in sample.parts if isinstance(part, Media)), None)
    if first and first.blobs[0].data is None:
        return first.name
    content = [part.text.encode() if isinstance(part, Text) else part.blobs[0].data or b"" for part in sample.parts]
    return xxhash.xxh3_64_hexdigest(b"\0".join(content))


def _checked(sample: Sample) -> Sample:
    texts = (part.text if isinstance(part, Text) else "" for part in sample.parts)
    if any(map(SURROGATE.search, (*texts, sample.tools_json, *(turn.extra_json for turn in sample.turns)))):
        raise SampleError("record", f"it {NOT_TEXT}")
    if not sample.parts:
        raise SampleError("record", "it has neither text nor media")
    return sample
