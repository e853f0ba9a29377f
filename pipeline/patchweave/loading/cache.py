"""Local copies of remote shard files, within a size limit, shared by every process on the machine."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from patchweave.errors import DatasetError
from patchweave.shards.manifest import ShardFile
from patchweave.storage import files

DEFAULT_CACHE_BYTES = 50 * 2**30


@dataclass(frozen=True, slots=True)
class Cache:
    folder: Path
    max_bytes: int


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "patchweave", "shards")


@contextlib.contextmanager
def cached(cache: Cache, location: str, file: ShardFile) -> Iterator[str]:
    """The copy is safe from eviction inside the block, and a mapping made there stays valid after it."""
    cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Named by content, so that a rebuilt dataset is never served from an old copy.
    path = cache.folder / f"{int(file.xxh3_128, 16):032x}.shard"
    with files.writing_to(str(cache.folder)), open(cache.folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _make_room(cache, file.size)
            partial = cache.folder / "download"
            files.download(location, str(partial))
            if not file.matches(str(partial)):
                raise DatasetError(f"{location} is damaged; run `patchweave verify`, then `patchweave build`")
            partial.replace(path)
        path.touch()
        yield str(path)


def _make_room(cache: Cache, size: int) -> None:
    held = sorted((entry.stat().st_mtime_ns, entry.stat().st_size, entry) for entry in cache.folder.glob("*.shard"))
    excess = size + sum(length for _, length, _ in held) - cache.max_bytes
    for _, length, entry in held:
        if excess <= 0:
            break
        entry.unlink()
        excess -= length
