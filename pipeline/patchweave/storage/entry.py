"""What a listing says of one file, object or folder, or that it is absent."""

from typing import NamedTuple

from patchweave.errors import StorageError


class AbsentError(StorageError):
    """An object or its bucket does not exist."""


class Entry(NamedTuple):
    is_folder: bool
    size: int
    modified_ns: int
    is_file: bool  # a pipe or device is neither
    etag: str | None = None  # names an object's version; a local file has none
