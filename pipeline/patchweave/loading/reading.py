"""Reads the samples of a planned row: their windows, attachment and items."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchweave.loading.augmenting import augment
from patchweave.loading.batches import Pack, Segment
from patchweave.loading.dataset import Dataset
from patchweave.loading.items import Transform
from patchweave.loading.order import DRAWS, EpochPlan, random_bits
from patchweave.loading.recipe import Recipe, require
from patchweave.loading.windows import choose_window
from patchweave.sequence.attachment import attach_next, attach_previous

_TRIES = 32  # windows of a sample, or samples of an epoch, that are searched for one with a label


@dataclass(frozen=True, slots=True, eq=False)
class EpochReader:
    plan: EpochPlan
    datasets: Sequence[Dataset]
    recipe: Recipe
    epoch: int
    transform: Transform | None

    def pack(self, row: int) -> Pack:
        """A row of the plan. Past its last row, packs are empty."""
        members = range(*self.plan.row_starts[row : row + 2].tolist()) if row < self.plan.rows else ()
        return Pack([self._segment(member) for member in members])

    def packs(self, rows: range) -> list[Pack]:
        """One rank's rows for a step. If the epoch ends without a label for it, one sample is repeated."""
        packs = [self.pack(row) for row in rows]
        if rows.stop > self.plan.rows and not any(segment.has_label for pack in packs for segment in pack.segments):
            members = ((rows.start + number) % len(self.plan.places) for number in range(_TRIES))
            # A batch with no label has a loss of NaN, which would ruin the weights of every rank.
            segment = next((s for s in map(self._segment, members) if s.has_label), None) or self._segment(0)
            packs[max(0, self.plan.rows - rows.start)] = Pack([segment], is_repeat=True)
        return packs

    def _segment(self, member: int) -> Segment:
        recipe, snapshot = self.recipe, self.datasets[self.plan.sources[member]].snapshot
        shard, row = snapshot.locate(int(self.plan.places[member]))
        table = snapshot.sample_table(shard)
        columns, sample_id = table.columns(row), table.ids[row].as_py()
        is_random = recipe.window or recipe.next_image_probability
        first, direction, *others = (
            random_bits(1 + _TRIES, recipe.seed, DRAWS, self.epoch, member).tolist() if is_random else (0, 0)
        )
        span, shown = self._window(columns, [first, *others]) if recipe.window else (slice(0, None), slice(0, None))
        starts, stops = ((columns[name][shown] - span.start).tolist() for name in ("item_starts", "item_stops"))
        ids = columns["input_ids"][span]
        attaches_next = direction < recipe.next_image_probability * 2**64
        attachment = attach_next(stops, len(ids)) if attaches_next else attach_previous(starts, len(ids))
        media = [snapshot.item(shard, media_row) for media_row in columns["item_rows"][shown].tolist()]
        if self.transform:
            key = (recipe.seed, self.epoch, xxhash.xxh3_64_intdigest(sample_id.encode()))
            media = [augment(item, self.transform, (*key, n)) for n, item in enumerate(media, shown.start)]
        types, loss_mask = columns["token_types"][span], columns["loss_mask"][span]
        return Segment(sample_id, ids, types, loss_mask, attachment, starts, stops, media)

    def _window(self, columns: dict[str, NDArray[np.integer]], draws: list[int]) -> tuple[slice, slice]:
        """The first of some random windows that has a label, or else the last."""
        edges = (len(columns["input_ids"]), columns["item_starts"].tolist(), columns["item_stops"].tolist())
        for draw in draws:
            span, shown = choose_window(*edges, self.recipe.context, self.recipe.max_items, draw)
            if columns["loss_mask"][span][1:].any():
                break
        return span, shown


def refuse_transform_without_pixels(dataset: Dataset, transform: Transform | None) -> None:
    require(
        transform is None or dataset.store.has_pixels,
        f"transform needs pixels, and the {dataset.store.name} store holds none; build with --store patches or encoded",
    )
