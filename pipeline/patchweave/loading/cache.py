"""Local copies of remote shard files, within a size limit, shared by every process on the machine.

A copy is named by its content, so that a rebuilt dataset is never served from an old one. Each has a lock of its own,
so that a download holds up only those who want the same file.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from patchweave.config.settings import Location
from patchweave.errors import DatasetError
from patchweave.shards.manifest import ShardFile
from patchweave.storage import files

DEFAULT_CACHE_BYTES = 50 * 2**30


@dataclass(frozen=True, slots=True)
class Cache:
    folder: Path
    max_bytes: int


def cache_at(folder: Location | None, max_bytes: int) -> Cache:
    """The cache in `folder`, or else in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Cache(Path(os.path.expanduser(folder or f"{home}/patchweave/shards")), max_bytes)


@contextlib.contextmanager
def cached(cache: Cache, location: str, file: ShardFile) -> Iterator[str]:
    """The path of a checked copy. It is safe from eviction inside the block, and a mapping stays valid after it."""
    path = cache.folder / f"{int(file.xxh3_128, 16):032x}.shard"
    with files.writing_to(str(cache.folder)):
        cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(path, fcntl.LOCK_EX):
            if not path.exists():
                _download(cache, location, file, path)
            path.touch()
            yield str(path)


def _download(cache: Cache, location: str, file: ShardFile, path: Path) -> None:
    partial = path.with_suffix(".partial")
    try:
        # An empty file of the full size tells other downloads how much room is taken.
        with open(path.with_suffix(".reserved"), "wb") as reservation:
            reservation.truncate(file.size)
        _evict(cache)
        files.download(location, str(partial))
        if not file.matches(str(partial)):
            raise DatasetError(f"{location} is damaged; run `patchweave verify`, then `patchweave build`")
        partial.replace(path)
    finally:
        _remove(path, ".partial", ".reserved")


def _evict(cache: Cache) -> None:
    """Remove the least recently used copies that nobody is using, and killed downloads, until the rest fit."""
    held = []
    for entry in (*cache.folder.glob("*.shard"), *cache.folder.glob("*.reserved")):
        with contextlib.suppress(FileNotFoundError):
            facts = entry.stat()
            held.append((facts.st_mtime_ns, facts.st_size, entry))
    excess = sum(size for _, size, _ in held) - cache.max_bytes
    for _, size, entry in sorted(held):
        if excess <= 0:
            break
        with contextlib.suppress(BlockingIOError), _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _remove(entry, ".shard", ".partial", ".reserved", ".lock")
            excess -= size


def _remove(entry: Path, *suffixes: str) -> None:
    for suffix in suffixes:
        entry.with_suffix(suffix).unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(entry: Path, operation: int) -> Iterator[None]:
    while True:
        with open(entry.with_suffix(".lock"), "a") as lock:
            fcntl.flock(lock, operation)
            try:
                if os.fstat(lock.fileno()).st_nlink:  # or else it was evicted while we waited
                    yield
                    return
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would leave it locked by a child forked meanwhile
