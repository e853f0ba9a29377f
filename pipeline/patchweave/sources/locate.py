"""Turns what a manifest says about a media file into a blob, without letting it reach outside its folders."""

import base64
import functools
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from natsort import natsorted, ns

from patchweave.config.settings import SourceSettings
from patchweave.errors import Rejection, SampleError
from patchweave.samples import Blob, Kind, Media, printable
from patchweave.sources.names import is_hidden, kind_of
from patchweave.storage import files


class Locator:
    def __init__(self, folder: str, options: SourceSettings, members: Mapping[str, Blob] | None = None) -> None:
        """`members` are the files beside a record inside a tar."""
        self.options = options
        self._roots = (*options.media, folder)
        self._members = members or {}
        # One listing costs far less than a request for each object.
        self._remote_listing = functools.lru_cache(maxsize=256)(files.list_remote)

    def media(self, kind: Kind | None, value: Any, settings: Mapping[str, Any] | None = None) -> Media:
        """`value` is a path, URL, data URI, embedded file, or a folder or list of frames."""
        start, end, rate = (_seconds(settings or {}, name) for name in ("start", "end", "frame_rate"))
        if end is not None and end <= (start or 0):
            raise SampleError("record", f"end ({end:g} s) must be after start ({start or 0:g} s)")
        if isinstance(value, list) and value and kind == "video":
            frames = tuple(map(self.blob, value))
            name = frames[0].name
        else:
            blob = self.blob(value)
            kind = kind or ("video" if blob.problem == FOLDER else kind_of(blob.name)) or "image"
            frames = self._frames(blob) if kind == "video" and blob.problem == FOLDER else ()
            if not frames:
                return Media(kind, blob.name, (blob,), None, start or 0, end)
            name = blob.name
        return Media("video", name, frames, rate or self.options.frame_rate, start or 0, end)

    def blob(self, value: Any) -> Blob:
        if isinstance(value, dict) and ("bytes" in value or "path" in value):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, Blob):
            return value
        if not isinstance(value, str) or not value.strip():
            raise SampleError("record", f"expected the path of a media file, found {value!r:.60}")
        if value.startswith("data:"):
            return inline_blob(value)
        if re.match(r"(?i)(https?|ftp)://", value):
            return Blob(printable(value), url=printable(value), problem=NOT_DOWNLOADED)
        if value in self._members:
            return self._members[value]
        path = unquote(value.removeprefix("file://")) if value.startswith("file://") else value
        found = self._find(path)
        tidy = path.strip().replace("\\", "/")
        return self._find(tidy) if found.problem and tidy != path else found

    def _find(self, path: str) -> Blob:
        problem = "it is outside the manifest's folder; to allow that, name its folder with --media"
        for root in () if re.match(r"[A-Za-z]:/", path) else self._roots:
            # By its words, not by where links lead: links are the user's own doing, and a manifest cannot make one.
            # The tidied path is also the one opened, so `link/..` cannot climb out.
            location = _tidy(path if files.is_remote(path) else posixpath.join(root, path))
            home = next((r for r in self._roots if f"{location}/".startswith(f"{r.rstrip('/')}/")), None)
            if home is None:
                continue
            problem = "no such file; if it is in another folder, name that with --media"
            blob = self.at(location, location[len(home) :].lstrip("/"))
            if blob is not None:
                return blob
        return Blob(printable(path), problem=Rejection("missing", problem))

    def at(self, location: str, name: str) -> Blob | None:
        """None if nothing is there."""
        name = printable(name)
        try:
            folder, _, base = location.rpartition("/")
            entry = self._remote_listing(folder).get(base) if files.is_remote(location) else files.stat(location)
        except (OSError, ValueError) as error:
            return Blob(name, problem=Rejection("unreadable", f"cannot open it: {getattr(error, 'strerror', error)}"))
        if entry is None:
            return None
        problem = (
            None
            if entry.is_file
            else FOLDER
            if entry.is_folder
            else Rejection("unsupported", "it is not a regular file")
        )
        return Blob(name, location, entry.size, entry.modified_ns, problem=problem)

    def names_in(self, folder: str) -> list[str]:
        names = sorted(self._remote_listing(folder)) if files.is_remote(folder) else files.list_names(folder)
        return [name for name in names if not is_hidden(name)]

    def maybe_folders(self, folder: str, names: list[str]) -> list[str]:
        """Spares a `stat` of every plain file."""
        if files.is_remote(folder):
            return [name for name in names if self._remote_listing(folder)[name].is_folder]
        with os.scandir(folder) as entries:
            return sorted(e.name for e in entries if not e.is_file(follow_symlinks=False) and not is_hidden(e.name))

    def _frames(self, folder: Blob) -> tuple[Blob, ...]:
        try:
            names = [name for name in self.names_in(folder.location) if kind_of(name) == "image"]
        except OSError as error:
            raise SampleError("unreadable", f"cannot list {folder.name}: {error.strerror}") from None
        return tuple(
            self.at(f"{folder.location}/{name}", f"{folder.name}/{name}") or missing(f"{folder.name}/{name}")
            for name in natsorted(names, alg=ns.IGNORECASE)
        )


FOLDER = Rejection("unsupported", "it is a folder, and only a video can be a folder of pictures")
NOT_DOWNLOADED = Rejection(
    "missing", "URLs are never fetched; download it (img2dataset does this) and name that folder with --media"
)


def missing(name: str) -> Blob:
    return Blob(printable(name), problem=Rejection("missing", "no such file, or a broken link"))


def inline_blob(text: str) -> Blob:
    try:
        data = decode_base64(text)
    except ValueError:
        return Blob("embedded data", problem=Rejection("damaged", "its base64 is not valid"))
    return Blob("embedded data", size=len(data), data=data)


def decode_base64(text: str) -> bytes:
    """A data URI, plain base64, or the b'...' that an early MMC4 converter wrote."""
    text = text.partition(",")[2] if text.startswith("data:") else text.removeprefix("b'")
    return base64.b64decode(text + "==", altchars=b"-_")


def _tidy(location: str) -> str:
    if files.is_remote(location):
        return "s3://" + posixpath.normpath(location.removeprefix("s3://"))
    return posixpath.normpath(location)


def _seconds(settings: Mapping[str, Any], name: str) -> float | None:
    value = settings.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9:
        raise SampleError("record", f"{name} must be a number from 0 up, not {value!r:.40}")
    return float(value)
