"""What a still image's header says: its size, orientation and colour profile."""

import contextlib
import re
from dataclasses import dataclass, replace
from typing import IO

import simplejpeg
from PIL import Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from patchweave.errors import SampleError
from patchweave.media.canvas import Orientation, Size
from patchweave.media.image.calls import call_decoder
from patchweave.media.signatures import HEAD_BYTES, why_unreadable
from patchweave.plan.facts import ImageFacts

# Never Pillow's whole list: EPS would run Ghostscript.
_COMMON_FORMATS = (JpegImagePlugin.JpegImageFile.format, PngImagePlugin.PngImageFile.format)
EXIF_ORIENTATIONS = {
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
_PNG_CODE_POINTS = re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)  # which Pillow does not read

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP


@dataclass(frozen=True, slots=True)
class ImageHeader:
    facts: ImageFacts
    format: str
    plain_mode: str | None  # of a JPEG or PNG that needs none of Pillow's conversions
    orientation: Orientation = Orientation()  # noqa: RUF009
    icc: bytes = b""
    code_points: tuple[int, int] = (0, 0)  # transfer and primaries, where there is no ICC profile
    page: int = 0

    @property
    def size(self) -> Size:
        return self.facts.width, self.facts.height

    @property
    def num_pixels(self) -> int:
        return self.facts.width * self.facts.height


def probe_image(file: IO[bytes], max_pixels: int, page: int = 0) -> ImageHeader:
    head = file.read(_BARE_HEAD_BYTES)
    header = _bare_jpeg_header(head)
    if header is None or header.num_pixels > max_pixels or page:
        header = read_header(open_image(file, max_pixels, page), page)
    if header.format == "PNG" and not header.icc and (found := _PNG_CODE_POINTS.search(head.partition(b"IDAT")[0])):
        return replace(header, code_points=(found[2][0], found[1][0]))
    return header


def _bare_jpeg_header(head: bytes) -> ImageHeader | None:
    """Read a JPEG that has no metadata, as most from the web do, with libjpeg. That is far quicker than Pillow."""
    if _METADATA.search(head) or not _COLOUR_FRAME.search(head):
        return None
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(head)
    except (ValueError, KeyError):  # the header goes on, is damaged, or has a sampling that simplejpeg cannot name
        return None
    return ImageHeader(ImageFacts(width, height), "JPEG", "RGB")


def open_image(file: IO[bytes], max_pixels: int, page: int = 0) -> Image.Image:
    """Open a picture, or one page of a TIFF. Nothing is decoded, but for a TIFF that Pillow cannot read."""
    if Image.MAX_IMAGE_PIXELS and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    image = call_decoder(_open_as, file, _COMMON_FORMATS) or _open_other(file, max_pixels, page)
    if page and image.format:
        _turn_to(image, page)
    if image.width * image.height > max_pixels:
        raise SampleError("limit", f"{image.width}x{image.height} is past max_image_pixels ({max_pixels:,})")
    return image


def _open_other(file: IO[bytes], max_pixels: int, page: int) -> Image.Image:
    from patchweave.media.image import other_formats  # most jobs never come here, and it is slow to load

    if image := call_decoder(_open_as, file, other_formats.NAMES):
        return image
    file.seek(0)
    head = file.read(HEAD_BYTES)
    if head.startswith((b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")):
        return other_formats.read_deep_tiff(file, page, max_pixels)
    if head.startswith(b"\xff\xd8\xff"):  # only the plugin itself says why, such as for 12 bits
        file.seek(0)
        call_decoder(JpegImagePlugin.JpegImageFile, file)
    raise why_unreadable(head, "JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC")


def _turn_to(image: Image.Image, page: int) -> None:
    def seek() -> bool:
        with contextlib.suppress(EOFError):
            image.seek(page)
            return True
        return False

    if image.format != "TIFF" or not call_decoder(seek):
        raise SampleError("missing", f"it has no page {page + 1}")


def _open_as(file: IO[bytes], formats: tuple[str, ...]) -> Image.Image | None:
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file, formats=formats)
    return None


def read_header(image: Image.Image, page: int = 0) -> ImageHeader:
    orientation = _orientation(image)
    icc = profile if isinstance(profile := image.info.get("icc_profile"), bytes) else b""
    nclx = {} if icc else image.info.get("nclx_profile") or {}
    code_points = nclx.get("transfer_characteristics", 0), nclx.get("color_primaries", 0)
    kind = "JPEG" if image.format == "MPO" else image.format or ""
    is_plain = kind == "JPEG" and image.mode in ("RGB", "L")
    if kind == "PNG" and image.mode in ("RGB", "RGBA") and not image.info.keys() & {"transparency", "loop"}:
        is_plain = image.width * image.height <= _QUICK_PNG_PIXELS
    facts = ImageFacts(*orientation.sides(*image.size))
    return ImageHeader(facts, kind, image.mode if is_plain else None, orientation, icc, code_points, page)


def _orientation(image: Image.Image) -> Orientation:
    if image.format in ("TIFF", "HEIF"):  # their decoders have applied it
        return Orientation()
    try:
        # The base method, because PNG's own decodes the whole picture in search of late metadata.
        number = Image.Image.getexif(image).get(0x0112, 1)
    except Exception:  # faulty EXIF is common, and says nothing about the pixels
        number = 1
    return EXIF_ORIENTATIONS.get(number, Orientation())
