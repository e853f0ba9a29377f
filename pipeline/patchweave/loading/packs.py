"""A dataset as training rows with their collator, for `Trainer` or any `DataLoader`. Needs the `torch` extra."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Dataset as TorchDataset

from patchweave.errors import DatasetError
from patchweave.loading.batches import Batch, ModelInputs, Pack, lay_out
from patchweave.loading.dataset import Dataset
from patchweave.loading.items import Transform
from patchweave.loading.presets import model_inputs, refuse_mismatch
from patchweave.loading.pytorch import to_torch
from patchweave.loading.reading import EpochReader, refuse_transform_without_pixels
from patchweave.loading.recipe import Recipe, context_of
from patchweave.loading.schedule import Schedule
from patchweave.loading.snapshot import Snapshot
from patchweave.shards.manifest import read_manifest


class Packs(TorchDataset[Pack]):
    """The same packs in every epoch; the sampler shuffles them. Only windows and transforms are drawn anew."""

    def __init__(
        self,
        dataset: Dataset,
        context: int | str | None,
        *,
        pack: bool,
        seed: int,
        max_items: int | None,
        window: bool,
        transform: Transform | None,
    ) -> None:
        refuse_mismatch(None, dataset.manifest, pack)
        refuse_transform_without_pixels(dataset, transform)
        self._recipe = Recipe(context_of(context), pack, max_items, shuffle=pack, seed=seed, window=window)
        self._schedule, self._transform = Schedule([dataset], self._recipe), transform
        snapshot = dataset.snapshot
        self._origin = (
            snapshot.root,
            snapshot.cache,
            len(snapshot.shards),
            snapshot.digest(snapshot.shards),
            dataset.steps,
        )
        self._length = self._schedule.plan(0, 1).rows
        self._epoch = torch.zeros((), dtype=torch.int64)
        self._epoch.share_memory_()  # type: ignore[no-untyped-call]  # so that persistent workers see it change

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the plan and the list of shards, which grow with the dataset. A worker works them out again."""
        return {name: value for name, value in vars(self).items() if name != "_schedule"}

    def __repr__(self) -> str:
        return f"Packs({self._origin[0]!r}, {len(self):,} rows of up to {self._schedule.recipe.context:,})"

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Pack:
        schedule = self._schedule
        reader = EpochReader(schedule.plan(0, 1), schedule.datasets, schedule.recipe, int(self._epoch), self._transform)
        return reader.pack(range(len(self))[operator.index(index)])

    def collate(self, packs: Sequence[Pack]) -> Batch:
        """The keyword arguments of the model's `forward`, with labels, padded to the longest of these packs."""
        manifest = self._schedule.datasets[0].manifest
        batch = lay_out(packs, manifest, max(pack.length for pack in packs))
        return to_torch(ModelInputs.of(model_inputs(batch, manifest), batch))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that seeds windows and transforms."""
        self._epoch.fill_(epoch)

    def epoch_callback(self) -> Any:
        """A callback with which `Trainer` names the epoch also on several ranks and after resuming."""
        from patchweave.loading.trainer import EpochCallback  # packs themselves do without transformers

        return EpochCallback(self.set_epoch)

    @functools.cached_property
    def _schedule(self) -> Schedule:
        root, cache, shards, digest, steps = self._origin
        snapshot = Snapshot(root, read_manifest(root), cache).first_shards(shards)
        if snapshot.digest(snapshot.shards) != digest:
            raise DatasetError(f"samples of {root} were edited or removed after these packs were made; pack it again")
        return Schedule([Dataset.of(snapshot, steps)], self._recipe)
