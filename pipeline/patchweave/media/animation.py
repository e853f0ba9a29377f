"""GIF, APNG, WebP and AVIF animations, when a sample names one as a video."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import IO

import numpy as np
from PIL import Image

from patchweave import watchdog
from patchweave.config.settings import SourceSettings
from patchweave.media.canvas import Canvas, Pixels
from patchweave.media.container import refuse_long
from patchweave.media.image_decode import render
from patchweave.media.image_probe import ImageHeader, open_image, read_header
from patchweave.plan.facts import VideoFacts


@dataclass(frozen=True, slots=True)
class Animation:
    facts: VideoFacts
    header: ImageHeader


def probe_animation(file: IO[bytes], limits: SourceSettings) -> Animation:
    with open_image(file, min(limits.max_image_pixels, limits.max_video_pixels)) as image:
        header = read_header(image)
        # The other pictures of an MPO, HEIC or TIFF are previews and pages, not time.
        count = getattr(image, "n_frames", 1) if image.format in ("GIF", "PNG", "WEBP", "AVIF") else 1
        refuse_long(count, 0, limits)
        first = _first_frame(image)
        ticks = [0]
        for index in range(first, count):
            image.seek(index)
            if image.format in ("WEBP", "AVIF"):
                image.load()  # these give a frame's delay only with its pixels
            milliseconds = round(image.info.get("duration") or 0)
            ticks.append(ticks[-1] + (milliseconds if milliseconds > 10 else 100))  # as browsers play them
            watchdog.progress()
    refuse_long(count, ticks[-1] / 1000, limits)
    size = (header.facts.width, header.facts.height)
    return Animation(VideoFacts(*size, np.array(ticks[:-1], np.int64), ticks[-1], Fraction(1, 1000)), header)


def decode_animation(file: IO[bytes], probe: Animation, indices: Sequence[int], canvas: Canvas) -> Iterator[Pixels]:
    with open_image(file, probe.facts.width * probe.facts.height) as image:
        first = _first_frame(image)
        for index in indices:
            image.seek(first + index)
            yield render(image, probe.header, canvas)


def _first_frame(image: Image.Image) -> int:
    """An APNG may start with a picture that is only for viewers that cannot animate."""
    return int(bool(image.info.get("default_image")))
