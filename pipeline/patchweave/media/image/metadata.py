"""Copies a picture without its metadata: no EXIF, XMP, IPTC, comment, preview or trailer.

Only the parts that a decoder needs are copied, so an unknown part is left out. The orientation and a colour profile
that changes the pixels are written anew.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator

from PIL import Image

from patchweave.media import colour
from patchweave.media.image.header import EXIF_ORIENTATIONS, ImageHeader, open_image
from patchweave.media.image.opaque import load_opaque

_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # but for those that stand inside a scan
_JPEG_SCAN, _JPEG_END = 0xDA, 0xD9
_ICC_SEGMENT_BYTES = 65_519
_PNG_CODING = {b"PLTE", b"tRNS", b"IDAT", b"gAMA", b"cHRM", b"sRGB"}
_WEBP_ICC, _WEBP_ALPHA, _WEBP_EXIF, _WEBP_ANIMATION = 0x20, 0x10, 0x08, 0x02


def without_metadata(data: bytes, header: ImageHeader) -> bytes:
    """Return a file that decodes to the same pixels. JPEG, PNG and still WebP are not coded again."""
    if header.format == "JPEG":
        return b"".join(_jpeg(data, header))
    if header.format == "PNG":
        return b"".join(_png(data, header))
    if header.format == "WEBP" and not (data[12:16] == b"VP8X" and data[20] & _WEBP_ANIMATION):
        return _webp(data, header)
    image = load_opaque(open_image(io.BytesIO(data), header.num_pixels, header.page))
    bare, file = Image.frombytes(image.mode, image.size, image.tobytes()), io.BytesIO()
    if bare.mode == "CMYK":  # which PNG lacks, and only a TIFF brings here, already upright
        bare.save(file, "TIFF", compression="tiff_adobe_deflate", icc_profile=_profile(header))
        return file.getvalue()
    bare.save(file, "PNG", compress_level=1)
    return b"".join(_png(file.getvalue(), header))


def _exif(header: ImageHeader) -> bytes:
    """Write a TIFF directory that holds only the orientation. It is empty for an upright picture."""
    numbers = (number for number, orientation in EXIF_ORIENTATIONS.items() if orientation == header.orientation)
    return b"".join(struct.pack(">4sIHHHIH6x", b"MM\0*", 8, 1, 0x0112, 3, 1, number) for number in numbers)


def _profile(header: ImageHeader) -> bytes:
    """Return the ICC profile, unless it changes nothing."""
    return header.icc if header.icc and colour.icc_transform(header.icc, colour.mode_of(header.icc)) else b""


def _jpeg(data: bytes, header: ImageHeader) -> Iterator[bytes]:
    def segment(marker: int, content: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content

    hints: dict[int, bytes] = {}  # how the colours are coded, without the thumbnail that may follow
    coding, position = [], 2
    while (found := _JPEG_MARKER.search(data, position)) and (marker := found[0][1]) != _JPEG_END:
        position = found.end() + max(2, int.from_bytes(data[found.end() : found.end() + 2]))
        content = data[found.end() + 2 : position]
        if marker == _JPEG_SCAN:
            following = _JPEG_MARKER.search(data, position)
            position = following.start() if following else len(data)
        if marker < 0xE0:
            coding.append(data[found.start() : position])
        elif marker == 0xE0 and content.startswith(b"JFIF\0"):
            hints[marker] = content[:12] + b"\0\0"
        elif marker == 0xEE and content.startswith(b"Adobe"):
            hints[marker] = content[:12]
    yield b"\xff\xd8"
    yield from (segment(marker, hints[marker]) for marker in sorted(hints))
    if exif := _exif(header):
        yield segment(0xE1, b"Exif\0\0" + exif)
    profile = _profile(header)
    starts = range(0, len(profile), _ICC_SEGMENT_BYTES)
    for number, start in enumerate(starts, 1):
        yield segment(
            0xE2, b"ICC_PROFILE\0" + bytes([number, len(starts)]) + profile[start : start + _ICC_SEGMENT_BYTES]
        )
    yield from coding
    yield b"\xff\xd9"


def _png(data: bytes, header: ImageHeader) -> Iterator[bytes]:
    def chunk(name: bytes, content: bytes) -> bytes:
        return struct.pack(">I4s", len(content), name) + content + struct.pack(">I", zlib.crc32(name + content))

    yield data[:8] + chunk(b"IHDR", data[16:29])
    if colour.needs_conversion(*header.code_points):
        yield chunk(b"cICP", bytes([*header.code_points[::-1], 0, 1]))
    if profile := _profile(header):
        yield chunk(b"iCCP", b"ICC\0\0" + zlib.compress(profile))
    if exif := _exif(header):
        yield chunk(b"eXIf", exif)
    position, name = 8, b""
    while position + 8 <= len(data) and name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, position)
        if name in _PNG_CODING:
            yield data[position : position + length + 12]
        position += length + 12
    yield chunk(b"IEND", b"")


def _webp(data: bytes, header: ImageHeader) -> bytes:
    def chunk(name: bytes, content: bytes) -> bytes:
        return struct.pack("<4sI", name, len(content)) + content + bytes(len(content) % 2) if content else b""

    found: dict[bytes, bytes] = {}
    position = 12
    while position + 8 <= len(data) and not found.keys() & {b"VP8 ", b"VP8L"}:
        name, length = struct.unpack_from("<4sI", data, position)
        found[name] = data[position + 8 : position + 8 + length]
        position += 8 + length + length % 2
    parts = {name: found.get(name, b"") for name in (b"ALPH", b"VP8 ", b"VP8L")}
    if extension := found.get(b"VP8X"):
        profile, exif = _profile(header), _exif(header)
        flags = extension[0] & _WEBP_ALPHA | _WEBP_ICC * bool(profile) | _WEBP_EXIF * bool(exif)
        parts = {b"VP8X": struct.pack("<I", flags) + extension[4:10], b"ICCP": profile, **parts, b"EXIF": exif}
    return chunk(b"RIFF", b"WEBP" + b"".join(chunk(name, content) for name, content in parts.items()))
