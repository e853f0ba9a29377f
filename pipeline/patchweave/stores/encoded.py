"""The `encoded` store: an image's source file, or a video's resized frames as lossless WebP."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchweave.embed.patches import patchify
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.plan.facts import Integers
from patchweave.plan.profile import Profile
from patchweave.stores.base import Store, as_arrow, as_numpy
from patchweave.stores.items import ItemRecord, ItemSource, Payload
from patchweave.stores.scratch import Scratch


class EncodedStore(Store):
    name, batch_key = "encoded", "patches"
    has_pixels = True

    @classmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        """A video's frames are taken to shrink to half."""
        frames_share = sums["frames"] / max(1, sums["frames"] + sums["images"])
        return sums["image_bytes"] + int(sums["patches"] * profile.patching.patch_length * frames_share / 2)

    def max_bytes(self, item: ItemSource) -> int:
        record = item.record
        # Lossless coding can make noise a little larger.
        frame_bytes = 2 * record.step_patches * self.width + 1024 * len(record.views)
        return item.source_size if record.kind == "image" else len(record.frame_seconds) * frame_bytes

    def make(self, item: ItemSource, scratch: Scratch, offset: int) -> list[int]:
        from patchweave.media.image.stored import to_lossless  # the loader of other stores does without Pillow

        ends = [offset]
        # An image is decoded too, so that a damaged one is rejected now and not met in training.
        for views in item.decode(slice(None)):
            for data in map(to_lossless, views) if item.record.kind == "video" else [item.read_source()]:
                ends.append(scratch.write(ends[-1], np.frombuffer(data, np.uint8)))
        return [end - offset for end in ends[1:]]

    def to_column(self, data: NDArray[np.uint8], piece_edges: Integers, item_edges: Integers) -> Any:
        buffers = [None, pa.py_buffer(piece_edges), pa.py_buffer(data)]
        pictures = pa.Array.from_buffers(pa.large_binary(), len(piece_edges) - 1, buffers)
        return pa.LargeListArray.from_arrays(as_arrow(item_edges), pictures)

    def edges_of(self, column: Any) -> tuple[Integers, Integers]:
        return np.frombuffer(column.values.buffers()[1], np.int64), as_numpy(column.offsets, np.int64)

    def values(self, record: ItemRecord, payload: Payload) -> NDArray[Any]:
        frames, temporal = self.pixels(record, payload, range(len(record.frame_seconds))), self.patching.temporal
        steps = (frames[first : first + temporal] for first in range(0, len(frames), temporal))
        views = (view for step in steps for view in zip(*step, strict=True))
        return np.concatenate([patchify(view, self.patching, self.patching.order) for view in views])

    def pixels(self, record: ItemRecord, payload: Payload, frames: Sequence[int]) -> list[list[Pixels]]:
        from patchweave.media.image.stored import decode_stored, from_lossless

        edges, views = (0, *payload.piece_ends), len(record.views)

        def piece(number: int) -> bytes:
            return payload.data[edges[number] : edges[number + 1]].tobytes()

        if record.kind == "video":
            return [[from_lossless(piece(frame * views + view)) for view in range(views)] for frame in frames]
        canvases = [canvas_for(self.patching, view) for view in record.views]
        return [decode_stored(record.source, piece(0), record.width * record.height, canvases)]

    def problem_with(self, record: ItemRecord, payload: Payload) -> str | None:
        expected = len(record.frame_seconds) * len(record.views) if record.kind == "video" else 1
        return None if len(payload.piece_ends) == expected else "does not have a file for each frame"
