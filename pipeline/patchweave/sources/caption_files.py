"""One JSON object that lists media and captions: COCO's, Karpathy's and MSR-VTT's files."""

import contextlib
import pickle
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from patchweave.errors import SampleError
from patchweave.samples import Blob
from patchweave.sources.fields import Fields
from patchweave.sources.json_files import json_lists
from patchweave.sources.locate import Locator
from patchweave.sources.names import quoted
from patchweave.sources.text_files import Record

_Object = dict[str, Any]


class Layout(NamedTuple):
    """Which two lists a file has, and how an entry of each makes a record."""

    media_list: str
    media_key: str  # the field of a media entry that captions refer to
    caption_list: str
    caption_key: str
    recognised_by: set[str]  # a media entry has one of these
    record: Callable[[_Object, _Object, Locator], _Object]


def _image_record(image: _Object, annotation: _Object, locator: Locator) -> _Object:
    """Join a COCO image to an annotation. Karpathy's images hold their own sentences, and have none."""
    record = {name: value for name, value in image.items() if name != "id"} | annotation
    name = image.get("file_name")
    # The official archives unpack to annotations/ beside train2017/, and only the URL says which split.
    split = str(image.get("coco_url", "")).split("/")[-2:-1]
    if split and isinstance(name, str) and name.strip():
        record["file_name"] = locator.first_found(name, f"{split[0]}/{name}")
    return record


def _video_record(video: _Object, sentence: _Object, locator: Locator) -> _Object:
    folders = ("", "videos/", "videos/all/", "TrainValVideo/", "TestVideo/")
    path = video.get("video") or locator.first_found(*(f"{folder}{video.get('video_id')}.mp4" for folder in folders))
    record = video | sentence | {"video": path}
    return record | {"id": record.pop("sen_id", None), "sen_id": None}


_LAYOUTS = (
    Layout("images", "id", "annotations", "image_id", {"file_name", "filename"}, _image_record),
    Layout("videos", "video_id", "sentences", "video_id", {"video_id"}, _video_record),
)


def layout_of(file: Blob, locator: Locator) -> Layout | None:
    """Return the layout of a JSON object, or None if it is a record itself."""
    layouts = {layout.media_list: layout for layout in _LAYOUTS}
    for name, (_, entry) in json_lists(file, locator.settings):
        if name in layouts:
            return layouts[name] if isinstance(entry, dict) and layouts[name].recognised_by & entry.keys() else None
    return None


def caption_records(file: Blob, layout: Layout, locator: Locator) -> Iterator[Record]:
    """Yield a record for each caption, grouped by picture or video."""
    # Neither list is sorted, and the join must not hold them in memory. The empty name is a temporary file.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE entries (is_caption INT, key TEXT, origin TEXT, entry BLOB)")
        keys = {layout.media_list: layout.media_key, layout.caption_list: layout.caption_key}
        rows = (
            (name == layout.caption_list, _key(entry, keys[name]), origin, pickle.dumps(entry))
            for name, (origin, entry) in json_lists(file, locator.settings)
            if name in keys
        )
        database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)
        database.execute("CREATE INDEX by_key ON entries (key, is_caption)")
        joined = """SELECT coalesce(c.origin, m.origin), m.entry, c.entry FROM entries m
                    LEFT JOIN entries c ON c.key = m.key AND c.is_caption = 1
                    WHERE NOT m.is_caption ORDER BY m.rowid, c.rowid"""
        for origin, media, caption in database.execute(joined):
            yield origin, _record(layout, pickle.loads(media), caption and pickle.loads(caption), locator)
        strays = """SELECT origin, key FROM entries c WHERE is_caption
                    AND NOT EXISTS (SELECT 1 FROM entries m WHERE m.key = c.key AND m.is_caption = 0) ORDER BY rowid"""
        for origin, key in database.execute(strays):
            cause = f"{layout.caption_key} {quoted(key)} is not among the {layout.media_list}"
            yield origin, SampleError("record", cause)


def _key(entry: Any, name: str) -> str | None:
    return ascii(str(entry[name]))[1:-1] if isinstance(entry, dict) and entry.get(name) is not None else None


def _record(layout: Layout, media: Any, caption: _Object | None, locator: Locator) -> Any:
    if not isinstance(media, dict):
        return media
    if caption is not None and not Fields(caption).declares("caption"):
        return SampleError("record", f"an entry of {layout.caption_list} has no caption; use the captions file")
    record = layout.record(media, caption or {}, locator)
    has_text = caption or Fields(record).declares("sentences", "caption", "captions")
    return record if has_text else record | {"caption": None}
