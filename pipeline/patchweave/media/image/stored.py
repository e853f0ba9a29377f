"""The pictures that the `encoded` store holds."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from patchweave.config.settings import SourceSettings
from patchweave.media.canvas import Canvas, Pixels
from patchweave.media.items import decode, probe
from patchweave.samples import Blob, Media


def to_lossless(frame: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "WEBP", lossless=True, quality=0, method=0)
    return file.getvalue()


def from_lossless(data: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(data), formats=["WEBP"]).convert("RGB"))


def decode_stored(name: str, data: bytes, num_pixels: int, canvases: Sequence[Canvas]) -> list[Pixels]:
    """Decode an image's file onto each canvas, through the decoders that a build uses."""
    # The build has accepted this picture, perhaps under raised limits.
    limits = SourceSettings(max_image_pixels=num_pixels, max_image_bytes=len(data))
    (views,) = decode(
        probe(Media("image", name, (Blob(name, size=len(data), data=data),)), limits), (0,), canvases, limits
    )
    return views
