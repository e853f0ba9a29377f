"""The items that earlier builds have stored, so that none is decoded again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchweave.errors import UsageError
from patchweave.shards.description import Description
from patchweave.shards.integrity import checked_copy
from patchweave.shards.manifest import Manifest, ShardFile
from patchweave.shards.reader import SampleTable
from patchweave.state.built import Built, read_built
from patchweave.state.ids import contains
from patchweave.state.inputs import STORED, UNKNOWN, Hashes, Indices, Mask, Rows
from patchweave.state.migration import upgraded_manifest
from patchweave.state.receipts import receipt_name, receipt_names

NOWHERE = -1


class MediaFile(NamedTuple):
    root: str
    file: ShardFile


class Holding(NamedTuple):
    """A media file, and the rows in it that hold each of some contents."""

    root: str
    file: ShardFile
    rows: dict[int, list[int]]


class Shelf(NamedTuple):
    """The stored items of some shards. `starts` is where each shard's begin."""

    media: list[MediaFile]
    stored: Rows
    starts: Indices


def shelf_of(built: Built) -> Shelf:
    media = [MediaFile(built.root, receipt.shard.files["media"]) for receipt in built.receipts]
    return Shelf(media, built.stored, built.stored_starts)


def reused_shelf(root: str, manifest: Manifest, description: Description) -> Shelf:
    """Read what another dataset holds, without changing it. Its sample tables will do if it has no state."""
    for name in ("store", "patching", "width", "weights_sha256", "feature_layer"):
        theirs, ours = (getattr(d, name, d.settings.get(name)) for d in (manifest, description))
        if theirs != ours:
            raise UsageError(f"cannot reuse {root}: its items were made with {name} {theirs}, and this run has {ours}")
    if manifest.format_version > description.format_version:
        raise UsageError(f"cannot reuse {root}: it has a newer format than this dataset; build into a new folder")
    names = set(receipt_names(root))
    if all(receipt_name(shard, names) in names for shard in manifest.shards):
        return shelf_of(read_built(root, upgraded_manifest(root, manifest, manifest), with_recent=False))
    tables = []
    for shard in manifest.shards:
        with checked_copy(root, shard.files["samples"]) as path:
            samples = SampleTable(path)
        tables.append(table := np.zeros(len(samples.values["item_hashes"]), STORED))
        table["content"], table["row"] = samples.values["item_hashes"], samples.values["item_rows"]
    media = [MediaFile(root, shard.files["media"]) for shard in manifest.shards]
    return Shelf(media, np.concatenate([np.zeros(0, STORED), *tables]), np.cumsum([0, *map(len, tables)]))


class Earlier:
    """Finds the stored items that have one of some contents. A shelf's shards count only where its mask says so."""

    def __init__(self, shelves: Sequence[tuple[Shelf, Mask]], contents: Hashes) -> None:
        wanted = np.unique(contents[contents != UNKNOWN])
        numbers: dict[MediaFile, int] = {}
        tables, files = [np.zeros(0, STORED)], [np.zeros(0, np.int32)]
        for shelf, usable in shelves:
            own = np.array([numbers.setdefault(media, len(numbers)) for media in shelf.media], np.int32)
            counts = np.diff(shelf.starts)
            chosen = np.repeat(usable, counts) & contains(wanted, shelf.stored["content"])
            tables.append(shelf.stored[chosen])
            files.append(np.repeat(own, counts)[chosen])
        self._media, self._stored, self._files = list(numbers), np.concatenate(tables), np.concatenate(files)
        self._order = {key: np.argsort(self._stored[key], kind="stable") for key in ("stamp", "content")}
        self._sorted = {key: self._stored[key][order] for key, order in self._order.items()}

    def file_of(self, items: Rows, chosen: Indices) -> Indices:
        """Return the number of a media file that has each chosen item's content, or NOWHERE. Its own comes first."""
        files = np.full(len(chosen), NOWHERE, np.int32)
        for key in ("content", "stamp") if len(self._stored) else ():
            places = np.searchsorted(self._sorted[key], items[key][chosen]).clip(max=len(self._stored) - 1)
            found = self._sorted[key][places] == items[key][chosen]
            files[found] = self._files[self._order[key][places[found]]]
        return files

    def holdings(self, contents: Hashes, preferred: int) -> list[Holding]:
        """Return where those contents are stored, starting with the preferred file."""
        contents = np.unique(contents)
        lows, highs = (np.searchsorted(self._sorted["content"], contents, side) for side in ("left", "right"))
        rows: dict[int, dict[int, list[int]]] = {preferred: {}}
        for index in np.flatnonzero(highs > lows).tolist():
            places = self._order["content"][lows[index] : highs[index]]
            for file, row in zip(self._files[places].tolist(), self._stored["row"][places].tolist(), strict=True):
                rows.setdefault(file, {}).setdefault(int(contents[index]), []).append(row)
        return [Holding(*self._media[file], by_content) for file, by_content in rows.items() if by_content]
