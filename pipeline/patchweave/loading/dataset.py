"""A built dataset, as samples of zero-copy NumPy arrays."""

import bisect
import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tokenizers import Tokenizer

from patchweave.config.settings import Location
from patchweave.errors import DatasetError
from patchweave.loading import display
from patchweave.loading.cache import DEFAULT_CACHE_BYTES, Cache, cached, default_folder
from patchweave.loading.items import StoredItem
from patchweave.samples import part_id
from patchweave.sequence.attachment import dense_mask
from patchweave.shards import manifest as layout
from patchweave.shards.reader import MediaTable, SampleTable
from patchweave.shards.schema import BUDGET, read_budget_table
from patchweave.storage import files

_OPEN_SHARDS = 16_384  # two mappings each, of the 65,530 that Linux allows


@dataclass(frozen=True, slots=True, eq=False)
class StoredSample:
    id: str
    input_ids: NDArray[np.int32] = field(repr=False)
    attachment: NDArray[np.int16] = field(repr=False)
    loss_mask: NDArray[np.bool_] = field(repr=False)
    token_types: NDArray[np.uint8] = field(repr=False)
    roles: NDArray[np.uint8] = field(repr=False)
    item_starts: NDArray[np.int32] = field(repr=False)
    item_stops: NDArray[np.int32] = field(repr=False)
    media: tuple[StoredItem, ...]
    dataset: "Dataset" = field(repr=False)
    index: int = field(repr=False)

    def attachment_mask(self) -> NDArray[np.bool_]:
        """(positions, items): whether each position is attached to each item."""
        return dense_mask(self.attachment, len(self.media))

    def _repr_html_(self) -> str:
        return display.renderers["html"](self)


class Dataset:
    """The snapshot that dataset.json described when it was opened. Shards are mapped when first used."""

    def __init__(
        self, location: Location, cache_dir: Location | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> None:
        self.root = files.absolute(location)
        self.manifest = layout.read_manifest(self.root)
        self.cache = Cache(Path(cache_dir) if cache_dir else default_folder(), cache_bytes)
        self.shard_starts = [0, *itertools.accumulate(shard.samples for shard in self.manifest.shards)]
        self._forget()

    def _forget(self) -> None:
        self.store = self.manifest.open_store()
        # A mapped file takes up the cache's disk even after eviction.
        held = self.shards_in_cache or _OPEN_SHARDS
        self.sample_table = functools.lru_cache(_OPEN_SHARDS)(self._open_samples)
        self.media_table = functools.lru_cache(held)(self._open_media)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("root", "manifest", "cache", "shard_starts")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def __repr__(self) -> str:
        return f"Dataset({self.root!r}, {len(self):,} samples of {self.manifest.model} {self.manifest.store})"

    def __len__(self) -> int:
        return self.shard_starts[-1]

    def __iter__(self) -> Iterator[StoredSample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: int | str) -> StoredSample:
        """By position or by id."""
        index = self.index_of(key) if isinstance(key, str) else range(len(self))[operator.index(key)]
        shard, row = self.locate(index)
        table = self.sample_table(shard)
        columns = table.columns(row)
        media = tuple(self.item(shard, media_row) for media_row in columns.pop("item_rows").tolist())
        columns["loss_mask"] = columns["loss_mask"].view(bool)
        return StoredSample(table.ids[row].as_py(), **columns, media=media, dataset=self, index=index)

    @property
    def shards_in_cache(self) -> int | None:
        """How many shards the cache holds, where that is not all of them."""
        sizes = [sum(file.size for file in shard.files.values()) for shard in self.manifest.shards]
        if not files.is_remote(self.root) or sum(sizes) <= self.cache.max_bytes:
            return None
        return max(1, self.cache.max_bytes // max(sizes))

    def locate(self, index: int) -> tuple[int, int]:
        """The shard's position in the manifest, and the row in it."""
        shard = bisect.bisect_right(self.shard_starts, index) - 1
        return shard, index - self.shard_starts[shard]

    def index_of(self, sample_id: str) -> int:
        """A split input's id finds its first part."""
        for wanted, shard in itertools.product((sample_id, part_id(sample_id, 1)), range(len(self.manifest.shards))):
            if (row := pc.index(self.sample_table(shard).ids, wanted).as_py()) >= 0:
                return int(self.shard_starts[shard] + row)
        raise KeyError(sample_id)

    def item(self, shard: int, row: int) -> StoredItem:
        table = self.media_table(shard)
        return StoredItem(table.record(row), table.payload(row), self.store)

    def budget(self) -> Any:
        """A pyarrow.Table with a row for every input, kept or not."""
        return pa.concat_tables([BUDGET.empty_table(), *map(self.shard_budget, range(len(self.manifest.shards)))])

    def shard_budget(self, shard: int) -> Any:
        with self._file(shard, "budget") as path:
            return read_budget_table(path)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that knows the dataset's control tokens."""
        return Tokenizer.from_str(files.read_bytes(f"{self.root}/{layout.TOKENIZER}").decode())

    def _open_samples(self, shard: int) -> SampleTable:
        with self._file(shard, "samples") as path:
            return SampleTable(path)

    def _open_media(self, shard: int) -> MediaTable:
        with self._file(shard, "media") as path:
            return MediaTable(path, self.store)

    @contextlib.contextmanager
    def _file(self, shard: int, table: str) -> Iterator[str]:
        file = self.manifest.shards[shard].files[table]
        # A later build may have replaced it since we opened the dataset.
        places = (f"{self.root}/{path}" for path in (file.path, layout.retired_path(file.path)))
        location = next((place for place in places if (entry := files.stat(place)) and entry.size == file.size), None)
        advice = "open the dataset again; if that does not help, run `patchweave verify`, then `patchweave build`"
        if location is None:
            raise DatasetError(f"{self.root}/{file.path} is missing or has the wrong size; {advice}")
        with (
            cached(self.cache, location, file)
            if files.is_remote(location)
            else contextlib.nullcontext(location) as path
        ):
            try:
                yield path
            except (pa.ArrowException, OSError) as error:
                raise DatasetError(f"{location} is damaged ({error}); {advice}") from None
