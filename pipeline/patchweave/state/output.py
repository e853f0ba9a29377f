"""Claims an output folder, and makes a build's result visible in one step."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping

import msgspec

from patchweave.errors import DatasetError, UsageError
from patchweave.shards import manifest as layout
from patchweave.shards.description import Description
from patchweave.shards.manifest import Manifest
from patchweave.state.settings import first_difference
from patchweave.storage import files, lock

_RETIRED_SECONDS = 24 * 3600


@contextlib.contextmanager
def claimed(root: str, description: Description) -> Iterator[None]:
    """Refuses, before writing anything, a folder that holds something else or has other settings."""
    entry = files.stat(root)
    if entry and not entry.is_folder:
        raise UsageError(f"the output {root} is a file; give a new or empty folder")
    _refuse_foreign(root, description)
    try:
        with lock.exclusive(root):
            _refuse_foreign(root, description)  # another build may have come and gone
            try:
                _clear_staging(root)
                yield
            finally:
                _leave(root)
    finally:
        if entry is None and not files.is_remote(root):
            with contextlib.suppress(OSError):
                os.rmdir(root)  # only if nothing was started


def _refuse_foreign(root: str, description: Description) -> None:
    if files.stat(f"{root}/{layout.SETTINGS}"):
        if files.stat(f"{root}/{layout.MANIFEST}"):
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # a damaged one is rewritten from the receipts
                layout.refuse_other_format(root, files.read_bytes(f"{root}/{layout.MANIFEST}"))
        try:
            built = msgspec.json.decode(files.read_bytes(f"{root}/{layout.SETTINGS}"), type=Description)
        except msgspec.DecodeError as error:
            raise DatasetError(f"cannot read {root}/{layout.SETTINGS}: {error}") from None
        if difference := first_difference(built, description):
            raise UsageError(f"{root} was built with {difference}. Use the same settings, or another output.")
        return
    names = files.list_names(root)
    # A build that was killed before it recorded its settings leaves just its lock.
    ours = names == ["state"] and all(
        name.startswith(("lock", "staging", "settings.json.")) for name in files.list_names(f"{root}/state")
    )
    if names and not ours:
        what = "a dataset without its state folder" if layout.MANIFEST in names else f"other files, such as {names[0]}"
        raise UsageError(f"the output {root} holds {what}; give a new or empty folder")


def refuse_other_files(root: str, own_files: Mapping[str, bytes]) -> None:
    """Refuse a build whose chat template, say, is not the one that the dataset keeps."""
    for name, data in own_files.items():
        if files.stat(f"{root}/{name}") and files.read_bytes(f"{root}/{name}") != data:
            what = name.partition(".")[0].replace("_", " ")
            raise UsageError(f"{root} was built with another {what}. Use the same settings, or another output.")


def begin(root: str, description: Description, own_files: Mapping[str, bytes], first_number: int) -> None:
    for name, data in {layout.SETTINGS: layout.to_json(description), **own_files}.items():
        if not files.stat(f"{root}/{name}"):
            files.write_bytes(root, name, data)
    files.write_bytes(root, layout.UNFINISHED, str(first_number).encode())


def commit(root: str, manifest: Manifest) -> None:
    files.write_bytes(root, layout.MANIFEST, layout.to_json(manifest))
    _sweep(root, {file.path for shard in manifest.shards for file in shard.files.values()})
    files.remove(f"{root}/{layout.DAMAGED}")
    files.remove(f"{root}/{layout.UNFINISHED}")


def _sweep(root: str, listed: set[str]) -> None:
    """Replaced files leave the tables' folders, which people read by glob, but wait a day for open readers."""
    for name, entry in files.list_entries(f"{root}/{layout.RETIRED}").items():
        if time.time() - entry.modified_ns / 1e9 > _RETIRED_SECONDS:
            files.remove(f"{root}/{layout.RETIRED}/{name}")
    for table in (*layout.TABLES, "state/receipts", "state"):
        for name in files.list_names(f"{root}/{table}"):
            path = f"{table}/{name}"
            if name.endswith(".partial") and not name.startswith("lock"):
                files.remove(f"{root}/{path}")
            elif re.fullmatch(r"[\d-]+\.(arrow|parquet)", name) and path not in listed:
                target = f"{root}/{layout.retired_path(path)}"
                files.move(f"{root}/{path}", target)
                if not files.is_remote(root):
                    os.utime(target)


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
