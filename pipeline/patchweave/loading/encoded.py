"""Pixels from the `encoded` store, through the same decoders that a build uses."""

import io
import itertools

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchweave.media.canvas import canvas_for
from patchweave.media.items import decode, probe
from patchweave.options import Options
from patchweave.plan.geometry import Placement
from patchweave.plan.profile import Patching
from patchweave.samples import Blob, Media
from patchweave.shards.schema import ItemRecord, Payload


def decode_stored(record: ItemRecord, payload: Payload, patching: Patching) -> NDArray[np.uint8]:
    stored = [payload.data[start:stop].tobytes() for start, stop in itertools.pairwise((0, *payload.file_ends))]
    if record.kind == "video":
        return np.stack([np.asarray(Image.open(io.BytesIO(data), formats=["WEBP"]).convert("RGB")) for data in stored])
    # The build has accepted this picture, perhaps under raised limits.
    limits = Options(max_image_pixels=record.width * record.height, max_image_bytes=len(stored[0]))
    item = probe(Media("image", record.source, (Blob(record.source, size=len(stored[0]), data=stored[0]),)), limits)
    canvas = canvas_for(patching, record.grid[1], record.grid[2], Placement(*record.placement))
    return np.stack(list(decode(item, (0,), canvas, limits)))
