"""The first epoch of a dataset that is still being built.

Each shard is shuffled and packed by itself, and its rows go after those of the shards before it. So the rows do not
depend on when a rank looked, and ranks keep in step without a word to each other.
"""

import bisect
import logging
import time

import numpy as np
from msgspec.structs import replace

from patchweave.errors import DatasetError
from patchweave.loading.cache import Cache
from patchweave.loading.dataset import Dataset
from patchweave.loading.order import EpochPlan, join_plans, plan_epoch
from patchweave.loading.recipe import Recipe, require
from patchweave.loading.schedule import Mark, as_marked, index_samples, mark_of
from patchweave.loading.snapshot import Snapshot
from patchweave.loading.subsets import Step, Take
from patchweave.shards.manifest import MANIFEST, Manifest, read_manifest
from patchweave.storage import files, lock

_log = logging.getLogger(__name__)

_WAITING_SECONDS, _TRAINING_SECONDS = 0.25, 2  # between two looks at the dataset


class Follower:
    def __init__(self, root: str, cache: Cache, steps: tuple[Step, ...], recipe: Recipe, timeout: float) -> None:
        require(
            not any(isinstance(step, Take) for step in steps),
            "follow=True takes a whole dataset, a filter or a side of a split; slices and select cannot grow",
        )
        self._root, self._cache, self._steps, self._recipe, self._timeout = root, cache, steps, recipe, timeout
        self._seen: Dataset | None = None  # each shard as it was first seen
        self._latest: Manifest | None = None
        self._plan = EpochPlan(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(1, np.int64))
        self._shard_rows = [0]  # where each shard's rows start
        self._entry: files.Entry | None = None  # of the manifest that was read last
        self._marked: Mark | None = None
        self._looked, self._is_running, self.has_ended = -np.inf, False, False

    @property
    def datasets(self) -> list[Dataset]:
        """The dataset so far, once it is there."""
        self.wait_for(0)
        assert self._seen is not None
        return [self._seen]

    @property
    def recipe(self) -> Recipe:
        return self._recipe.with_default_context(self.datasets[0].manifest.context)

    def plan(self, epoch: int, step_rows: int) -> EpochPlan:
        """The rows so far. Later ones are only ever added."""
        return self._plan

    def current(self) -> Dataset:
        """The dataset as its build last published it, with any revisions."""
        self.wait_for(0)
        assert self._latest is not None
        return Dataset.of(Snapshot(self._root, self._latest, self._cache), self._steps)

    def marks(self, rows_taken: int) -> list[Mark]:
        """Name only the shards that have been used, which are the same on every rank."""
        (dataset,), count = self.datasets, bisect.bisect_left(self._shard_rows, min(rows_taken, self._plan.rows))
        if self._marked is None or self._marked["shards"] != count:
            self._marked = mark_of(Dataset.of(dataset.snapshot.first_shards(count), self._steps), None)
        return [self._marked]

    def refuse_changed(self, mark: Mark) -> None:
        as_marked(self.datasets[0], mark)

    def wait_for(self, rows: int) -> None:
        """Wait until the dataset is there with that many rows, or its build has ended."""
        stopped_at, has_said = None, False
        while not (self.has_ended or (self._seen is not None and self._plan.rows >= rows)):
            time.sleep(max(0, self._looked + _WAITING_SECONDS - time.monotonic()))
            self._look()
            if self._is_running or self.has_ended:
                stopped_at = None
            elif self._seen is None and files.stat(f"{self._root}/state") is None:
                if not has_said:
                    _log.warning("waiting for a build to start at %s", self._root)
                has_said = True
            elif stopped_at is None:
                stopped_at = time.monotonic()
                _log.warning("the build of %s has stopped unfinished; run it again to go on", self._root)
            elif time.monotonic() - stopped_at > self._timeout:
                raise DatasetError(
                    f"the build of {self._root} died before it finished, and was not started again within "
                    f"follow_timeout={self._timeout:g} s. Run it again; this loader goes on from where it is."
                )

    def keep_up(self) -> None:
        """Look now and then while there are rows to spare, so that all ranks see a shard before it is revised."""
        if not self.has_ended and time.monotonic() - self._looked > _TRAINING_SECONDS:
            self._look()

    def _look(self) -> None:
        # The lock first: a build publishes its last snapshot before it lets go.
        self._is_running, self._looked = lock.is_held(self._root), time.monotonic()
        if (entry := files.stat(f"{self._root}/{MANIFEST}")) is None:
            return
        if self._latest is None or entry != self._entry or not self._is_running:
            self._latest, self._entry = read_manifest(self._root), entry
        manifest = self._latest
        shards = self._seen.manifest.shards if self._seen is not None else []
        added = [shard for shard in manifest.shards if not shards or shard.number > shards[-1].number]
        if added or self._seen is None:
            snapshot = Snapshot(self._root, replace(manifest, shards=shards + added), self._cache)
            self._add(Dataset.of(snapshot, self._steps), len(shards))
        self.has_ended = manifest.is_finished and not self._is_running

    def _add(self, dataset: Dataset, first_shard: int) -> None:
        snapshot, recipe = dataset.snapshot, self._recipe.with_default_context(dataset.manifest.context)
        is_wanted = np.full(len(snapshot), not self._steps)
        if self._steps:
            is_wanted[dataset.places] = True
        plans, shard_rows = [self._plan], self._shard_rows.copy()
        for shard in snapshot.shards[first_shard:]:
            places = np.arange(*snapshot.shard_starts[shard : shard + 2])
            shard_rows.append(shard_rows[-1])
            if len(places := places[is_wanted[places]]):
                plans.append(plan_epoch([index_samples(snapshot, places, recipe)], recipe, shard))
                shard_rows[-1] += plans[-1].rows
        self._seen = dataset  # before the plan, since prefetching threads read both
        self._plan, self._shard_rows = join_plans(plans), shard_rows
