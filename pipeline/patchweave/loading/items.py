"""A built sample's arrays, and its images and videos."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.patches import in_patch_order
from patchweave.plan.geometry import View
from patchweave.samples import Kind
from patchweave.sequence.attachment import dense_mask
from patchweave.stores.base import Store
from patchweave.stores.items import ItemRecord, Payload

# Takes (frames, height, width, 3) and a seeded generator, and returns pixels of the same shape.
Transform = Callable[[NDArray[np.uint8], np.random.Generator], NDArray[np.uint8]]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoredItem:
    record: ItemRecord
    payload: Payload
    store: Store

    def __repr__(self) -> str:
        return f"StoredItem({self.kind} {self.source!r}, {self.width}x{self.height}, grid {self.grid})"

    @property
    def kind(self) -> Kind:
        return self.record.kind

    @property
    def source(self) -> str:
        return self.record.source

    @property
    def width(self) -> int:
        return self.record.width

    @property
    def height(self) -> int:
        return self.record.height

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.record.grid

    @property
    def views(self) -> tuple[View, ...]:
        return self.record.views

    @property
    def frame_seconds(self) -> tuple[float, ...]:
        return self.record.frame_seconds

    @property
    def tokens(self) -> NDArray[Any]:
        """(patches, width): what the store holds for each patch, step by step and view by view."""
        return self.store.values(self.record, self.payload)

    def coordinates(self) -> NDArray[np.int64]:
        """(patches, 3): the time step of each row of `tokens`, and its row and column in its view."""
        steps, grids = self.record.steps, []
        for view in self.views:
            places = np.indices((steps, view.rows, view.columns)).transpose(1, 2, 3, 0).reshape(-1, view.columns, 3)
            grids.append(in_patch_order(places, self.store.patching.merge).reshape(steps, -1, 3))
        return np.concatenate(grids, axis=1).reshape(-1, 3)

    def view_pixels(self) -> list[NDArray[np.uint8]]:
        """For each view, (frames, height, width, 3), as the model gets them before normalising."""
        frames = self.store.pixels(self.record, self.payload, range(len(self.frame_seconds)))
        return [np.stack(view) if len(view) > 1 else view[0][None] for view in zip(*frames, strict=True)]

    def pixels(self) -> NDArray[np.uint8]:
        """(frames * views, height, width, 3): each frame's views in turn."""
        views = self.view_pixels()
        return views[0] if len(views) == 1 else np.stack(views, axis=1).reshape(-1, *views[0].shape[1:])


@dataclass(frozen=True, slots=True, eq=False)
class SampleArrays:
    id: str
    input_ids: NDArray[np.int32] = field(repr=False)
    attachment: NDArray[np.int16] = field(repr=False)
    loss_mask: NDArray[np.bool_] = field(repr=False)
    token_types: NDArray[np.uint8] = field(repr=False)
    roles: NDArray[np.uint8] = field(repr=False)
    item_starts: NDArray[np.int32] = field(repr=False)
    item_stops: NDArray[np.int32] = field(repr=False)
    media: tuple[StoredItem, ...]
    meta: dict[str, Any] = field(repr=False)  # the fields that `--keep` named

    def attachment_mask(self) -> NDArray[np.bool_]:
        """(positions, items): whether each position is attached to each item."""
        return dense_mask(self.attachment, len(self.media))
