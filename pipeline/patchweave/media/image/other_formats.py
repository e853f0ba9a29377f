"""The rarer picture formats, whose libraries most jobs need not load."""

import io
from typing import IO, Any

import numpy as np
import pi_heif
import tifffile
from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, Image, TiffImagePlugin, WebPImagePlugin  # noqa: F401

from patchweave.errors import SampleError
from patchweave.media.image.calls import call_decoder
from patchweave.media.image.levels import to_8_bits

NAMES = ("WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
_COLOUR_BANDS = {tifffile.PHOTOMETRIC.MINISBLACK: 1, tifffile.PHOTOMETRIC.RGB: 3}
_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)

AvifImagePlugin.DEFAULT_MAX_THREADS = 1
pi_heif.register_heif_opener(decode_threads=1, thumbnails=False, depth_images=False, aux_images=False)


def read_deep_tiff(file: IO[bytes], page_number: int, max_pixels: int) -> Image.Image:
    """Decode a TIFF that Pillow has no mode for, such as RGB in floating point, to 8 bits."""
    file.seek(0)
    page: Any = call_decoder(call_decoder(tifffile.TiffFile, io.BytesIO(file.read())).pages.get, page_number)
    if page is None or not call_decoder(getattr, page, "size"):
        raise SampleError("damaged", "its header is truncated or damaged")
    if page.imagewidth * page.imagelength > max_pixels:
        raise SampleError("limit", f"{page.imagewidth}x{page.imagelength} is past max_image_pixels ({max_pixels:,})")
    colours = _COLOUR_BANDS.get(page.photometric, 0)
    has_alpha = page.samplesperpixel == colours + 1 and any(extra in _ALPHA for extra in page.extrasamples)
    if (
        page.samplesperpixel != colours + has_alpha
        or page.imagedepth > 1
        or page.dtype is None
        or page.dtype.kind == "c"
    ):
        kind = f"{page.samplesperpixel} bands of {page.dtype}"
        raise SampleError("unsupported", f"a TIFF with {kind} is not supported; convert it to grey or RGB")
    values = call_decoder(page.asarray).reshape(page.shaped)  # planes, depth, height, width, interleaved bands
    values = np.moveaxis(values, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    bands = to_8_bits(values[..., :colours])
    if has_alpha:
        bands = np.dstack([bands, to_8_bits(values[..., colours])])
    mode = {1: "L", 3: "RGB"}[colours] + ("a" if page.extrasamples == _ALPHA[:1] else "A") * has_alpha
    image = Image.frombytes(mode, (page.imagewidth, page.imagelength), bands.tobytes()).convert(mode.upper())
    image.info["icc_profile"] = page.tags.valueof("InterColorProfile")
    image.getexif()[0x0112] = page.tags.valueof("Orientation", 1)
    return image
