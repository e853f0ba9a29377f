"""Probes and decodes an item of any kind. The bytes decide which decoder gets it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from patchweave import watchdog
from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.media import signatures
from patchweave.media.canvas import Canvas, Pixels
from patchweave.media.limits import refuse_long, refuse_past
from patchweave.plan.facts import ImageFacts, VideoFacts, steady_video
from patchweave.plan.frames import Sampling
from patchweave.samples import Blob, Media
from patchweave.sources.blobs import open_blob

if TYPE_CHECKING:
    from patchweave.media.image.header import ImageHeader

Decoder = Callable[[IO[bytes], Sequence[int], Sequence[Canvas]], Iterator[list[Pixels]]]


@dataclass(frozen=True, slots=True)
class Probe:
    """An item's facts for the planner, and the decoder for its file. A list of frames has no one decoder."""

    media: Media
    facts: ImageFacts | VideoFacts
    decoder: Decoder | None = None
    header: "ImageHeader | None" = None  # of a picture file that is named as an image


def probe(media: Media, limits: SourceSettings, samplings: Sequence[Sampling] = ()) -> Probe:
    """Read an item's headers. Knowing all the `samplings` that will be planned can save reading some."""
    if media.frame_rate is not None:
        return _probe_frames(media, media.frame_rate, limits)
    try:
        with open_blob(media.blobs[0]) as file:
            return _probe_file(file, media, limits, samplings)
    except SampleError as error:
        raise SampleError(*error.rejection.at(media.blobs[0].name)) from None


def decode(
    item: Probe, indices: Sequence[int], canvases: Sequence[Canvas], limits: SourceSettings
) -> Iterator[list[Pixels]]:
    """Yield each planned frame, drawn on every canvas."""
    if item.decoder is None:
        for index in indices:
            yield from decode(_probe_frame(item.media.blobs[index], limits), (0,), canvases, limits)
        return
    blob = item.media.blobs[0]
    try:
        with open_blob(blob) as file:
            for views in item.decoder(file, indices, canvases):
                watchdog.progress()
                yield views
    except SampleError as error:
        raise SampleError(*error.rejection.at(blob.name)) from None
    except MemoryError:
        raise SampleError("limit", f"{blob.name}: there was not enough memory to decode it; use --retry") from None


def _probe_file(file: IO[bytes], media: Media, limits: SourceSettings, samplings: Sequence[Sampling]) -> Probe:
    # Imported here, so that pictures need no PyAV and the loader of a `tokens` dataset no decoder at all.
    blob, head = media.blobs[0], file.read(signatures.HEAD_BYTES)
    file.seek(0)
    if signatures.is_video(head) or (media.kind == "video" and not signatures.is_picture(head)):
        from patchweave.media.video.decode import decode_video
        from patchweave.media.video.probe import probe_video
        from patchweave.media.video.still import decode_still

        refuse_past("max_video_bytes", blob.size, f"{blob.size:,} bytes", limits)
        video = probe_video(file, media, limits, samplings)
        if media.kind == "image":
            return Probe(media, ImageFacts(*video.size), functools.partial(decode_still, video))
        return Probe(media, video.facts, functools.partial(decode_video, video))

    from patchweave.media.image import animation, header
    from patchweave.media.image.decode import decode_image

    refuse_past("max_image_bytes", blob.size, f"{blob.size:,} bytes", limits)
    if media.kind == "video":
        first, timing = animation.probe_animation(file, limits)
        return Probe(media, timing, functools.partial(animation.decode_animation, first))
    still = header.probe_image(file, limits.max_image_pixels, blob.page or 0)
    return Probe(media, still.facts, functools.partial(decode_image, still), still)


def _probe_frames(media: Media, frame_rate: float, limits: SourceSettings) -> Probe:
    if not frame_rate:
        raise SampleError("record", f"{media.name}: frame_rate must be above 0")
    refuse_long(len(media.blobs), len(media.blobs) / frame_rate, limits)
    for blob in media.blobs:
        if blob.problem:
            raise SampleError(*blob.problem.at(blob.name))
    first = _probe_frame(media.blobs[0], limits).facts
    return Probe(media, steady_video(first.width, first.height, len(media.blobs), frame_rate))


def _probe_frame(blob: Blob, limits: SourceSettings) -> Probe:
    return probe(Media("image", blob.name, (blob,)), limits)
