"""What a file is by its first bytes, to route it and to say why it cannot be decoded."""

import re

from patchweave.errors import SampleError

HEAD_BYTES = 512

_STILL_BRANDS = rb"hei[cxms]|hev[cx]|mif[12]|msf1|avi[fs]"
_PICTURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|BM|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(?:%s)" % _STILL_BRANDS, re.DOTALL
)
_MP4 = re.compile(rb"....(?:ftyp|moov|mdat|free|skip|wide|styp|pnot)", re.DOTALL)
_OTHER_VIDEO = re.compile(rb"\x1aE\xdf\xa3|RIFF....AVI |\x00\x00\x01\xba|G.{187}G.{187}G", re.DOTALL)
_NOT_MEDIA = (
    (rb"<!doctype html|<html|<head|<body", "it is an HTML page, probably the error page of a failed download"),
    (rb"#extm3u|ffconcat|<\?xml.*<mpd", "it is a playlist or concat script, and those are never followed"),
    (rb"version https://git-lfs", "it is a Git LFS pointer; run `git lfs pull`"),
    (rb"<svg|<\?xml.*<svg", "it is an SVG drawing; convert it to PNG"),
    (rb"%pdf|%!ps", "it is a PDF or PostScript document; convert it to PNG"),
    (rb"[\t-\r -~]+\Z", "it is text, not an image or a video"),
)


def is_picture(head: bytes) -> bool:
    return bool(_PICTURE.match(head))


def is_mp4(head: bytes) -> bool:
    return bool(_MP4.match(head))


def is_video(head: bytes) -> bool:
    return not is_picture(head) and (is_mp4(head) or bool(_OTHER_VIDEO.match(head)))


def why_unreadable(head: bytes, formats: str) -> SampleError:
    """Explain why no decoder took a file."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for pattern, cause in _NOT_MEDIA:
        if re.match(pattern, text, re.DOTALL):
            return SampleError("unsupported", cause)
    if is_picture(head) or is_video(head):
        return SampleError("damaged", "its header is truncated or damaged")
    return SampleError("unsupported", f"it is not in a supported format ({formats})")
