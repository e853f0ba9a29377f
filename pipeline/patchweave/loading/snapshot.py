"""The shards that dataset.json named at one moment, mapped when they are first used.

A sample's *place* is its index when the shards' sample tables are laid end to end. Later shards leave it as it is.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray
from tokenizers import Tokenizer

from patchweave.errors import DatasetError
from patchweave.loading.cache import Cache, cached
from patchweave.loading.items import StoredItem
from patchweave.plan.facts import Integers
from patchweave.shards.manifest import TOKENIZER, Manifest, ShardFile, retired_path
from patchweave.shards.reader import MediaTable, SampleTable
from patchweave.shards.schema import BUDGET, read_budget_table
from patchweave.storage import files
from patchweave.stores.arrays import as_numpy

_OPEN_SHARDS = 16_384  # two mappings each, of the 65,530 that Linux allows


class Snapshot:
    def __init__(self, root: str, manifest: Manifest, cache: Cache) -> None:
        self.root, self.manifest, self.cache = root, manifest, cache
        self.store = manifest.open_store()
        self.shards = range(len(manifest.shards))
        self.shard_starts = [0, *itertools.accumulate(shard.samples for shard in manifest.shards)]
        self.sample_table = functools.lru_cache(_OPEN_SHARDS)(self._open_samples)
        # A mapped file takes up the cache's disk even after eviction.
        self._media_in = functools.lru_cache(self.shards_in_cache or _OPEN_SHARDS)(self._open_media)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.root, self.manifest, self.cache)

    def __len__(self) -> int:
        return self.shard_starts[-1]

    def first_shards(self, count: int) -> "Snapshot":
        """The dataset as it was before it grew past `count` shards."""
        return Snapshot(self.root, replace(self.manifest, shards=self.manifest.shards[:count]), self.cache)

    def digest(self, shards: Iterable[int]) -> str:
        """A hash of the samples of some shards, and of their media."""
        hashes = (self.manifest.shards[n].files[table].xxh3_128 for n in shards for table in ("samples", "media"))
        return xxhash.xxh3_64_hexdigest(" ".join(hashes).encode())

    @functools.cached_property
    def shards_in_cache(self) -> int | None:
        """How many shards the cache holds, where that is not all of them."""
        if not files.is_remote(self.root) or self.manifest.size_bytes <= self.cache.max_bytes:
            return None
        largest = max(sum(file.size for file in shard.files.values()) for shard in self.manifest.shards)
        return max(1, self.cache.max_bytes // largest)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return Tokenizer.from_str(files.read_bytes(f"{self.root}/{TOKENIZER}").decode())

    def source_order(self) -> Integers:
        """The places of all samples, in the order of their sources."""
        spans = [shard.positions for shard in self.manifest.shards if shard.positions]
        if all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans)):
            return np.arange(len(self))
        return np.concatenate([self._positions(shard) for shard in self.shards]).argsort(kind="stable")

    def locate(self, place: int) -> tuple[int, int]:
        """The shard's index in the manifest, and the row in its sample table."""
        shard = bisect.bisect_right(self.shard_starts, place) - 1
        return shard, place - self.shard_starts[shard]

    def shards_of(self, places: Integers) -> Integers:
        return np.searchsorted(self.shard_starts, places, side="right") - 1

    def gather(self, column: Callable[[SampleTable], NDArray[Any]], places: Integers | None = None) -> NDArray[Any]:
        """Join `column` of every sample table, or take it at `places` from only the tables that those span."""
        shards = self.shards
        if places is not None:
            shards = shards[self.locate(places.min())[0] : self.locate(places.max())[0] + 1]
        values = np.concatenate([column(self.sample_table(shard)) for shard in shards])
        return values if places is None else values[places - self.shard_starts[shards[0]]]

    def id_at(self, place: int) -> str:
        shard, row = self.locate(place)
        return str(self.sample_table(shard).ids[row].as_py())

    def media_table(self, shard: int) -> MediaTable:
        """The table that a shard's samples point into. Several shards may share one."""
        return self._media_in(self.manifest.shards[shard].files["media"])

    def item(self, shard: int, row: int) -> StoredItem:
        table = self.media_table(shard)
        return StoredItem(table.record(row), table.payload(row), self.store)

    def shard_budget(self, shard: int, columns: list[str] = BUDGET.names) -> Any:
        with self._local(self.manifest.shards[shard].files["budget"]) as path:
            return read_budget_table(path, columns)

    def _positions(self, shard: int) -> Integers:
        table, span = self.sample_table(shard), self.manifest.shards[shard].positions
        return np.arange(len(table)) + (span[0] if span else 0) if table.positions is None else table.positions

    def _open_samples(self, shard: int) -> SampleTable:
        with self._local(self.manifest.shards[shard].files["samples"]) as path:
            return SampleTable(path)

    def _open_media(self, file: ShardFile) -> MediaTable:
        with self._local(file) as path:
            return MediaTable(path, self.store)

    @contextlib.contextmanager
    def _local(self, file: ShardFile) -> Iterator[str]:
        """A local path to one of a shard's files. A failure to read it inside the block is reported as damage."""
        # A later build may have replaced it since we opened the dataset.
        candidates = (f"{self.root}/{path}" for path in (file.path, retired_path(file.path)))
        location = next((one for one in candidates if (entry := files.stat(one)) and entry.size == file.size), None)
        advice = "open the dataset again; if that does not help, run `patchweave verify`, then `patchweave build`"
        if location is None:
            raise DatasetError(f"{self.root}/{file.path} is missing or has the wrong size; {advice}")
        local = cached(self.cache, location, file) if files.is_remote(location) else contextlib.nullcontext(location)
        with local as path:
            try:
                yield path
            except (pa.ArrowException, OSError) as error:
                raise DatasetError(f"{location} is damaged ({error}); {advice}") from None


def inputs_of_samples(budget: Any) -> Integers:
    """For each sample, the row of its input in the budget of its shard, or of several shards joined."""
    return np.repeat(np.arange(len(budget)), as_numpy(budget["parts"].combine_chunks(), np.int64))
