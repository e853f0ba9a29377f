"""The `patches` store: resized pixels as uint8, cut into patches."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from patchweave.embed.patches import patchify, unpatchify
from patchweave.media.canvas import Pixels
from patchweave.plan.geometry import View
from patchweave.plan.profile import Profile
from patchweave.stores.base import ArrayStore
from patchweave.stores.items import ItemRecord, Payload


class PatchStore(ArrayStore):
    name = batch_key = "patches"
    has_pixels = True

    @classmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        return sums["patches"] * profile.patching.patch_length

    def make_view(self, frames: Sequence[Pixels], view: View) -> NDArray[Any]:
        return patchify(frames, self.patching, self.patching.order)

    def pixels(self, record: ItemRecord, payload: Payload, frames: Sequence[int]) -> list[list[Pixels]]:
        patches, pictures = self.values(record, payload), []
        for step, frame in (divmod(number, self.patching.temporal) for number in frames):
            start, views = step * record.step_patches, []
            for view in record.views:
                stop = start + view.rows * view.columns
                views.append(unpatchify(patches[start:stop], (1, view.rows, view.columns), self.patching)[frame])
                start = stop
            pictures.append(views)
        return pictures
