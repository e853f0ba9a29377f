"""Resizes with `cykooz.resizer` on the platforms that it has wheels for, and with Pillow on the others."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from patchweave.media.canvas import Pixels, Size
from patchweave.plan.profile import Filter

try:
    import cykooz_resizer as simd
except ModuleNotFoundError:
    simd = None

SourceBox = tuple[float, float, float, float]  # left, top, right, bottom

_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3", "box": "box"}


def resize_image(image: Image.Image, size: Size, filter: Filter, box: SourceBox) -> Image.Image:
    """Scale one box of a picture in mode L, RGB or CMYK."""
    if simd is None:
        return image.resize(size, Image.Resampling[filter.upper()], box)
    for step, part in _passes(image.height, size, box, filter):
        image, source = Image.new(image.mode, step), image
        simd.Resizer().resize_pil(source, image, _options(part, filter))
    return image


class Resizable:
    """Pixels in the resizer's own buffer, so that a series of resizes copies them in and out only once."""

    def __init__(self, buffer: Any, channels: int) -> None:
        self._buffer, self._channels = buffer, channels

    @classmethod
    def of(cls, pixels: Pixels) -> "Resizable":
        """Take an RGB array. A fourth channel is ignored."""
        height, width, channels = pixels.shape
        if simd is None:
            return cls(Image.fromarray(pixels).convert("RGB"), 3)
        return cls(simd.ImageData(width, height, simd.PixelType[f"U8x{channels}"], pixels.tobytes()), channels)

    def resized(self, size: Size, filter: Filter, box: SourceBox | None = None) -> "Resizable":
        """Scale the picture, or one box of it."""
        buffer = self._buffer
        box = box or (0, 0, buffer.width, buffer.height)
        if simd is None:
            return Resizable(resize_image(buffer, size, filter, box), 3)
        for step, part in _passes(buffer.height, size, box, filter):
            buffer, source = simd.ImageData(*step, simd.PixelType[f"U8x{self._channels}"]), buffer
            simd.Resizer().resize(source, buffer, _options(part, filter))
        return Resizable(buffer, self._channels)

    def pixels(self) -> Pixels:
        if simd is None:
            return np.asarray(self._buffer)
        shape = (self._buffer.height, self._buffer.width, self._channels)
        return np.frombuffer(self._buffer.get_buffer(), np.uint8).reshape(shape)[..., :3]


def _passes(height: int, size: Size, box: SourceBox, filter: Filter) -> list[tuple[Size, SourceBox]]:
    """Widen a picture before making it taller, as Pillow and torch do. `cykooz.resizer` would do the opposite.

    The order shows only where a filter overshoots and is clipped in between. When enlarging, theirs is also quicker.
    """
    left, top, right, bottom = box
    if filter not in ("bicubic", "lanczos") or size[1] < 1.1 * (bottom - top) or height > 2 * size[1]:
        return [(size, box)]
    return [((size[0], height), (left, 0, right, height)), (size, (0, top, size[0], bottom))]


@functools.lru_cache(maxsize=1024)
def _options(box: SourceBox, filter: Filter) -> Any:
    left, top, right, bottom = box
    if filter == "nearest":
        algorithm = simd.ResizeAlg.nearest()
    else:
        algorithm = simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[filter]])
    return simd.ResizeOptions(algorithm, False, simd.CropBox(left, top, right - left, bottom - top))
