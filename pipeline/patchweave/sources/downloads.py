"""Joins the URLs in a record to the files that the user has downloaded into the `--media` folders."""

import functools
import pickle
import sqlite3
from collections.abc import Iterator

from msgspec.structs import replace

from patchweave.config.settings import Settings, SourceSettings
from patchweave.errors import Rejection
from patchweave.samples import Blob, Sample, blobs_of, map_blobs, printable
from patchweave.sources.arrow_files import open_arrow_file
from patchweave.sources.folder import Folder, list_folder, walk
from patchweave.sources.layouts import companions_in
from patchweave.sources.listing import samples_of
from patchweave.sources.locate import NOT_DOWNLOADED
from patchweave.sources.names import is_tar, kind_of
from patchweave.sources.tables import read_file
from patchweave.sources.values import parse_record
from patchweave.storage import files

_NOT_IN_DOWNLOAD = Rejection("missing", "it is not in the download given with --media, and URLs are never fetched")


def with_downloads(sample: Sample, settings: SourceSettings, run: str) -> Sample:
    """Point each of a sample's URLs at its downloaded file. A process indexes the downloads when it first needs one."""

    def joined(blob: Blob) -> Blob:
        if not (blob.url and blob.problem):
            return blob
        for key in (blob.url, blob.name):
            if row := _index(settings, run).execute("SELECT blob FROM downloads WHERE key = ?", (key,)).fetchone():
                found: Blob = pickle.loads(row[0])
                return replace(found, name=blob.name)
        return replace(blob, problem=_NOT_IN_DOWNLOAD) if blob.problem == NOT_DOWNLOADED else blob

    return map_blobs(sample, joined) if any(blob.url for blob in blobs_of(sample)) else sample


@functools.lru_cache(maxsize=1)
def _index(settings: SourceSettings, _run: str) -> sqlite3.Connection:
    index = sqlite3.connect("", check_same_thread=False)  # a temporary file: a download can hold millions of images
    index.execute("CREATE TABLE downloads (key TEXT PRIMARY KEY, blob BLOB)")
    folders = (folder for root in settings.media for folder in walk(list_folder(root)))
    found = (download for folder in folders for download in _downloads(folder, settings))
    rows = ((url, pickle.dumps(blob)) for url, blob in found if url and not blob.problem)
    index.executemany("INSERT OR IGNORE INTO downloads VALUES (?, ?)", rows)
    return index


def _downloads(folder: Folder, settings: SourceSettings) -> Iterator[tuple[str, Blob]]:
    """Yield the files of img2dataset's three outputs by URL, and loose files by name, as MMC4's script saves them."""
    pairs = SourceSettings(format="table", text_column="none", max_record_bytes=settings.max_record_bytes)
    names, companions = set(folder.names), companions_in(folder)
    for name in folder.names:
        if is_tar(name) or (name.endswith(".parquet") and name not in companions and _holds_files(folder.blob(name))):
            for sample in samples_of(read_file(folder.blob(name), Settings(sources=pairs))):
                yield from ((sample.url, blob) for blob in blobs_of(sample))
        elif kind_of(name):
            sidecar = f"{name.partition('.')[0]}.json"
            record = parse_record(files.read_bytes(f"{folder.location}/{sidecar}")) if sidecar in names else None
            yield printable(str((record.get("url") if isinstance(record, dict) else None) or name)), folder.blob(name)


def _holds_files(table: Blob) -> bool:
    with open_arrow_file(table) as opened:
        return opened.holds_files
