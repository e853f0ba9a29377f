"""Probes and decodes an item of any kind. The bytes decide which decoder gets it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from patchweave import watchdog
from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.media import signatures
from patchweave.media.canvas import Canvas, Pixels
from patchweave.media.limits import refuse_long, refuse_past
from patchweave.plan.facts import ImageFacts, VideoFacts, steady_video
from patchweave.plan.frames import Sampling
from patchweave.plan.profile import ItemPlan
from patchweave.samples import Blob, Media
from patchweave.sources.blobs import open_blob

_FRAMES_WORTH_A_THREAD = 150
_PIXELS_FOR_ALL_THREADS = 20_000_000  # each thread has a decoder, with its reference frames

Decoder = Callable[[IO[bytes], Sequence[int], Sequence[Canvas]], Iterator[list[Pixels]]]


@dataclass(frozen=True, slots=True)
class Probe:
    """An item's facts for the planner, and the decoder for its file. A list of frames has no one decoder."""

    media: Media
    facts: ImageFacts | VideoFacts
    decoder: Decoder | None = None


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


def useful_threads(item: Probe, plan: ItemPlan, allowed: int) -> int:
    """Return how many threads should decode an item. They start at keyframes, so a video needs enough of those."""
    if not isinstance(item.facts, VideoFacts) or item.facts.keyframes is None or len(item.facts.keyframes) < 4:
        return 1
    by_length = (plan.frame_indices[-1] - plan.frame_indices[0]) // _FRAMES_WORTH_A_THREAD
    return max(1, min(allowed, by_length, _PIXELS_FOR_ALL_THREADS // (plan.width * plan.height)))


def _probe_file(file: IO[bytes], media: Media, limits: SourceSettings, samplings: Sequence[Sampling]) -> Probe:
    # Imported here, so that pictures need no PyAV and the loader of a `tokens` dataset no decoder at all.
    blob, head = media.blobs[0], file.read(signatures.HEAD_BYTES)
    file.seek(0)
    if signatures.is_video(head) or (media.kind == "video" and not signatures.is_picture(head)):
        from patchweave.media.video.decode import decode_video
        from patchweave.media.video.probe import probe_video

        refuse_past("max_video_bytes", blob.size, f"{blob.size:,} bytes", limits)
        video = probe_video(file, media, limits, samplings)
        facts = video.facts if media.kind == "video" else ImageFacts(video.facts.width, video.facts.height)
        return Probe(media, facts, functools.partial(decode_video, video))

    from patchweave.media.image import animation, header
    from patchweave.media.image.decode import decode_image

    refuse_past("max_image_bytes", blob.size, f"{blob.size:,} bytes", limits)
    if media.kind == "video":
        first, timing = animation.probe_animation(file, limits)
        return Probe(media, timing, functools.partial(animation.decode_animation, first))
    still = header.probe_image(file, limits.max_image_pixels)
    return Probe(media, still.facts, functools.partial(decode_image, still))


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
