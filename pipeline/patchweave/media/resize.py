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


def resize_image(image: Image.Image, size: Size, box: SourceBox, filter: Filter) -> Image.Image:
    """Scale one box of a picture in mode L, RGB or CMYK."""
    if simd is None:
        return image.resize(size, Image.Resampling[filter.upper()], box)
    scaled = Image.new(image.mode, size)
    simd.Resizer().resize_pil(image, scaled, _options(box, filter))
    return scaled


def resize_array(pixels: Pixels, size: Size, box: SourceBox, filter: Filter) -> Pixels:
    """Scale one box of an array. A fourth channel is dropped."""
    if simd is None:
        return np.asarray(resize_image(Image.fromarray(pixels).convert("RGB"), size, box, filter))
    height, width, channels = pixels.shape
    kind = simd.PixelType[f"U8x{channels}"]
    scaled = simd.ImageData(*size, kind)
    simd.Resizer().resize(simd.ImageData(width, height, kind, pixels.tobytes()), scaled, _options(box, filter))
    return np.frombuffer(scaled.get_buffer(), np.uint8).reshape(size[1], size[0], channels)[..., :3]


@functools.lru_cache(maxsize=1024)
def _options(box: SourceBox, filter: Filter) -> Any:
    left, top, right, bottom = box
    if filter == "nearest":
        algorithm = simd.ResizeAlg.nearest()
    else:
        algorithm = simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[filter]])
    return simd.ResizeOptions(algorithm, False, simd.CropBox(left, top, right - left, bottom - top))
