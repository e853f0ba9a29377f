"""Plans the epochs of some datasets, and names their samples for a saved state."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from patchweave.errors import UsageError
from patchweave.loading.dataset import Dataset
from patchweave.loading.order import EpochPlan, Source, plan_epoch
from patchweave.loading.recipe import Recipe, require
from patchweave.loading.snapshot import Snapshot
from patchweave.plan.facts import Integers
from patchweave.shards.reader import SampleTable

_MUST_MATCH = ("store", "layout", "width", "patching", "control_ids", "tokenizer_sha256", "weights_sha256", "mrope")

Mark = dict[str, Any]  # names a dataset's samples in a saved state


class Schedule:
    """The epochs of datasets that stay as they are."""

    def __init__(self, datasets: Sequence[Dataset], recipe: Recipe, marks: Sequence[Mark] = ()) -> None:
        """With `marks`, only the samples that the datasets had when those were made."""
        require(datasets and all(map(len, datasets)), "every dataset must hold at least one sample")
        require(len(recipe.weights or datasets) == len(datasets), "weights needs a share from 0 up for each dataset")
        for dataset, name in itertools.product(datasets, _MUST_MATCH):
            matches = getattr(dataset.manifest, name) == getattr(datasets[0].manifest, name)
            require(matches, f"{dataset.root} and {datasets[0].root} cannot share a batch: their {name} differs")
        self.datasets = list(map(as_marked, datasets, marks) if marks else datasets)
        self.recipe = recipe.with_default_context(datasets[0].manifest.context)
        held = (dataset.snapshot.shards_in_cache for dataset in datasets)
        together = [m["shuffled_together"] for m in marks] or [n and max(1, n // (2 * len(datasets))) for n in held]
        self._sources = [
            index_samples(dataset.snapshot, dataset.places, self.recipe, shards)
            for dataset, shards in zip(self.datasets, together, strict=True)
        ]
        self._plans: dict[int, EpochPlan] = {}

    def plan(self, epoch: int, step_rows: int) -> EpochPlan:
        """An epoch's rows. Without weights, every epoch takes as many steps, since Lightning asks only once."""
        if (plan := self._plans.get(epoch)) is None:
            plan = plan_epoch(self._sources, self.recipe, epoch)
            if epoch and not self.recipe.weights and plan.steps(step_rows) != self.plan(0, 1).steps(step_rows):
                plan = plan_epoch(self._sources, self.recipe, 0, variant=epoch)
            self._plans = {number: kept for number, kept in self._plans.items() if number == 0} | {epoch: plan}
        return plan

    def marks(self, rows_taken: int) -> list[Mark]:
        return self._marks

    @functools.cached_property
    def _marks(self) -> list[Mark]:
        return [mark_of(d, source.shuffle_shards) for d, source in zip(self.datasets, self._sources, strict=True)]


def mark_of(dataset: Dataset, shuffled_together: int | None) -> Mark:
    return {"shards": len(dataset.snapshot.shards), "digest": _digest(dataset), "shuffled_together": shuffled_together}


def as_marked(dataset: Dataset, mark: Mark) -> Dataset:
    """A dataset as it was when it was marked. It may have grown since, but those samples must be the same."""
    earlier = Dataset.of(dataset.snapshot.first_shards(mark["shards"]), dataset.steps)
    try:
        is_same = _digest(earlier) == mark["digest"]
    except IndexError:  # it selects samples that came later
        is_same = False
    require(
        is_same,
        f"the samples of {dataset.root} have changed since the state was saved: some were edited or removed, or this "
        "is another dataset or subset. To go on with them, start an epoch with set_epoch in place of loading the state",
    )
    return earlier


def _digest(dataset: Dataset) -> str:
    """A hash of which samples a dataset has, and of the files of the shards that they lie in."""
    snapshot = dataset.snapshot
    if not dataset.steps:
        return snapshot.digest(snapshot.shards)
    files = snapshot.digest(np.flatnonzero(np.bincount(snapshot.shards_of(dataset.places))))
    return xxhash.xxh3_64_hexdigest(files.encode() + dataset.places.tobytes())


def index_samples(snapshot: Snapshot, places: Integers, recipe: Recipe, shuffle_shards: int | None = None) -> Source:
    """Read the sizes of some samples, and refuse any that no row can hold."""
    lengths = snapshot.gather(lambda table: np.diff(table.position_offsets), places)
    items = snapshot.gather(lambda table: np.diff(table.item_offsets), places)

    def refuse_excess(sizes: Integers, unit: str, setting: str, limit: int | None) -> None:
        if limit and sizes.max() > limit:
            raise UsageError(
                f"{(sizes > limit).sum():,} sample(s) of {snapshot.root} are past {setting}={limit}; the largest, "
                f"{snapshot.id_at(places[sizes.argmax()])!r}, has {sizes.max():,} {unit}. Raise {setting}, pass "
                "window=True to take a random window of each, or build with --overflow fit or split."
            )

    if recipe.window:
        largest = snapshot.gather(_largest_items, places).max()
        require(
            largest <= recipe.context,
            f"{snapshot.root} has an item of {largest:,} positions, which no window of {recipe.context:,} holds; "
            "raise context, or build with --overflow fit or split",
        )
    else:
        refuse_excess(lengths, "positions", "context", recipe.context)
        refuse_excess(items, "items", "max_items", recipe.max_items)
    return Source(places, lengths, items, snapshot.shards_of(places), shuffle_shards)


def _largest_items(table: SampleTable) -> Integers:
    """For each sample, the positions that its largest item takes."""
    largest, holders = np.zeros(len(table), np.int64), np.repeat(np.arange(len(table)), np.diff(table.item_offsets))
    np.maximum.at(largest, holders, table.values["item_stops"] - table.values["item_starts"])
    return largest
