"""What a dataset was built from: the receipts of the shards in dataset.json, and those of a build that was stopped."""

import array
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from patchweave.shards.manifest import Manifest, Shard
from patchweave.state.inputs import INPUT, STORED, Flag, Indices, Mask, Rows
from patchweave.state.migration import upgraded_receipt
from patchweave.state.receipts import FirstReceipt, Receipt, lost_state, read_receipt, receipt_name, receipt_names

_NEVER_STORED = Flag.is_outdated | Flag.is_damaged | Flag.is_recent


@dataclass(eq=False)
class Built:
    """The rows of all receipts, joined. A build may update them, and `current` gives a receipt with those updates."""

    root: str
    receipts: list[Receipt]  # without what is large
    file_names: list[str]
    inputs: Rows
    input_starts: Indices
    stored: Rows
    stored_starts: Indices
    is_replaced: Mask  # which inputs a stopped build has already built a new version of

    def shard_of(self, rows: Indices) -> Indices:
        return np.searchsorted(self.input_starts, rows, side="right") - 1

    def rows_of(self, shard: int) -> slice:
        return slice(*self.input_starts[shard : shard + 2])

    def flag(self, shards: Mask | list[bool], flag: Flag) -> None:
        """Set a flag on every input of those shards."""
        self.inputs["flags"][np.repeat(np.array(shards, bool), np.diff(self.input_starts))] |= int(flag)

    def locate(self, row: int) -> tuple[str, int, str]:
        """Return the name of an input's shard, its row there, and its id."""
        shard = int(self.shard_of(np.array(row)))
        row -= int(self.input_starts[shard])
        return self.receipts[shard].shard.name, row, _ids(self, shard)[row]

    def whole(self, shard: int) -> Receipt:
        """Read a receipt as it is on disk."""
        return read_whole(self.root, self.file_names[shard], self.receipts[shard].shard)

    def current(self, shard: int) -> Receipt:
        inputs = self.inputs[self.rows_of(shard)].copy()
        inputs["flags"] &= ~np.uint16(_NEVER_STORED)
        stored = self.stored[slice(*self.stored_starts[shard : shard + 2])]
        return replace(self.whole(shard), inputs=inputs.tobytes(), stored=stored.tobytes())


@functools.lru_cache(maxsize=256)
def _ids(built: Built, shard: int) -> list[str]:
    return built.whole(shard).ids


def read_built(root: str, manifest: Manifest | None, with_recent: bool = True) -> Built:
    """Read the state of a dataset. `with_recent` adds the shards that a stopped build had finished."""
    _ids.cache_clear()
    receipts, file_names, inputs, stored = [], [], bytearray(), bytearray()
    input_starts, stored_starts = [0], [0]
    replaced: defaultdict[str, array.array[int]] = defaultdict(lambda: array.array("i"))
    for name, shard in _shards(root, manifest, with_recent):
        receipt = read_whole(root, name, shard)
        inputs += receipt.inputs
        stored += receipt.stored
        input_starts.append(len(inputs) // INPUT.itemsize)
        stored_starts.append(len(stored) // STORED.itemsize)
        receipts.append(receipt.brief())
        for name_replaced, row in receipt.replaces:
            replaced[name_replaced].append(row)
        file_names.append(name)
    arrays = (np.frombuffer(inputs, INPUT), np.array(input_starts), np.frombuffer(stored, STORED))
    is_replaced = np.zeros(input_starts[-1], bool)
    for receipt, start in zip(receipts, input_starts, strict=False):
        is_replaced[start:][replaced.get(receipt.shard.name, [])] = True
    return Built(root, receipts, file_names, *arrays, np.array(stored_starts), is_replaced)


def _shards(root: str, manifest: Manifest | None, with_recent: bool) -> Iterator[tuple[str, Shard | None]]:
    names = dict.fromkeys(receipt_names(root))
    listed: Mapping[int, Shard] = {shard.number: shard for shard in manifest.shards} if manifest else {}
    found: dict[int, tuple[str, Shard | None]] = {}
    for number, shard in listed.items():
        if receipt_name(shard, names) not in names:
            raise lost_state(root, f"{root}/state has no receipt for shard {shard.name}")
        found[number] = (receipt_name(shard, names), shard)
    for name in names if with_recent else ():
        # A later revision that dataset.json does not list is from a build that was stopped as it ended.
        if (number := int(name.partition("-")[0])) >= (manifest.next_shard or 0 if manifest else 0):
            found.setdefault(number, (name, None))
    return (found[number] for number in sorted(found))


def read_whole(root: str, name: str, listed: Shard | None = None) -> Receipt:
    """Read a receipt in today's form, and check that it is the one of the shard that dataset.json lists."""
    receipt = read_receipt(root, name)
    shard = listed or receipt.shard
    if isinstance(receipt, FirstReceipt):
        receipt = upgraded_receipt(root, shard, receipt) if receipt.shard.files == shard.files else receipt
    if receipt.shard.files != shard.files or isinstance(receipt, FirstReceipt):
        raise lost_state(root, f"the receipt of shard {shard.name} in {root}/state is not that shard's")
    return receipt
