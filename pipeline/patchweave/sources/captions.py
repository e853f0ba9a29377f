"""Rows that pair media with a caption: tables, `metadata` files and WebVid."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.samples import Blob, Kind, Media, Sample, Text, printable
from patchweave.sources.fields import Fields, one_or_many
from patchweave.sources.locate import Locator

# In order of preference, and without case, spaces, hyphens or underscores.
_MEDIA_COLUMNS: dict[str, Kind | None] = {
    **dict.fromkeys(["filename", "filenames"]),
    **dict.fromkeys(["video", "videos", "videopath", "videofile", "videofilename", "mp4"], "video"),
    **dict.fromkeys(["image", "images", "imagepath", "imagefile", "imagefilename", "imagename", "img"], "image"),
    **dict.fromkeys(["imgpath", "photo", "picture", "jpg", "jpeg", "png", "webp"], "image"),
    **dict.fromkeys(["filepath", "path", "file", "media", "bytes", "imageurl", "videourl", "url"]),
}
_TEXT_COLUMNS = (
    "caption", "captions", "text", "txt", "description", "prompt", "alttext", "alt", "sentence", "sentences",
    "comment", "title", "name",
)  # fmt: skip
_NEITHER = re.compile(r"|.*id|key|label|class|split|status|errormessage|exif|md5|sha256|license|source|unnamed.*")


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def is_header(cells: Sequence[str], options: SourceSettings) -> bool:
    names = set(map(_plain, cells))
    if options.media_column:
        return _plain(options.media_column) in names
    known = {*_MEDIA_COLUMNS, "videoid", "conversations", "messages", "parts"}
    return bool(names & known) or any(name.endswith("filename") for name in names)


def caption_sample(media: Sequence[Media], caption: str | None, url: str = "") -> Sample:
    text = (caption or "").replace("\r\n", "\n").strip()
    note = "the caption is empty" if caption is not None and not text else ""
    return Sample("", "", (*media, Text(text)) if text else tuple(media), url=printable(url), note=note)


def refuse_failed_download(fields: Fields) -> None:
    if str(fields.get("status")).startswith("failed"):
        raise SampleError("missing", f"its download is marked {fields['status']}: {fields.get('error_message')}")


def read_row(fields: Fields, locator: Locator) -> list[Sample]:
    refuse_failed_download(fields)
    row = {_plain(name): value for name, value in fields.items()}
    media_columns, text_column = _columns(tuple(row), locator.options.media_column, locator.options.text_column)
    filled = [name for name in media_columns if one_or_many(row[name])]
    if not filled:
        wanted = "the media column is empty" if media_columns else "there is no media column among"
        raise SampleError("record", f"{wanted} {list(fields)!r:.200}; name the right one with --media-column")
    # `left_file_name` and `right_file_name` are both part of the sample; `path` and `url` are one file twice.
    used = [name for name in filled if name.endswith(("filename", "filenames"))] or filled[:1]
    span = {name: _number(row[name]) for name in ("start", "end") if row.get(name) not in (None, "")}
    media = [item for name in used for item in _media(_MEDIA_COLUMNS.get(name), row[name], span, locator)]
    url = row["url"] if isinstance(row.get("url"), str) else ""
    if text_column is None:
        _refuse_unread_text(row, media_columns, locator.options)
        return [caption_sample(media, None, url)]
    value = row[text_column]
    return [
        caption_sample(media, _caption(one), url) for one in (value if isinstance(value, list) and value else [value])
    ]


def read_webvid(fields: Fields, locator: Locator) -> list[Sample]:
    video_id, folder = (str(fields.get(name) or "").strip() for name in ("videoid", "page_dir"))
    if not video_id:
        raise SampleError("record", "there is no videoid")
    path = f"{folder}/{video_id}.mp4".lstrip("/")
    found = [locator.media("video", place) for place in (f"videos/{path}", path)]
    video = next((media for media in found if not media.blobs[0].problem), found[0])
    caption = fields.get((locator.options.text_column or "name").lower(), fields.get("caption"))
    return [replace(caption_sample([video], _caption(caption)), id=video_id)]


@functools.lru_cache(maxsize=256)
def _columns(names: tuple[str, ...], media: str | None, text: str | None) -> tuple[list[str], str | None]:
    for flag, name in (("media", media), ("text", text)):
        if name and _plain(name) not in (*names, "none"):
            raise SampleError("record", f"there is no {flag} column {name!r} among {list(names)!r:.200}")
    own = [name for name in names if name.endswith(("filename", "filenames")) and "original" not in name]
    media_columns = [_plain(media)] if media else list(dict.fromkeys([*own, *_MEDIA_COLUMNS]))
    text_columns = [_plain(text)] if text else _TEXT_COLUMNS
    return [name for name in media_columns if name in names], next((n for n in text_columns if n in names), None)


def _media(kind: Kind | None, value: Any, span: Fields, locator: Locator) -> list[Media]:
    values = one_or_many(value)
    media = [locator.media(kind if kind == "video" else None, one) for one in values]
    # Columns called start and end mean something else beside a picture.
    return [
        locator.media("video", one, span) if span and item.kind == "video" else item
        for one, item in zip(values, media, strict=True)
    ]


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d*)?\s*", value) else value


def _caption(value: Any) -> str:
    if isinstance(value, dict | Blob) or (isinstance(value, list) and value):
        raise SampleError("record", f"a caption must be text, not {value!r:.40}")
    # pandas writes a missing value as NaN, which alone differs from itself.
    return "" if value in (None, []) or value != value else str(value)


def _refuse_unread_text(row: Fields, media_columns: list[str], options: SourceSettings) -> None:
    """A caption under a name that we do not know must not be left out in silence."""
    unread = [
        name
        for name, value in row.items()
        if name not in media_columns and isinstance(value, str) and not _NEITHER.fullmatch(name)
        if any(map(str.isalpha, value)) and name != _plain(options.id_column or "")
    ]
    if unread and not options.text_column:
        raise SampleError(
            "record", f"none of {unread} is a known caption column; name it with --text-column, or pass none"
        )
