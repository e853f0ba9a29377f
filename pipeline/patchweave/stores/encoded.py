"""The `encoded` store: an image's file without its metadata, or a video's resized frames as lossless WebP."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchweave.embed.patches import patchify_item
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.plan.facts import Integers
from patchweave.plan.profile import Profile
from patchweave.stores.arrays import as_arrow, as_numpy
from patchweave.stores.base import Store
from patchweave.stores.items import ItemRecord, Payload
from patchweave.stores.scratch import Scratch
from patchweave.stores.source import PlannedItem

# What lossless WebP left of the frames of real clips, from a fixed camera on a plain scene to detailed animation.
_FRAME_SHARES = (0.06, 0.5)


class EncodedStore(Store):
    name, batch_key = "encoded", "patches"
    has_pixels = True

    @classmethod
    def estimate_bytes(cls, profile: Profile, sums: Mapping[str, int]) -> int:
        return sum(cls.estimate_range(profile, sums)) // 2

    @classmethod
    def estimate_range(cls, profile: Profile, sums: Mapping[str, int]) -> tuple[int, int]:
        video_share = sums["frames"] / max(1, sums["frames"] + sums["images"] * profile.temporal)
        frame_bytes = sums["patches"] * profile.patching.patch_length * video_share
        least, most = (sums["image_bytes"] + int(frame_bytes * share) for share in _FRAME_SHARES)
        return least, most

    def max_bytes(self, item: PlannedItem) -> int:
        # Twice the bytes is ample: lossless coding makes noise only a little larger.
        record, header = item.record, item.probe.header
        if record.kind == "video":
            return len(record.frame_seconds) * (2 * record.step_patches * self.width + 1024 * len(record.views))
        sizes = [(record.width, record.height)] + [item.canvases[0].scaling.size] * (header is None)
        pixels = 0 if header and header.format in ("JPEG", "PNG") else max(width * height for width, height in sizes)
        return 2 * (4 * pixels + (item.probe.media.blobs[0].size + len(header.icc) if header else 0)) + 4096

    def make(self, item: PlannedItem, scratch: Scratch, offset: int) -> list[int]:
        from patchweave.media.image.stored import frame_file, image_file  # the other stores' loaders need no Pillow

        def frame_files(steps: range) -> Iterator[bytes]:
            return (frame_file(view) for views in item.frames(steps) for view in views)

        is_video, ends = item.record.kind == "video", [offset]
        for data in (
            item.in_stretches(frame_files) if is_video else [image_file(item.probe, item.canvases, item.limits)]
        ):
            ends.append(scratch.write(ends[-1], np.frombuffer(data, np.uint8)))
        return [end - offset for end in ends[1:]]

    def to_column(self, data: NDArray[np.uint8], piece_edges: Integers, item_edges: Integers) -> Any:
        buffers = [None, pa.py_buffer(piece_edges), pa.py_buffer(data)]
        pictures = pa.Array.from_buffers(pa.large_binary(), len(piece_edges) - 1, buffers)
        return pa.LargeListArray.from_arrays(as_arrow(item_edges), pictures)

    def edges_of(self, column: Any) -> tuple[Integers, Integers]:
        return np.frombuffer(column.values.buffers()[1], np.int64), as_numpy(column.offsets, np.int64)

    def values(self, record: ItemRecord, payload: Payload) -> NDArray[Any]:
        return patchify_item(self.pixels(record, payload, range(len(record.frame_seconds))), self.patching)

    def pixels(self, record: ItemRecord, payload: Payload, frames: Sequence[int]) -> list[list[Pixels]]:
        from patchweave.media.image.stored import read_frame, read_image

        edges, views = (0, *payload.piece_ends), len(record.views)

        def piece(number: int) -> bytes:
            return payload.data[edges[number] : edges[number + 1]].tobytes()

        if record.kind == "video":
            return [[read_frame(piece(frame * views + view)) for view in range(views)] for frame in frames]
        canvases = [canvas_for(self.patching, view) for view in record.views]
        return [read_image(record.source, piece(0), (record.width, record.height), canvases)]

    def may_pass_on(self, record: ItemRecord, payload: Payload) -> bool:
        """Release 0.1 stored a photo with its EXIF, which a new dataset must not inherit."""
        from patchweave.media.image.stored import has_metadata

        return record.kind == "video" or not has_metadata(payload.data.tobytes(), record.width * record.height)

    def problem_with(self, record: ItemRecord, payload: Payload) -> str | None:
        expected = len(record.frame_seconds) * len(record.views) if record.kind == "video" else 1
        return None if len(payload.piece_ends) == expected else "does not have a file for each frame"
