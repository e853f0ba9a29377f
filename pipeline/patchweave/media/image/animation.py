"""GIF, APNG, WebP and AVIF animations, when a sample names one as a video."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import IO

import numpy as np
from PIL import Image

from patchweave import watchdog
from patchweave.config.settings import SourceSettings
from patchweave.media.canvas import Canvas, Pixels
from patchweave.media.image.calls import call_decoder
from patchweave.media.image.decode import draw_image
from patchweave.media.image.header import ImageHeader, open_image, read_header
from patchweave.media.limits import refuse_long
from patchweave.plan.facts import VideoFacts


def probe_animation(file: IO[bytes], limits: SourceSettings) -> tuple[ImageHeader, VideoFacts]:
    image = open_image(file, min(limits.max_image_pixels, limits.max_video_pixels))
    header = read_header(image)
    # The other pictures of an MPO, HEIC or TIFF are previews and pages, not time.
    count = call_decoder(getattr, image, "n_frames", 1) if image.format in ("GIF", "PNG", "WEBP", "AVIF") else 1
    refuse_long(count, 0, limits)
    ticks = [0]
    for index in range(_first_frame(image), count):
        call_decoder(image.seek, index)
        if image.format in ("WEBP", "AVIF"):
            call_decoder(image.load)  # these give a frame's delay only with its pixels
        milliseconds = round(image.info.get("duration") or 0)
        ticks.append(ticks[-1] + (milliseconds if milliseconds > 10 else 100))  # as browsers play them
        watchdog.progress()
    refuse_long(count, ticks[-1] / 1000, limits)
    return header, VideoFacts(*header.size, np.array(ticks[:-1], np.int64), ticks[-1], Fraction(1, 1000))


def decode_animation(
    header: ImageHeader, file: IO[bytes], indices: Sequence[int], canvases: Sequence[Canvas]
) -> Iterator[list[Pixels]]:
    image = open_image(file, header.num_pixels)
    first = _first_frame(image)
    for index in indices:
        call_decoder(image.seek, first + index)
        yield draw_image(image, header, canvases)


def _first_frame(image: Image.Image) -> int:
    """Skip the picture that an APNG may hold for viewers that cannot animate."""
    return int(bool(image.info.get("default_image")))
