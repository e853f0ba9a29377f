"""Records that pair media with a caption: tables, `metadata` files, a tar's pairs and WebVid."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.samples import Blob, Media, Sample, Text, printable
from patchweave.sources.fields import Fields, plain
from patchweave.sources.formats.columns import is_media_column, listed_media
from patchweave.sources.formats.dialects import ANSWERS
from patchweave.sources.locate import Locator
from patchweave.sources.names import quoted
from patchweave.sources.values import as_list, is_list_as_text

# In order of preference.
_CAPTIONS = ("caption", "captions", "text", "txt", "description", "prompt", "alttext", "alt", "sentence", "sentences")
_LAST_RESORTS = ("comment", "title", "name")  # only in a table that has none of the others
_AN_ANSWER = re.compile(r".*(?:answer|response|completion|reply|solution|output|target|groundtruth)(?:s|text|[ab\d])?")
_NEVER_A_CAPTION = re.compile(
    r"|.*id|key|label|class|split|status|errormessage|exif|md5|sha256|license|source|unnamed.*"
)


def caption_sample(media: Sequence[Media], caption: str | None, url: str = "") -> Sample:
    """Make the sample of some items and their caption. None is no caption, and an empty one gets a note."""
    text = (caption or "").replace("\r\n", "\n").strip()
    note = "the caption is empty" if caption is not None and not text else ""
    return Sample("", "", (*media, Text(text)) if text else tuple(media), url=printable(url), note=note)


def read_captions(fields: Fields, locator: Locator) -> list[Sample]:
    """Return a sample for each of a record's captions."""
    if str(fields.peek("status")).startswith("failed"):
        cause = f"its download is marked {quoted(fields.peek('status'))}: {quoted(fields.peek('errormessage'))}"
        raise SampleError("missing", cause)
    media = listed_media(fields, locator, required=True)
    if not media and locator.members:
        raise SampleError("missing", f"it has no image or video, only {fields.names()}")
    if not media:
        raise SampleError("record", f"no media column has a value among {fields.names()}; name one with --media-column")
    url = fields.peek("url")
    return [caption_sample(media, text, url if isinstance(url, str) else "") for text in _captions(fields, locator)]


def is_webvid(fields: Fields) -> bool:
    return bool(fields.first("videoid")) and fields.declares("pagedir")


def read_webvid(fields: Fields, locator: Locator) -> list[Sample]:
    video_id, folder = (str(fields.take(name) or "").strip() for name in ("videoid", "pagedir"))
    if not video_id:
        raise SampleError("record", "there is no videoid")
    path = f"{folder}/{video_id}.mp4".lstrip("/")
    video = locator.media("video", locator.first_found(f"videos/{path}", path))
    name = fields.first(plain(locator.settings.text_column or "name"), "caption")
    return [replace(caption_sample([video], _text(fields.take(name), fields, name)), id=video_id, key=video_id)]


def _captions(fields: Fields, locator: Locator) -> Sequence[str | None]:
    chosen = plain(locator.settings.text_column or "")
    names: tuple[str, ...] = (chosen,) if chosen else ("txt", *_CAPTIONS) if locator.members else _CAPTIONS
    if not (chosen or locator.members or fields.first(*names) or fields.declares(*names)):
        names = _LAST_RESORTS
    name = next((name for name in names if fields.peek(name) not in (None, "")), "") or fields.first(*names)
    if not chosen and (answer := fields.first(*ANSWERS) or _other_answer(fields, locator)):
        cause = f"{fields.spelling(answer)} is an answer, but not one of a known pair such as question and answer"
        raise SampleError("record", f"{cause}; to read a caption, name it with --text-column")
    if name:
        value = fields.take(name)
        if isinstance(value, list | dict) or (fields.is_csv and is_list_as_text(value)):
            return [_text(one, fields, name) for one in _entries(value, fields.spelling(name))] or [""]
        return [_text(value, fields, name)]
    if fields.declares(*names):
        return [""]
    if chosen not in ("", "none"):
        raise SampleError("record", f"there is no text column {locator.settings.text_column!r} among {fields.names()}")
    if not chosen:
        _refuse_unused_text(fields, locator)
    return [None]


def _other_answer(fields: Fields, locator: Locator) -> str:
    """Return a field of text that is named like an answer, such as `gpt4_response`, unless the user keeps it."""
    named = (name for name in fields if _AN_ANSWER.fullmatch(name) and name not in map(plain, locator.keep))
    return next((name for name in named if isinstance(fields.peek(name), str | list) and fields.peek(name)), "")


def _entries(value: Any, what: str) -> list[Any]:
    is_one = isinstance(value, dict) and any(isinstance(inner, str) for inner in value.values())
    return [value] if is_one else [entry for entry in as_list(value, what) if entry is not None]


def _text(value: Any, fields: Fields, name: str) -> str:
    if isinstance(value, dict):
        value = fields.inside(name, value).take("raw", *_CAPTIONS) or value
    if isinstance(value, dict | list | Blob | bytes):
        raise SampleError("record", f"{fields.spelling(name)} must be text, not {quoted(value)}")
    return "" if value is None else str(value)


def _refuse_unused_text(fields: Fields, locator: Locator) -> None:
    """Reject a record that would be kept without a caption, though it has text under a name that we do not know."""
    unused = [
        name
        for name, value in fields.unused(locator.keep).items()
        if not (is_media_column(name) or _NEVER_A_CAPTION.fullmatch(plain(name)))
        if isinstance(value, str) and any(map(str.isalpha, value))
        if not locator.members or name.endswith("txt")  # a download's JSON has many texts that are not captions
    ]
    if unused:
        cause = f"none of {unused!r:.200} is a known caption column"
        raise SampleError("record", f"{cause}; name it with --text-column, or pass none")
