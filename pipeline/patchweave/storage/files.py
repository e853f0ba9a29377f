"""Listing, reading and durably writing locations: absolute paths and addresses in object stores."""

import contextlib
import os
import re
import stat as modes
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import cast

from patchweave.errors import StorageError, UsageError
from patchweave.storage.entry import AbsentError
from patchweave.storage.entry import Entry as Entry

_REMOTE = ("s3://", "az://")


def is_remote(location: str) -> bool:
    return location.startswith(_REMOTE)


def absolute(location: str | os.PathLike[str]) -> str:
    """Return the one spelling of a location that the other functions take."""
    text = os.fspath(location)
    # pathlib turns an address's two slashes into one, and a folder named `s3:` is never what was meant.
    if not (address := re.match(r"([a-z][a-z\d+.-]+)://?(.*)", text, re.IGNORECASE | re.DOTALL)):
        return os.path.abspath(os.path.expanduser(text))
    scheme, rest = f"{address[1].lower()}://", address[2].rstrip("/")
    if scheme not in _REMOTE:
        raise UsageError(f"{scheme} addresses are not supported; give a local path, or an s3:// or az:// address")
    if "@" in (bucket := rest.partition("/")[0]):
        raise UsageError(f"an {scheme} address must not hold keys; they come from the environment")
    if not bucket:
        raise UsageError(f"an {scheme} address starts with a bucket, as in {scheme}bucket/folder")
    return scheme + rest


def _objects() -> ModuleType:
    from patchweave.storage import objects  # loading the object stores' clients would slow every local command

    return objects


def _fence() -> ModuleType:
    from patchweave.storage import fence

    return fence


def stat(location: str) -> Entry | None:
    """Describe what is at a location, or return None if nothing is."""
    try:
        if is_remote(location):
            return cast(Entry | None, _objects().stat(location))
        found = os.stat(location)
    except (AbsentError, FileNotFoundError, NotADirectoryError):
        return None
    return Entry(modes.S_ISDIR(found.st_mode), found.st_size, found.st_mtime_ns, modes.S_ISREG(found.st_mode))


def list_names(folder: str) -> list[str]:
    """Return the sorted names in a folder, or none if it does not exist."""
    if is_remote(folder):
        return sorted(list_remote(folder))
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def list_entries(folder: str) -> dict[str, Entry]:
    if is_remote(folder):
        return list_remote(folder)
    return {name: entry for name in list_names(folder) if (entry := stat(f"{folder}/{name}"))}


def list_remote(folder: str) -> dict[str, Entry]:
    with contextlib.suppress(AbsentError):
        return cast(dict[str, Entry], _objects().list_folder(folder))
    return {}


def read_bytes(location: str, offset: int = 0, size: int | None = None, etag: str | None = None) -> bytes:
    """Read a whole file, or up to `size` bytes from `offset`. With `etag`, an object must still be that version."""
    if is_remote(location):
        return read_version(location, offset, size, etag)[0]
    with open(location, "rb", buffering=0) as file:
        return file.read() if size is None else os.pread(file.fileno(), size, offset)


def read_version(location: str, offset: int, size: int | None, etag: str | None) -> tuple[bytes, Entry]:
    """Read from an object as `read_bytes` does, and say which version the bytes came from."""
    return cast(tuple[bytes, Entry], _objects().read(location, offset, size, etag))


def download(location: str, path: str, etag: str | None = None) -> None:
    _objects().download(location, path, etag)


@contextlib.contextmanager
def local_copy(location: str, etag: str | None = None) -> Iterator[str]:
    if not is_remote(location):
        yield location
        return
    with tempfile.NamedTemporaryFile(prefix="patchweave-") as file:
        download(location, file.name, etag)
        yield file.name


@contextlib.contextmanager
def writing_to(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {location}: {error.strerror or error}") from None


def staging_path(root: str) -> str:
    """Return a new local path from which `publish` can move a file into `root`."""
    folder = tempfile.gettempdir() if is_remote(root) else f"{root}/state/staging"
    os.makedirs(folder, exist_ok=True)
    return f"{folder}/patchweave-{uuid.uuid4().hex}"


def publish(staged: str, location: str) -> None:
    """Move a staged file into place, so that readers see all of it or none, also after a power cut."""
    with writing_to(location):
        if not is_remote(location):
            _sync(staged)
        place(staged, location)
        make_durable(location)


def place(staged: str, location: str) -> None:
    """Move a staged file into place in one step. It survives a power cut only after `make_durable`."""
    if is_remote(location):
        _fence().write(location, Path(staged))
        os.remove(staged)
    else:
        move(staged, location)


def make_durable(location: str) -> None:
    """Wait until a file and its name are on the disk."""
    if not is_remote(location):
        with writing_to(location):
            _sync(location)
            _sync(os.path.dirname(location))


def write_bytes(root: str, name: str, data: bytes) -> None:
    if is_remote(root):
        _fence().write(f"{root}/{name}", data)
        return
    with writing_to(root):
        staged = staging_path(root)
        with open(staged, "wb") as file:
            file.write(data)
    publish(staged, f"{root}/{name}")


@contextlib.contextmanager
def replacing(location: str) -> Iterator[str]:
    """Give a local path to write to. It takes the place of `location` only if the block succeeds."""
    folder = tempfile.gettempdir() if is_remote(location) else os.path.dirname(location)
    staged = f"{folder}/.patchweave-{uuid.uuid4().hex}"
    try:
        with writing_to(location):
            os.makedirs(folder, exist_ok=True)
            yield staged
        publish(staged, location)
    finally:
        with contextlib.suppress(OSError):
            os.remove(staged)


def move(location: str, target: str) -> None:
    if is_remote(location):
        _fence().move(location, target)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(location, target)


def remove(location: str) -> None:
    if is_remote(location):
        _fence().remove(location)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(location)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
