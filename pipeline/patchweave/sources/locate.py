"""Turns what a record says about a media file into a blob, without letting it reach outside its folders."""

import base64
import functools
import posixpath
import re
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import xxhash
from natsort import natsorted, ns

from patchweave.config.settings import Settings
from patchweave.errors import Rejection, SampleError
from patchweave.samples import Blob, Kind, Media, printable
from patchweave.sources.names import is_hidden, kind_of, public_name, quoted
from patchweave.storage import files

FOLDER = Rejection("record", "it is a folder, and only a video can be a folder of pictures")
NOT_DOWNLOADED = Rejection(
    "missing", "URLs are never fetched; download it (img2dataset does this) and name that folder with --media"
)
_OUTSIDE = Rejection("missing", "it is outside the manifest's folder; to allow that, name its folder with --media")
_ELSEWHERE = Rejection("missing", "no such file; if it is in another folder, name that with --media")
_URL = re.compile(r"(?i)(https?|ftp)://")
_LONGEST_DIGEST = 32  # a binary value of no more bytes is a hash or an id, and too short for a picture
# A data URI, or a JPEG, PNG, GIF or WebP file in bare base64.
_BASE64 = re.compile(r"data:|(?:/9j/|iVBORw0KGg|R0lGOD|UklGR)[\w+/=\s-]{40}")


class Locator:
    """Finds the files that the records of one table, tar or stream name."""

    def __init__(self, folder: str, settings: Settings) -> None:
        self.settings, self.keep = settings.sources, settings.dataset.keep
        self.members: Mapping[str, Blob] = {}  # inside a tar: the files beside the present record, by each name
        self._roots = (*settings.sources.media, folder)
        self._id = uuid.uuid4().hex  # which the copies that go to workers share

    def media(self, kind: Kind | None, value: Any) -> Media:
        """Make an item of a path, URL, data URI or embedded file, or of a video's folder or list of frames."""
        if isinstance(value, list) and value and kind == "video":
            frames = tuple(map(self.blob, value))
            return Media("video", frames[0].name, frames, self.settings.frame_rate)
        blob = self.blob(value)
        is_folder = blob.problem == FOLDER
        kind = kind or ("video" if is_folder else kind_named_by(value)) or "image"
        if kind == "video" and is_folder and (frames := self._frames(blob)):
            return Media("video", blob.name, frames, self.settings.frame_rate)
        return Media(kind, blob.name, (blob,))

    def blob(self, value: Any) -> Blob:
        """Find one file. If it cannot be had, the blob says why."""
        if isinstance(value, dict) and value.keys() & {"bytes", "path", "url"}:
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, Blob):
            return value
        if isinstance(value, bytes):
            return _holding(value)
        if not isinstance(value, str) or not value.strip():
            raise SampleError("record", f"expected the path of a media file, found {quoted(value)}")
        if _BASE64.match(value):
            return inline_blob(value)
        if _URL.match(value):
            return Blob(public_name(value), url=printable(value), problem=NOT_DOWNLOADED)
        if value in self.members:
            return self.members[value]
        path = unquote(value.removeprefix("file://")) if value.startswith("file://") else value
        found = self._find(path)
        tidy = path.strip().replace("\\", "/")
        return self._find(tidy) if found.problem and tidy != path else found

    def first_found(self, *paths: str) -> str:
        """Return the first of the places where a format may keep a file that has it, or else the first."""
        return next((path for path in paths if not self.blob(path).problem), paths[0])

    def _find(self, path: str) -> Blob:
        problem = _OUTSIDE
        for root in () if re.match(r"[A-Za-z]:/", path) else self._roots:
            # By its words, not by where links lead: links are the user's own doing, and a manifest cannot make one.
            # The tidied path is also the one opened, so `link/..` cannot climb out.
            location = _tidy(path if files.is_remote(path) else posixpath.join(root, path))
            home = next((r for r in self._roots if f"{location}/".startswith(f"{r.rstrip('/')}/")), None)
            if home is None:
                continue
            problem = _ELSEWHERE
            if blob := self._at(location, location[len(home) :].lstrip("/")):
                return blob
        return Blob(public_name(path), problem=problem)

    def _at(self, location: str, name: str) -> Blob | None:
        listed = _list_remote(location.rpartition("/")[0], self._id) if files.is_remote(location) else None
        return blob_at(location, name, listed)

    def _frames(self, folder: Blob) -> tuple[Blob, ...]:
        try:
            is_remote = files.is_remote(folder.location)
            names = _list_remote(folder.location, self._id) if is_remote else files.list_names(folder.location)
        except OSError as error:
            raise SampleError("unreadable", f"cannot list {folder.name}: {error.strerror}") from None
        return tuple(
            self._at(f"{folder.location}/{name}", f"{folder.name}/{name}") or missing(f"{folder.name}/{name}")
            for name in natsorted(names, alg=ns.IGNORECASE)
            if kind_of(name) == "image" and not is_hidden(name)
        )


@functools.lru_cache(maxsize=256)
def _list_remote(folder: str, _locator_id: str) -> Mapping[str, files.Entry]:
    """List a remote folder, which costs far less than a request for each object, once a process for each locator."""
    return files.list_entries(folder)


def blob_at(location: str, name: str, listed: Mapping[str, files.Entry] | None = None) -> Blob | None:
    """Describe the file at a location, or return None if nothing is there. `listed` is its folder's listing."""
    try:
        entry = files.stat(location) if listed is None else listed.get(location.rpartition("/")[2])
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "no file can have that name"
        return Blob(public_name(name), problem=Rejection("unreadable", f"cannot open it: {cause}"))
    if entry is None:
        return None
    other = FOLDER if entry.is_folder else Rejection("unreadable", "it is not a regular file")
    return Blob(
        printable(name),
        location,
        entry.size,
        entry.modified_ns,
        problem=None if entry.is_file else other,
        etag=entry.etag,
    )


def kind_named_by(value: Any) -> Kind | None:
    """Return the kind of media that a path, URL or data URI names, or that the first entry of a list names."""
    while isinstance(value, list | dict) and value:
        value = value[0] if isinstance(value, list) else value.get("path") or value.get("url")
    if not isinstance(value, str):
        return None
    if value.startswith("data:"):
        return "video" if value.startswith("data:video/") else "image" if value.startswith("data:image/") else None
    return kind_of(re.split("[?#]", value)[0] if _URL.match(value) else value.rstrip())


def is_embedded(value: Any) -> bool:
    """Whether a value, or the first entry of a list, holds a file's bytes."""
    while isinstance(value, list | dict) and value:
        value = value[0] if isinstance(value, list) else value.get("bytes")
    size = value.size if isinstance(value, Blob) else len(value) if isinstance(value, bytes) else 0
    return size > _LONGEST_DIGEST


def missing(name: str) -> Blob:
    return Blob(printable(name), problem=Rejection("missing", "no such file, or a broken link"))


def inline_blob(text: str) -> Blob:
    """Make a blob of a file that a record holds as base64."""
    try:
        return _holding(decode_base64(text))
    except SampleError as error:
        return Blob("embedded data", problem=error.rejection)


def decode_base64(text: str) -> bytes:
    """Decode a data URI, plain base64, or the b'...' that an early MMC4 converter wrote."""
    text = text.partition(",")[2] if text.startswith("data:") else text.removeprefix("b'")
    try:
        return base64.b64decode(text + "==", altchars=b"-_")
    except ValueError:
        raise SampleError("damaged", "its base64 is not valid") from None


def _holding(data: bytes) -> Blob:
    return Blob("embedded data", size=len(data), data=data, content_hash=xxhash.xxh3_64_intdigest(data))


def _tidy(location: str) -> str:
    scheme, mark, path = location.partition("://") if files.is_remote(location) else ("", "", location)
    return scheme + mark + posixpath.normpath(path)
