"""Batches for training: shuffled, packed, mixed, split over ranks, and resumable."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from patchweave.config.settings import Location
from patchweave.loading.batches import Batch, ModelInputs, lay_out, with_stored_rows
from patchweave.loading.cache import DEFAULT_CACHE_BYTES, cache_at
from patchweave.loading.dataset import Dataset
from patchweave.loading.following import Follower
from patchweave.loading.items import Transform
from patchweave.loading.prefetching import prefetched
from patchweave.loading.presets import Preset, model_inputs, refuse_mismatch
from patchweave.loading.ranks import find_rank
from patchweave.loading.reading import EpochReader, refuse_transform_without_pixels
from patchweave.loading.recipe import Mix, Recipe, context_of, require
from patchweave.loading.schedule import Schedule
from patchweave.shards.manifest import Manifest
from patchweave.storage import files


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
        rank: int | None = None,
        world_size: int | None = None,
        max_items: int | None = None,
        window: bool = False,
        next_image_probability: float = 0,
        weights: Sequence[float] | None = None,
        mix: Mix = "samples",
        preset: Preset | Literal["model"] | None = None,
        transform: Transform | None = None,
        follow: bool = False,
        follow_timeout: float = 60,
        prefetch: int = 4,
        cache_dir: Location | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        require(batch_size > 0, "batch_size must be positive")
        require(prefetch >= 0, "prefetch cannot be negative")
        if rank is not None:
            find_rank(rank, world_size)
        shares = None if weights is None else tuple(map(float, weights))
        self._recipe = Recipe(
            context_of(context), pack, max_items, shuffle, seed, shares, mix, window, next_image_probability
        )
        self.batch_size, self._ranks = batch_size, (rank, world_size)
        self._preset, self._transform, self._prefetch, self._timeout = preset, transform, prefetch, follow_timeout
        self.epoch = self.step = 0
        self._is_restored = self._keeps_epoch = False

        given = [datasets] if isinstance(datasets, str | os.PathLike | Dataset) else datasets
        # `_whole` has every sample. `_begun` stands in for one epoch that began with fewer.
        self._whole: Schedule | None = None
        self._begun: Schedule | Follower | None = None
        if follow:
            require(len(given) == 1, "follow=True takes one dataset; a Mixture can hold a loader for each")
            self._begun = self._follower(given[0], cache_dir, cache_bytes)
        else:
            self._open([d if isinstance(d, Dataset) else Dataset(d, cache_dir, cache_bytes) for d in given])

    @property
    def datasets(self) -> list[Dataset]:
        return (self._whole or self._schedule(self.epoch)).datasets

    @property
    def manifest(self) -> Manifest:
        return self.datasets[0].manifest

    # Looked up at each use, since trainers start their process group after the loader is made.
    @property
    def rank(self) -> int:
        return find_rank(*self._ranks)[0]

    @property
    def world_size(self) -> int:
        return find_rank(*self._ranks)[1]

    def __len__(self) -> int:
        """Steps in the epoch that the next loop is in, the same on every rank."""
        if isinstance(self._begun, Follower) and not self._begun.has_ended:
            raise TypeError("a loader that is following a build has no length until the build ends")
        return self._steps(self.epoch + self._moves_on())

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate(self.prefetched)

    def prefetched(self, epoch: int, steps: range) -> Iterator[Batch]:
        return prefetched(functools.partial(self.batch, epoch), steps, self._prefetch)

    def iterate(self, make: Callable[[int, range], Iterator[Batch]]) -> Iterator[Batch]:
        """Yield the rest of the epoch, as `make` gives it for an epoch and some steps, and keep the state in step."""
        if self._moves_on():
            self._begin(self.epoch + 1)
        self._is_restored = self._keeps_epoch = False
        while steps := self._coming_steps():
            for batch in make(self.epoch, steps):
                self.step += 1
                yield batch
                if isinstance(self._begun, Follower):
                    self._begun.keep_up()
        self._begin(self.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. If it is the current one, a position in it is kept, and so is a restored end."""
        if epoch != self.epoch or (self._moves_on() and not self._is_restored):
            self._begin(epoch)
        self._keeps_epoch = self._is_restored

    def batch(self, epoch: int, step: int) -> Batch:
        """This rank's batch at any step. It changes no state."""
        schedule, (rank, world_size) = self._schedule(epoch), find_rank(*self._ranks)
        plan = schedule.plan(epoch, self._step_rows)
        reader = EpochReader(plan, schedule.datasets, schedule.recipe, epoch, self._transform)
        first, dataset = (step * world_size + rank) * self.batch_size, reader.datasets[0]
        batch = lay_out(reader.packs(range(first, first + self.batch_size)), dataset.manifest, reader.recipe.context)
        if self._preset is None:
            return with_stored_rows(batch, dataset.store)
        preset = None if self._preset == "model" else self._preset
        return ModelInputs.of(model_inputs(batch, dataset.manifest, preset), batch)

    def for_workers(self) -> "Loader":
        """A copy that keeps this process's rank in processes that cannot look it up."""
        loader = copy.copy(self)
        loader._ranks = find_rank(*self._ranks)
        return loader

    def state_dict(self) -> dict[str, Any]:
        """The position, as small JSON that is the same on every rank."""
        return {
            "epoch": self.epoch,
            "step": self.step,
            "settings": self._settings(),
            "datasets": self._schedule(self.epoch).marks(self.step * self._step_rows),
            "follows": isinstance(self._begun, Follower),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. Its epoch keeps the samples that it began with, though the datasets grew."""
        require("datasets" in state, "the state is from patchweave 0.1; start an epoch with set_epoch(state['epoch'])")
        marks, settings = state["datasets"], self._settings()
        for name, value in settings.items():
            saved = state["settings"].get(name)
            require(saved == value, f"the state was saved with {name} {saved}, and this loader has {value}")
        begun: Schedule | Follower
        if state["follows"]:
            begun = self._follower(self.datasets[0])
            begun.refuse_changed(marks[0])
        else:
            begun = Schedule(self._schedule(-1).datasets, self._recipe, marks)
        self.epoch, self.step, self._is_restored = int(state["epoch"]), int(state["step"]), True
        self._begun, self._keeps_epoch = begun if self.step or state["follows"] else None, False

    @property
    def _step_rows(self) -> int:
        return self.batch_size * self.world_size

    def _settings(self) -> dict[str, Any]:
        """Everything but the samples that the order depends on."""
        recipe = self._schedule(self.epoch).recipe
        settings = dataclasses.asdict(recipe) | {"weights": recipe.weights and list(recipe.weights)}
        return settings | {"global_batch_size": self._step_rows, "datasets": len(self.datasets)}

    def _open(self, datasets: list[Dataset]) -> Schedule:
        self._whole = Schedule(datasets, self._recipe)
        self._refuse_unsuitable(datasets[0])
        return self._whole

    def _refuse_unsuitable(self, dataset: Dataset) -> None:
        refuse_transform_without_pixels(dataset, self._transform)
        if self._preset:
            refuse_mismatch(None if self._preset == "model" else self._preset, dataset.manifest, self._recipe.pack)

    def _follower(self, given: Location | Dataset, cache_dir: Location | None = None, cache_bytes: int = 0) -> Follower:
        if isinstance(given, Dataset):
            return Follower(given.root, given.snapshot.cache, given.steps, self._recipe, self._timeout)
        return Follower(files.absolute(given), cache_at(cache_dir, cache_bytes), (), self._recipe, self._timeout)

    def _schedule(self, epoch: int) -> Schedule | Follower:
        if self._begun is not None and epoch == self.epoch:
            return self._begun
        if self._whole is None:
            assert isinstance(self._begun, Follower)
            return self._open([self._begun.current()])
        return self._whole

    def _begin(self, epoch: int) -> None:
        if isinstance(self._begun, Follower):
            self._open([self._begun.current()])
        self.epoch, self.step, self._begun, self._is_restored = epoch, 0, None, False

    def _steps(self, epoch: int) -> int:
        return self._schedule(epoch).plan(epoch, self._step_rows).steps(self._step_rows)

    def _moves_on(self) -> bool:
        """Whether the last loop took the whole epoch without asking for more, so that the next starts a new one."""
        is_open = isinstance(self._begun, Follower) and not self._begun.has_ended
        return not (self._keeps_epoch or is_open) and self.step > 0 and self.step >= self._steps(self.epoch)

    def _coming_steps(self) -> range:
        """The steps of this epoch that can be made now. While a build runs, it waits until there is a whole one."""
        if isinstance(self._begun, Follower):
            self._refuse_unsuitable(self._begun.datasets[0])
            self._begun.wait_for((self.step + 1) * self._step_rows)
            if not self._begun.has_ended:
                return range(self.step, self._begun.plan(self.epoch, self._step_rows).rows // self._step_rows)
        return range(self.step, self._steps(self.epoch))
