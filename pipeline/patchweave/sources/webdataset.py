"""WebDataset tars: the members that share a key are one record."""

import functools
import gzip
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from msgspec.structs import replace

from patchweave.errors import Rejection, SampleError, StorageError
from patchweave.samples import Blob, Sample, blobs_of, printable, rejected
from patchweave.sources.fields import Fields, plain
from patchweave.sources.formats.dialects import is_conversation
from patchweave.sources.listing import Listing
from patchweave.sources.locate import Locator
from patchweave.sources.names import is_gzipped, is_hidden, kind_of, public_name
from patchweave.sources.records import samples_from
from patchweave.sources.tar_files import Member, tar_members
from patchweave.sources.text_files import decode_caption, too_long
from patchweave.sources.values import parse_json
from patchweave.storage.streams import open_stream

_CAPTIONS = ("txt", "text", "caption")
_TEXTS = (*_CAPTIONS, "json", "cls")
_NOT_A_FILE = Rejection("unsupported", "it is a symbolic link or a sparse file; make the tar with --dereference")


class _File(NamedTuple):
    name: str
    blob: Blob
    value: Any  # text, parsed JSON or a SampleError; for a member that is not read, its size


def read_tar(file: Blob, locator: Locator) -> Iterator[Listing]:
    yield Listing(functools.partial(_samples, file, locator), file.size)


def _samples(tar: Blob, locator: Locator) -> Iterator[Sample]:
    groups, problem = _read_groups(tar, locator)
    records = [record for key, files in groups for record in _split_at_dots(key, files)]
    # In the order of their media, which is how a compressed tar can be read.
    records.sort(key=lambda record: next((f for f in record[1] if kind_of(f.name)), record[1][0]).blob.offset or 0)
    for key, files in records:
        yield from _read_record(f"{tar.name}, sample {public_name(key)}", key, files, locator)
    if problem:
        yield rejected(tar.name, tar.name, problem)


def _read_groups(tar: Blob, locator: Locator) -> tuple[list[tuple[str, list[_File]]], Rejection | None]:
    """Group the members by their names up to the first dot. They need not be neighbours, as `tar` does not sort."""
    groups: list[tuple[str, list[_File]]] = []
    latest: dict[str, list[_File]] = {}  # the last group of each key
    holders: dict[str, list[_File]] = {}  # and of each name
    files: list[_File] = []
    try:
        with open_stream(tar.location, tar.size, etag=tar.etag) as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if is_gzipped(tar.name) else raw
            for member in tar_members(stream):
                name = printable(member.name).removeprefix("./")
                if any(is_hidden(step) and step not in (".", "..") for step in name.split("/")):
                    continue
                folder, slash, base = name.rpartition("/")
                key = folder + slash + base.partition(".")[0]
                known = latest.get(key)
                if known is None or (known is not files and holders.get(name) is known):
                    groups.append((key, known := []))
                files = latest[key] = holders[name] = known
                files.append(_read_member(tar, member._replace(name=name), stream, locator))
    except (tarfile.ReadError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        whole = [group for group in groups if group[1] is not files]
        last = f"sample {public_name(whole[-1][0])}" if whole else "its start"
        return whole, Rejection("damaged", f"the tar is truncated or damaged after {last} ({error}); download it again")
    except (FileNotFoundError, PermissionError) as error:
        return [], Rejection("unreadable", f"cannot open it: {error.strerror}")
    except OSError as error:
        raise StorageError(f"cannot read {tar.location}: {error}") from None
    return groups, None


def _read_member(tar: Blob, member: Member, stream: IO[bytes], locator: Locator) -> _File:
    name, offset, size = member
    blob = replace(tar, name=f"{tar.name}/{public_name(name)}", size=size, offset=offset)
    suffix, settings = name.rpartition(".")[2].lower(), locator.settings
    if offset is None:
        return _File(name, Blob(blob.name, problem=_NOT_A_FILE), SampleError(*_NOT_A_FILE.at(blob.name)))
    if kind := kind_of(name):
        # A compressed member has to be unpacked before its header can be read, so its limit is applied here.
        limit = settings.max_image_bytes if kind == "image" else settings.max_video_bytes
        if size > limit and is_gzipped(tar.name):
            blob = replace(
                blob, problem=Rejection("limit", f"its {size:,} bytes are past max_{kind}_bytes ({limit:,})")
            )
        return _File(name, blob, size)
    if suffix not in _TEXTS and suffix not in map(plain, (*locator.keep, settings.text_column or "")):
        return _File(name, blob, size)
    if size > settings.max_record_bytes:
        return _File(name, blob, too_long("a member", settings.max_record_bytes))
    stream.seek(offset)
    data = stream.read(size)
    try:
        if suffix != "json":
            text = decode_caption(data, settings.encoding)
            return _File(name, blob, int(text) if suffix == "cls" and text.strip().isdecimal() and size < 19 else text)
        value = parse_json(data or b"{}")
    except SampleError as error:
        return _File(name, blob, error)
    return _File(name, blob, _with_references(value, blob, ()) if b"base64" in data else value)


def _with_references(value: Any, member: Blob, path: tuple[str | int, ...]) -> Any:
    """Replace each file that a JSON member holds as base64 by the way to it, so that listings stay small."""
    if isinstance(value, dict):
        return {key: _with_references(inner, member, (*path, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_references(inner, member, (*path, index)) for index, inner in enumerate(value)]
    is_file = (
        isinstance(value, str) and value and path and (path[-1] == "image_base64" or value.startswith("data:image/"))
    )
    return replace(member, inner=path) if is_file else value


def _split_at_dots(key: str, files: list[_File]) -> list[tuple[str, list[_File]]]:
    """Tell `scan.01.png` with `scan.01.txt`, whose key has a dot, from `12.0.jpg` and `12.1.jpg` with `12.txt`."""
    stems = {file.name.rpartition(".")[0] for file in files if kind_of(file.name)}
    if stems <= {key}:
        return [(key, files)]
    owners = [_longest_stem(file.name, stems) for file in files]
    texts = {owner for owner, file in zip(owners, files, strict=True) if file.name.lower().endswith(_TEXTS)}
    if "" in texts or texts <= {key}:
        return [(key, files)]
    records: dict[str, list[_File]] = {}
    for owner, file in zip(owners, files, strict=True):
        records.setdefault(owner or key, []).append(file)
    return list(records.items())


def _longest_stem(name: str, stems: set[str]) -> str:
    while name and name not in stems:
        name = name.rpartition(".")[0]
    return name


def _read_record(origin: str, key: str, files: list[_File], locator: Locator) -> list[Sample]:
    by_field = {file.name[len(key) + 1 :].lower(): file for file in files}
    locator.members = {
        name: file.blob for field, file in by_field.items() for name in (field, file.name, file.name.rpartition("/")[2])
    }
    values = {field: file.value for field, file in by_field.items() if not kind_of(file.name)}
    record = next((value for value in values.values() if isinstance(value, SampleError)), None)
    if len(by_field) < len(files):
        record = SampleError("record", "two members have the same name")
    first, *rest = samples_from(origin, record or _as_record(values, locator), locator, key)
    shown = {blob.offset for sample in (first, *rest) for blob in blobs_of(sample)}
    unshown = [field for field, file in by_field.items() if kind_of(file.name) and file.blob.offset not in shown]
    return [first if first.problem else replace(first, unused_fields=(*first.unused_fields, *unshown)), *rest]


def _as_record(members: dict[str, Any], locator: Locator) -> dict[str, Any]:
    """Make one record of a JSON member's fields and the other members that are not media."""
    name = "json" if "json" in members else next((name for name in members if name.endswith(".json")), "")
    content = members.pop(name, {})
    if not isinstance(content, dict):
        first = content[0] if isinstance(content, list) and content else content
        is_turn = isinstance(first, dict) and (Fields(first).first("role", "from") or is_conversation(Fields(first)))
        content = {"conversations" if is_turn else "caption" if isinstance(first, str) else name: content}
    captions = (name for name in members if name in _CAPTIONS or name == "caption.txt" or kind_of(f".{name[:-4]}"))
    if not locator.settings.text_column and "txt" not in members and (caption := next(captions, None)):
        members["txt"] = members.pop(caption)
    return content | members
