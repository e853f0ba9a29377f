"""What a still image's header says: its size, orientation and colour profile."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import simplejpeg
from PIL import Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from patchweave.errors import PatchweaveError, SampleError
from patchweave.media.canvas import Orientation
from patchweave.media.signatures import HEAD_BYTES, why_unreadable
from patchweave.plan.facts import ImageFacts

# Never Pillow's whole list: EPS would run Ghostscript.
_COMMON_FORMATS = (JpegImagePlugin.JpegImageFile.format, PngImagePlugin.PngImageFile.format)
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


_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class ImageHeader:
    facts: ImageFacts
    format: str
    plain_mode: str | None  # of a JPEG or PNG that needs none of Pillow's conversions
    orientation: Orientation = Orientation()  # noqa: RUF009
    icc: bytes = b""
    code_points: tuple[int, int] = (0, 0)  # transfer and primaries, where there is no ICC profile

    @property
    def num_pixels(self) -> int:
        return self.facts.width * self.facts.height


def probe_image(file: IO[bytes], max_pixels: int) -> ImageHeader:
    header = _bare_jpeg_header(file.read(_BARE_HEAD_BYTES))
    return header if header and header.num_pixels <= max_pixels else read_header(open_image(file, max_pixels))


def _bare_jpeg_header(head: bytes) -> ImageHeader | None:
    """Read a JPEG that has no metadata, as most from the web do, with libjpeg. That is far quicker than Pillow."""
    if _METADATA.search(head) or not _COLOUR_FRAME.search(head):
        return None
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(head)
    except (ValueError, KeyError):  # the header goes on, is damaged, or has a sampling that simplejpeg cannot name
        return None
    return ImageHeader(ImageFacts(width, height), "JPEG", "RGB")


def call_pillow(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call one of Pillow's functions that read the file, and reject the sample if it fails."""
    try:
        return function(*arguments)
    except (PatchweaveError, MemoryError):  # the storage's or the machine's fault
        raise
    except Image.DecompressionBombError:
        raise SampleError("limit", "its size is past max_image_pixels") from None
    except Exception as error:  # on bad bytes Pillow's plugins raise nearly every built-in type
        raise SampleError("damaged", f"the image is truncated or damaged ({error})") from None


def open_image(file: IO[bytes], max_pixels: int) -> Image.Image:
    """Open a picture without decoding it."""
    if Image.MAX_IMAGE_PIXELS and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    image = call_pillow(_open_as, file, _COMMON_FORMATS) or call_pillow(_open_as, file, _other_formats())
    if image is None:
        file.seek(0)
        raise why_unreadable(file.read(HEAD_BYTES), "JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC")
    if image.width * image.height > max_pixels:
        raise SampleError("limit", f"{image.width}x{image.height} is past max_image_pixels ({max_pixels:,})")
    return image


def _open_as(file: IO[bytes], formats: tuple[str, ...]) -> Image.Image | None:
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file, formats=formats)
    return None


@functools.cache
def _other_formats() -> tuple[str, ...]:
    """Register the rarer formats, whose libraries most jobs need not load."""
    import pi_heif
    from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, TiffImagePlugin, WebPImagePlugin  # noqa: F401

    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    pi_heif.register_heif_opener(decode_threads=1, thumbnails=False, depth_images=False, aux_images=False)
    return "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF"


def read_header(image: Image.Image) -> ImageHeader:
    orientation = _orientation(image)
    icc = profile if isinstance(profile := image.info.get("icc_profile"), bytes) else b""
    nclx = {} if icc else image.info.get("nclx_profile") or {}
    code_points = nclx.get("transfer_characteristics", 0), nclx.get("color_primaries", 0)
    kind = "JPEG" if image.format == "MPO" else str(image.format)
    is_plain = kind == "JPEG" and image.mode in ("RGB", "L")
    if kind == "PNG" and image.mode in ("RGB", "RGBA") and not image.info.keys() & {"transparency", "loop"}:
        is_plain = image.width * image.height <= _QUICK_PNG_PIXELS
    facts = ImageFacts(*orientation.sides(*image.size))
    return ImageHeader(facts, kind, image.mode if is_plain else None, orientation, icc, code_points)


def _orientation(image: Image.Image) -> Orientation:
    if image.format in ("TIFF", "HEIF"):  # their decoders have applied it
        return Orientation()
    try:
        # The base method, because PNG's own decodes the whole picture in search of late metadata.
        number = Image.Image.getexif(image).get(0x0112, 1)
    except Exception:  # faulty EXIF is common, and says nothing about the pixels
        number = 1
    return _EXIF_ORIENTATIONS.get(number, Orientation())
