"""Joins the URLs in a manifest to the files that the user has downloaded into the `--media` folders."""

import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import Rejection
from patchweave.samples import Blob, Media, Sample, blobs_of, map_blobs, printable
from patchweave.sources.discover import read_file
from patchweave.sources.folder import walk
from patchweave.sources.listing import Listing
from patchweave.sources.locate import NOT_DOWNLOADED, Locator
from patchweave.sources.names import is_tar, kind_of
from patchweave.sources.text_files import parse_json
from patchweave.storage import files

Expand = Callable[[Iterable[Sample | Listing]], Iterator[Sample]]


def join_downloads(samples: Iterable[Sample], options: SourceSettings, expand: Expand) -> Iterator[Sample]:
    index: sqlite3.Connection | None = None

    def joined(blob: Blob) -> Blob:
        if index is None or not (blob.url and blob.problem):
            return blob
        for key in (blob.url, blob.name):
            if row := index.execute("SELECT blob FROM downloads WHERE key = ?", (key,)).fetchone():
                found: Blob = pickle.loads(row[0])
                return replace(found, name=blob.name)
        absent = "it is not in the download given with --media, and URLs are never fetched"
        return replace(blob, problem=Rejection("missing", absent)) if blob.problem == NOT_DOWNLOADED else blob

    for sample in samples:
        if options.media and any(blob.url for blob in blobs_of(sample)):
            index = index or _index(options, expand)
            sample = map_blobs(sample, joined)
        yield sample


def _index(options: SourceSettings, expand: Expand) -> sqlite3.Connection:
    index = sqlite3.connect("")  # a temporary file: a download can hold millions of images
    index.execute("CREATE TABLE downloads (key TEXT PRIMARY KEY, blob BLOB)")
    rows = (
        (sample.url, pickle.dumps(blob))
        for sample in expand(_downloads(options))
        for blob in blobs_of(sample)
        if sample.url and not blob.problem
    )
    index.executemany("INSERT OR IGNORE INTO downloads VALUES (?, ?)", rows)
    return index


def _downloads(options: SourceSettings) -> Iterator[Sample | Listing]:
    """img2dataset's three outputs, and loose files by name, which is how MMC4's script saves them."""
    plain = SourceSettings(text_column="none", max_record_bytes=options.max_record_bytes)
    locator = Locator("", plain)
    for folder in (folder for root in options.media for folder in walk(root, locator)):
        names = set(folder.names)
        for name in folder.names:
            stem = name.partition(".")[0]
            if is_tar(name):
                yield from read_file(folder.blob(name, locator), plain)
            elif name.endswith(".parquet") and f"{stem}.tar" not in names:
                found = read_file(folder.blob(name, locator), plain)
                # Only a table that holds the pictures is a download; the first thing it yields tells.
                if isinstance(first := next(found, None), Listing):
                    yield first
                    yield from found
            elif kind := kind_of(name):
                sidecar = (
                    parse_json(files.read_bytes(f"{folder.location}/{stem}.json")) if f"{stem}.json" in names else {}
                )
                url = sidecar.get("url") if isinstance(sidecar, dict) else None
                blob = folder.blob(name, locator)
                yield Sample("", "", (Media(kind, blob.name, (blob,)),), url=printable(str(url or name)))
