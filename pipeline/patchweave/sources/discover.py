"""Expands the user's sources, and picks the reader for each."""

import fnmatch
import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from braceexpand import UnbalancedBracesError, braceexpand
from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import UsageError
from patchweave.samples import Blob, Media, Sample, blobs_of
from patchweave.sources import text_files
from patchweave.sources.captions import is_header
from patchweave.sources.coco import is_coco, read_coco
from patchweave.sources.folder import Folder, caption_finder, file_sample, read_media_files, walk
from patchweave.sources.listing import Listing
from patchweave.sources.locate import Locator
from patchweave.sources.names import is_tar, kind_of, table_suffix
from patchweave.sources.parquet import read_parquet
from patchweave.sources.records import samples_from
from patchweave.sources.webdataset import read_tar
from patchweave.storage import files

Found = Iterator[Sample | Listing]

_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")
_WILDCARD = re.compile(r"[*?[]")


def expand_sources(sources: Sequence[str]) -> list[str]:
    """Absolute locations and globs, with braces expanded. A name that exists is never taken for a pattern."""
    expanded = []
    for source in map(files.absolute, sources):
        try:
            names = [source] if "{" not in source or _stat(source) else braceexpand(source, escape=False)
        except UnbalancedBracesError:
            names = [source]
        for name in names:
            if not _WILDCARD.search(name) and _stat(name) is None:
                raise UsageError(f"{name} does not exist")
            expanded.append(name)
    if not expanded:
        raise UsageError("give at least one source: a file, a folder, a glob or an s3:// address")
    return list(dict.fromkeys(expanded))


def _stat(location: str) -> files.Entry | None:
    try:
        return files.stat(location)
    except OSError as error:
        raise UsageError(f"cannot read {location}: {error.strerror}") from None


def read_sources(sources: Sequence[str], options: SourceSettings, others: Counter[str]) -> Iterator[tuple[str, Found]]:
    """Each source's samples, with the place that their ids are relative to."""
    locator = Locator("", options)
    captions_in = functools.lru_cache(maxsize=8)(lambda folder: caption_finder(locator.names_in(folder or "/")))
    for source in sources:
        entry = _stat(source)
        folder, _, name = source.rpartition("/")
        if entry is None:
            yield source, _read_glob(source, locator, others)
        elif entry.is_folder:
            yield source, _read_folder(source, locator, others)
        elif kind := kind_of(name):
            sample = file_sample(kind, Folder(folder, "", []), name, captions_in(folder)(name), locator)
            yield folder, iter([sample])
        else:
            yield source, read_file(Folder(folder, "", []).blob(name, locator), options)


def read_file(file: Blob, options: SourceSettings) -> Found:
    """A tar or a manifest."""
    if file.problem:
        raise UsageError(f"{file.name}: {file.problem.message}")
    suffix = table_suffix(file.name)
    if is_tar(file.name) or options.format == "webdataset":
        yield read_tar(file, options)
    elif suffix == "parquet":
        yield from read_parquet(file, options)
    else:
        yield from _read_text_manifest(file, suffix, Locator(file.location.rpartition("/")[0], options))


def _read_text_manifest(file: Blob, suffix: str | None, locator: Locator) -> Iterator[Sample]:
    options = locator.options
    if suffix is None and not options.format and not file.name.lower().endswith(".txt"):
        raise UsageError(f"{file.name} is not named like a media file, a tar or a manifest; give its --format")
    head = text_files.read_head(file, options)
    one_a_line = suffix in ("jsonl", "ndjson") or _starts_with_a_record(head)
    if not head:
        return
    if options.format == "coco" or (head[0] == "{" and not one_a_line and is_coco(file, locator)):
        yield from read_coco(file, locator)
        return
    if re.match(r"\[\s*(\{|\]\s*$)", head) or (head[0] == "[" and suffix == "json"):
        records = text_files.json_values(file, options, "item")
    elif one_a_line:
        records = text_files.json_lines(file, options)
    elif head[0] == "{" or suffix == "json":
        records = text_files.json_values(file, options, "")
    else:
        records = text_files.csv_rows(file, options, functools.partial(is_header, options=options))
    for origin, record in records:
        yield from samples_from(origin, record, locator)


def _starts_with_a_record(head: str) -> bool:
    first, _, rest = head.partition("\n")
    return bool(rest.strip()) and isinstance(text_files.parse_json(first), dict)


def _read_folder(location: str, locator: Locator, others: Counter[str]) -> Found:
    options = locator.options
    described: dict[str, set[int]] = {}  # for each folder with a metadata file, the files that its rows name
    found_any = False
    for folder in walk(location, locator) if options.format in (None, "folder", "webdataset", "table") else ():
        metadata = [name for name in folder.names if name.lower() in _METADATA_NAMES and options.format != "folder"]
        for name in metadata[:1]:
            found_any = True
            yield from _read_metadata(folder, name, locator, described.setdefault(folder.prefix, set()))
        if lists := [listed for prefix, listed in described.items() if folder.prefix.startswith(prefix)]:
            media = (hash(f"{folder.location}/{name}") for name in folder.names if kind_of(name))
            others["media not in the metadata"] += sum(not any(key in listed for listed in lists) for key in media)
            continue
        tars = [name for name in folder.names if is_tar(name) and options.format != "folder"]
        for name in tars:
            yield from read_file(folder.blob(name, locator), options)
        # img2dataset leaves a table and statistics beside each tar. They describe it; they are not more samples.
        own = {name.partition(".")[0] + end for name in tars for end in (".parquet", "_stats.json")} | set(tars)
        found_any = found_any or bool(tars) or any(map(kind_of, folder.names))
        yield from read_media_files(folder, locator, others, lambda name: name not in own)  # noqa: B023
    if not found_any:
        yield from _read_tables(location, locator, others)


def _read_metadata(folder: Folder, name: str, locator: Locator, listed: set[int]) -> Found:
    for found in read_file(folder.blob(name, locator), locator.options):
        if isinstance(found, Sample):
            listed.update(hash(blob.location) for blob in blobs_of(found))
            named_by_path = any(isinstance(part, Media) and part.name == found.id for part in found.parts)
            found = replace(found, id=folder.prefix + found.id) if named_by_path else found
        yield found


def _read_tables(location: str, locator: Locator, others: Counter[str]) -> Found:
    """A folder with no media of its own is a folder of manifests. JSON there is as often a config, so it is left."""
    for folder in walk(location, locator):
        for name in folder.names:
            suffix = table_suffix(name)
            if suffix and (suffix != "json" or locator.options.format) and not name.endswith("_stats.json"):
                others[os.path.splitext(name)[1].lower()] -= 1
                yield from read_file(folder.blob(name, locator), locator.options)


def _read_glob(pattern: str, locator: Locator, others: Counter[str]) -> Found:
    steps = pattern.split("/")
    fixed = next(index for index, step in enumerate(steps) if _WILDCARD.search(step))
    base, rest = "/".join(steps[:fixed]) or "/", steps[fixed:]
    matched = False
    for folder in walk(base, locator, functools.partial(_may_match, pattern=rest)) if _stat(base) else ():
        names = {name for name in folder.names if _matches((folder.prefix + name).split("/"), rest)}
        matched = matched or bool(names)
        # A pattern that ends in a wildcard takes what a folder would; only one that asks for manifests gets them.
        packed = {name for name in names if is_tar(name) or (table_suffix(name) and table_suffix(rest[-1]))}
        for name in sorted(packed):
            yield from read_file(folder.blob(name, locator), locator.options)
        yield from read_media_files(folder, locator, others, (names - packed).__contains__)
    if not matched:
        raise UsageError(f"nothing matches {pattern}")


def _may_match(prefix: str, pattern: list[str]) -> bool:
    return "**" in pattern or all(map(fnmatch.fnmatch, prefix.lower().split("/")[:-1], map(str.lower, pattern)))


def _matches(steps: list[str], pattern: list[str]) -> bool:
    """A pattern that matches a folder matches everything in it."""
    if not pattern or not steps:
        return not pattern
    if pattern[0] == "**":
        return _matches(steps, pattern[1:]) or _matches(steps[1:], pattern)
    return fnmatch.fnmatch(steps[0].lower(), pattern[0].lower()) and _matches(steps[1:], pattern[1:])
