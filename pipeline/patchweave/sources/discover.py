"""Goes through the user's sources, and gives each file, tar and table to its reader once."""

import functools
import os
import uuid
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from patchweave.config.settings import Settings
from patchweave.errors import Rejection, SourceError
from patchweave.samples import ContainerKind, Sample, blobs_of, media_of, printable, rejected
from patchweave.sources import patterns
from patchweave.sources.finishing import finisher
from patchweave.sources.folder import (
    Folder,
    Pair,
    caption_finder,
    is_caption,
    list_folder,
    read_pairs,
    real_location,
    walk,
)
from patchweave.sources.layouts import companions_in, data_tables, is_metadata, metadata_in
from patchweave.sources.listing import Found, Listing, changed, samples_of
from patchweave.sources.names import is_tar, kind_of, table_suffix
from patchweave.sources.tables import is_read_as_tar, read_file, refuse_unknown_format

# The first of the sources is read here, where it takes less time than waiting for a worker.
_DRIVER_BYTES, _DRIVER_FILES = 2**20, 4096
_LEAST_LISTED_FILES, _MOST_LISTED_FILES = 32, 2048
_FOLDER_FORMATS = (None, "folder", "webdataset", "table")  # with any other, a folder is one of tables


def read_sources(sources: Sequence[str], settings: Settings, others: Counter[str]) -> Found:
    """Yield the samples of expanded sources in order, with listings in place of those that workers should read.

    Files that are not samples are counted in `others`, by extension.
    """
    refuse_unknown_format(settings)
    discovery = _Discovery(settings, others)
    for number, source in enumerate(sources, 1):
        yield from discovery.read(source, is_last=number == len(sources))


class _Discovery:
    """One pass over the sources, which remembers what it has read."""

    def __init__(self, settings: Settings, others: Counter[str]) -> None:
        self._settings, self._others = settings, others
        self._run = uuid.uuid4().hex
        self._source, self._is_last = "", False
        self._bytes_left, self._files_left = _DRIVER_BYTES, _DRIVER_FILES
        self._read_tables: set[str] = set()
        self._read_names: dict[str, set[str] | None] = {}  # by real folder; None once no file there is left
        self._listed = functools.lru_cache(maxsize=8)(_with_captions)

    def read(self, source: str, is_last: bool) -> Found:
        self._source, self._is_last = source, is_last
        entry = patterns.stat_source(source)
        parent, _, name = source.rpartition("/")
        if entry is None and not patterns.WILDCARD.search(source):
            raise SourceError(f"{source} does not exist")
        if entry is None:
            yield from self._glob(source)
        elif entry.is_folder:
            yield from self._folder(list_folder(source))
        elif kind_of(name):
            folder, caption_of = self._listed(parent)
            pairs = [(new, caption_of(new)) for new in self._not_yet_read(folder, [name])]
            yield from self._pairs(folder, pairs, folder.real_location)
        else:
            yield from self._table(Folder(parent, parent, ""), name)

    def _folder(self, top: Folder) -> Found:
        wanted = self._settings.sources.format
        # The folders above whose samples are in tables, each with hashes of the files that its metadata names.
        described: dict[str, set[int]] = {}
        found_any = False
        for folder in walk(top) if wanted in _FOLDER_FORMATS else ():
            described = {prefix: named for prefix, named in described.items() if folder.prefix.startswith(prefix)}
            if wanted != "folder" and (name := metadata_in(folder)):
                yield from self._metadata(folder, name, described.setdefault(folder.prefix, set()))
            elif wanted in (None, "table") and not described:
                for home, name in data_tables(folder, self._settings.sources):
                    described[folder.prefix] = set()
                    yield from self._table(home, name)
            found_any = found_any or bool(described) or any(kind_of(name) or is_tar(name) for name in folder.names)
            if described and not folder.problem:
                self._count_undescribed(folder, list(described.values()))
                continue
            tars = [name for name in folder.names if is_tar(name) and wanted != "folder"]
            for name in tars:
                yield from self._table(folder, name)
            skipped = {*tars, *companions_in(folder)} if tars else set()
            yield from self._files(folder, [name for name in folder.names if name not in skipped], top.real_location)
        if not found_any:
            yield from self._folder_of_tables(top)

    def _count_undescribed(self, folder: Folder, named: list[set[int]]) -> None:
        """Count the media that no metadata names, and keep other sources from reading the rest again."""
        media = list(filter(kind_of, folder.names))
        read = [name for name in media if any(hash(f"{folder.location}/{name}") in hashes for hashes in named)]
        self._not_yet_read(folder, read)
        self._others["media not in the metadata" if any(named) else "media beside the tables"] += len(media) - len(read)

    def _metadata(self, folder: Folder, name: str, listed: set[int]) -> Found:
        for sample in samples_of(self._table(folder, name)):
            listed.update(hash(blob.location) for blob in blobs_of(sample))
            is_named_by_path = not sample.key and any(item.name == sample.id for item in media_of(sample))
            yield replace(sample, id=printable(folder.prefix) + sample.id) if is_named_by_path else sample

    def _folder_of_tables(self, top: Folder) -> Found:
        """Read the tables of a folder that has no media. JSON there is as often a config, so it is left."""
        for folder in walk(top):
            if folder.problem and self._settings.sources.format not in _FOLDER_FORMATS:
                yield from self._files(folder, [], "")
            for name in folder.names:
                suffix = table_suffix(name)
                if suffix and (suffix != "json" or self._settings.sources.format) and not name.endswith("_stats.json"):
                    self._others[_extension(name)] -= 1
                    yield from self._table(folder, name)

    def _glob(self, pattern: str) -> Found:
        base, steps = patterns.split_glob(pattern)
        top, matched = list_folder(base) if patterns.stat_source(base) else None, False
        for folder in walk(top, functools.partial(patterns.may_match, pattern=steps)) if top else ():
            names = [name for name in folder.names if patterns.matches((folder.prefix + name).split("/"), steps)]
            matched = matched or bool(names)
            # A pattern that ends in a wildcard takes what a folder would; only one that asks for tables gets them.
            packed = {name for name in names if is_tar(name) or (table_suffix(name) and table_suffix(steps[-1]))}
            for name in sorted(packed):
                yield from self._table(folder, name)
            yield from self._files(folder, [name for name in names if name not in packed], real_location(base))
        if not matched:
            raise SourceError(f"nothing matches {pattern}")

    def _table(self, folder: Folder, name: str) -> Found:
        """Read a table or a tar, unless another source has reached it."""
        # Equal files in a hub cache are links to one, but each metadata file describes its own folder.
        home = real_location(folder.location or "/").rstrip("/")
        container = f"{home}/{name}" if is_metadata(name) else real_location(f"{home}/{name}")
        if container in self._read_tables:
            return
        self._read_tables.add(container)
        finish = self._finisher(container, "tar" if is_read_as_tar(name, self._settings) else "table")
        for listing in read_file(folder.blob(name), self._settings):
            self._bytes_left -= listing.size_bytes
            listing = changed(listing, finish)
            yield from listing.read() if self._bytes_left >= 0 else [listing]

    def _files(self, folder: Folder, names: list[str], root: str) -> Found:
        """Read the media among some of a folder's files, and count the rest."""
        if folder.problem and self._not_yet_read(folder, [""]):
            name = printable(folder.prefix or f"{os.path.basename(folder.location)}/")
            finish = self._finisher(folder.real_location, "folder")
            yield finish(rejected(name, name, Rejection("unreadable", folder.problem)))
        caption_of = caption_finder(folder.names)
        names = self._not_yet_read(folder, names)
        pairs = [(name, caption_of(name)) for name in names if kind_of(name)]
        used = {name for pair in pairs for name in pair}
        self._others.update(".txt" if is_caption(name) else _extension(name) for name in names if name not in used)
        yield from self._pairs(folder, pairs, root)

    def _pairs(self, folder: Folder, pairs: list[Pair], root: str) -> Found:
        finish = self._finisher(folder.real_location, "folder")
        self._files_left -= len(pairs)
        for start in range(0, len(pairs), _MOST_LISTED_FILES):
            some = pairs[start : start + _MOST_LISTED_FILES]
            read = functools.partial(read_pairs, folder.only(some), some, root, self._settings.sources)
            listing = changed(Listing(read), finish)
            yield from [listing] if self._files_left < 0 and len(some) >= _LEAST_LISTED_FILES else listing.read()

    def _not_yet_read(self, folder: Folder, names: list[str]) -> list[str]:
        """Return the names that no source has reached before, and remember them."""
        read = self._read_names.get(folder.real_location, set())
        if read is None or not names:
            return []
        new = [name for name in names if name not in read]
        read.update(new)
        # The last source can only come back to a folder through a link, so its names need not be kept.
        is_done = self._is_last or len(read) == len(folder.names)
        self._read_names[folder.real_location] = None if is_done else read
        return new

    def _finisher(self, container: str, kind: ContainerKind) -> Callable[[Sample], Sample]:
        return finisher(self._settings, self._source, container, kind, self._run)


def _with_captions(location: str) -> tuple[Folder, Callable[[str], str | None]]:
    folder = list_folder(location)
    return folder, caption_finder(folder.names)


def _extension(name: str) -> str:
    return os.path.splitext(name)[1].lower() or "no extension"
