"""An item as a store keeps it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from patchweave.plan.geometry import View
from patchweave.samples import Kind


class ItemRecord(Struct, frozen=True):
    """A row of a media table, without its stored array."""

    kind: Kind
    source: str
    width: int  # as displayed, before resizing
    height: int
    steps: int
    views: tuple[View, ...]  # of each time step
    frame_seconds: tuple[float, ...]
    step_seconds: float

    @property
    def grid(self) -> tuple[int, int, int]:
        """Time steps, and the rows and columns of patches in the first view."""
        return self.steps, self.views[0].rows, self.views[0].columns

    @property
    def step_patches(self) -> int:
        return sum(view.rows * view.columns for view in self.views)


@dataclass(frozen=True, slots=True)
class Payload:
    """An item's stored bytes: one array, or for `encoded` a file for each picture."""

    data: NDArray[np.uint8]
    piece_ends: Sequence[int]  # where each array or file stops
    release: Callable[[], None] | None = None  # drops the pages of a mapped file that have been read
