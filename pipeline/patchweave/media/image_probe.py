"""What a still image's header says: its size, orientation and colour profile."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import simplejpeg
from PIL import Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from patchweave.errors import PatchweaveError, SampleError
from patchweave.media.canvas import Orientation
from patchweave.media.signatures import HEAD_BYTES, why_unreadable
from patchweave.plan.facts import ImageFacts

# Never Pillow's whole list: EPS would run Ghostscript.
_COMMON_FORMATS = (JpegImagePlugin.JpegImageFile.format, PngImagePlugin.PngImageFile.format)
_OTHER_FORMATS = ("WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
_EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(True),
    6: Orientation(True, flip_x=True),
    7: Orientation(True, flip_x=True, flip_y=True),
    8: Orientation(True, flip_y=True),
}
_QUICK_PNG_PIXELS = 2**24  # the quick path holds three copies of the picture, and Pillow one
_BARE_HEAD_BYTES = 1024
_METADATA = re.compile(rb"\xff[\xe1\xe2]")  # the JPEG segments that hold EXIF, XMP, ICC and further pictures
_COLOUR_FRAME = re.compile(rb"\xff[\xc0\xc2]\x00\x11\x08")  # baseline or progressive, with three channels of 8 bits

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP


@dataclass(frozen=True, slots=True)
class ImageHeader:
    facts: ImageFacts
    orientation: Orientation
    icc: bytes | None
    format: str
    plain_mode: str | None  # of a JPEG or PNG that needs none of Pillow's conversions


def probe_image(file: IO[bytes], max_pixels: int) -> ImageHeader:
    header = _bare_jpeg_header(file.read(_BARE_HEAD_BYTES))
    if header and header.facts.width * header.facts.height <= max_pixels:
        return header
    with open_image(file, max_pixels) as image:
        return read_header(image)


def _bare_jpeg_header(head: bytes) -> ImageHeader | None:
    """Most JPEGs from the web have no metadata, and libjpeg reads those far quicker than Pillow."""
    if _METADATA.search(head) or not _COLOUR_FRAME.search(head):
        return None
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(head)
    except (ValueError, KeyError):  # the header goes on, is damaged, or has a sampling that simplejpeg cannot name
        return None
    return ImageHeader(ImageFacts(width, height), Orientation(), None, "JPEG", "RGB")


@contextlib.contextmanager
def open_image(file: IO[bytes], max_pixels: int) -> Iterator[Image.Image]:
    """Whatever a decoder raises inside this block rejects the sample."""
    if Image.MAX_IMAGE_PIXELS and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        image = _identify(file)
        if image.width * image.height > max_pixels:
            raise SampleError("damaged", f"{image.width}x{image.height} is past max_image_pixels ({max_pixels:,})")
        yield image
    except PatchweaveError:
        raise
    except Image.DecompressionBombError:
        raise SampleError("damaged", f"its size is past max_image_pixels ({max_pixels:,})") from None
    except MemoryError:
        raise SampleError("damaged", "there was not enough memory to decode it; free some and use --retry") from None
    except Exception as error:  # on bad bytes Pillow's plugins raise nearly every built-in type
        raise SampleError("damaged", f"the image is truncated or damaged ({error})") from None


def _identify(file: IO[bytes]) -> Image.Image:
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file, formats=_COMMON_FORMATS)
    _register_other_formats()
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file, formats=_OTHER_FORMATS)
    file.seek(0)
    raise SampleError("damaged", why_unreadable(file.read(HEAD_BYTES), "JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC"))


@functools.cache
def _register_other_formats() -> None:
    import pi_heif
    from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, TiffImagePlugin, WebPImagePlugin  # noqa: F401

    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    pi_heif.register_heif_opener(decode_threads=1, thumbnails=False, depth_images=False, aux_images=False)


def read_header(image: Image.Image) -> ImageHeader:
    orientation = _orientation(image)
    icc = image.info.get("icc_profile")
    kind = "JPEG" if image.format == "MPO" else str(image.format)
    is_plain = kind == "JPEG" and image.mode in ("RGB", "L")
    if kind == "PNG" and image.mode in ("RGB", "RGBA") and not image.info.keys() & {"transparency", "loop"}:
        is_plain = image.width * image.height <= _QUICK_PNG_PIXELS
    facts = ImageFacts(*orientation.sides(*image.size))
    plain_mode = image.mode if is_plain else None
    return ImageHeader(facts, orientation, icc if isinstance(icc, bytes) else None, kind, plain_mode)


def _orientation(image: Image.Image) -> Orientation:
    if image.format in ("TIFF", "HEIF"):  # their decoders have applied it
        return Orientation()
    try:
        # The base method, because PNG's own decodes the whole picture in search of late metadata.
        return _EXIF_ORIENTATIONS.get(Image.Image.getexif(image).get(0x0112, 1), Orientation())
    except Exception:  # faulty EXIF is common, and says nothing about the pixels
        return Orientation()
