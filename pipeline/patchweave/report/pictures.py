"""A few frames of a stored item, as the model gets them."""

import base64
import io

import msgspec
import numpy as np
from PIL import Image

from patchweave.config.settings import SourceSettings
from patchweave.errors import PatchweaveError
from patchweave.loading.dataset import StoredSample
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.media.items import decode, probe
from patchweave.plan.facts import VideoFacts
from patchweave.state.receipts import origin_of_item
from patchweave.storage import files

_FILMSTRIP_FRAMES = 6


def pictures_of(sample: StoredSample, number: int) -> list[tuple[str, float]]:
    """Data URIs and times of some frames, or none if the store has no pixels and the source is gone or changed."""
    item = sample.media[number]
    count = len(item.frame_seconds)
    chosen = np.unique(np.linspace(0, count - 1, min(count, _FILMSTRIP_FRAMES)).round().astype(int)).tolist()
    try:
        if item.store.has_pixels:
            frames = [views[0] for views in item.store.pixels(item.record, item.payload, chosen)]
        else:
            frames = _source_frames(sample, number, chosen)
    except (PatchweaveError, OSError, LookupError, msgspec.ValidationError):
        return []
    side = 320 if item.kind == "image" else 200
    return [(_data_uri(frame, side), item.frame_seconds[index]) for index, frame in zip(chosen, frames, strict=False)]


def _source_frames(sample: StoredSample, number: int, chosen: list[int]) -> list[Pixels]:
    dataset, item = sample.dataset, sample.media[number]
    position, row = dataset.locate(sample.index)
    shard = dataset.manifest.shards[position]
    media = origin_of_item(dataset.root, shard, int(dataset.sample_table(position).columns(row)["item_rows"][number]))
    if media is None:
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
    canvas = canvas_for(item.store.patching, item.record.views[0])
    return [views[0] for views in decode(found, indices, [canvas], SourceSettings())]


def _data_uri(frame: Pixels, side: int) -> str:
    image, file = Image.fromarray(frame), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
