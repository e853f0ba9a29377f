"""The pictures that the `encoded` store holds."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.media.canvas import Canvas, Pixels, Scaling, Size
from patchweave.media.drawing import resize_steps, whole_canvas
from patchweave.media.image.header import probe_image
from patchweave.media.image.metadata import without_metadata
from patchweave.media.items import Probe, decode, probe
from patchweave.samples import Blob, Media
from patchweave.sources.blobs import open_blob

_ONE_PIXEL = Canvas(Scaling((1, 1), "nearest"), (0, 0, 1, 1))


def frame_file(frame: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "WEBP", lossless=True, quality=0, method=0)
    return file.getvalue()


def read_frame(data: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(data), formats=["WEBP"]).convert("RGB"))


def image_file(item: Probe, canvases: Sequence[Canvas], limits: SourceSettings) -> bytes:
    """Return a file without metadata, from which `read_image` gives the pixels that the source gives."""
    blob, size = item.media.blobs[0], (item.facts.width, item.facts.height)
    if item.header is None:  # a video, of which only the first frame may be kept
        ((frame,),) = decode(item, (0,), [whole_canvas(canvases, size)], limits)
        Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    try:
        with open_blob(blob) as source:
            data = without_metadata(source.read(blob.size), item.header)
        for canvas in canvases:
            resize_steps(canvas.scaling, size)  # refuses a picture that is too thin
    except SampleError as error:
        raise SampleError(*error.rejection.at(blob.name)) from None
    # What would fail in training must be rejected now. One pixel proves the file at the least cost.
    read_image(blob.name, data, size, [_ONE_PIXEL])
    return data


def has_metadata(data: bytes, num_pixels: int) -> bool:
    """Tell whether a stored picture holds more than `image_file` would keep of it."""
    try:
        return without_metadata(data, probe_image(io.BytesIO(data), num_pixels)) != data
    except SampleError:  # such as a whole video that was named as an image
        return True


def read_image(name: str, data: bytes, size: Size, canvases: Sequence[Canvas]) -> list[Pixels]:
    """Decode a stored image onto each canvas, through the decoders that a build uses."""
    # The build has accepted this picture, perhaps under raised limits. A video's frame was scaled, perhaps up.
    pixels = max(width * height for width, height in (size, canvases[0].scaling.size))
    limits = SourceSettings(max_image_pixels=pixels, max_image_bytes=len(data))
    item = probe(Media("image", name, (Blob(name, size=len(data), data=data),)), limits)
    return next(decode(item, (0,), canvases, limits))
