"""A built dataset, or a subset of one, as samples of zero-copy NumPy arrays."""

import functools
import logging
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from patchweave.config.settings import Location
from patchweave.errors import UsageError
from patchweave.loading import display
from patchweave.loading.cache import DEFAULT_CACHE_BYTES, cache_at
from patchweave.loading.items import SampleArrays, Transform
from patchweave.loading.snapshot import Snapshot, inputs_of_samples
from patchweave.loading.splitting import HELD, NEITHER, TRAIN
from patchweave.loading.subsets import Filter, Side, Step, Take, sides_of
from patchweave.plan.facts import Integers
from patchweave.samples import part_id
from patchweave.shards.manifest import read_manifest
from patchweave.shards.schema import BUDGET, POSITION_COLUMNS
from patchweave.storage import files
from patchweave.stores.arrays import as_arrow

if TYPE_CHECKING:
    from patchweave.loading.packs import Packs

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class StoredSample(SampleArrays):
    dataset: "Dataset" = field(repr=False)
    index: int = field(repr=False)

    def _repr_html_(self) -> str:
        return display.renderers["html"](self)


class Dataset:
    """The samples that dataset.json described when it was opened, in the order of their sources."""

    def __init__(
        self, location: Location, cache_dir: Location | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> None:
        root = files.absolute(location)
        self._set(Snapshot(root, read_manifest(root), cache_at(cache_dir, cache_bytes)), ())
        if not self.manifest.is_finished:
            _log.warning(
                "%s is unfinished: its build is running or was stopped, and it has %d samples so far", root, len(self)
            )

    @classmethod
    def of(cls, snapshot: Snapshot, steps: tuple[Step, ...] = ()) -> "Dataset":
        """The samples of a snapshot that are left after `steps`."""
        dataset = cls.__new__(cls)
        dataset._set(snapshot, steps)
        return dataset

    def _set(self, snapshot: Snapshot, steps: tuple[Step, ...]) -> None:
        self.snapshot, self.steps = snapshot, steps
        self.root, self.manifest, self.store = snapshot.root, snapshot.manifest, snapshot.store
        self.shard_budget = snapshot.shard_budget
        self.left_out = 0  # samples that the split which made this dataset put on neither side

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.of, (self.snapshot, self.steps), {"left_out": self.left_out}

    def __repr__(self) -> str:
        kind = f"{self.manifest.model} {self.manifest.store}{'' if self.manifest.is_finished else ', unfinished'}"
        return f"Dataset({self.root!r}, {len(self):,} samples of {kind})"

    def __len__(self) -> int:
        return len(self.places if self.steps else self.snapshot)

    def __iter__(self) -> Iterator[StoredSample]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, key: object) -> bool:
        """Whether there is a sample with this id, or with this sample's id."""
        name = key.id if isinstance(key, StoredSample) else key
        return isinstance(name, str) and self._find(name) is not None

    @overload
    def __getitem__(self, key: int | str) -> StoredSample: ...
    @overload
    def __getitem__(self, key: slice) -> "Dataset": ...
    def __getitem__(self, key: int | str | slice) -> "StoredSample | Dataset":
        """A sample by index or by id, or a slice as a dataset."""
        if isinstance(key, slice):
            return self._narrowed(Take(key))
        index = self.index_of(key) if isinstance(key, str) else range(len(self))[operator.index(key)]
        shard, row = self.locate(index)
        table = self.snapshot.sample_table(shard)
        columns = table.columns(row)
        arrays = {name: columns[name] for name in (*POSITION_COLUMNS, "item_starts", "item_stops")}
        arrays["loss_mask"] = arrays["loss_mask"].view(bool)
        media = tuple(self.snapshot.item(shard, media_row) for media_row in columns["item_rows"].tolist())
        meta = {name: table.kept[name][row].as_py() for name in table.kept.schema.names}
        return StoredSample(table.ids[row].as_py(), **arrays, media=media, meta=meta, dataset=self, index=index)

    @functools.cached_property
    def places(self) -> Integers:
        """Where each sample lies in the snapshot."""
        places = self.snapshot.source_order()
        for step in self.steps:
            places = step.narrow(self.snapshot, places)
        return places

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that knows the dataset's control tokens."""
        return self.snapshot.tokenizer

    def locate(self, index: int) -> tuple[int, int]:
        """The index of a sample's shard in the manifest, and its row there."""
        return self.snapshot.locate(int(self.places[index]))

    def index_of(self, sample_id: str) -> int:
        """The index of a sample. The id of a split input finds its first part."""
        if (index := self._find(sample_id)) is None:
            raise KeyError(sample_id)
        return index

    def budget(self) -> Any:
        """A pyarrow.Table with a row for every input, kept or not. A subset has the rows of its own samples' inputs."""
        budget = pa.concat_tables([BUDGET.empty_table(), *map(self.shard_budget, self.snapshot.shards)])
        return budget.take(as_arrow(np.unique(inputs_of_samples(budget)[self.places]))) if self.steps else budget

    def select(self, indices: Iterable[int]) -> "Dataset":
        """The samples at `indices`, in that order."""
        chosen = np.array(indices if hasattr(indices, "__array__") else list(indices))
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise UsageError("select takes a list of whole numbers; for a mask, pass numpy.flatnonzero(mask)")
        if len(outside := chosen[(chosen >= len(self)) | (chosen < -len(self))]):
            raise IndexError(f"index {outside[0]} is outside a dataset of {len(self):,} samples")
        chosen = chosen.astype(np.int64) % max(1, len(self))
        is_run = len(chosen) and (np.diff(chosen) == 1).all()
        compact = chosen.astype(np.min_scalar_type(len(self)))
        return self._narrowed(Take(slice(int(chosen[0]), int(chosen[-1]) + 1) if is_run else compact))

    def filter(self, expression: Any) -> "Dataset":
        """The samples for which a pyarrow expression over kept columns and budget columns is true."""
        if not isinstance(expression, pc.Expression):
            raise UsageError('filter takes a pyarrow expression, such as pyarrow.compute.field("images") == 1')
        return self._narrowed(Filter(expression))

    def split(self, share: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """A training set and about `share` of the samples to hold out, with no item or input on both sides.

        A sample keeps its side when the dataset grows. A later one that joins items from both sides goes on neither,
        and `left_out` of either side counts those.
        """
        if not 0 <= share <= 1:
            raise UsageError(f"the share to hold out must be from 0 to 1, not {share!r}")
        # With the same draws again, a side of an earlier split would all fall on one side of this one.
        earlier = sum(isinstance(step, Side) for step in self.steps)
        salt = xxhash.xxh3_64_intdigest(f"{operator.index(seed)} {earlier}".encode())
        sides = sides_of(self.snapshot, share, salt)[self.places]
        train, held = (self._narrowed(Side(share, salt, side), self.places[sides == side]) for side in (TRAIN, HELD))
        train.left_out = held.left_out = int((sides == NEITHER).sum())
        if train.left_out:
            _log.warning("%d sample(s) join items from both sides of the split, and are on neither", train.left_out)
        return train, held

    def packed(
        self,
        context: int | str | None = None,
        *,
        pack: bool = True,
        seed: int = 0,
        max_items: int | None = None,
        window: bool = False,
        transform: Transform | None = None,
    ) -> "Packs":
        """Training rows for `Trainer` or a `DataLoader`, with their collator. Needs the `torch` extra."""
        from patchweave.loading.packs import Packs

        return Packs(self, context, pack=pack, seed=seed, max_items=max_items, window=window, transform=transform)

    def _narrowed(self, step: Step, places: Integers | None = None) -> "Dataset":
        subset = Dataset.of(self.snapshot, (*self.steps, step))
        subset.places = step.narrow(self.snapshot, self.places) if places is None else places
        return subset

    def _find(self, sample_id: str) -> int | None:
        name = sample_id.encode(errors="backslashreplace").decode()  # as a build stores an id that is not UTF-8
        for wanted in (name, part_id(name, 1)):
            for shard in self.snapshot.shards:
                if (row := pc.index(self.snapshot.sample_table(shard).ids, wanted).as_py()) >= 0:
                    found = np.flatnonzero(self.places == self.snapshot.shard_starts[shard] + row)
                    return int(found[0]) if len(found) else None
        return None
