"""A few frames of a stored item, as the model gets them."""

import base64
import io
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from patchweave.config.settings import SourceSettings
from patchweave.errors import PatchweaveError
from patchweave.loading.dataset import StoredSample
from patchweave.loading.tiles import scales_of, stitch, tile_grid
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.media.items import decode, probe
from patchweave.plan.facts import VideoFacts
from patchweave.state.receipts import origin_of_item
from patchweave.storage import files

_FILMSTRIP_FRAMES = 6


def pictures_of(sample: StoredSample, number: int) -> list[dict[str, Any]]:
    """Some frames of an item at each of its scales, or none if neither the store nor the source has its pixels."""
    item = sample.media[number]
    count = len(item.frame_seconds)
    chosen = np.unique(np.linspace(0, count - 1, min(count, _FILMSTRIP_FRAMES)).round().astype(int)).tolist()
    try:
        is_stored = item.store.has_pixels
        frames = item.store.pixels(item.record, item.payload, chosen) if is_stored else _decode(sample, number, chosen)
    except (PatchweaveError, OSError, LookupError, msgspec.ValidationError):
        frames = []
    views, pictures = [np.stack(view) for view in zip(*frames, strict=True)], []
    for scale in scales_of(item.views) if frames else ():
        view, (rows, columns) = item.views[scale[0]], tile_grid(item.views, scale)
        grid = (
            {"rows": rows, "columns": columns} if rows * columns > 1 else {"rows": view.rows, "columns": view.columns}
        )
        for index, frame in zip(chosen, stitch(item.views, views, scale)[0], strict=False):
            uri = _data_uri(frame, 320 if item.kind == "image" else 200)
            pictures.append({"uri": uri, "seconds": item.frame_seconds[index], "is_tiled": rows * columns > 1} | grid)
    return pictures


def _decode(sample: StoredSample, number: int, chosen: list[int]) -> list[list[Pixels]]:
    """The views of some frames from the item's source, or none if that is gone or has changed."""
    dataset, item = sample.dataset, sample.media[number]
    shard, row = dataset.locate(sample.index)
    media_row = int(dataset.snapshot.sample_table(shard).columns(row)["item_rows"][number])
    if (media := origin_of_item(dataset.root, dataset.manifest.shards[shard], media_row)) is None:
        return []
    for blob in media.blobs:
        entry = files.stat(blob.location) if blob.location else None
        is_whole_file = blob.offset is None and not blob.inner
        if not entry or entry.modified_ns != blob.modified_ns or (is_whole_file and entry.size != blob.size):
            return []
    found = probe(media, SourceSettings())
    indices = [0]
    if isinstance(found.facts, VideoFacts):
        times = found.facts.ticks * float(found.facts.tick_seconds)
        indices = np.searchsorted(times, np.array(item.frame_seconds)[chosen] - 1e-6).tolist()
    canvases = [canvas_for(item.store.patching, view) for view in item.views]
    return list(decode(found, indices, canvases, SourceSettings()))


def _data_uri(frame: Pixels, side: int) -> str:
    image, file = Image.fromarray(frame), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
