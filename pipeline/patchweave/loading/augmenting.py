"""Applies a user's transform to an item's pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.patches import patchify_item
from patchweave.errors import UsageError
from patchweave.loading.items import StoredItem, Transform
from patchweave.loading.tiles import scales_of, stitch


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class AugmentedItem(StoredItem):
    augmented: list[NDArray[np.uint8]]

    def view_pixels(self) -> list[NDArray[np.uint8]]:
        return self.augmented

    @property
    def tokens(self) -> NDArray[Any]:
        return patchify_item(list(zip(*self.augmented, strict=True)), self.store.patching)


def augment(item: StoredItem, transform: Transform, entropy: Sequence[int]) -> AugmentedItem:
    """Transform each scale of an item as one picture, so that a flip or shift moves pixels from tile to tile.

    Every scale gets a generator in the same state, so that the tiles and their overview are changed alike.
    """
    views = item.view_pixels()
    for scale in scales_of(item.views):
        whole, boxes = stitch(item.views, views, scale)
        changed = np.asarray(transform(whole, np.random.default_rng(entropy)))
        if (changed.dtype, changed.shape) != (whole.dtype, whole.shape):
            raise UsageError(
                f"transform must return uint8 pixels of the shape that it was given, {whole.shape}, since the "
                f"sample's tokens depend on it; it returned {changed.dtype} of shape {changed.shape}"
            )
        for number, box in zip(scale, boxes, strict=True):
            views[number] = np.ascontiguousarray(changed[box])
    return AugmentedItem(item.record, item.payload, item.store, views)
