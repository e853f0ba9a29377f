"""What every store does, and the part that the stores of one array an item have in common."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchweave.config.settings import DatasetSettings
from patchweave.errors import UsageError
from patchweave.media.canvas import Pixels
from patchweave.plan.facts import Integers
from patchweave.plan.geometry import View
from patchweave.plan.profile import Patching, Profile
from patchweave.stores.arrays import as_arrow, as_numpy
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.scratch import Scratch
from patchweave.stores.source import PlannedItem


@dataclass(frozen=True, eq=False)
class Store(ABC):
    """How items are made, stored and read back. Only one from `for_build` holds the weights that making needs."""

    name: ClassVar[str]  # of the store, and of its column
    batch_key: ClassVar[str]  # under which a batch holds `values`
    dtype: ClassVar[Any] = np.uint8  # of `values`
    has_pixels: ClassVar[bool] = False
    has_encoder: ClassVar[bool] = False  # if so, a second task turns the items of `first_stage` into its own

    patching: Patching
    width: int  # of a row of `values`
    weights_sha256: str | None = None
    format_version: int = field(default=1, kw_only=True)  # the form in which items are written

    @classmethod
    def for_build(cls, profile: Profile, settings: DatasetSettings) -> Self:
        """Check that the store suits the profile, and load the weights that it needs."""
        return cls(profile.patching, profile.patching.patch_length)

    @property
    def first_stage(self) -> "Store":
        """The store that decoding tasks make."""
        return self

    def encode(self, items: Sequence[tuple[ItemRecord, Payload]], scratch: Scratch) -> Iterator[Payload]:
        """Turn items of `first_stage` into this store's. Each payload is valid until the next is asked for."""
        return (payload for _, payload in items)

    @classmethod
    @abstractmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        """Estimate the disk that items would take, from the sums of their budget's columns."""

    @classmethod
    def estimate_range(cls, profile: Profile, sums: Mapping[str, int]) -> tuple[int, int]:
        """Return the least and the most to expect, for a store whose size depends on what the items show."""
        return (cls.estimate_bytes(profile, sums),) * 2

    @abstractmethod
    def max_bytes(self, item: PlannedItem) -> int:
        """Return the room that `make` needs."""

    @abstractmethod
    def make(self, item: PlannedItem, scratch: Scratch, offset: int) -> list[int]:
        """Decode an item, write what is kept of it into `scratch`, and return where its pieces end."""

    @abstractmethod
    def to_column(self, data: NDArray[np.uint8], piece_edges: Integers, item_edges: Integers) -> Any:
        """Wrap items' bytes as an Arrow column. `piece_edges` count bytes, and `item_edges` count pieces."""

    @abstractmethod
    def edges_of(self, column: Any) -> tuple[Integers, Integers]:
        """Return the two kinds of edges that `to_column` was given."""

    @abstractmethod
    def values(self, record: ItemRecord, payload: Payload) -> NDArray[Any]:
        """Return (patches, width), step by step and view by view."""

    def pixels(self, record: ItemRecord, payload: Payload, frames: Sequence[int]) -> list[list[Pixels]]:
        """Return the views of those frames, as the model gets them before normalising."""
        raise UsageError(f"the {self.name} store holds no pixels; build with --store patches or encoded")

    def may_pass_on(self, record: ItemRecord, payload: Payload) -> bool:
        """Tell whether another dataset may take a stored item as it is."""
        return True

    @abstractmethod
    def problem_with(self, record: ItemRecord, payload: Payload) -> str | None:
        """Say what is wrong with a stored item, if anything."""


@dataclass(frozen=True, eq=False)
class ArrayStore(Store):
    """Keeps `width` numbers for each patch."""

    @abstractmethod
    def make_view(self, frames: Sequence[Pixels], view: View) -> NDArray[Any]:
        """Return (patches, width) for one view of the frames of one time step."""

    @property
    def entry_width(self) -> int:
        """The length of the column's inner lists."""
        return self.width

    @property
    def row_bytes(self) -> int:
        return self.width * int(np.dtype(self.dtype).itemsize)

    def max_bytes(self, item: PlannedItem) -> int:
        return item.record.steps * item.record.step_patches * self.row_bytes

    def make(self, item: PlannedItem, scratch: Scratch, offset: int) -> list[int]:
        record = item.record

        def write(steps: range) -> Iterator[int]:
            place, frames = offset + steps.start * record.step_patches * self.row_bytes, item.frames(steps)
            while step := list(itertools.islice(frames, self.patching.temporal)):
                for view, pictures in zip(record.views, zip(*step, strict=True), strict=True):
                    place = scratch.write(place, self.make_view(pictures, view))
            yield place - offset

        return [max(item.in_stretches(write))]

    def to_column(self, data: NDArray[np.uint8], piece_edges: Integers, item_edges: Integers) -> Any:
        values = as_arrow(data.view(self.dtype))
        offsets = as_arrow(piece_edges // (self.entry_width * values.type.byte_width))
        return pa.LargeListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(values, self.entry_width))

    def edges_of(self, column: Any) -> tuple[Integers, Integers]:
        entry_bytes = column.type.value_type.list_size * np.dtype(self.dtype).itemsize
        return as_numpy(column.offsets, np.int64) * entry_bytes, np.arange(len(column) + 1)

    def values(self, record: ItemRecord, payload: Payload) -> NDArray[Any]:
        return np.reshape(payload.data.view(self.dtype), (-1, self.width))

    def has_right_size(self, record: ItemRecord, payload: Payload) -> bool:
        return len(payload.data) == record.steps * record.step_patches * self.row_bytes

    def problem_with(self, record: ItemRecord, payload: Payload) -> str | None:
        if not self.has_right_size(record, payload):
            return "does not have the size that its grid gives"
        if self.dtype != np.float16 or not len(payload.data):
            return None
        # As integers, which is many times faster: infinities and NaNs are the largest of each sign.
        is_finite = payload.data.view(np.int16).max() < 0x7C00 and payload.data.view(np.uint16).max() < 0xFC00
        return None if is_finite else "has values that are not finite"
