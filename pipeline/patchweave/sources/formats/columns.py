"""Finds the fields in which a record names its pictures and videos."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from patchweave.errors import SampleError
from patchweave.samples import Kind, Media
from patchweave.sources.fields import Fields, plain
from patchweave.sources.locate import Locator, is_embedded, kind_named_by
from patchweave.sources.names import kind_of
from patchweave.sources.values import one_or_many

_NAMED_FOR_KIND = re.compile(
    r"(?:(video|mp4)|image|img|photo|picture|jpg|jpeg|png|webp)s?(\d*)(|path|file|filepath|filename|bytes|base64|name|url)s?(\d*)"
)
_GENERAL = ("filepath", "path", "file", "media", "bytes", "url")
_SPEAKS_OF_MEDIA = re.compile(r"^(?!original|rejected).*(?:image|img|photo|picture|video|frames)")


class _Column(NamedTuple):
    kind: Kind | None  # None leaves it to the file's name
    slot: str  # columns of one kind and slot name the same file, as `image` and `image_url` do
    doubt: int  # 0 always holds media, 1 may hold a title or a page's address, and from 2 on it may hold anything


@functools.lru_cache(maxsize=4096)
def _column(name: str) -> _Column | None:
    if match := _NAMED_FOR_KIND.fullmatch(name):
        return _Column("video" if match[1] else "image", match[2] + match[4], int(match[3] in ("name", "url")))
    if (match := re.fullmatch(r"(.*)filenames?(\d*)", name)) and "original" not in name:
        return _Column(None, match[1] + match[2], 0)
    return _Column(None, "", 2 + _GENERAL.index(name)) if name in _GENERAL else None


def is_media_column(name: str) -> bool:
    return _column(plain(name)) is not None


def listed_media(fields: Fields, locator: Locator, required: bool = False) -> list[Media]:
    """Return the items that a record lists, in the order of its columns.

    In a tar they are the members beside the record, unless it names others that can all be found. If media is
    `required`, as for a caption, a column such as `url` is taken even if its value does not look like a file.
    """
    chosen = locator.settings.media_column or ""
    blobs = [locator.members[name] for name in chosen.split(",") if name in locator.members] or locator.members.values()
    members = [Media(kind, blob.name, (blob,)) for blob in dict.fromkeys(blobs) if (kind := kind_of(blob.name))]
    if locator.members and required:
        return members
    if chosen and required and chosen != "none" and not fields.declares(plain(chosen), *map(plain, chosen.split(","))):
        raise SampleError("record", f"there is no media column {chosen!r} among {fields.names()}")
    if chosen:
        media = [item for name in _chosen_names(fields, chosen) for item in _items(fields, name, locator)]
    else:
        media = [item for names in _slots(fields, required) for item in _first_found(fields, names, locator)]
    return members if members and not (media and _all_found(media)) else media


def refuse_unused_media(fields: Fields, locator: Locator, lacks_media: bool) -> None:
    """Reject a record whose sample would go without a picture that one of its fields names.

    If the sample `lacks_media`, any name of a media file counts. Otherwise it takes a file that is there, under a
    field such as `left_image`.
    """
    for name, value in () if locator.settings.media_column else fields.unused(locator.keep).items():
        if not (lacks_media or (_SPEAKS_OF_MEDIA.match(plain(name)) and not is_media_column(name))):
            continue
        if any(lacks_media or not locator.blob(file).problem for file in _files_in(value)):
            cause = f"the field {name} names a media file that the sample would lack"
            raise SampleError("record", f"{cause}; name every media column with --media-column, or keep it with --keep")


def _files_in(value: Any) -> Iterator[Any]:
    """Yield the embedded files and the names of media files that a value holds, at any depth."""
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _files_in(inner)
    elif is_embedded(value) or (kind_named_by(value) and "\n" not in value.strip()):
        yield value


def _chosen_names(fields: Fields, chosen: str) -> list[str]:
    names = [plain(chosen)] if fields.declares(plain(chosen)) else [plain(name) for name in chosen.split(",")]
    return [name for name in names if fields.first(name)]


def _slots(fields: Fields, required: bool) -> list[list[str]]:
    """Group the media columns by the file that they name, each group with its likeliest column first."""
    columns = {n: column for n in fields if (column := _column(n)) and one_or_many(fields.peek(n), fields.spelling(n))}
    slots: dict[object, list[str]] = {}
    doubtful = []
    for name, column in columns.items():
        value = fields.peek(name)
        named = kind_named_by(value)
        if column.doubt == 0 or (column.doubt == 1 and named):
            slots.setdefault((named or column.kind or "image", column.slot), []).append(name)
        elif named or is_embedded(value) or (column.kind and "://" in str(value)):
            doubtful.append(name)
    if required and not slots:
        doubtful = doubtful or list(columns)
    groups = list(slots.values()) or [[]]
    if len(groups) == 1:
        groups = [groups[0] + doubtful]
    return [sorted(names, key=lambda name: columns[name].doubt) for names in groups if names]


def _first_found(fields: Fields, names: list[str], locator: Locator) -> list[Media]:
    """Take the first column whose files are there, else the first with an address to look up, else the first."""
    if len(names) > 1:
        tried = {name: _made(fields.peek(name), name, locator) for name in names if _is_file(fields.peek(name))}
        found = [name for name, media in tried.items() if _all_found(media)]
        names = (
            found
            or [name for name, media in tried.items() if media[0].blobs[0].url and locator.settings.media]
            or names
        )
    return _items(fields, names[0], locator)


def _is_file(value: Any) -> bool:
    return is_embedded(value) or (isinstance(value, str | list | dict) and not str(value).isspace())


def _all_found(media: list[Media]) -> bool:
    return not any(blob.problem for item in media for blob in item.blobs)


def _items(fields: Fields, name: str, locator: Locator) -> list[Media]:
    value, folder = fields.take(name), fields.peek("filepath")
    if name == "filename" and isinstance(value, str) and isinstance(folder, str) and not kind_of(folder):
        value = locator.first_found(f"{fields.take('filepath')}/{value}", value)  # as in Karpathy's splits
    return _made(one_or_many(value, fields.spelling(name)), name, locator)


def _made(value: Any, name: str, locator: Locator) -> list[Media]:
    values = one_or_many(value, name)
    column = _column(name)
    if not column or column.kind != "video":
        return [locator.media(None, one) for one in values]
    if len(values) > 1 and all(_is_frame(one, name) for one in values):
        return [locator.media("video", values)]
    return [locator.media("video", one) for one in values]


def _is_frame(value: Any, column: str) -> bool:
    """Whether an entry of a list under a video column is one frame, and not a video of its own."""
    if isinstance(value, list) or (isinstance(value, str) and value.lower().endswith(".gif")):
        return False
    named = kind_named_by(value)
    return named == "image" if named else is_embedded(value) and not column.endswith("s")
