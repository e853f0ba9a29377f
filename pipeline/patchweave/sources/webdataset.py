"""WebDataset tars: consecutive members with one key are a sample."""

import functools
import gzip
import itertools
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import Rejection, SampleError, StorageError
from patchweave.samples import Blob, Media, Sample, printable, rejected
from patchweave.sources.captions import caption_sample, refuse_failed_download
from patchweave.sources.fields import lowered
from patchweave.sources.listing import Listing, with_blobs
from patchweave.sources.locate import Locator
from patchweave.sources.names import is_hidden, kind_of
from patchweave.sources.records import format_of, samples_from
from patchweave.sources.text_files import NOT_TEXT, UNDECODED, parse_json
from patchweave.storage.streams import open_stream

_CAPTION_FIELDS = ("txt", "text", "caption", "caption.txt")

Member = tuple[str, str, Blob, bytes | None]  # key, field, place, and the content of a caption or JSON member


def read_tar(file: Blob, options: SourceSettings) -> Listing:
    return Listing(functools.partial(_samples, file, options), file.size)


def _samples(file: Blob, options: SourceSettings) -> Iterator[Sample]:
    last = "its start"
    try:
        for key, members in itertools.groupby(_members(file, options), key=lambda member: member[0]):
            yield from _sample(file, key, list(members), options)
            last = f"sample {key}"
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        problem = f"{file.name}: the tar is truncated or damaged after {last} ({error}); download it again"
        yield Sample(file.name, file.name, problem=Rejection("damaged", printable(problem)))
    except OSError as error:
        raise StorageError(f"cannot read {file.location}: {error}") from None


def _members(file: Blob, options: SourceSettings) -> Iterator[Member]:
    mode: Any = "r:gz" if file.name.lower().endswith("gz") else "r:"
    with open_stream(file.location, file.size) as stream, tarfile.open(fileobj=stream, mode=mode) as archive:
        source: Any = archive.fileobj
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would remember every header
            name = printable(member.name).removeprefix("./")
            folder, slash, base = name.rpartition("/")
            if not member.isfile() or any(map(is_hidden, name.split("/"))):
                continue
            stem, _, field = base.partition(".")
            content = None
            if field.lower() in (*_CAPTION_FIELDS, "json") and member.size <= options.max_record_bytes:
                source.seek(member.offset_data)
                content = source.read(member.size)
            blob = Blob(f"{file.name}/{name}", file.location, member.size, file.modified_ns, member.offset_data)
            yield folder + slash + stem, field.lower(), blob, content
        # tarfile stops without complaint at a broken header or a cut between members.
        source.seek(archive.offset)
        if source.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("no end marker")


def _sample(file: Blob, key: str, members: list[Member], options: SourceSettings) -> list[Sample]:
    origin = f"{file.name}, sample {key}"
    blobs = {field: blob for _, field, blob, _ in members}
    contents = {field: content for _, field, _, content in members if field in (*_CAPTION_FIELDS, "json")}
    try:
        if len(blobs) < len(members):
            raise SampleError("record", "two members have the same name")
        if None in contents.values():
            raise SampleError("limit", f"a member is longer than max_record_bytes ({options.max_record_bytes:,})")
        record = parse_json(contents.get("json") or b"{}")
        if isinstance(record, SampleError):
            raise record
        fields = lowered(record, "the JSON") if isinstance(record, dict) else {}
        refuse_failed_download(fields)
        if format_of(fields) not in ("table", "webvid"):
            beside = blobs | {blob.name.rpartition("/")[2]: blob for blob in blobs.values()}
            locator = Locator(file.location.rpartition("/")[0], options, beside)
            return samples_from(origin, with_blobs(record, (), functools.partial(_base64, blobs["json"])), locator, key)
        media = [Media(kind, blob.name, (blob,)) for blob in blobs.values() if (kind := kind_of(blob.name))]
        if not media:
            raise SampleError("missing", f"it has no image or video, only {', '.join(blobs)}")
        caption = _caption(contents, fields, options)
        return [replace(caption_sample(media, caption, str(fields.get("url") or "")), id=key, origin=origin)]
    except RecursionError:
        return [rejected(key, origin, Rejection("limit", "it is nested too deeply"))]
    except SampleError as error:
        return [rejected(key, origin, error.rejection)]


def _caption(contents: dict[str, bytes | None], fields: dict[str, Any], options: SourceSettings) -> str | None:
    member = next((contents[field] for field in _CAPTION_FIELDS if field in contents), None)
    if options.text_column or member is None:
        names = [options.text_column.lower()] if options.text_column else ["caption", "text"]
        caption = next((fields[name] for name in names if isinstance(fields.get(name), str)), None)
    else:
        caption = member.decode(options.encoding, "surrogateescape")
    if caption and UNDECODED.search(caption):
        raise SampleError("record", f"its caption {NOT_TEXT}")
    return caption


def _base64(member: Blob, path: tuple[str | int, ...], value: Any) -> Blob | None:
    embedded = isinstance(value, str) and value and (path[-1] == "image_base64" or value.startswith("data:image/"))
    return replace(member, inner=path) if embedded else None
