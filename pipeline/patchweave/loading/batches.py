"""Lays samples out as one batch. docs/training.md describes each array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchweave.loading.items import StoredItem
from patchweave.loading.mrope import mrope_positions
from patchweave.sequence.assemble import TokenType
from patchweave.shards.description import Description
from patchweave.stores.base import Store

Batch = dict[str, Any]

NO_LOSS = -100
_BYTES = pa.uint8()


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """A sample, or a window of one, as it goes into a row."""

    id: str
    input_ids: NDArray[np.int32]
    token_types: NDArray[np.uint8]
    loss_mask: NDArray[np.uint8]
    attachment: NDArray[np.integer]
    item_starts: list[int]
    item_stops: list[int]
    media: list[StoredItem]

    @property
    def has_label(self) -> bool:
        return bool(self.loss_mask[1:].any())


@dataclass(frozen=True, slots=True, eq=False)
class Pack:
    """The samples of one training row. It is no dict, since `Trainer` would remove a dict's keys."""

    segments: Sequence[Segment]
    is_repeat: bool = False  # the epoch has its sample elsewhere too

    def __repr__(self) -> str:
        return f"Pack({self.sample_ids}, {self.length:,} positions)"

    @property
    def sample_ids(self) -> list[str]:
        return [segment.id for segment in self.segments]

    @property
    def length(self) -> int:
        return sum(len(segment.input_ids) for segment in self.segments)


class ModelInputs(dict[str, Any]):
    """The keyword arguments of a model's `forward`. What the model would not take is in attributes."""

    sample_ids: list[list[str]]
    is_repeat: NDArray[np.bool_]

    @classmethod
    def of(cls, arguments: Batch, batch: Batch) -> "ModelInputs":
        inputs = cls(arguments)
        inputs.sample_ids, inputs.is_repeat = batch["sample_ids"], batch["is_repeat"]
        return inputs


def lay_out(packs: Sequence[Pack], description: Description, length: int) -> Batch:
    """A batch with rows of `length`. Its items are still unread, as a list under `media`."""
    shape = (len(packs), length)
    batch: Batch = {name: np.zeros(shape, np.int64) for name in ("position_ids", "segment_ids", "attachment")}
    batch["input_ids"] = np.full(shape, description.control_ids["pad"], np.int64)
    batch["token_types"], batch["loss_mask"] = np.zeros(shape, np.uint8), np.zeros(shape, bool)
    if description.mrope:
        batch["mrope_position_ids"] = np.zeros((3, *shape), np.int64)
    boundaries, items = [0], []
    for row, pack in enumerate(packs):
        offset = items_before = 0
        for number, segment in enumerate(pack.segments, 1):
            _place(batch, segment, row, offset, number, items_before, description)
            for item, start, stop in zip(segment.media, segment.item_starts, segment.item_stops, strict=True):
                items_before += 1
                items.append((row, items_before, offset + start, offset + stop, item.kind == "video", *item.grid))
            offset += len(segment.input_ids)
            boundaries.append(row * length + offset)
        if offset < length:  # padding is a segment of its own
            boundaries.append((row + 1) * length)

    table = np.array(items, np.int64).reshape(-1, 8)
    batch |= dict(zip(("item_rows", "item_numbers", "item_starts", "item_stops"), table.T.copy(), strict=False))
    batch["item_is_video"], batch["item_grids"] = table[:, 4] != 0, table[:, 5:].copy()
    batch["media"] = [item for pack in packs for segment in pack.segments for item in segment.media]
    batch["sample_ids"] = [pack.sample_ids for pack in packs]
    batch["is_repeat"] = np.array([pack.is_repeat for pack in packs])
    batch["labels"] = np.where(batch["loss_mask"], batch["input_ids"], NO_LOSS)
    batch["cu_seqlens"] = batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = np.array(boundaries, np.int32)
    batch["max_length_q"] = batch["max_length_k"] = int(np.diff(boundaries).max())
    return batch


def with_stored_rows(batch: Batch, store: Store) -> Batch:
    """Replace a batch's `media` with one array of what the store holds for them."""
    arrays = [np.zeros((0, store.width), store.dtype), *(item.tokens for item in batch["media"])]
    # Arrow gives up the GIL once for the whole copy. NumPy does so for each array, and then waits to get it back.
    flat = pa.concat_arrays([pa.Array.from_buffers(_BYTES, a.nbytes, [None, pa.py_buffer(a)]) for a in arrays])
    return {name: value for name, value in batch.items() if name != "media"} | {
        store.batch_key: np.frombuffer(flat.buffers()[1], store.dtype).reshape(-1, store.width),
        "item_offsets": np.cumsum([len(array) for array in arrays]),
    }


def _place(
    batch: Batch, segment: Segment, row: int, offset: int, number: int, items_before: int, description: Description
) -> None:
    """Write a segment's positions into a row, from `offset` on."""
    length = len(segment.input_ids)
    span = slice(offset, offset + length)
    for name in ("input_ids", "token_types", "loss_mask"):
        batch[name][row, span] = getattr(segment, name)
    batch["loss_mask"][row, offset] = False  # or the sample before would learn to predict it
    batch["segment_ids"][row, span] = number
    batch["position_ids"][row, span] = np.arange(length)
    own = segment.attachment
    batch["attachment"][row, span] = own + (own > 0) * items_before if items_before else own
    if description.mrope:
        merge, rate = description.patching.merge, description.mrope_ticks_per_second
        rotary = [
            (stop, item.grid[1] // merge, item.grid[2] // merge, rate * item.record.step_seconds if rate else 1)
            for item, stop in zip(segment.media, segment.item_stops, strict=True)
        ]
        batch["mrope_position_ids"][:, row, span] = mrope_positions(segment.token_types == TokenType.visual, rotary)
