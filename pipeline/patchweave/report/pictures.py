"""A few frames of a stored item, as the model gets them."""

import base64
import functools
import io
from dataclasses import dataclass

import msgspec
import numpy as np
from PIL import Image

from patchweave.embed.patches import unpatchify
from patchweave.errors import PatchweaveError
from patchweave.loading.dataset import Dataset, StoredItem, StoredSample
from patchweave.loading.encoded import decode_stored
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.media.items import decode, probe
from patchweave.options import Options
from patchweave.plan.facts import VideoFacts
from patchweave.plan.geometry import Placement
from patchweave.run.receipts import Receipt, read_receipt
from patchweave.samples import Media
from patchweave.shards.schema import Payload
from patchweave.storage import files

_FILMSTRIP_FRAMES = 6


@dataclass(frozen=True, slots=True)
class Picture:
    uri: str
    seconds: float


def pictures_of(sample: StoredSample, number: int) -> list[Picture]:
    """Empty where the store has no pixels and the source is gone or has changed."""
    item = sample.media[number]
    count = len(item.frame_seconds)
    chosen = np.unique(np.linspace(0, count - 1, min(count, _FILMSTRIP_FRAMES)).round().astype(int)).tolist()
    try:
        is_stored = item.manifest.store in ("patches", "encoded")
        frames = (
            [_stored_frame(item, index) for index in chosen] if is_stored else _source_frames(sample, number, chosen)
        )
    except (PatchweaveError, OSError, LookupError, msgspec.ValidationError):
        return []
    side = 320 if item.kind == "image" else 200
    return [
        Picture(_data_uri(frame, side), item.frame_seconds[index]) for index, frame in zip(chosen, frames, strict=False)
    ]


def _stored_frame(item: StoredItem, index: int) -> Pixels:
    patching, payload = item.manifest.patching, item.payload
    if item.manifest.store == "encoded":
        start, stop = (0, *payload.file_ends)[index : index + 2]
        frames, index = decode_stored(item.record, Payload(payload.data[start:stop], [stop - start]), patching), 0
    else:
        step, index = divmod(index, patching.temporal)
        frames = unpatchify(payload.data.reshape(item.grid[0], -1)[step], (1, *item.grid[1:]), patching)
    return np.asarray(frames[index])


@functools.lru_cache(maxsize=2)
def _receipt(dataset: Dataset, number: int) -> Receipt:
    return read_receipt(dataset.root, number)


def _source_frames(sample: StoredSample, number: int, chosen: list[int]) -> list[Pixels]:
    dataset, item = sample.dataset, sample.media[number]
    position, row = dataset.locate(sample.index)
    shard = dataset.manifest.shards[position]
    receipt = _receipt(dataset, shard.number)
    media = msgspec.convert(receipt.origins[dataset.sample_table(position).columns(row)["item_rows"][number]], Media)
    for blob in media.blobs:
        entry = files.stat(blob.location) if blob.location else None
        is_whole_file = blob.offset is None and not blob.inner
        if (
            receipt.shard != shard
            or not entry
            or entry.modified_ns != blob.modified_ns
            or (is_whole_file and entry.size != blob.size)
        ):
            return []
    found = probe(media, Options())
    indices = [0]
    if isinstance(found.facts, VideoFacts):
        times = found.facts.ticks * float(found.facts.tick_seconds)
        indices = np.searchsorted(times, np.array(item.frame_seconds)[chosen] - 1e-6).tolist()
    canvas = canvas_for(item.manifest.patching, *item.grid[1:], Placement(*item.record.placement))
    return list(decode(found, indices, canvas, Options()))


def _data_uri(frame: Pixels, side: int) -> str:
    image, file = Image.fromarray(frame), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
