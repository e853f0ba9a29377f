"""Decodes a still picture with the quickest decoder that suits it, and scales it for its views."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import IO

import kornia_rs
import numpy as np
import simplejpeg
from PIL import Image

from patchweave.errors import SampleError
from patchweave.media import colour
from patchweave.media.canvas import Box, Canvas, Orientation, Pixels, Size
from patchweave.media.drawing import draw, resize_steps
from patchweave.media.image.calls import call_decoder, rejection_for
from patchweave.media.image.header import ImageHeader, open_image
from patchweave.media.image.opaque import load_opaque
from patchweave.media.resize import Resizable, SourceBox, resize_image
from patchweave.plan.facts import ImageFacts
from patchweave.plan.profile import Filter

_OPAQUE = 0xFF000000  # RGBA as one number. Screenshots have an alpha channel and do not use it.
_MISSING_PIXELS = re.compile(r"(?i)premature end|bad huffman|bad arithmetic|instead of RST")


def decode_image(
    header: ImageHeader, file: IO[bytes], indices: Sequence[int], canvases: Sequence[Canvas]
) -> Iterator[list[Pixels]]:
    """Yield the picture's one frame."""
    reduction = _jpeg_reduction(header.size, canvases) if header.format == "JPEG" else 1
    size = header.orientation.sides(*(math.ceil(side / reduction) for side in header.size))
    pixels = None
    if header.plain_mode and header.format == "JPEG":
        pixels = _decode_jpeg(file.read(), size if reduction > 1 else (0, 0))
    elif header.plain_mode:
        pixels = _decode_png(file.read(), size, header.plain_mode)
    if pixels is None or pixels.shape[1::-1] != size:  # the quick decoders leave anything odd to Pillow
        image = open_image(file, header.num_pixels, header.page)
        if reduction > 1:
            call_decoder(image.draft, None, (image.width // reduction, image.height // reduction))
        yield draw_image(image, header, canvases, reduction)
    elif header.plain_mode == "RGBA" and pixels.view("<u4").min() < _OPAQUE:
        yield draw_image(Image.fromarray(pixels), header, canvases)
    else:
        yield draw(canvases, header.size, functools.partial(_scale, pixels, header, reduction))


def draw_image(image: Image.Image, header: ImageHeader, canvases: Sequence[Canvas], reduction: int = 1) -> list[Pixels]:
    """Draw the current frame of an open image, whose decoder divides its sides by `reduction`."""
    image = load_opaque(image)
    if reduction == 1 and header.orientation.sides(*image.size) != header.size:
        raise SampleError("damaged", "its pixels do not have the size that its header gives")
    return draw(canvases, header.size, functools.partial(_scale, image, header, reduction))


def _jpeg_reduction(source: Size, canvases: Sequence[Canvas]) -> int:
    """Choose to decode at 1/2, 1/4 or 1/8. Down to twice the target, that moves pixels by a quarter of a level."""
    sizes = [resize_steps(canvas.scaling, source)[0] for canvas in canvases]
    spare = min(min(source[0] / width, source[1] / height) for width, height in sizes) / 2
    return next((reduction for reduction in (8, 4, 2) if reduction <= spare), 1)


def _decode_jpeg(data: bytes, min_size: Size) -> Pixels | None:
    """Decode strictly, since Pillow paints over missing data. None leaves the file to Pillow."""
    # Some cameras leave out the end marker. If pixels are missing too, the decoder still says so.
    whole = data if data.endswith(b"\xff\xd9") else data + b"\xff\xd9"
    try:
        return np.asarray(simplejpeg.decode_jpeg(whole, min_width=min_size[0], min_height=min_size[1]))
    except ValueError as error:
        if _MISSING_PIXELS.search(str(error)):
            raise rejection_for(error) from None
        return None


def _decode_png(data: bytes, size: Size, mode: str) -> Pixels | None:
    """Decode in under half of Pillow's time. None leaves the file to Pillow."""
    try:
        return np.asarray(kornia_rs.io.decode_image_png_u8(data, size[::-1], mode.lower()))
    except Exception:  # the only type that it raises
        return None


def _scale(
    picture: Pixels | Image.Image, header: ImageHeader, reduction: int, scaled: Size, filter: Filter, box: Box
) -> Pixels:
    """Resize first, so that few pixels have to be turned and converted."""
    size, source = _stored_region(header.facts, header.orientation, reduction, scaled, box)
    if isinstance(picture, Image.Image):
        pixels = colour.icc_to_srgb(resize_image(picture, size, filter, source), header.icc)
    else:
        pixels = Resizable.of(picture).resized(size, filter, source).pixels()
        mode = colour.mode_of(header.icc)
        if header.icc and mode != "CMYK" and colour.icc_transform(header.icc, mode):
            pixels = colour.icc_to_srgb(Image.fromarray(pixels).convert(mode), header.icc)
    if colour.needs_conversion(*header.code_points):
        pixels = colour.to_srgb(pixels.astype(np.uint16) * 257, *header.code_points)
    return header.orientation.apply(pixels)


@functools.lru_cache(maxsize=1024)
def _stored_region(
    facts: ImageFacts, turn: Orientation, reduction: int, scaled: Size, box: Box
) -> tuple[Size, SourceBox]:
    """Map a box of the scaled, upright picture to the stored one. Return its size, and its place in the source."""

    def edges(start: int, stop: int, length: int, source: int, is_flipped: bool) -> list[float]:
        start, stop = (length - stop, length - start) if is_flipped else (start, stop)
        # In binary fractions, so that start plus length cannot round past the edge.
        return [math.floor(edge * (source / reduction) / length * 2**20) / 2**20 for edge in (start, stop)]

    left, top, right, bottom = box
    across = edges(left, right, scaled[0], facts.width, turn.flip_x)
    down = edges(top, bottom, scaled[1], facts.height, turn.flip_y)
    across, down = (down, across) if turn.transpose else (across, down)
    return turn.sides(right - left, bottom - top), (across[0], down[0], across[1], down[1])
