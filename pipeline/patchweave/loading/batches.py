"""Copies the planned samples of some rows into one batch. docs/training.md describes each array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from patchweave.loading.dataset import Dataset
from patchweave.loading.mrope import mrope_positions
from patchweave.loading.windows import choose_window
from patchweave.sequence.assemble import TokenType
from patchweave.sequence.attachment import attach_next, attach_previous

Batch = dict[str, Any]

NO_LOSS = -100
_BYTES = pa.uint8()


@dataclass(frozen=True, slots=True)
class Member:
    dataset: Dataset
    index: int
    window_draw: int
    attaches_next: bool


def collate(rows: Sequence[Sequence[Member]], like: Dataset, context: int, max_items: int | None) -> Batch:
    manifest = like.manifest
    shape = (len(rows), context)
    batch: Batch = {name: np.zeros(shape, np.int64) for name in ("position_ids", "segment_ids", "attachment")}
    batch["input_ids"] = np.full(shape, manifest.control_ids["pad"], np.int64)
    batch["token_types"], batch["loss_mask"] = np.zeros(shape, np.uint8), np.zeros(shape, bool)
    if manifest.mrope:
        batch["mrope_position_ids"] = np.zeros((3, *shape), np.int64)
    batch["sample_ids"] = [[] for _ in rows]
    boundaries = [0]
    items: list[tuple[int, ...]] = []
    arrays = [np.zeros((0, manifest.width), like.store.dtype)]
    for row, members in enumerate(rows):
        start, items_before = 0, len(items)
        for member in members:
            start = _add_sample(batch, row, start, member, max_items, len(items) - items_before, items, arrays)
            boundaries.append(row * context + start)
        if start < context:  # padding is a segment of its own
            boundaries.append((row + 1) * context)

    table = np.array(items, np.int64).reshape(-1, 8)
    batch |= dict(zip(("item_rows", "item_numbers", "item_starts", "item_stops"), table.T.copy(), strict=False))
    batch["item_is_video"], batch["item_grids"] = table[:, 4] != 0, table[:, 5:].copy()
    batch["item_offsets"] = np.cumsum([len(array) for array in arrays])
    batch[like.store.batch_key] = _joined(arrays)
    batch["labels"] = np.where(batch["loss_mask"], batch["input_ids"], NO_LOSS)
    batch["cu_seqlens"] = np.array(boundaries, np.int32)
    return batch


def _add_sample(
    batch: Batch,
    row: int,
    offset: int,
    member: Member,
    max_items: int | None,
    items_in_row: int,
    items: list[tuple[int, ...]],
    arrays: list[Any],
) -> int:
    """Returns where the sample ends in the row."""
    dataset, manifest = member.dataset, member.dataset.manifest
    shard, sample_row = dataset.locate(member.index)
    table = dataset.sample_table(shard)
    columns = table.columns(sample_row)
    starts, stops = columns["item_starts"].tolist(), columns["item_stops"].tolist()
    context = batch["input_ids"].shape[1]
    window = choose_window(len(columns["input_ids"]), starts, stops, context, max_items, member.window_draw)
    shown, length = slice(window.first_item, window.stop_item), window.stop - window.start
    starts, stops = ([edge - window.start for edge in edges[shown]] for edges in (starts, stops))

    place = (row, slice(offset, offset + length))
    for name in ("input_ids", "token_types", "loss_mask"):
        batch[name][place] = columns[name][window.start : window.stop]
    batch["loss_mask"][row, offset] = False  # or the sample before would learn to predict it
    batch["sample_ids"][row].append(table.ids[sample_row].as_py())
    batch["segment_ids"][place] = len(batch["sample_ids"][row])
    batch["position_ids"][place] = np.arange(length)
    own = attach_next(stops, length) if member.attaches_next else attach_previous(starts, length)
    batch["attachment"][place] = own + (own > 0) * items_in_row if items_in_row else own

    merge, rotary = manifest.patching.merge, []
    for number, (media_row, start, stop) in enumerate(
        zip(columns["item_rows"][shown].tolist(), starts, stops, strict=True), 1
    ):
        media = dataset.media_table(shard)
        grid = media.grids[media_row].tolist()
        items.append((row, items_in_row + number, offset + start, offset + stop, media.is_video[media_row], *grid))
        arrays.append(dataset.item(shard, media_row).tokens)
        rate = manifest.mrope_ticks_per_second
        rotary.append((stop, grid[1] // merge, grid[2] // merge, rate * media.step_seconds[media_row] if rate else 1))
    if manifest.mrope:
        batch["mrope_position_ids"][:, row, place[1]] = mrope_positions(
            batch["token_types"][place] == TokenType.visual, rotary
        )
    return offset + length


def _joined(arrays: list[Any]) -> Any:
    """Arrow gives up the GIL once for the whole copy. NumPy does so for each array, and then waits to get it back."""
    flat = pa.concat_arrays([pa.Array.from_buffers(_BYTES, a.nbytes, [None, pa.py_buffer(a)]) for a in arrays])
    return np.frombuffer(flat.buffers()[1], arrays[0].dtype).reshape(-1, arrays[0].shape[1])
