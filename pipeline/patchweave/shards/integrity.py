"""Checks the files of a shard before they are used, and leaves word of those that are damaged."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from patchweave.errors import DatasetError
from patchweave.shards.manifest import ShardFile
from patchweave.storage import files

DAMAGED = "state/damaged.json"  # shard numbers, from verify to the next build


class DamagedFile(DatasetError):
    """A file of a shard is not what dataset.json says."""

    def __init__(self, root: str, path: str, what: str) -> None:
        super().__init__(root, path, what)
        self.root, self.path, self.finding = root, path, f"{path} is {what}"

    def __str__(self) -> str:
        return f"{self.root}/{self.finding}. Build that dataset again to make it anew from its sources."


@contextlib.contextmanager
def sized_copy(root: str, file: ShardFile) -> Iterator[str]:
    """Yield a local path of a shard's file, which has at least the right size."""
    entry = files.stat(f"{root}/{file.path}")
    if entry is None or entry.size != file.size:
        raise DamagedFile(root, file.path, "damaged: its size is not the recorded one" if entry else "missing")
    with files.local_copy(f"{root}/{file.path}") as path:
        yield path


@contextlib.contextmanager
def checked_copy(root: str, file: ShardFile) -> Iterator[str]:
    """Yield a local path of a shard's file, once its bytes have been checked against their hash."""
    with sized_copy(root, file) as path:
        if not file.matches(path):
            raise DamagedFile(root, file.path, "damaged: its hash is not the recorded one")
        yield path


def report_damage(root: str, numbers: Sequence[int]) -> None:
    """Leave the numbers of damaged shards in the state, for the next build to check again."""
    if numbers:
        files.write_bytes(root, DAMAGED, json.dumps(numbers).encode())
    else:
        files.remove(f"{root}/{DAMAGED}")
