"""The `patches` store: resized pixels as uint8, cut into patches."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from msgspec.structs import replace
from numpy.typing import NDArray

from patchweave.config.settings import DatasetSettings
from patchweave.embed.patches import patchify, repeat_in_time, unpatchify
from patchweave.media.canvas import Pixels
from patchweave.plan.geometry import View
from patchweave.plan.profile import Profile
from patchweave.stores.base import ArrayStore
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.scratch import Scratch
from patchweave.stores.source import PlannedItem


class PatchStore(ArrayStore):
    """Where a time step has several frames, format 2 holds an image's one frame, and format 1 a copy for each."""

    name = batch_key = "patches"
    has_pixels = True

    @classmethod
    def for_build(cls, profile: Profile, settings: DatasetSettings) -> Self:
        return cls(profile.patching, profile.patching.patch_length, format_version=2 if profile.temporal > 1 else 1)

    @classmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        """Take an image to have as many patches as a video's time step."""
        steps = sums["images"] + sums["frames"] / profile.temporal
        frames_a_step = (sums["images"] + sums["frames"]) / steps if steps else 0
        return round(sums["patches"] * frames_a_step * 3 * profile.patch**2)

    @property
    def entry_width(self) -> int:
        return self._one_frame.width if self.format_version > 1 else self.width

    def max_bytes(self, item: PlannedItem) -> int:
        return ArrayStore.max_bytes(self._writer_of(item.record), item)

    def make(self, item: PlannedItem, scratch: Scratch, offset: int) -> list[int]:
        return ArrayStore.make(self._writer_of(item.record), item, scratch, offset)

    def make_view(self, frames: Sequence[Pixels], view: View) -> NDArray[Any]:
        return patchify(frames, self.patching, self.patching.order)

    def values(self, record: ItemRecord, payload: Payload) -> NDArray[Any]:
        reader = self._reader_of(record, payload)
        patches = ArrayStore.values(reader, record, payload)
        return patches if reader is self else repeat_in_time(patches, self.patching)

    def pixels(self, record: ItemRecord, payload: Payload, frames: Sequence[int]) -> list[list[Pixels]]:
        reader = self._reader_of(record, payload)
        patches, pictures = ArrayStore.values(reader, record, payload), []
        for step, frame in (divmod(number, self.patching.temporal) for number in frames):
            start, views = step * record.step_patches, []
            for view in record.views:
                stop = start + view.rows * view.columns
                views.append(unpatchify(patches[start:stop], (1, view.rows, view.columns), reader.patching)[frame])
                start = stop
            pictures.append(views)
        return pictures

    def has_right_size(self, record: ItemRecord, payload: Payload) -> bool:
        return ArrayStore.has_right_size(self._reader_of(record, payload), record, payload)

    @functools.cached_property
    def _one_frame(self) -> "PatchStore":
        return PatchStore(replace(self.patching, temporal=1), self.width // self.patching.temporal)

    def _writer_of(self, record: ItemRecord) -> "PatchStore":
        return self._one_frame if record.kind == "image" and self.entry_width < self.width else self

    def _reader_of(self, record: ItemRecord, payload: Payload) -> "PatchStore":
        """Go by the size, since an item may have been taken over from a dataset of format 1."""
        is_one_frame = record.kind == "image" and len(payload.data) < record.step_patches * self.width
        return self._one_frame if is_one_frame else self
