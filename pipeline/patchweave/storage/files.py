"""Listing, reading and durably writing locations: absolute paths and s3:// addresses."""

import contextlib
import os
import stat as modes
import tempfile
import uuid
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from patchweave.errors import StorageError, UsageError


class Entry(NamedTuple):
    is_folder: bool
    size: int
    modified_ns: int
    is_file: bool  # a pipe or device is neither


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    if is_remote(text):
        if "@" in text.split("/")[2]:
            raise UsageError("an s3:// address must not hold keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        return text.rstrip("/")
    if text.startswith(("http://", "https://", "gs://", "hf://")):
        raise UsageError("only local paths and s3:// addresses are supported; download the files first")
    return os.path.abspath(os.path.expanduser(text))


def _s3() -> ModuleType:
    from patchweave.storage import s3  # loading the AWS SDK would slow every local command

    return s3


def _from_s3(info: Any) -> Entry:
    # Listings and HEAD requests agree only on whole seconds.
    return Entry(not info.is_file, info.size or 0, (info.mtime_ns or 0) // 10**9 * 10**9, info.is_file)


def stat(location: str) -> Entry | None:
    """None if nothing is there."""
    if is_remote(location):
        info = _s3().stat(location)
        return None if info.type.name == "NotFound" else _from_s3(info)
    try:
        found = os.stat(location)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Entry(modes.S_ISDIR(found.st_mode), found.st_size, found.st_mtime_ns, modes.S_ISREG(found.st_mode))


def list_names(folder: str) -> list[str]:
    """Sorted, and empty for a folder that does not exist."""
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
    return {info.base_name: _from_s3(info) for info in _s3().list_folder(folder) if info.base_name}


def read_bytes(location: str, offset: int = 0, size: int | None = None) -> bytes:
    if is_remote(location):
        return bytes(_s3().read_range(location, offset, size))
    with open(location, "rb", buffering=0) as file:
        return file.read() if size is None else os.pread(file.fileno(), size, offset)


def download(location: str, path: str) -> None:
    _s3().download(location, path)


@contextlib.contextmanager
def local_copy(location: str) -> Iterator[str]:
    if not is_remote(location):
        yield location
        return
    with tempfile.NamedTemporaryFile(prefix="patchweave-") as file:
        download(location, file.name)
        yield file.name


@contextlib.contextmanager
def writing_to(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {location}: {error.strerror or error}") from None


def staging_path(root: str) -> str:
    """A new local path from which `publish` can move a file into `root`."""
    folder = tempfile.gettempdir() if is_remote(root) else f"{root}/state/staging"
    os.makedirs(folder, exist_ok=True)
    return f"{folder}/patchweave-{uuid.uuid4().hex}"


def publish(staged: str, location: str) -> None:
    """Readers see the whole file or none of it, also after a power cut."""
    with writing_to(location):
        if not is_remote(location):
            _sync(staged)
        place(staged, location)
        make_durable(location)


def place(staged: str, location: str) -> None:
    """Move a staged file into place in one step. It survives a power cut only after `make_durable`."""
    if is_remote(location):
        _s3().upload(staged, location)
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
    with writing_to(root):
        staged = staging_path(root)
        with open(staged, "wb") as file:
            file.write(data)
    publish(staged, f"{root}/{name}")


@contextlib.contextmanager
def replacing(location: str) -> Iterator[str]:
    """A local path to write to. It takes the place of `location` only if the block succeeds."""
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
        _s3().move(location, target)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(location, target)


def remove(location: str) -> None:
    if is_remote(location):
        _s3().remove(location)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(location)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
