"""COCO captions: a sample for each caption, grouped by image so that the image is stored once."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator

from patchweave.errors import SampleError
from patchweave.samples import Blob, Sample
from patchweave.sources.locate import Locator
from patchweave.sources.records import samples_from
from patchweave.sources.text_files import json_values


def is_coco(file: Blob, locator: Locator) -> bool:
    _, first = next(json_values(file, locator.options, "images.item"), ("", None))
    return isinstance(first, dict) and "file_name" in first


def read_coco(file: Blob, locator: Locator) -> Iterator[Sample]:
    # Neither list is sorted, and the join must not hold them in memory. The empty name is a temporary file.
    with contextlib.closing(sqlite3.connect("")) as database:
        for table, key in (("images", "id"), ("annotations", "image_id")):
            database.execute(f"CREATE TABLE {table} (image_id TEXT, origin TEXT, record TEXT)")
            records = json_values(file, locator.options, f"{table}.item")
            rows = ((str(r.get(key)) if isinstance(r, dict) else None, origin, json.dumps(r)) for origin, r in records)
            database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)
            database.execute(f"CREATE INDEX {table}_by_id ON {table} (image_id)")
        joined = """SELECT coalesce(a.origin, i.origin), i.record, a.record
                    FROM images i LEFT JOIN annotations a USING (image_id) ORDER BY i.rowid, a.rowid"""
        for origin, image, annotation in database.execute(joined):
            yield from samples_from(origin, _row(json.loads(image), json.loads(annotation or "null"), locator), locator)
        strays = "SELECT origin, image_id FROM annotations a WHERE NOT EXISTS (SELECT 1 FROM images i WHERE i.image_id = a.image_id)"  # noqa: E501
        for origin, image_id in database.execute(strays):
            yield from samples_from(
                origin, SampleError("record", f"image_id {image_id} is not among the images"), locator
            )


def _row(image: object, annotation: dict[str, object] | None, locator: Locator) -> object:
    if not isinstance(image, dict):
        return image
    name = image.get("file_name")
    # The official archives unpack to annotations/ beside train2017/, and only the URL says which split.
    split = str(image.get("coco_url", "")).split("/")[-2:-1]
    if (
        split
        and isinstance(name, str)
        and locator.blob(name).problem
        and not locator.blob(f"{split[0]}/{name}").problem
    ):
        name = f"{split[0]}/{name}"
    if annotation is None:
        return {"image": name}
    if "caption" not in annotation:
        return SampleError("record", "the annotation has no caption; use COCO's captions file")
    return {"id": annotation.get("id"), "image": name, "caption": annotation["caption"]}
