"""Batches for training: shuffled, packed, mixed, split over ranks, and resumable."""

import dataclasses
import itertools
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from patchweave.config.parsing import parse_context
from patchweave.config.settings import Location
from patchweave.errors import UsageError
from patchweave.loading.batches import Batch, Member, collate
from patchweave.loading.cache import DEFAULT_CACHE_BYTES
from patchweave.loading.dataset import Dataset
from patchweave.loading.order import DRAWS, EpochPlan, Mix, Recipe, Source, plan_epoch, random_bits
from patchweave.loading.presets import PRESETS, Preset, refuse_mismatch
from patchweave.plan.facts import Integers

_MUST_MATCH = ("store", "layout", "width", "patching", "control_ids", "tokenizer_sha256", "weights_sha256", "mrope")


class Loader:
    """Iterating gives the rest of the current epoch, and then moves on to the next. See docs/training.md."""

    def __init__(
        self,
        datasets: Location | Dataset | Sequence[Location | Dataset],
        batch_size: int = 8,
        *,
        context: int | str | None = None,
        pack: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        max_items: int | None = None,
        window: bool = False,
        next_image_probability: float = 0,
        weights: Sequence[float] | None = None,
        mix: Mix = "samples",
        preset: Preset | None = None,
        prefetch: int = 4,
        cache_dir: Location | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        given = [datasets] if isinstance(datasets, str | os.PathLike | Dataset) else datasets
        self.datasets = [d if isinstance(d, Dataset) else Dataset(d, cache_dir, cache_bytes) for d in given]
        _require(self.datasets and all(map(len, self.datasets)), "every dataset must hold at least one sample")
        self.manifest = self.datasets[0].manifest
        context = (
            parse_context(context)
            if isinstance(context, str)
            else self.manifest.context
            if context is None
            else context
        )
        _require(
            min(batch_size, context, max_items or 1) > 0 and max_items != 0,
            "batch_size, context and max_items must be positive",
        )
        _require(0 <= rank < world_size, f"rank must be from 0 to world_size - 1, not {rank} of {world_size}")
        _require(min(seed, prefetch) >= 0, "seed and prefetch cannot be negative")
        _require(0 <= next_image_probability <= 1, "next_image_probability must be from 0 to 1")
        _require(mix in ("samples", "tokens"), f"mix must be samples or tokens, not {mix!r}")
        if weights is not None:
            is_valid = len(weights) == len(self.datasets) and min(weights) >= 0 and 0 < sum(weights) < math.inf
            _require(is_valid, "weights needs a share from 0 up for each dataset")
        for dataset, name in itertools.product(self.datasets, _MUST_MATCH):
            matches = getattr(dataset.manifest, name) == getattr(self.manifest, name)
            _require(matches, f"{dataset.root} and {self.datasets[0].root} cannot share a batch: their {name} differs")
        if preset:
            refuse_mismatch(preset, self.manifest, pack)

        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self.epoch = self.step = 0
        self._recipe = Recipe(
            context, pack, max_items, shuffle, seed, tuple(map(float, weights)) if weights is not None else None, mix
        )
        self._sources = [_index(dataset, self._recipe, window, len(self.datasets)) for dataset in self.datasets]
        self._window, self._next_image_probability = window, next_image_probability
        self._preset, self._prefetch = preset, prefetch
        self._planned: tuple[int, EpochPlan] | None = None

    def __len__(self) -> int:
        """Steps in the current epoch, the same on every rank."""
        return math.ceil(self._plan(self.epoch).rows / (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        epoch, steps = self.epoch, range(self.step, len(self))
        if not self._prefetch:
            return self.follow(self.batch(epoch, step) for step in steps)
        return self.follow(self._ahead(epoch, steps))

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Passes on the rest of the epoch's batches, wherever they were made, and keeps the state in step."""
        for batch in batches:
            self.step += 1
            yield batch
        self.epoch, self.step = self.epoch + 1, 0

    def set_epoch(self, epoch: int) -> None:
        """Naming the current epoch keeps a restored place in it."""
        if epoch != self.epoch:
            self.epoch, self.step = epoch, 0

    def batch(self, epoch: int, step: int) -> Batch:
        """This rank's batch at any step. It changes no state."""
        plan = self._plan(epoch)
        first = (step * self.world_size + self.rank) * self.batch_size
        # Past the last row the edges repeat, which gives empty rows.
        edges = plan.row_starts[np.arange(first, first + self.batch_size + 1).clip(max=plan.rows)].tolist()
        rows = [[self._member(plan, epoch, place) for place in range(*span)] for span in itertools.pairwise(edges)]
        batch = collate(rows, self.datasets[0], self._recipe.context, self._recipe.max_items)
        return PRESETS[self._preset](batch, self.manifest) if self._preset else batch

    def state_dict(self) -> dict[str, Any]:
        """Small JSON, and the same on every rank."""
        return {"epoch": self.epoch, "step": self.step, "settings": self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._identity().items():
            saved = state["settings"].get(name)
            _require(saved == value, f"the state was saved with {name} {saved}, and this loader has {value}")
        self.epoch, self.step = int(state["epoch"]), int(state["step"])

    def _identity(self) -> dict[str, Any]:
        """Everything that the order depends on."""
        contents = [" ".join(shard.files["samples"].xxh3_128 for shard in d.manifest.shards) for d in self.datasets]
        return dataclasses.asdict(self._recipe) | {
            "weights": self._recipe.weights and list(self._recipe.weights),
            "global_batch_size": self.batch_size * self.world_size,
            "next_image_probability": self._next_image_probability,
            "datasets": [xxhash.xxh3_64_hexdigest(content.encode()) for content in contents],
            "shards_shuffled_together": [source.shuffle_shards for source in self._sources],
        }

    def _plan(self, epoch: int) -> EpochPlan:
        planned = self._planned
        if planned is None or planned[0] != epoch:
            planned = self._planned = (epoch, plan_epoch(self._sources, self._recipe, epoch))
        return planned[1]

    def _member(self, plan: EpochPlan, epoch: int, place: int) -> Member:
        is_random = self._window or self._next_image_probability
        window, direction = random_bits(2, self._recipe.seed, DRAWS, epoch, place).tolist() if is_random else (0, 0)
        attaches_next = direction < self._next_image_probability * 2**64
        return Member(self.datasets[plan.sources[place]], int(plan.samples[place]), window, attaches_next)

    def _ahead(self, epoch: int, steps: range) -> Iterator[Batch]:
        threads = ThreadPoolExecutor(min(self._prefetch, os.cpu_count() or 1))
        try:
            futures = (threads.submit(self.batch, epoch, step) for step in steps)
            coming = deque(itertools.islice(futures, self._prefetch))
            while coming:
                batch = coming.popleft().result()
                coming.extend(itertools.islice(futures, 1))
                yield batch
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def _index(dataset: Dataset, recipe: Recipe, window: bool, sharing_cache: int) -> Source:
    tables = [dataset.sample_table(shard) for shard in range(len(dataset.manifest.shards))]
    lengths = np.concatenate([np.diff(table.position_offsets) for table in tables])
    items = np.concatenate([np.diff(table.item_offsets) for table in tables])
    if window:
        spans = (table.values["item_stops"] - table.values["item_starts"] for table in tables)
        largest = max(int(span.max(initial=0)) for span in spans)
        _require(
            largest <= recipe.context,
            f"{dataset.root} has an item of {largest:,} positions, which no window of {recipe.context:,} holds; "
            "raise context, or build with --overflow fit or split",
        )
    else:
        _refuse_excess(dataset, lengths, "positions", "context", recipe.context)
        _refuse_excess(dataset, items, "items", "max_items", recipe.max_items)
    in_cache = dataset.shards_in_cache
    return Source(lengths, items, np.array(dataset.shard_starts), in_cache and max(1, in_cache // (2 * sharing_cache)))


def _refuse_excess(dataset: Dataset, sizes: Integers, unit: str, setting: str, limit: int | None) -> None:
    if limit and sizes.max() > limit:
        shard, row = dataset.locate(int(sizes.argmax()))
        raise UsageError(
            f"{(sizes > limit).sum():,} sample(s) of {dataset.root} are past {setting}={limit}; the largest, "
            f"{dataset.sample_table(shard).ids[row].as_py()!r}, has {sizes.max():,} {unit}. Raise {setting}, pass "
            "window=True to take a random window of each, or build with --overflow fit or split."
        )
