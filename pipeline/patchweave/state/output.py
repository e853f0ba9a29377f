"""Claims an output folder, and keeps in it only what dataset.json lists."""

import contextlib
import os
import re
import time
from collections.abc import Iterator

import msgspec

from patchweave.errors import DatasetError, UsageError
from patchweave.shards import manifest as layout
from patchweave.shards.description import Description
from patchweave.shards.manifest import Manifest
from patchweave.state import migration
from patchweave.state.receipts import RECEIPTS, lost_state, receipt_names
from patchweave.storage import files, lock

LAST_MANIFEST = "state/dataset.json"  # a copy, against the loss of the real one
_RETIRED_SECONDS = 24 * 3600
_SHARD_FILE = re.compile(r"(\d+(-\d+)?|reused-\w+)\.(arrow|parquet)")


@contextlib.contextmanager
def claimed(root: str) -> Iterator[lock.Lock]:
    """Lock an output for one build, and leave no trace of that if nothing gets written."""
    is_new = files.stat(root) is None
    try:
        with lock.exclusive(root) as held:
            try:
                _clear_staging(root)
                yield held
            finally:
                _leave(root)
    finally:
        if is_new and not files.is_remote(root):
            with contextlib.suppress(OSError):
                os.rmdir(root)


def read_output(root: str) -> tuple[Description | None, Manifest | None]:
    """Return what is known of the dataset at `root`. Refuses a folder that holds anything else."""
    entry = files.stat(root)
    if entry and not entry.is_folder:
        raise UsageError(f"the output {root} is a file; give a new or empty folder")
    manifest = _read_manifest(root, layout.MANIFEST) or _read_manifest(root, LAST_MANIFEST)
    description: Description | None = manifest
    if not manifest and files.stat(f"{root}/{layout.SETTINGS}"):
        try:
            description = msgspec.json.decode(files.read_bytes(f"{root}/{layout.SETTINGS}"), type=Description)
        except msgspec.DecodeError as error:
            raise DatasetError(f"cannot read {root}/{layout.SETTINGS}: {error}") from None
    if manifest and manifest.shards and not receipt_names(root):
        raise lost_state(root, f"{root} is a dataset without the receipts in its state folder")
    if description:
        return description, migration.upgraded_manifest(root, description, manifest)
    # A build that was killed before it recorded its settings leaves just its lock.
    names = [name for name in files.list_names(root) if name != "state"]
    names += [name for name in files.list_names(f"{root}/state") if not name.startswith(("lock", "staging"))]
    if names:
        raise UsageError(f"the output {root} holds other files, such as {names[0]}; give a new or empty folder")
    return None, None


def _read_manifest(root: str, name: str) -> Manifest | None:
    """Return None for a manifest that is absent or damaged."""
    if files.stat(f"{root}/{name}"):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            return layout.parse_manifest(root, files.read_bytes(f"{root}/{name}"))
    return None


def sweep(root: str, manifest: Manifest) -> int:
    """Retire the files that `manifest` does not list, and return the size of those that still wait for deletion.

    They leave the tables' folders, which people read by glob, but wait a day for readers that are still open.
    """
    listed = {file.path for shard in manifest.shards for file in shard.files.values()}
    for table in layout.TABLES:
        for name in filter(_SHARD_FILE.fullmatch, files.list_names(f"{root}/{table}")):
            if (path := f"{table}/{name}") not in listed:
                files.move(f"{root}/{path}", target := f"{root}/{layout.retired_path(path)}")
                if not files.is_remote(root):
                    os.utime(target)
    for name in set(receipt_names(root)) - {shard.name for shard in manifest.shards}:
        files.remove(f"{root}/{RECEIPTS}/{name}.json")
    files.remove(f"{root}/{layout.FIRST_UNFINISHED}")
    waiting = 0
    for name, entry in files.list_entries(f"{root}/{layout.RETIRED}").items():
        if time.time() - entry.modified_ns / 1e9 > _RETIRED_SECONDS:
            files.remove(f"{root}/{layout.RETIRED}/{name}")
        else:
            waiting += entry.size
    return waiting


def _clear_staging(root: str) -> None:
    for name in files.list_names(f"{root}/state/staging"):
        files.remove(f"{root}/state/staging/{name}")


def _leave(root: str) -> None:
    if files.is_remote(root):
        return
    with contextlib.suppress(OSError):
        _clear_staging(root)
        if not files.stat(f"{root}/{layout.SETTINGS}"):
            os.remove(f"{root}/{lock.LOCK}")
            os.rmdir(f"{root}/state")
        os.rmdir(f"{root}/state/staging")
