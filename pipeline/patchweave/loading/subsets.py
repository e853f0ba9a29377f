"""The steps that narrow a dataset. A subset is its steps, so it pickles small and can be taken again after growth."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from patchweave.errors import UsageError
from patchweave.loading.snapshot import Snapshot, inputs_of_samples
from patchweave.loading.splitting import Keys, choose_sides
from patchweave.plan.facts import Integers
from patchweave.shards.schema import BUDGET
from patchweave.stores.arrays import as_arrow, as_numpy

_PLACE = "\0place"  # no kept column has this name


@dataclass(frozen=True, slots=True, eq=False)
class Take:
    indices: slice | NDArray[np.integer]

    def narrow(self, snapshot: Snapshot, places: Integers) -> Integers:
        return places[self.indices]


@dataclass(frozen=True, slots=True, eq=False)
class Filter:
    expression: Any

    def narrow(self, snapshot: Snapshot, places: Integers) -> Integers:
        if not len(snapshot):
            return places
        try:
            table = _columns(snapshot, str(self.expression))
            matching = table.append_column(_PLACE, pa.arange(0, len(snapshot))).filter(self.expression)
        except pa.ArrowException as error:
            kept = {name: None for shard in snapshot.shards for name in snapshot.sample_table(shard).kept.schema.names}
            raise UsageError(
                f"cannot filter by {self.expression}: {str(error).splitlines()[0].partition(' in ')[0]}. The columns "
                f"are {', '.join([*kept, *BUDGET.names])}; build with --keep to store more."
            ) from None
        matches = np.zeros(len(snapshot), bool)
        matches[as_numpy(matching[_PLACE].combine_chunks(), np.int64)] = True
        return places[matches[places]]


@dataclass(frozen=True, slots=True)
class Side:
    share: float
    salt: int
    side: int

    def narrow(self, snapshot: Snapshot, places: Integers) -> Integers:
        return places.compress(sides_of(snapshot, self.share, self.salt)[places] == self.side)


Step = Take | Filter | Side


def sides_of(snapshot: Snapshot, share: float, salt: int) -> NDArray[np.uint8]:
    """The side of a split for each place."""
    if not len(snapshot):
        return np.zeros(0, np.uint8)
    inputs = np.arange(len(snapshot))
    if snapshot.manifest.totals.statuses.get("split"):
        inputs = np.cumsum(np.diff(inputs_of_samples(_budget(snapshot, [])), prepend=-1) > 0) - 1
    places, keys = _keys(snapshot)
    starts = np.append(inputs, inputs[-1] + 1)[snapshot.shard_starts]
    return choose_sides(inputs[places], keys, starts, share, salt)[inputs]


def _keys(snapshot: Snapshot) -> tuple[Integers, Keys]:
    """Pairs of a place and a hash of something that it holds, in the order of places: its items, or else its id."""
    counts = snapshot.gather(lambda table: np.diff(table.item_offsets))
    holders, hashes = np.repeat(np.arange(len(snapshot)), counts), snapshot.gather(lambda t: t.values["item_hashes"])
    pairs = [(holders[hashes != 0], hashes[hashes != 0])]
    if not hashes.all():  # items that were stored without a hash are known only by the names of their files
        pairs.append((holders, np.concatenate([_source_hashes(snapshot, shard) for shard in snapshot.shards])))
    if not counts.all():
        bare = np.flatnonzero(counts == 0)
        ids = pa.concat_arrays([snapshot.sample_table(shard).ids.cast(pa.large_binary()) for shard in snapshot.shards])
        pairs.append((bare, _hashes(ids.take(as_arrow(bare)).to_pylist())))
    places, keys = map(np.concatenate, zip(*pairs, strict=True))
    order = places.argsort(kind="stable")
    return places[order], keys[order]


def _source_hashes(snapshot: Snapshot, shard: int) -> Keys:
    media, rows = snapshot.media_table(shard), snapshot.sample_table(shard).values["item_rows"]
    return _hashes([name.encode() for name in media.sources.to_pylist()]).take(rows)


def _hashes(names: list[bytes]) -> Keys:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names))


def _columns(snapshot: Snapshot, text: str) -> Any:
    """For each place, the columns whose names occur in `text`. A kept column hides a budget column of its name."""
    tables = (
        pa.table({name: table.kept[name] for name in table.kept.schema.names if name in text} | {"id": table.ids})
        for table in map(snapshot.sample_table, snapshot.shards)
    )
    joined = pa.concat_tables(tables, promote_options="permissive")
    if names := [name for name in BUDGET.names if name in text and name not in joined.column_names]:
        budget = _budget(snapshot, names)
        rows = as_arrow(inputs_of_samples(budget))
        for name in names:
            joined = joined.append_column(name, budget[name].take(rows))
    return joined


def _budget(snapshot: Snapshot, names: list[str]) -> Any:
    """The named columns of the whole budget, and `parts`."""
    columns = list({*names, "parts"})
    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        return pa.concat_tables(threads.map(lambda shard: snapshot.shard_budget(shard, columns), snapshot.shards))
